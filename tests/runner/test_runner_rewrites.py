"""A task's further contenders, from its rows to the table and the plot. No test here judges a time."""

from dataclasses import replace

import pytest
import runner_workloads
from matplotlib.figure import Figure

from models import performance, report
from models.contenders import EAGER
from models.rows import Row, read_csv, write_csv
from models.settings import Settings
from models.table import accuracy_table, performance_table

DEBUG = Settings("lazybwd_eager", compile_rounds=0, repeat=1, warmup=1)


def cells(table):
    header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in table.split("\n\n")[0].splitlines())
    assert all(len(line) == len(header) for line in lines)
    return [dict(zip(header, line)) for line in lines]


def first_head_only(task, compile):
    return compile(lambda x: task.model(x)[0])


def test_a_rewrite_is_measured_and_eager_takes_no_step_before_the_timing():
    task = replace(runner_workloads.two_heads(DEBUG), by_hand=False, rewrites={"one head": first_head_only})
    runners, *warm = performance.warmed_up(task, DEBUG, Row("cpu", "model"))
    assert [runner.role for runner in runners if not runner.steps] == [EAGER]
    rows = {row.contender: row for row in performance.measure(task, DEBUG, runners, *warm)}
    assert list(rows) == ["eager", "tested", "stock", "one head"]
    assert (rows["one head"].backend, rows["one head"].unique_graphs) == ("aot_eager", 1)
    assert rows["one head"].held_ratio < 1


def test_a_rewrite_has_a_column_and_a_marker(tmp_path, monkeypatch):
    plain = [
        Row("cpu", name, group="control", contender="tested", step_speedup=1.5, step_speedup_low=1, step_speedup_high=2)
        for name in "ab"
    ]
    rewrite = replace(plain[0], contender="mine", peak_ratio=0.5, held_ratio=0.25)
    assert "mine" not in performance_table(plain)
    write_csv([rewrite, *plain], tmp_path / "in.csv")
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    report.main([str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")])
    lines = cells((tmp_path / "out.md").read_text())
    assert [line["mine: step / peak / held"] for line in lines] == ["1.50x / 0.50† / 0.25", "", ""]
    assert "mine" in [text.get_text() for text in figures[0].legends[0].get_texts()]


def test_the_runs_peak_is_shown_and_a_row_with_only_a_steady_peak_is_marked():
    steady = Row("cpu", "a", group="control", contender="tested", peak_ratio=0.25, dynamo_peak_mem=2**20 / 1e9)
    whole = replace(steady, name="b", run_peak_ratio=1, run_peak_mem=2**22 / 1e9)

    def shown(*rows):
        return [line["Peak memory"] for line in cells(performance_table(rows))]

    assert shown(steady, whole) == ["0.25 (1.0 MiB)†", "1.00 (4.0 MiB)", "0.50†"]
    assert shown(whole, replace(whole, name="c"))[-1] == "1.00"


@pytest.mark.parametrize(
    ("column", "title"), [("chunked_forwards", "Chunked forwards"), ("rows_skipped", "Rows skipped")]
)
def test_a_count_is_shown_and_a_file_without_it_still_opens(tmp_path, column, title):
    path, row = tmp_path / "rows.csv", Row("cpu", "model", contender="tested", accuracy="pass", **{column: 5})
    write_csv([row], path)
    assert cells(accuracy_table(read_csv(path)))[0][title] == "5"
    header, line = (text.split(",") for text in path.read_text().splitlines())
    path.write_text("".join(",".join(each[: header.index(column)]) + "\n" for each in (header, line)))
    assert read_csv(path) == [replace(row, **{column: None})]
    assert cells(accuracy_table(read_csv(path)))[0][title] == ""
