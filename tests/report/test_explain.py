"""What users can see: stats, the report, logs and stances."""

import functools
import inspect
import json
import logging
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import SETTLING_STEPS, Heads, leaf, settle
from support.views import transposed
from torch._inductor.codecache import FxGraphCachePickler

import lazybwd


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Decorated(Heads):
    @decorated
    def forward(self, x):
        return super().forward(x * 2)


def test_the_report_names_the_region_and_what_was_avoided(debug):
    model, x = Decorated(), torch.randn(256, 32)
    fn = debug(model)
    settle(lambda: fn(x))
    assert lazybwd.explain(fn).helped
    assert str(lazybwd.explain(fn)).startswith("lazybwd helped: a step takes about")
    fn(x)[1].backward(transposed(256, 32))
    report = lazybwd.explain(fn)
    (region,) = json.loads(json.dumps(report.regions))
    line = inspect.getsourcelines(Decorated.forward)[1] + 2
    assert (region["name"], region["source"]) == ("Decorated.forward", f"{__file__}:{line}")
    assert region["bytes_not_saved"] > 0
    assert region["compile_seconds"] > 0
    for words in [
        "Estimated from the compiled graphs, one steady step",
        "did not copy 32.0 KiB",
        "Tangents: output 1: transposed",
        "Unused: output 1",
        "No gradient: side.0.weight; side.0.bias",
        "Plan 2, for 1 of 2 outputs",
        "0 replays",
    ]:
        assert words in report.details()


def test_the_report_says_when_nothing_was_compiled_run_or_gained(debug):
    assert "compiled nothing" in str(lazybwd.explain())
    y = debug(lambda x: x.sin())(leaf(3))
    assert "has run no backward" in str(lazybwd.explain())
    y.backward(torch.ones(3))
    assert "expect stock's speed" in str(lazybwd.explain())
    assert not lazybwd.explain().helped


def test_the_report_for_one_object_leaves_out_the_others(debug):
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    function, module, blocks = debug(broken, fullgraph=False), debug(Heads()), torch.nn.Sequential(Decorated())
    blocks[0].compile(backend="lazybwd_eager")
    for compiled in (function, module, blocks):
        compiled(leaf(2, 32))
    names = [[region["name"] for region in lazybwd.explain(each).regions] for each in (function, module, blocks)]
    assert names == [["broken", "broken"], ["Heads.forward"], ["Decorated.forward"]]
    assert "graph break" in lazybwd.explain(function).details()
    assert len(lazybwd.explain().regions) == 4


def test_a_fallback_is_reported_with_its_reason(debug):
    fn, x = debug(lambda x: x.sin()), leaf(3)
    failing = mock.patch("lazybwd.compiler.variant.build", side_effect=RuntimeError("no code"))
    with failing, pytest.warns(lazybwd.FallbackWarning):
        fn(x).sum().backward()
    assert "Fallback, 1 time: a backward runs uncompiled, because it did not compile" in lazybwd.explain().details()


def test_stats_are_plain_data_and_a_reset_clears_them(debug):
    empty = lazybwd.stats()
    debug(lambda x: x.sin())(leaf(3)).sum().backward()
    assert json.loads(json.dumps(lazybwd.stats())) == lazybwd.stats() != empty
    torch.compiler.reset()
    assert lazybwd.stats() == empty


def test_fail_on_recompile_refuses_a_new_variant_or_derivative_and_skips_an_optional_plan(debug):
    model, x = Heads(), leaf(256, 32)
    fn = debug(model)
    fn(x)[0].square().mean().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        settle(lambda: fn(x))
        with pytest.raises(RuntimeError, match=r"(?s)fail_on_recompile.*the used outputs"):
            fn(x)[1].sum().backward()
        with pytest.raises(RuntimeError, match=r"fail_on_recompile.*derivative"):
            torch.autograd.grad(fn(x)[0].sum(), x, create_graph=True)
    assert (lazybwd.stats()["plans"], lazybwd.stats()["variants"]) == (1, 1)
    for _ in range(SETTLING_STEPS):
        fn(x)[0].square().mean().backward()
    assert lazybwd.stats()["plans"] == 2


def test_a_miss_is_logged_with_whole_shapes_and_variants_are_traced(tmp_path):
    program = """
import torch
fn, x = torch.compile(lambda x: {"waves": x.sin()}, backend="lazybwd_eager"), torch.ones(4, 3, requires_grad=True)
fn(x)["waves"].backward(torch.ones(4, 3))
fn(x)["waves"].backward(torch.ones(3, 4).t())
"""
    environment = {**os.environ, "TORCH_LOGS": "recompiles", "TORCH_TRACE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert "of waves: expected size (4, 3) and stride (3, 1), actual size (4, 3) and stride (1, 4)" in done.stderr
    (trace,) = tmp_path.iterdir()
    artifacts = [line for line in trace.read_text().splitlines() if '"name": "lazybwd_variant"' in line]
    assert len(artifacts) == 2
    assert all('"frame_id": 0' in line for line in artifacts)


@pytest.mark.parametrize("level", [logging.WARNING, logging.DEBUG])
def test_a_variants_cache_key_is_described_only_for_a_log(level, inductor, request):
    output = inductor(lambda x: x.sin())(leaf(3))
    log = logging.getLogger("torch._inductor.codecache")
    request.addfinalizer(functools.partial(log.setLevel, log.level))
    log.setLevel(level)
    with mock.patch.object(FxGraphCachePickler, "debug_lines", return_value=[]) as describe:
        output.backward(torch.ones(3))
        assert FxGraphCachePickler.debug_lines is describe
    assert describe.called == (level == logging.DEBUG)


def test_the_report_counts_each_backward_that_stock_refuses(debug):
    fn, x, w = debug(lambda x, w: (x.sin(), w.cos())), leaf(3), leaf(3)

    def refused():
        return lazybwd.explain().regions[0]["beyond_stock"]

    fn(x, w)[0].sum().backward()
    assert refused() == 0
    torch.autograd.grad(fn(x, w)[0].sum(), x, create_graph=True)
    assert refused() == 1
    torch.autograd.grad(fn(x, w)[0], x, torch.ones(2, 3), is_grads_batched=True)
    assert refused() == 2
    for output in fn(x, w):
        output.sum().backward()
    assert refused() == 3
