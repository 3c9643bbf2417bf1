"""The harness of training jobs on a tiny stand-in, with the debug backend. No test here judges a time."""

import itertools
import re
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
import stand_in_job

from models import __main__ as command
from models import demo, isolate
from models.rows import read_csv
from models.settings import Settings
from models.trainers import catalog, commands
from models.trainers.contest import Contest

STAND_IN = catalog.Job("stand_in", Path(stand_in_job.__file__), "samples")
DEBUG = ["--backend", "lazybwd_eager"]
STEPS = 9


def running():
    """The id and the command line of each process that has not ended."""
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,stat=,args="], capture_output=True, text=True, check=True)
    lines = (line.split(maxsplit=2) for line in listing.stdout.splitlines())
    return {words[0]: words[-1] for words in lines if not words[1].startswith("Z")}


@pytest.fixture
def folder(tmp_path):
    """What one whole run leaves."""
    folder = tmp_path
    (folder / "scratch").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(catalog.JOBS, "stand_in", STAND_IN)
        patch.setattr(tempfile, "tempdir", str(folder / "scratch"))
        assert command.main([*DEBUG, "--only", "stand_in", "-n", "2", "--output", str(folder / "out.csv")]) == 0
    return folder


@pytest.mark.slow
def test_a_job_runs_three_ways_and_leaves_only_its_results(folder, capsys, monkeypatch):
    eager, stock, tested = rows = read_csv(folder / "out.csv")
    assert [row.backend for row in rows] == ["", "aot_eager", "lazybwd_eager"]
    assert (stock.plans, tested.plans, tested.fallbacks) == (0, 2, 0)
    assert (tested.steady_steps, tested.last_compile_step, tested.settled_step) == (2, 5, 2)
    per_step = stand_in_job.ROWS * stand_in_job.MICRO_BATCHES
    assert eager.throughput * eager.abs_latency / 1e3 == pytest.approx(per_step, rel=1e-3)
    assert 0 < tested.dynamo_peak_mem < stock.dynamo_peak_mem
    assert all(row.run_peak_mem >= row.dynamo_peak_mem for row in rows)
    assert stock.weight_distance is None and tested.weight_distance < 1e-5 and tested.padding == 0.25

    logs = {path.stem: path.read_text() for path in (folder / "out/stand_in").glob("*.log")}
    work = {name: re.findall(r"pid (\d+) worked from (\S+) to (\S+)", log) for name, log in logs.items()}
    assert [len(work.pop(f"{role}-no-dropout")) for role in ("eager", "tested")] == [4, 4]
    assert {name: len(steps) for name, steps in work.items()} == {
        **dict.fromkeys(["eager", "stock", "tested"], STEPS),
        **dict.fromkeys(["stock-warm", "tested-warm"], 5),
    }
    turns = sorted((float(began), float(ended), pid) for steps in work.values() for pid, began, ended in steps)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(turns))
    rounds = [[pid for _, _, pid in turns[start : start + 3]] for start in range(0, 3 * STEPS, 3)]
    assert all(len(set(pids)) == 3 for pids in rounds) and len({pids[0] for pids in rounds}) == 3

    assert len(list((folder / "out/stand_in").glob("steps-warm-*.json"))) == Settings.compile_rounds
    assert not {pid for _, _, pid in turns} & running().keys()
    assert not list((folder / "scratch").iterdir())

    monkeypatch.setattr(demo, "measure", lambda *_, **__: rows)
    assert demo.main([*DEBUG, "--only", "stand_in.py", "--output", str(folder / "out")]) == 0
    shown = capsys.readouterr().out
    assert "samples/s" in shown and "lazybwd helped: a step takes" in shown and "Cold start" not in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("abort", "eager: killed by a signal: Abort"),
        ("raise", "eager: ValueError: no more data"),
    ],
)
def test_a_crash_has_its_reason_and_its_workers_are_ended(fault, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "ROLES", ["eager"])
    with pytest.raises(isolate.ProcessFailed, match=reason) as failure:
        Contest(replace(STAND_IN, arguments=("--fault", fault)), Settings(), tmp_path, tmp_path).run()
    worker = re.search(r"pid (\d+) is a worker", failure.value.log)[1]
    for _ in range(100):  # A killed process takes a moment to go, and only its parent could wait for it.
        if worker not in running():
            return
        time.sleep(0.1)
    pytest.fail("The worker is still running.")


def test_a_timeout_is_a_row_and_leaves_no_process(tmp_path):
    script, output = tmp_path / "hangs.py", tmp_path / "out.csv"
    script.write_text("import time\ntime.sleep(600)\n")
    assert command.main([*DEBUG, "--only", str(script), "--timeout", "0.1", "--output", str(output)]) == 1
    assert [(row.name, row.status) for row in read_csv(output)] == [("hangs", "timeout")]
    assert "still running" in output.with_suffix(".md").read_text()
    assert not any(str(script) in line for line in running().values())
