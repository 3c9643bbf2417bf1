"""On a PyTorch whose private APIs have moved, stock runs."""

import subprocess
import sys

import pytest
import torch
from support import assert_same, check, leaf
from torch._functorch._aot_autograd import graph_capture
from torch.utils.checkpoint import checkpoint

import lazybwd
from lazybwd import backend
from lazybwd._torch.aot import capture, joint, traced
from lazybwd._torch.dynamo import stock
from lazybwd._torch.eager import engine
from lazybwd.frontend.selfcheck import SelfCheck


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(backend, "self_check", SelfCheck())
    with torch._functorch.config.patch(enable_autograd_cache=False):  # A stored plan needs no joint graph.
        yield


def two_regions(compile):
    x, w = leaf(3, 4), leaf(3, 4)
    y = compile(lambda x: x.cos())(compile(lambda x, w: (x.exp() * w).sin())(x, w))
    return torch.autograd.grad(y, (x, w), torch.randn(4, 3).t())


def test_an_untested_version_that_passes_is_used_and_leaves_no_trace(debug, monkeypatch):
    monkeypatch.setattr(stock, "TESTED", ("0.0",))
    check(two_regions, debug)
    assert (lazybwd.stats()["regions"], lazybwd.stats()["variants"]) == (2, 2)


def test_the_check_does_not_mind_the_state_that_the_first_compile_runs_in(debug, monkeypatch):
    monkeypatch.setattr(stock, "TESTED", ("0.0",))

    def program(compile):
        x = leaf(3)
        with torch.autocast("cpu"), torch.device("meta"):
            y = checkpoint(compile(lambda x: x.sin()), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)

    check(program, debug)


def move_the_wrapper(monkeypatch):
    monkeypatch.setattr(capture, "RuntimeWrapper", type("NoLongerCalled", (), {"post_compile": None}))


def move_the_joint(monkeypatch):
    monkeypatch.setattr(joint, "graph_capture", type("Elsewhere", (), {"create_joint": graph_capture.create_joint}))


def change_an_answer(monkeypatch):
    monkeypatch.setattr(engine, "graph_is_retained", lambda: False)


def reorder_saved_tensors(monkeypatch):
    """Nothing raises, and every gradient would be wrong."""
    runner = traced.runner

    def reversing(function):
        def run(ctx, inputs):
            outputs, scalars, saved = runner(function)(ctx, inputs)
            return outputs, scalars, saved[::-1]

        return run

    monkeypatch.setattr(stock, "TESTED", ("0.0",))
    monkeypatch.setattr(traced, "runner", reversing)


@pytest.mark.parametrize("move", [move_the_wrapper, move_the_joint, change_an_answer, reorder_saved_tensors])
def test_a_moved_seam_warns_once_and_stock_runs(both, monkeypatch, move):
    move(monkeypatch)
    with pytest.warns(lazybwd.FallbackWarning, match="lazybwd supports torch") as warned:
        check(two_regions, both, reaches_backward=False)
    assert sum(issubclass(warning.category, lazybwd.FallbackWarning) for warning in warned) == 1
    assert [lazybwd.stats()[name] for name in ("regions", "variants", "fallbacks")] == [2, 0, 2]


def test_a_private_name_that_is_gone_does_not_break_the_import():
    program = """
import torch, torch._dynamo
del torch._C._will_engine_execute_node
import lazybwd
x = torch.ones(3, requires_grad=True)
lazybwd.compile(lambda x: x * 2, backend="lazybwd_eager")(x).sum().backward()
print(x.grad.tolist(), lazybwd.stats()["fallbacks"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[2.0, 2.0, 2.0] 1\n", done.stderr
    assert "2.11.0, 2.14.1, 2.16.0" in done.stderr


def test_a_region_that_needs_stocks_backward_gets_it_with_a_warning(debug):
    x = leaf(3)
    with (
        torch._functorch.config.patch(functionalize_rng_ops=True),
        pytest.MonkeyPatch.context() as patch,
        pytest.warns(lazybwd.FallbackWarning, match="functionalize_rng_ops"),
    ):
        # That option reads CUDA's generator.
        patch.setattr(capture, "compile_stock", lambda module, *_: module.forward)
        y = debug(lambda x: x.sin())(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], x.detach().cos())
