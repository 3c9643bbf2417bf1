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


@pytest.mark.parametrize("code", SAMPLES)
def test_a_code_sample_runs_lazybwd(code):
    exec(compile(code, "<sample>", "exec"), {"__name__": "sample"})
    assert lazybwd.stats()["variants"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_row_of_the_tables_of_limits_names_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    tables = re.findall(r"\| Test \|\n.*\n((?:\|.*\n)+)", (ROOT / "docs" / "limits.md").read_text())
    rows = "".join(tables).splitlines()
    assert rows
    for row in rows:
        names = re.findall(r"`(\w+)`", row.split("|")[-2])
        assert names, row
        assert all(f"def {name}(" in tests for name in names), row


def test_the_readmes_first_example_shows_a_gain(capsys):
    exec(SAMPLES[0].values[0], {"__name__": "sample"})
    verdict = capsys.readouterr().out.splitlines()[0]
    assert verdict.startswith("lazybwd helped")
    assert verdict in PAGES[0].read_text()
