"""`make gpu-check`, on a CPU. No test here judges a time."""

import os
import subprocess
import sys

import pytest
import torch

from models import suites
from models.gpu_check import __main__ as command
from models.gpu_check import parts, run
from models.gpu_check.parts import Job, Part
from models.rows import read_csv
from models.settings import Settings

DEBUG = Settings("lazybwd_eager", compile_rounds=0, repeat=1, warmup=2)


def make(folder, arguments=""):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "MAKE"))}
    variables = [f"PYTHON={sys.executable}", "DEVICE=cpu", f"VENV={folder}/venv", f"ARGS=--output {folder} {arguments}"]
    done = subprocess.run(
        ["make", "gpu-check", *variables], cwd=run.ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (folder / "venv").exists()
    return done.stdout


def written(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "logs").glob("*.log")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workloads", "first_parts", "first_logs", "later_parts"),
    [
        pytest.param("norm_sum", "layouts", {"layouts-norm_sum.log"}, "tests layouts", id="short"),
        pytest.param(
            "cait|gpu_vit|norm_sum|gpu_llama_hidden",
            "tests accuracy",
            {"tests.log", "accuracy-small_cait.log"},
            "accuracy models layouts more",
            id="every part",
        ),
    ],
)
def test_a_later_call_adds_its_parts_and_repeats_no_finished_one(
    workloads, first_parts, first_logs, later_parts, tmp_path
):
    some = f"--backend lazybwd_eager --tests fp32_island -k '{workloads}'"
    make(tmp_path, f"{some} --part {first_parts}")
    first = written(tmp_path)
    assert set(first) == first_logs
    assert "models: gpu_vit" in (tmp_path / "summary.md").read_text().split("Left for a later call")[1]

    printed = make(tmp_path, f"{some} --part {later_parts}")
    assert first.items() < written(tmp_path).items()
    assert (tmp_path / "summary.md").read_text() in printed
    assert "Tests passed in part: 1 passed" in printed
    for part in set(later_parts.split()) - {"tests"}:
        rows = read_csv(tmp_path / f"{part}.csv")
        assert f"| {rows[0].name}" in printed
        if part == "accuracy":
            assert [row.accuracy for row in rows] == ["pass"]
        else:
            assert {row.contender for row in rows} == {"eager", "stock", "tested"}
            assert all(row.status == "ok" and row.step_speedup > 0 and not row.fallbacks for row in rows)


@pytest.mark.slow
def test_all_of_it_passes_through_inductor(tmp_path):
    printed = make(tmp_path)
    assert "Tests passed:" in printed
    assert "Left for a later call" not in printed


@pytest.mark.slow
def test_a_workload_that_hangs_is_stopped_in_time_for_the_others_and_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    (tmp_path / "logs").mkdir()
    crashes, hangs = Job("runner_workloads:crashes"), Job("runner_workloads:hangs")
    part = Part("some", 1, (crashes, hangs, Job(hangs.workload, {"amp": True})))
    run.run_jobs(part, part.jobs[:1], DEBUG, tmp_path, 2, 100)
    # This leaves one second to compile, so that the test need not wait. The crash could not be reached in that time.
    monkeypatch.setattr(run, "TIMING_SHARE", 0.99)
    run.run_jobs(part, part.jobs[1:], DEBUG, tmp_path, 2, 100)
    rows = run.rows_of(part, tmp_path)
    assert [row.status for row in rows] == ["fail_to_run", "timeout", "timeout"]
    assert all("the others had to be timed" in row.reason for row in rows[1:])
    assert run.unfinished(part, DEBUG, tmp_path) == list(part.jobs)


def test_nobody_is_timed_while_another_process_compiles(tmp_path):
    lock = str(tmp_path / "lock")
    code = (
        f"from models.turns import *; t = Turn(Sharing({lock!r}, time.monotonic() + 600)); print(flush=True); input(); "
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": run.ROOT}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as compiling:
        compiling.stdout.readline()
        with subprocess.Popen([sys.executable, "-c", code + "t.wait_until_alone(); os._exit(0)"], **pipes) as timed:
            timed.stdout.readline()
            os.write(timed.stdin.fileno(), b"\n")
            with pytest.raises(subprocess.TimeoutExpired):
                timed.wait(1)
            compiling.communicate(b"\n")
            assert timed.wait() == 0


def test_the_parts_fit_their_time_limits():
    every = parts.parts(small=False)
    assert max(part.minutes for part in every) <= 8
    assert sum(part.minutes for part in every) <= 30
    assert [part.name for part in every[:3]] == ["tests", "accuracy", "models"]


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
    section = (run.ROOT / "pyproject.toml").read_text().split("[project.entry-points.")[1].split("\n\n")[0]
    assert "[" + section.replace('"', "") == command.ENTRY_POINTS.strip()


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main([])
    assert "DEVICE=cpu" in capsys.readouterr().err


def test_results_from_another_machine_are_not_mixed_in(tmp_path, capsys):
    (tmp_path / "machine.txt").write_text("another GPU")
    with pytest.raises(SystemExit):
        command.main(["--device", "cpu", "--output", str(tmp_path)])
    assert "has results from another GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("pattern", "message"), [("(", "is not a regex"), ("no such model", "no workload matches")])
def test_a_bad_filter_is_refused(pattern, message, capsys):
    with pytest.raises(SystemExit):
        command.main(["--device", "cpu", "-k", pattern])
    assert message in capsys.readouterr().err
