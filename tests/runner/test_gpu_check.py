"""`make gpu-check`, on a CPU. No test here judges a speed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from models import isolate, keeper, suites
from models.gpu_check import __main__ as command
from models.gpu_check import parts, schedule, work
from models.gpu_check.results import FAILED, JOURNAL, NOT_RUN, PASSED, SKIPPED, Result, Results
from models.gpu_check.schedule import Needs, Schedule
from models.gpu_check.summary import summary, verdict
from models.rows import Row, read_csv
from models.settings import Settings


def make(folder, arguments="", status=0):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "MAKE"))}
    variables = [f"PYTHON={sys.executable}", "DEVICE=cpu", f"VENV={folder}/venv", f"ARGS=--output {folder} {arguments}"]
    done = subprocess.run(
        ["make", "gpu-check", *variables], cwd=work.ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert f"(status {status})" in done.stdout and bool(done.returncode) == bool(status), done.stdout + done.stderr
    assert (folder / "summary.md").read_text() in done.stdout
    assert len(list(folder.rglob("*"))) <= 8
    return done.stdout


@pytest.mark.slow
def test_a_later_call_adds_its_parts_and_repeats_no_finished_one(tmp_path):
    some = "--backend lazybwd_eager --tests fp32_island -k 'cait|norm_sum' --part tests layouts"
    assert "layouts: norm_sum" in make(tmp_path / "first", some)
    printed = make(tmp_path / "second", f"{some} accuracy --resume {tmp_path / 'first'}")
    started = [line.split()[2] for line in printed.splitlines() if line.endswith(" started")]
    assert started == ["tests", "accuracy:"]
    assert "1 passed, " in printed and "models: gpu_llama_labels" in printed.split("Left for a later call")[1]
    assert [row.accuracy for row in read_csv(tmp_path / "second" / "accuracy.csv")] == ["pass"]
    rows = read_csv(tmp_path / "second" / "performance.csv")
    assert {row.contender for row in rows} == {"eager", "stock", "tested"}
    assert all(row.step_speedup > 0 and row.machine.startswith("CPU") and not row.fallbacks for row in rows)


@pytest.mark.slow
def test_it_ends_within_its_minutes(tmp_path):
    start = time.monotonic()
    assert "# Unfinished" in make(tmp_path, "--minutes 0.5", status=3)
    assert time.monotonic() - start < 30


@pytest.mark.slow
def test_all_of_it_passes(tmp_path):
    assert "# Everything has passed" in make(tmp_path)


def soon(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def state(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def orphan_in(folder):
    """The id of the process that `light_work.leaves_an_orphan` has started."""
    return int(soon(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))


def test_a_grandchild_in_its_own_session_does_not_outlive_a_call(tmp_path):
    isolate.call("light_work:leaves_an_orphan", tmp_path, 0, timeout=60)
    assert state(orphan_in(tmp_path)) is None


def test_nor_does_a_paused_one_outlive_a_caller_that_is_killed(tmp_path):
    code = "import sys, pathlib; from models import isolate; "
    code += "isolate.call('light_work:leaves_an_orphan', pathlib.Path(sys.argv[1]), 600, timeout=600)"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], env=isolate.environment()) as caller:
        orphan = orphan_in(tmp_path)
        assert orphan in keeper.descendants(caller.pid)
        os.kill(orphan, signal.SIGSTOP)
        caller.kill()
    soon(lambda: state(orphan) is None)


class Light:
    """Work that imports nothing. It notes in `events` when it starts and ends."""

    def __init__(self, title, events, function="os:getpid", *args, cores=1, gigabytes=0, is_main=False):
        self.title, self.events, self.call = title, events, (function, *args)
        self.needs, self.is_main, self.is_ready, self.outcome = Needs(cores, gigabytes), is_main, False, "none yet"

    def start(self, folder):
        self.events.append(f"+{self.title}")
        return isolate.Child(*self.call)

    def poll(self):
        return False

    def finish(self, outcome, output):
        self.events.append(f"-{self.title}")
        self.outcome = outcome
        return "memory" in self.title


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "POLL_SECONDS", 0.01)

    def run(works, must_stop=lambda: False, capacity=(2, 10)):
        (scratch := tmp_path / "scratch").mkdir()
        Schedule(works, Needs(*capacity), scratch, lambda: None).run(must_stop)

    return run


def test_when_time_is_up_every_process_ends_and_nothing_has_failed(run, tmp_path):
    events = []
    hangs = Light("hangs", events, "light_work:leaves_an_orphan", tmp_path, 600, cores=2)
    run([hangs, Light("waits", events)], (tmp_path / "pid").exists)
    assert events == ["+hangs", "-hangs"] and hangs.outcome is None
    assert state(orphan_in(tmp_path)) is None


def test_work_that_hangs_or_crashes_fails_alone(run, monkeypatch):
    monkeypatch.setattr(schedule, "WORK_SECONDS", 0.1)
    works = [Light("hangs", [], "time:sleep", 600), Light("crashes", [], "os:abort")]
    # The limit holds for the first only, so that a slow start cannot pass for a hang.
    works[0].finish = lambda *args: monkeypatch.undo() or Light.finish(works[0], *args)
    run([*works, last := Light("passes", [])], capacity=(1, 10))
    assert [each.outcome.status for each in works] == ["timeout", "fail_to_run"] and last.outcome > 0


@pytest.mark.parametrize(("is_main", "first"), [(False, ["+large", "+small"]), (True, ["+large", "-large"])])
def test_only_what_fits_in_memory_starts_and_nothing_passes_a_main_workload(run, is_main, first):
    events = []
    large = [Light(title, events, gigabytes=6, is_main=is_main) for title in ("large", "as large")]
    run([*large, Light("small", events, gigabytes=1)])
    assert events[:2] == first and events.index("-large") < events.index("+as large")


def test_work_that_runs_out_of_memory_beside_others_is_tried_once_alone(run):
    events = []
    run([Light("memory", events), Light("other", events)])
    assert len(events) == 6 and events[-2:] == ["+memory", "-memory"]


def test_all_else_is_paused_while_one_is_timed_and_a_main_one_is_timed_first(run, tmp_path):
    events, states = [], []

    class Timed(Light):
        def __init__(self, title, **keywords):
            super().__init__(title, events, "light_work:waits_for", tmp_path / title, **keywords)

        def poll(self):
            self.is_ready = (tmp_path / "pid").exists()

        def take_turn(self):
            states.append(soon(lambda: state(orphan_in(tmp_path)) == "T"))
            (tmp_path / self.title).touch()

    busy = Light("busy", events, "light_work:leaves_an_orphan", tmp_path, 600)
    works = [busy, Timed("other"), Timed("main", is_main=True)]
    run(works, lambda: len(events) == 5 and soon(lambda: state(orphan_in(tmp_path)) != "T"), capacity=(3, 10))
    assert events[3:] == ["-main", "-other", "-busy"] and states == [True, True]


def measured(name, machine, speedup=1.5):
    row = Row("cuda", name, contender="tested", backend="lazybwd", baseline="stock", machine=machine, abs_latency=1.0)
    row = replace(row, step_speedup=speedup, step_speedup_low=speedup, step_speedup_high=speedup)
    return Result("cuda", "models", name, PASSED, "", machine, [row, replace(row, contender="stock")])


def written(folder, *results):
    found = Results(folder)
    for result in results:
        found.add(result)
    found.write("")
    return folder


def test_a_journal_that_is_cut_anywhere_gives_only_whole_results(tmp_path):
    results = [measured("first", "H100"), measured("second", "H100")]
    whole = (written(tmp_path, *results) / JOURNAL).read_bytes()
    for length in range(0, len(whole), 97):
        (tmp_path / JOURNAL).write_bytes(whole[:length] + b"\xff\0")
        assert Results(tmp_path).of_part("cuda", "models") == results[: whole[:length].count(b"\n")]


def test_a_read_only_copy_is_gone_on_from_and_each_figure_keeps_its_machine(tmp_path):
    first, second = measured("first", "H100"), measured("second", "H200", 0.9)
    copy = Path(shutil.copytree(written(tmp_path / "a", first), tmp_path / "copy"))
    for path in (*copy.iterdir(), copy):
        path.chmod(0o555)
    both = Results(tmp_path / "new", [written(copy, second)]).of_part("cuda", "models")
    assert both == [first, second]
    assert [row.machine for row in read_csv(copy / "performance.csv")] == ["H100"] * 2 + ["H200"] * 2
    _, on_first, on_second = summary([], both, []).split("## On ")
    assert on_first.startswith("H100") and "1.50x" in on_first and "second" not in on_first
    assert on_second.startswith("H200") and "Below 0.98x stock: second" in on_second


def test_a_pass_on_a_cpu_does_not_count_for_a_gpu(tmp_path):
    results = Results(written(tmp_path, replace(measured("first", "CPU"), device="cpu")))
    assert results.get("cuda", "models", "first").outcome == NOT_RUN


@pytest.mark.parametrize(
    ("outcomes", "status", "headline"),
    [((PASSED, SKIPPED), 0, "Everything"), ((PASSED, NOT_RUN), 3, "Unfinished"), ((FAILED, NOT_RUN), 1, "Something")],
)
def test_the_status_and_the_headline_tell_a_failure_from_what_has_not_run(outcomes, status, headline):
    tests = [Result("cuda", "tests", str(index), outcome) for index, outcome in enumerate(outcomes)]
    assert command.STATUS[verdict(tests)] == status
    assert summary(tests, [], []).startswith(f"# {headline}")


SOME_TESTS = """
import os, pathlib, pytest
pytestmark = pytest.mark.gpu
here = pathlib.Path(__file__).parent

def test_passes():
    (here / "ran").touch(exist_ok=False)
    # What a killed compiler leaves in a cache must not reach a later run.
    assert all(pathlib.Path(os.environ[name]).is_relative_to(here) for name in ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"))

def test_skips():
    pytest.skip()

def test_is_mended():
    assert (here / "mended").exists(), "not yet"
"""


@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_later_call_runs_only_the_tests_that_have_not_passed(tmp_path, monkeypatch, cores):
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    (tmp_path / "test_broken.py").write_text("import missing" if cores > 1 else "")

    def call(machine):
        results, scratch = Results(tmp_path / "out"), tmp_path / machine
        scratch.mkdir()
        tests = work.Tests(results, "cpu", machine, cores, None, tmp_path)
        Schedule([tests], Needs(cores, 9), scratch, lambda: results.write("")).run(lambda: False)
        return {each.name.split("test_")[-1]: (each.outcome, each.machine) for each in tests.asked_for()}

    first = {"passes": (PASSED, "one"), "skips": (SKIPPED, "one"), "is_mended": (FAILED, "one")}
    assert call("one") == first | ({"broken.py": (FAILED, "one")} if cores > 1 else {})
    assert "not yet" in (tmp_path / "out" / "log.txt").read_text()
    (tmp_path / "mended").touch()
    (tmp_path / "test_broken.py").unlink()
    assert call("two") == first | {"is_mended": (PASSED, "two")}


def test_on_sixteen_cores_and_an_h100_the_main_questions_all_start_at_once(tmp_path):
    results = Results(tmp_path)
    main = [work.Workload(results, job, Settings(), "", 16) for job in parts.jobs(small=False)[:2]]
    assert [(each.job.workload, each.is_main) for each in main] == [("gpu_llama_labels", True), ("gpu_bert", True)]
    cores, gigabytes = map(sum, zip(*(each.needs for each in [work.Tests(results, "cuda", "", 16, None), *main])))
    assert cores <= 16 and gigabytes <= 80 * command.USABLE_MEMORY


@pytest.mark.parametrize(
    ("name", "millions", "elements"),
    [
        ("gpu_llama_labels", 1236, 4096),
        ("gpu_llama_accumulation", 618, 1024),
        ("gpu_llama_optimizer_in_hooks", 618, 1024),
        ("gpu_head_instruction_tuning", 506, 8192),
        ("gpu_head_lora", 506, 8192),
        ("gpu_head_masked_lm", 110, 32 * 512),
        ("gpu_head_pretraining", 506, 8192),
        ("gpu_bert", 109, 32 * 512),
        ("gpu_vit", 87, 128 * 3 * 224 * 224),
        ("gpu_resnet", 26, 128 * 3 * 224 * 224),
    ],
)
def test_off_a_cpu_the_models_have_their_real_sizes(name, millions, elements):
    task = suites.find(name).build(Settings(device="meta"))
    assert round(sum(parameter.numel() for parameter in task.model.parameters()) / 1e6) == millions
    assert task.batches[0].inputs()[0].numel() == elements


def test_its_entry_points_are_those_that_installing_gives():
    section = (work.ROOT / "pyproject.toml").read_text().split("[project.entry-points.")[1].split("\n\n")[0]
    assert "[" + section.replace('"', "") == command.ENTRY_POINTS.strip()


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main([])
    assert "DEVICE=cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "("], "is not a regex"),
        (["-k", "no such model"], "no workload matches"),
        (["--minutes", "0"], "is not positive"),
        (["--resume", "no such folder"], "has no results.jsonl"),
        (["--output", __file__], "give it to --resume"),
    ],
)
def test_a_bad_flag_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(["--device", "cpu", *arguments])
    assert message in capsys.readouterr().err
