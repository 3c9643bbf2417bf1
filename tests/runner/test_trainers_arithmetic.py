"""What the harness of training jobs makes of their steps, and of its flags. No process runs here."""

import itertools
import math
from pathlib import Path
from unittest import mock

import pytest
import torch

from lazybwd.frontend import launcher
from models import __main__ as command
from models import peaks, report
from models.rows import Row, read_csv, write_csv
from models.settings import Settings
from models.trainers import catalog, commands, dropout, memory, probe, results, steps, weights
from models.trainers.contest import Run, WarmRun
from models.trainers.messages import Ending, Orders, Step

JOB = catalog.JOBS["trainer_lora"]
EVALUATION = 7


def made_up(steady, compiles=None, count=12, shortcut_from=None):
    """Steps of `steady` seconds, plus those of `compiles` by step, and of an evaluation in the fifth."""
    made = []
    for number in range(1, count + 1):
        compiling = (compiles or {}).get(number, 0)
        counts = {"plans": int(compiling > 0), "chunked_forwards": int(number >= (shortcut_from or math.inf))}
        made.append(Step(steady + compiling + EVALUATION * (number == 5), counts))
    return made


def run(made, peak=1e9, trained=1200):
    return Run(made, Ending(peak, peak + 2e9, dict.fromkeys(probe.counts(), 1), ""), trained, None, None)


def lazybwd_steps(compiles, settled, count=12):
    """They take stock's two seconds until the plan has settled, and then one. The evaluation needs no plan."""
    made = made_up(1, compiles, count, shortcut_from=settled)
    made[4].counts.update(plans=0, unique_graphs=1)
    return [Step(step.seconds + (number < settled), step.counts) for number, step in enumerate(made, 1)]


def warm_runs(loading):
    return {
        "stock": WarmRun(made_up(2, {1: 4, 5: 1}, count=5), 0),
        "tested": WarmRun(lazybwd_steps({1: loading, 5: 1}, settled=2, count=5), 2),
    }


def usual_runs():
    return {
        "eager": run(made_up(4), peak=4e9),
        "stock": run(made_up(2, {1: 50, 5: 10}), peak=2e9),
        "tested": run(lazybwd_steps({1: 50, 3: 30, 5: 10}, settled=3)),
    }


def usual_rows():
    runs, window = usual_runs(), slice(5, -2)
    rows = results.rows(runs, window, Row("cpu", "job", suite="trainers", unit="tokens"), Settings())
    results.add_warm_start(rows, [warm_runs(loading) for loading in (5, 9, 4)], runs, window)
    return rows


def test_a_start_leaves_out_the_evaluation_and_the_slower_steps_that_the_payback_counts():
    eager, stock, tested = usual_rows().values()
    assert [row.throughput for row in (eager, stock, tested)] == [25, 50, 100]
    assert (tested.step_speedup, tested.speedup, tested.peak_ratio, tested.steady_steps) == (2, 4, 0.5, 5)
    assert (tested.run_peak_mem, tested.run_peak_ratio) == (3, 0.75)
    assert (stock.settle_latency, tested.settle_latency, tested.settle_ratio) == (60, 90, 1.5)
    assert (tested.break_even, tested.break_even_eager, stock.break_even_eager) == (32, 31, 30)
    assert (tested.warm_latency, tested.warm_ratio, tested.warm_kernels) == (6, 1.2, 6)
    assert (tested.warm_ratio_low, tested.warm_ratio_high) == pytest.approx((1.1, 1.6))


@pytest.mark.parametrize("counter", steps.COMPILES)
def test_the_window_begins_after_anybodys_last_compile(counter):
    late = made_up(1)
    late[6].counts[counter] = 1
    assert steps.steady_window([made_up(1, {1: 9})], 5) == slice(5, -2)
    assert steps.steady_window([made_up(1, {1: 9}), late], 5) == slice(7, -2)


@pytest.mark.parametrize(
    ("role", "other", "reason"),
    [
        ("tested", run(made_up(1, {8: 5})), "tested: still compiled in step 8"),
        ("stock", run(made_up(1, {12: 5})), "stock: still compiled in step 12"),
        ("stock", run(made_up(1)), "stock: compiled nothing"),
        ("stock", run(made_up(1, {1: 5}), trained=5), "stock: trained on 5"),
        ("tested", Run(made_up(1, {1: 5}), Ending(0, 0, {"regions": 0}, ""), 1200, None, None), "tested: no compile"),
    ],
)
def test_runs_that_cannot_be_compared_give_no_figures(role, other, reason):
    def objection(runs):
        return results.objection(runs, steps.steady_window((run.steps for run in runs.values()), 5), Settings())

    assert objection(usual_runs()) is None
    assert objection(usual_runs() | {role: other}).startswith(reason)


@pytest.mark.parametrize(
    ("extra", "speedups", "step"),
    [(10.5, (1.9, 2, 2.1), 11), (-3, (1.9, 2, 2.1), 5), (10, (1, 1.2, 1.3), math.inf), (-3, (0.8, 0.9, 1), math.inf)],
)
def test_a_compile_pays_off_only_with_a_resolved_gain(extra, speedups, step):
    assert steps.break_even(extra, 2, speedups, 5) == step


def test_the_settled_plan_is_the_last_and_chunks_if_steady_steps_do():
    chunking, plain = made_up(1, shortcut_from=1), made_up(1)
    assert steps.first_settled(made_up(1, {1: 9}, shortcut_from=3), chunking) == 3
    assert steps.first_settled(made_up(1, {1: 9, 4: 9}, shortcut_from=1), chunking) == 4
    assert steps.first_settled(made_up(1, {1: 9}), chunking) is None
    assert steps.first_settled(made_up(1, {1: 9}), plain) == 1


def test_a_head_by_chunks_is_faster_than_stock_before_a_later_plan():
    chunking, plain = made_up(1, {1: 9, 4: 9}, shortcut_from=1), made_up(1, {1: 9, 4: 9})
    assert [steps.steps_at_stocks_speed(each, each[5:]) for each in (chunking, plain)] == [0, 3]


def test_a_distance_is_a_share_of_eagers_update():
    first, eager = [torch.ones(1), torch.ones(1)], [torch.tensor([4.0]), torch.tensor([5.0])]
    assert weights.relative_distance([eager[0] + 1, eager[1]], eager, first) == pytest.approx(1 / 5)
    assert weights.relative_distance(eager[:1], eager, first) is None


def probed_peaks(monkeypatch, set_to_none=True, spike_at=None):
    """The steady peak and the run's, in units of the weight's size. One moment needs a hundred more."""
    monkeypatch.setattr(probe, "counts", lambda: {"unique_graphs": 0})
    monkeypatch.setattr(probe, "wait_until_idle", lambda: None)
    weight, held = torch.nn.Parameter(torch.ones(1000)), []
    optimiser = torch.optim.SGD([weight], momentum=0.9)
    watcher = probe.Probe(mock.Mock(), Orders(6, "cpu", {}, False, None, None))
    watcher.optimiser_built()
    for step in range(1, 7):
        optimiser.zero_grad(set_to_none)
        if weight.grad is None:
            weight.grad = torch.zeros(1000)
        held[:] = [torch.empty(10_000)]
        torch.empty(100_000 * (spike_at == step))
        watcher.before_step(optimiser)
        optimiser.step()
        watcher.after_step(optimiser)
    torch.empty(100_000 * (spike_at == "the last evaluation"))
    ending = watcher.ending()
    return pytest.approx((ending.steady_peak / weight.nbytes, ending.run_peak / weight.nbytes), abs=0.03)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_peak_has_gradients_and_held_outputs_but_no_weights_or_state(set_to_none, monkeypatch):
    assert probed_peaks(monkeypatch, set_to_none) == (21, 21)


@pytest.mark.parametrize("moment", [1, 4, "the last evaluation"])
def test_the_runs_peak_has_every_step_and_what_follows_the_last(moment, monkeypatch):
    assert probed_peaks(monkeypatch, spike_at=moment) == (21, 111)


def test_on_a_gpu_frozen_weights_are_left_out_and_so_is_state_once_it_exists(monkeypatch):
    weight, frozen = torch.nn.Parameter(torch.ones(1000)), torch.nn.Parameter(torch.ones(500), requires_grad=False)
    weight.grad, optimiser = torch.ones(1000), torch.optim.SGD([weight], momentum=0.9)
    assert any(each is frozen for each in memory.every_weight())
    readings, storage_bytes = iter([16_000, 17_000, 18_000]), peaks.storage_bytes
    monkeypatch.setattr(memory, "every_weight", lambda: [weight, frozen])
    monkeypatch.setattr(peaks, "storage_bytes", lambda tensors, _: storage_bytes(tensors, "cpu"))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: next(readings))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    meter = memory.JobPeaks("cuda")
    meter.follow(optimiser)
    optimiser.step()
    assert (meter.lap(), meter.stop()) == (7000, 10_000)


def test_a_turn_ends_only_when_the_threads_are_idle(monkeypatch):
    used = [0, 1, 1, 2, 2, 2, 9]
    monkeypatch.setattr("time.process_time", lambda: used.pop(0))
    probe.wait_until_idle()
    assert used == [9]


def test_the_first_step_pays_for_a_compile_call_before_the_optimiser(monkeypatch):
    for clock in ("time.perf_counter", "time.process_time"):
        monkeypatch.setattr(clock, lambda: 0)
    monkeypatch.setattr("time.thread_time", itertools.count(step=3).__next__)
    monkeypatch.setattr(probe, "counts", lambda: {"unique_graphs": 0})
    pipe, optimiser = mock.Mock(), torch.optim.SGD([torch.ones(1)])
    watcher = probe.Probe(pipe, Orders(9, "cpu", {}, False, None, None))
    assert watcher.timed_before_the_start(lambda: "compiled") == "compiled"
    watcher.optimiser_built()
    for _ in range(2):
        watcher.timed_before_the_start(lambda: None)
        watcher.before_step(optimiser)
        watcher.after_step(optimiser)
    watcher.ending()
    assert [call.args[0].seconds for call in pipe.send.call_args_list[1:]] == [3, 0]


def test_only_the_tested_command_has_the_launcher_with_the_options():
    options = {"chunk_loss": False, "stages": True, "keep_inputs": True, "max_variants": 3}
    settings = Settings(options=options, amp=True)
    eager, stock, tested = (commands.command(JOB, role, settings, 9, Path("out")) for role in commands.ROLES)
    given, program = launcher.parse(tested[tested.index("lazybwd") + 1 :])
    assert given["enable"] == {"backend": "lazybwd", **options}
    assert program == stock[stock.index("-m") :]
    assert {"--lora", "--bf16", "--compile"} <= set(stock)
    assert eager == [word for word in stock if word != "--compile"]
    assert not any(commands.compile_overrides(role, settings) for role in commands.ROLES)
    assert commands.compile_overrides("stock", Settings(backend="lazybwd_eager")) == {"backend": "aot_eager"}


def test_jobs_run_only_when_asked_for():
    def chosen(*arguments):
        parser = command.make_parser()
        flags = parser.parse_args(arguments)
        return command.without_refused_jobs(command.select(flags), flags, parser)

    assert not set(chosen()) & set(catalog.JOBS)
    assert chosen("--suite", "trainers") == list(catalog.JOBS)
    assert set(chosen("-k", "lora")) - set(chosen("-k", "lora", "--accuracy")) == {"trainer_lora"}


@pytest.mark.parametrize(
    "flags", ["--accuracy", "--bfloat16", "--batch-size=2", "--option=max_autotune=True", "--option=max_variants=0"]
)
def test_a_flag_that_a_job_cannot_take_is_refused_by_name(flags, capsys):
    with pytest.raises(SystemExit):
        command.main(["--only", "trainer_lora", flags])
    assert flags.removeprefix("--option=").split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_jobs_get_their_own_table_beside_an_older_csv(tmp_path, capsys):
    rows = usual_rows()
    rows["stock"].break_even_eager = math.inf
    write_csv(rows.values(), tmp_path / "jobs.csv")
    (tmp_path / "old.csv").write_text("dev,name,contender,backend\ncpu,older,tested,lazybwd\n")
    files = [str(tmp_path / name) for name in ("jobs.csv", "old.csv")]
    assert report.main([*files, "--output", str(tmp_path / "all.csv")]) == 0
    jobs, _, others, _ = capsys.readouterr().out.split("\n\n")
    assert "- / never" in jobs and "32 / 31" in jobs and "1.20 (1.10-1.60), 6.0 s" in jobs and "100 tokens/s" in jobs
    assert "older" in others and "older" not in jobs and "job" not in others
    assert read_csv(tmp_path / "all.csv")[1].break_even_eager == math.inf
    assert (tmp_path / "all.png").exists() and (tmp_path / "all-jobs.png").exists()


def test_switching_dropout_off_finds_modules_and_plain_rates_and_nothing_else(monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, dropout=0.5)
    monkeypatch.setattr("gc.get_objects", lambda: [*layer.modules(), 0.5])
    x = torch.randn(3, 2, 8)
    assert len(dropout.rates()) == 4 and not torch.equal(layer(x), layer(x))
    dropout.switch_off()
    assert dropout.rates() == [] and torch.equal(layer(x), layer(x)) and layer.norm1.eps > 0
