"""The printed report: how much of the step its verdict covers, its length, its advice, and the time that it gives."""

import importlib
import runpy
import textwrap
import time

import pytest
import torch
import torch.nn.functional as F
from support import leaf, mlp
from support.encoders import Encoder, padded, step
from support.profiling import products
from support.ways_in import DEBUG
from torch import nn

import lazybwd
from lazybwd.compiler import variant


def first_line():
    return str(lazybwd.explain()).partition("\n")[0]


class Head(nn.Linear):
    def __init__(self):
        super().__init__(64, 4096)

    def forward(self, x, labels):
        logits = super().forward(x)
        return F.cross_entropy(logits, labels), logits


def batch():
    return torch.randn(1024, 64), torch.arange(1024).masked_fill(torch.arange(1024) < 768, -100)


def test_the_verdict_on_a_whole_model_agrees_with_the_profiler(debug):
    body, head, (x, labels) = mlp(64, 8), Head(), batch()

    def model():
        return head(body(x), labels)

    def flops(forward):
        return 2 * products(lambda: forward()[0].backward())

    flops(fn := debug(model))
    stock, ours, found = flops(model), flops(fn), lazybwd.explain().step
    assert found["flops"] == stock and found["flops_spared"] == pytest.approx(stock - ours, rel=0.01)
    assert first_line().startswith("lazybwd helped: a step takes") and "in its compiled code" in first_line()
    assert lazybwd.explain().advice is None


def test_the_verdict_on_a_head_that_was_compiled_alone_says_that_it_is_a_part(debug):
    x, labels = batch()
    debug(Head())(mlp(64, 8)(x), labels)[0].backward()
    assert first_line().startswith("lazybwd helped in only a part of the step")
    assert lazybwd.explain().advice == "Compile the whole model. 8 layers ran in eager before Head.forward."


def test_blocks_that_are_compiled_one_by_one_are_no_eager_layers(debug):
    x, labels = batch()
    debug(Head())(debug(mlp(64, 2))(x).sin(), labels)[0].backward()
    assert first_line().startswith("lazybwd helped: a step takes")


@torch.library.custom_op("test_summary::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


product.register_fake(lambda a, b: a @ b)


def test_the_verdict_names_the_work_that_it_cannot_count(debug):
    def model(x, weight):
        return product(x, weight).sum() + (x[x[:, 0] > 0] @ weight).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        debug(model)(torch.randn(8, 4), torch.randn(4, 4))
    assert "the operator test_summary.product.default; matmuls whose sizes depend on data" in str(lazybwd.explain())


def test_a_report_with_many_regions_and_causes_fits_one_screen(tmp_path):
    source = "def part_{0}(x):\n    x = x.sin()\n    torch._dynamo.graph_break()\n    return x.cos()\n"
    for number in range(12):
        (path := tmp_path / f"part_{number}.py").write_text(source.format(number))
        scope = runpy.run_path(str(path), {"torch": torch})
        torch.compile(scope[f"part_{number}"], backend=DEBUG)(leaf(3)).sum().backward()
    report = lazybwd.explain()
    assert sum(len(textwrap.wrap(line, 80)) or 1 for line in str(report).replace(str(tmp_path), "").splitlines()) <= 24
    assert "And 10 more." in str(report) and len(report.not_compiled) == 12
    assert all(f"part_{number}.py:3" in report.details() for number in range(12))


LIBRARY = """
import torch
def branches(x):
    return x.sin() if x.sum() > 0 else x.cos()
def loops(x):
    for _ in range(2):
        x = branches(x * 2)
    return x
def scaled(x, name):
    return x * len(name)
"""


@pytest.mark.parametrize("folder", ["site-packages", "project"])
@pytest.mark.parametrize("function", ["branches", "loops", "scaled"])
def test_only_the_users_own_code_gets_advice(tmp_path, monkeypatch, folder, function):
    name = f"{folder[:4]}_{function}"
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / folder)
    fn = torch.compile(getattr(importlib.import_module(name), function), backend=DEBUG)
    for extra in [("a" * length,) for length in range(4)] if function == "scaled" else [()]:
        fn(leaf(3), *extra).sum().backward()
    report = lazybwd.explain()
    (cause,) = report.not_compiled
    assert cause["is_yours"] == bool(report.advice) == (folder == "project")
    assert (f"part of {name}, so there is nothing for you to change" in cause["advice"]) == (folder != "project")


@pytest.mark.usefixtures("few_rows")
def test_the_advice_to_skip_padding_gives_the_share_that_it_then_spares(debug):
    model, batch = Encoder(loss=None, depth=2, width=128), padded()
    step(debug(model), *batch)
    report = lazybwd.explain()
    torch.compiler.reset()
    step(debug(model, options={"skip_padding": True}), *batch)
    more = (lazybwd.explain().step["flops_spared"] - report.step["flops_spared"]) / report.step["flops"]
    assert "set skip_padding=True" in report.advice and lazybwd.explain().advice is None
    assert int(report.advice.split("about ")[1].partition("%")[0]) == pytest.approx(100 * more, abs=3)


def test_an_option_that_is_off_is_the_advice(debug):
    debug(Head(), options={"chunk_loss": False})(*batch())[0].backward()
    assert lazybwd.explain().advice.startswith("Leave chunk_loss on")


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda logits: logits.register_hook(torch.neg), "a hook"),
        (lambda logits: logits.sort(), f"sort at {__file__}"),
    ],
)
def test_what_keeps_the_logits_whole_is_the_reason_and_the_advice(debug, use, reason):
    fn = debug(Head())
    for _ in range(6):
        loss, logits = fn(*batch())
        use(logits)
        loss.backward()
    report = lazybwd.explain()
    (told,) = report.regions[0]["not_deferred"]
    assert told.startswith(reason) and told in report.advice


def test_an_argmax_beside_a_loss_on_the_hidden_states_is_the_reason(debug):
    body, head, x = mlp(64, 1), nn.Linear(64, 4096), torch.randn(1024, 64)
    fn = debug(lambda: ((hidden := body(x)).sum(), head(hidden)))
    for _ in range(6):
        loss, logits = fn()
        logits.argmax(-1)
        loss.backward()
    assert list(lazybwd.explain().regions[0]["not_deferred"]) == ["a metric takes every row of them, and no loss does"]


def test_the_compile_time_has_dynamos_trace_and_later_compiles_once_each(debug, monkeypatch):
    """The clock moves only where this test moves it."""
    now, rewritten = [0.0], variant._rewritten
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    @torch.compiler.assume_constant_result
    def takes(seconds):
        now[0] += seconds
        return 1

    monkeypatch.setattr(variant, "_rewritten", lambda *args: takes(3) and rewritten(*args))
    first, second = debug(lambda x: x.sin() * takes(20)), debug(lambda x: x.cos() * takes(100))
    for _ in range(2):
        first(leaf(3)).sum().backward()
        second(torch.ones(3))
        takes(1000)
    assert [lazybwd.explain(each).compile_seconds for each in (first, second, None)] == [23, 100, 123]
    assert "You waited 123.0 s" in str(lazybwd.explain())
