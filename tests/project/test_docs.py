"""The manual's code runs, and what it points to exists."""

import re
from pathlib import Path

import pytest

import lazybwd

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES[1:])
def test_a_code_sample_runs_lazybwd(code):
    exec(compile(code, "<sample>", "exec"), {"__name__": "sample"})
    assert lazybwd.stats()["variants"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_limit_has_a_test_with_its_marker_and_each_marker_a_limit():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    limits = re.findall(r"^- \*\*(.+?)\.\*\*", (ROOT / "docs" / "limits.md").read_text(), re.MULTILINE)
    assert limits
    assert set(limits) == set(re.findall(r'^@pytest\.mark\.limit\("(.+)"\)$', tests, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_table_is_wider_than_a_screen(page):
    assert [row for row in page.read_text().splitlines() if row.startswith("|") and len(row) > 120] == []


def test_the_readmes_first_example_shows_a_gain(capsys):
    exec(SAMPLES[0].values[0], {"__name__": "sample"})
    assert lazybwd.stats()["variants"] > 0
    verdict = capsys.readouterr().out.splitlines()[0]
    assert verdict.startswith("lazybwd helped")
    assert verdict in PAGES[0].read_text()
