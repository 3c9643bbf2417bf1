"""Steps that accumulate over micro-batches, or step optimisers in hooks. No test here judges a real time."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from runner_workloads import accumulating, stepping_in_hooks, two_heads
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from models import accuracy, compiler, meters, performance, suites
from models.contenders import EAGER, TESTED, Contender
from models.rows import Row
from models.settings import Settings
from models.training import train

DEBUG = Settings("lazybwd_eager")


def plain_loss(task, model, batch):
    return task.loss(task.read(model(*batch.args)), batch)


def verdict(task):
    (row,) = accuracy.check(task, DEBUG, Row("cpu", ""))
    return row


def test_a_step_adds_up_the_gradients_of_its_micro_batches_and_then_drops_them():
    task = accumulating(DEBUG)
    runner = Contender(EAGER, task, DEBUG)
    stepped_with = {}
    with register_optimizer_step_pre_hook(lambda *_: stepped_with.update(runner.gradients())):
        run = train(runner, 1, partial(torch.optim.SGD, lr=0))
    loss = sum(plain_loss(task, task.model, batch) for batch in task.batches) / 4
    loss.backward()
    torch.testing.assert_close(stepped_with, {name: p.grad for name, p in task.model.named_parameters()})
    assert run.losses == [pytest.approx(loss.item())]
    assert all(gradient is None for gradient in runner.gradients().values())


def test_times_and_calls_are_those_of_all_the_micro_batches(monkeypatch):
    task, clock = accumulating(DEBUG), SimpleNamespace(now=0.0)
    runner, half = (Contender(EAGER, each, DEBUG) for each in (task, replace(task, micro_batches=2)))
    runner.step()
    assert 1.25 < meters.python_calls(runner) / meters.python_calls(half) < 2

    def spend(seconds, *_):
        clock.now += seconds

    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    runner.task.model.register_forward_hook(partial(spend, 1))
    runner.task.model.main.weight.register_hook(partial(spend, 2))
    assert meters.time_steps(runner, 2) == meters.Times(step=12, backward=8)


def test_the_peak_includes_earlier_gradients_and_what_is_held_does_not():
    layers, size = 4, 128 * 128 * 4
    task = replace(accumulating(DEBUG), model=nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(layers))))
    batches = [replace(batch, args=(torch.randn(1, 128),), target=torch.randn(128)) for batch in task.batches]
    task = replace(task, batches=batches)
    kinds = (replace(task, micro_batches=1), task, replace(task, optimizer_in_hooks=torch.optim.SGD))
    steps = [meters.memory(Contender(EAGER, kind, DEBUG)) for kind in kinds]
    assert [step.peak // size for step in steps] == [layers, layers + 1, 1]
    assert all(0 < step.held < size for step in steps)


@pytest.mark.parametrize("moment", ["the first step", "the evaluation", None])
def test_the_runs_peak_has_the_first_step_and_the_evaluation_and_the_steady_peak_has_neither(moment, monkeypatch):
    spike = 2**24

    def with_spike(runner):
        def forward(x):
            now = "the evaluation" if not torch.is_grad_enabled() else "later" if runner.steps else "the first step"
            torch.empty(spike * (now == moment), dtype=torch.uint8)
            return runner.task.model(x)

        return forward

    monkeypatch.setattr(Contender, "_compile", with_spike)
    monkeypatch.setattr(meters, "SHORTEST_SAMPLE", 1e-9)
    settings = replace(DEBUG, compile_rounds=0, repeat=1, warmup=2)
    task = replace(two_heads(settings), by_hand=False)
    rows = performance.measure(task, settings, *performance.warmed_up(task, settings, Row("cpu", "")))
    assert len(rows) == 3
    for row in rows:
        assert 0 < row.dynamo_peak_mem < spike / performance.GB
        assert row.run_peak_mem == pytest.approx(spike / performance.GB if moment else row.dynamo_peak_mem, rel=0.01)


def test_the_runs_peak_leaves_out_the_state_of_optimisers_in_hooks():
    def run_peak(momentum):
        task = replace(stepping_in_hooks(DEBUG), optimizer_in_hooks=partial(torch.optim.SGD, momentum=momentum))
        runner = Contender(EAGER, task, DEBUG)
        return meters.with_run_peak(runner, lambda: meters.time_steps(runner, 2))[1]

    assert run_peak(momentum=0.9) == run_peak(momentum=0) > 0


def test_the_warm_up_counts_forwards_and_leaves_nothing_to_compile():
    task = accumulating(DEBUG)
    assert [performance.warmup_steps(each, DEBUG) for each in (two_heads(DEBUG), task)] == [12, 4]
    runner, cold = Contender(TESTED, task, DEBUG), compiler.counts()
    meters.time_steps(runner, performance.warmup_steps(task, DEBUG))
    assert compiler.counts_since(cold)["plans"] == 2
    warm = compiler.counts()
    meters.time_steps(runner, 10)
    assert not any(compiler.counts_since(warm)[name] for name in performance.COMPILES)


def test_hooks_train_the_contenders_own_model_as_an_optimiser_after_the_backward_would():
    task = stepping_in_hooks(DEBUG)
    runner, model = Contender(TESTED, task, DEBUG), copy.deepcopy(task.model)
    untouched, optimizer = copy.deepcopy(task.model.state_dict()), task.optimizer_in_hooks(model.parameters())
    for _ in range(2):
        runner.backward(runner.forward())
        assert all(gradient is None for gradient in runner.gradients().values())
        runner.finish()
        plain_loss(task, model, task.batches[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(runner.task.model.state_dict(), model.state_dict())
    torch.testing.assert_close(task.model.state_dict(), untouched, rtol=0, atol=0)


@pytest.mark.parametrize("build", [accumulating, stepping_in_hooks])
def test_both_kinds_of_step_pass_the_accuracy_check(build):
    row = verdict(build(DEBUG))
    assert (row.accuracy, row.fallbacks) == ("pass", 0), row.reason
    assert row.variants > 0


def overwrite_gradients(runner, loss):
    runner.task.model.zero_grad()
    loss.backward()


def scale_gradients(runner, loss):
    (1.01 * loss).backward()


def call_hooks_twice(runner, loss):
    bias = runner.task.model.main.bias
    loss.backward()
    (0 * bias.sum()).backward()


@pytest.mark.parametrize(
    ("build", "fault", "reason"),
    [
        (accumulating, overwrite_gradients, "is off by"),
        (stepping_in_hooks, scale_gradients, "in call 1 of its hook is off by"),
        (stepping_in_hooks, call_hooks_twice, "main.bias in call 2 of its hook is zeros, where eager has None"),
    ],
)
def test_a_faulty_backward_fails_the_accuracy_check(build, fault, reason, monkeypatch):
    monkeypatch.setattr(Contender, "_compile", lambda self: self.task.model)
    monkeypatch.setattr(
        Contender, "backward", lambda self, loss: fault(self, loss) if self.role == TESTED else loss.backward()
    )
    row = verdict(build(DEBUG))
    assert row.accuracy == "fail_accuracy"
    assert row.reason.startswith("step 1: the gradient of") and reason in row.reason


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batches": 3}, "do not make steps"),
        ({"micro_batches": 0}, "do not make"),
        ({"higher_order": True}, "whole"),
    ],
)
def test_a_step_that_cannot_be_run_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(accumulating(DEBUG), **change)


@pytest.mark.parametrize(("name", "micro_batches"), [("llama_accumulation", 4), ("llama_optimizer_in_hooks", 1)])
def test_the_llamas_have_their_stated_sizes(name, micro_batches):
    with torch.device("meta"):
        task = suites.find(name).build(DEBUG)
    matrices = sum(parameter.numel() for parameter in task.model.parameters() if parameter.dim() == 2)
    assert matrices == 3 * (4 + 3 * 4) * 768**2 + 2 * 2048 * 768
    assert [batch.kwargs["labels"].shape for batch in task.batches] == [(1, 128)] * micro_batches
    assert (task.micro_batches, bool(task.optimizer_in_hooks)) == (micro_batches, micro_batches == 1)
