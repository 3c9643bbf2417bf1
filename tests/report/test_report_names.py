"""The report calls outputs, parameters and models what the user calls them."""

import collections
import dataclasses
import functools
import inspect
import runpy
from typing import Any
from unittest import mock

import pytest
import torch
from support import Heads, leaf, mlp, variants
from support.ways_in import DEBUG
from torch import nn

import lazybwd

Pair = collections.namedtuple("Pair", ["loss", "extra"])


@dataclasses.dataclass
class Result:
    loss: Any
    extra: Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    loss: Any
    extra: Any


def names():
    (variant,) = variants()
    return [each.partition(":")[0] for each in variant["tangents"]], variant["unused_outputs"]


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, Pair, Result, Frozen])
def test_a_key_or_a_field_names_an_output(debug, kind):
    found = debug(lambda x: kind(loss=x.sum(), extra=[None, x.sin(), {"last": x.cos()}]))(leaf(3))
    (found["loss"] if isinstance(found, dict) else found.loss).backward()
    assert names() == (["loss"], ["extra[1]", "extra[2].last"])


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@pytest.mark.parametrize("wrap", [passing_on, lambda function: function], ids=["wrapped", "bare"])
def test_a_returned_variable_names_an_output_and_a_position_does_otherwise(debug, wrap):
    layers = mlp(3, 1)

    def model(x):
        features = layers(x)
        states = [x.sin(), x.cos()]
        return features, None, states, x.tan()

    debug(wrap(model))(leaf(3))[0].sum().backward()
    assert names() == (["features"], ["states[0]", "states[1]", "output 3"])


def test_the_statement_that_returned_gives_the_names(debug):
    def model(x, swap):
        first, second = x.sin(), x.cos()
        if swap:
            return second, first
        return first, second

    debug(model)(leaf(3), True)[0].sum().backward()
    assert names() == (["second"], ["first"])


def test_a_live_variable_names_an_output_at_a_graph_break(debug):
    def model(x):
        kept, spare = x.sin(), x.cos()
        torch._dynamo.graph_break()
        return kept, spare

    debug(model, fullgraph=False)(leaf(3))[0].sum().backward()
    assert names() == (["kept"], ["spare"])


def test_a_failure_to_find_names_is_told_and_stops_no_compile(debug):
    failing = mock.patch("lazybwd.report.naming._output_names", side_effect=KeyError("moved"))
    with failing, pytest.warns(lazybwd.FallbackWarning, match="have no names"):
        debug(lambda x: {"loss": x.sum()})(leaf(3))["loss"].backward()
    assert names() == (["output 0"], [])


def test_a_hooked_output_has_its_name(debug):
    def model(x):
        features = x.sin()
        return {"features": features, "score": features.square().sum()}

    found = debug(model)(leaf(3))
    found["features"].retain_grad()
    found["score"].backward()
    assert "Watched: features" in lazybwd.explain().details()


@pytest.mark.parametrize(("rows", "row"), [(256, "and read in 0"), (16, "too small for that to pay")])
def test_unread_logits_have_their_name(debug, rows, row):
    body, head = mlp(128, 1), nn.Linear(128, 2048)

    def model(x):
        hidden = body(x)
        return {"loss": hidden.square().mean(), "logits": head(hidden)}

    fn = debug(model, dynamic=True)
    for size in (512, rows):
        fn(torch.randn(size, 128))["loss"].backward()
    report = lazybwd.explain()
    assert f"{row}: logits" in report.details()
    assert len(report.regions) == 1
    assert not any(f"output {index}" in report.details() for index in range(3))


@pytest.mark.parametrize("unused_gradients", ["none", "zeros"])
def test_a_parameter_that_was_given_zeros_is_not_said_to_have_no_gradient(debug, unused_gradients):
    model = Heads()
    debug(model, options={"unused_gradients": unused_gradients})(torch.randn(2, 32))[1].sum().backward()
    unused, (variant,) = ["main.weight", "main.bias"], variants()
    has_zeros = model.main.weight.grad is not None
    assert has_zeros == (unused_gradients == "zeros")
    assert (variant["no_gradient"], variant["zero_gradient"]) == (([], unused) if has_zeros else (unused, []))
    assert ("No gradient" in lazybwd.explain().details()) != has_zeros


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.body(x)
        logits = self.head(x)
        return hidden, logits


def assert_is_the_tagger(weight):
    (region,) = lazybwd.explain().regions
    line = inspect.getsourcelines(Tagger.forward)[1] + 1
    assert (region["name"], region["source"]) == ("Tagger.forward", f"{__file__}:{line}")
    assert names() == (["hidden"], ["logits"])
    assert variants()[0]["no_gradient"][0] == weight


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_a_model_is_found_behind_accelerates_wrapper(accelerator):
    torch.compile(accelerator.prepare(Tagger()), backend=DEBUG)(torch.randn(2, 4))[0].sum().backward()
    assert_is_the_tagger("head.weight")


def test_pytorchs_own_modules_are_located_at_their_caller_behind_accelerates_wrapper(accelerator):
    torch.compile(accelerator.prepare(mlp(4, 1)), backend=DEBUG)(torch.randn(2, 4))
    (region,) = lazybwd.explain().regions
    assert (region["name"], region["source"].rpartition(":")[0]) == ("Sequential.forward", __file__)


def test_a_model_is_found_behind_pefts_wrapper():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(Tagger(), peft.LoraConfig(r=2, target_modules=["body", "head"]))
    torch.compile(model, backend=DEBUG)(torch.randn(2, 4))[0].sum().backward()
    assert_is_the_tagger("base_model.model.head.lora_A.default.weight")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_a_model_is_found_behind_lightnings_wrapper(monkeypatch):
    monkeypatch.setattr(torch, "compile", torch.compile)  # Importing Lightning wraps it.
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision="bf16-mixed")
    runpy.run_module("lightning.fabric.wrappers")  # Another test may have imported it, and undone that.
    model = fabric.setup(torch.compile(Tagger(), backend=DEBUG))
    fabric.backward(model(torch.randn(2, 4))[0].sum())
    assert_is_the_tagger("head.weight")
