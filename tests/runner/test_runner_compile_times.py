"""The time to compile to the steady state, from made-up times."""

import csv
from types import SimpleNamespace

import pytest
import runner_workloads

from models import performance
from models.contenders import LIMIT, STOCK, TESTED
from models.performance import WarmUp
from models.rows import Row, read_csv, write_csv
from models.settings import Settings
from models.table import performance_table


def filled(rounds, steady):
    rows = {role: Row("cpu", "model", contender=role) for role in rounds}
    performance.fill_compile_times(rows, rounds, steady)
    return rows


def cell(rows, heading):
    header, _, line = (text.split("|") for text in performance_table(rows).splitlines()[:3])
    return line[[text.strip() for text in header].index(heading)].strip()


@pytest.mark.parametrize(
    ("seconds", "compiled", "steps"),
    [
        ([50, 1, 1.5, 1], [True, False, False, False], 1),
        ([50, 1, 1.5, 1], [True, False, True, False], 3),
        ([50, 1, 9, 1], [True, False, False, False], 3),
    ],
    ids=["noise", "a quick compile", "a compile that nothing counts"],
)
def test_steps_count_up_to_the_last_that_compiled(seconds, compiled, steps):
    assert WarmUp(seconds, compiled).until_settled(steady=1) == seconds[:steps]


def test_a_later_plan_counts_and_the_steps_themselves_do_not():
    rows = filled({TESTED: [[11, 1, 3], [21, 1, 13]], STOCK: [[12], [22]]}, {TESTED: 1, STOCK: 2})
    assert (rows[TESTED].settle_latency, rows[STOCK].settle_latency) == (22, 15)
    assert cell(rows.values(), "Compile to steady state") == "1.40 (1.30-1.50), 22.0 s"
    assert cell(rows.values(), "Cold compile") == "0.94 (0.93-0.95), 16.0 s"


def test_without_stock_there_are_only_seconds():
    rows = filled({TESTED: [[11, 3]], LIMIT: [[5]]}, {TESTED: 1, LIMIT: 1})
    assert cell(rows.values(), "Compile to steady state") == "12.0 s"


def test_a_compile_that_is_lost_in_noise_has_no_figure():
    rows = filled({TESTED: [[1]], STOCK: [[3]]}, {TESTED: 2, STOCK: 2})
    assert cell(rows.values(), "Compile to steady state") == ""


def test_later_rounds_take_turns_and_repeat_only_the_steps_that_were_needed(monkeypatch):
    turns = []

    def take_steps(runner, steps):
        turns.append((runner.role, steps))
        return WarmUp([1] * steps, [True] * steps)

    monkeypatch.setattr(performance, "contender", lambda role, *_: SimpleNamespace(role=role))
    monkeypatch.setattr(performance, "_take_steps", take_steps)
    monkeypatch.setattr(performance, "gc", SimpleNamespace(collect=lambda: 0))
    settings = Settings(compile_rounds=3)
    performance._cold_compiles(runner_workloads.two_heads(settings), settings, {TESTED: [9, 1, 5], STOCK: [9]})
    assert turns == [(STOCK, 1), (TESTED, 3), (TESTED, 3), (STOCK, 1)]


def test_a_file_without_the_columns_still_opens(tmp_path):
    path = tmp_path / "old.csv"
    write_csv(filled({TESTED: [[3]], STOCK: [[3]]}, {TESTED: 1, STOCK: 1}).values(), path)
    lines = list(csv.reader(path.read_text().splitlines()))
    path.write_text("".join(",".join(line[: lines[0].index("copies") + 1]) + "\n" for line in lines))
    rows = read_csv(path)
    assert [cell(rows, name) for name in ("Cold compile", "Compile to steady state")] == ["1.00 (1.00-1.00), 3.0 s", ""]
