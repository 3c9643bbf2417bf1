"""A user's function or operator is never taken for the one of PyTorch's whose name it has."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, leaf, reasons
from support.language_models import CLASSES, WIDTH
from torch.fx import Graph

from lazybwd._torch.dynamo import frame, guards
from lazybwd._torch.fx import nodes
from lazybwd._torch.fx.nodes import is_assertion, is_inductor_rng
from lazybwd.graph import operators
from lazybwd.graph.work import work_of
from lazybwd.higher_order import linearity
from lazybwd.logits.analysis import examples
from lazybwd.report.flops import Sizes

aten = torch.ops.aten
ROWS = 40


def as_a_function(name, function):
    def namesake(*args):
        return function(*args)

    namesake.__name__ = namesake.__qualname__ = name
    return torch.compiler.allow_in_graph(namesake)


def as_a_wrapper(name, function):
    """It has the module of PyTorch's function too."""
    original = getattr(F, name, None) or getattr(torch.Tensor, name)
    return torch.compiler.allow_in_graph(functools.wraps(original)(lambda *args: function(*args)))


@functools.cache
def packet(name, arguments="Tensor x"):
    torch.library.define(f"lazybwd_namesakes::{name}", f"({arguments}) -> Tensor")
    return getattr(torch.ops.lazybwd_namesakes, name)


def as_an_operator(name, function):
    found = packet(name, ", ".join(f"Tensor x{index}" for index in range(function.__code__.co_argcount)))
    torch.library.impl(f"lazybwd_namesakes::{name}", "CompositeImplicitAutograd", function)
    return found


def mean_loss(logits, labels):
    return F.cross_entropy(logits, labels)


def in_a_path(function):
    return lambda x, w, y: mean_loss(function(x @ w.t()), y)


HEADS = {
    "linear": (lambda x, w: F.normalize(x) @ w.t(), lambda f: lambda x, w, y: mean_loss(f(x, w), y)),
    "matmul": (lambda x, w: (x @ w).tanh(), lambda f: lambda x, w, y: mean_loss(f(x, w.t()), y)),
    "cross_entropy": (lambda z, y: mean_loss(z * 3, y), lambda f: lambda x, w, y: f(x @ w.t(), y)),
    "contiguous": (lambda z: z.sin(), in_a_path),
    "flatten": (lambda z: z.flip(0), in_a_path),
    "tanh": (lambda z: z.sin(), in_a_path),
    "mul": (lambda z, s: z.sin() * s, lambda f: in_a_path(lambda z: f(z, z.new_tensor(2.0)))),
    "sum": (lambda z: z.square().sum(), lambda f: lambda x, w, y: f(F.cross_entropy(x @ w.t(), y, reduction="none"))),
}


def gradients_of(region):
    def program(compile):
        inputs = leaf(ROWS, WIDTH), leaf(CLASSES, WIDTH)
        loss = compile(region)(*inputs, torch.randint(CLASSES, (ROWS,)))
        return loss, torch.autograd.grad(loss, inputs)

    return program


@pytest.mark.parametrize("make", [as_a_function, as_a_wrapper, as_an_operator])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_calls_the_users_own(debug, small_heads, name, make):
    function, region = HEADS[name]
    check(gradients_of(region(make(name, function))), debug, 1e-4)


def test_logits_that_go_into_a_users_size_are_computed(debug, small_heads):
    size = as_a_function("size", lambda z: z.square().mean())
    check(gradients_of(lambda x, w, y: mean_loss(z := x @ w.t(), y) + size(z)), debug, 1e-4)


def test_atens_own_operators_still_make_a_head(debug, small_heads):
    check(gradients_of(lambda x, w, y: mean_loss(aten.mul.Tensor(aten.linear(x, w), 2), y)), debug, 1e-4)
    assert counts("chunked_forwards") == [1]


@pytest.mark.parametrize("name", ["upstream", "requires_grad_"])
def test_a_name_keeps_no_logits_from_being_lazy(debug, small_heads, name):
    function = as_a_function(name, lambda x: x.sin())
    debug(lambda x, w: (x.sum(), function(x) @ w.t()))(leaf(ROWS, WIDTH), leaf(32 * WIDTH, WIDTH))[0].backward()
    assert counts("deferred_forwards") == [1], reasons("not_deferred")


def calling(target, *sizes):
    graph = Graph()
    inputs = [graph.placeholder(f"x{index}") for index in range(len(sizes) or 1)]
    node = graph.call_function(target, tuple(inputs))
    for each, size in zip([*inputs, node], [*sizes, *sizes[:1]]):
        each.meta["example_value"] = torch.empty(size)
    graph.output((node,))
    return node


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("amax", operators.reduces),
        ("as_strided", operators.reads_storage),
        ("_assert_x", is_assertion),
        ("ones_like", operators.fills_with_nonzero),
        ("inductor_random", is_inductor_rng),
    ],
)
def test_an_operator_is_of_no_sort_for_its_name(name, question):
    assert not question(calling(packet(name).default))


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("with_effects", operators.has_effect),
        ("with_effects", operators.is_stride_sensitive),
        ("set_rng_state", operators.rng_ops),
    ],
)
def test_a_function_is_of_no_sort_for_its_name(name, question):
    assert not question(calling(as_a_function(name, torch.sin)), {})


@pytest.mark.parametrize("name", ["mm", "conv1d", "attention", "grouped_mm"])
def test_no_flops_are_counted_for_a_name(name):
    def flops(node):
        return Sizes().flops_and_bytes(work_of([node], {}, ()))[0]

    assert flops(calling(packet(name), *[(4, 4, 4)] * 3)) == 0
    assert flops(calling(torch.bmm, *[(4, 4, 4)] * 2)) == flops(calling(torch._grouped_mm, *[(4, 4, 4)] * 2)) == 512


def test_a_parameter_that_goes_into_a_users_offset_has_its_strides_relaxed(monkeypatch):
    node, entry = calling(as_a_function("offset_", torch.sin)), {"size": [1, 4], "stride": [4, 1]}
    node.args[0]._dynamo_source = "weight"
    output = type("Output", (), {"input_source_to_sizes_strides": {"weight": entry}})
    monkeypatch.setattr(frame, "current_output", lambda: output)
    assert guards.relax_size_one_strides(node, [torch.nn.Parameter(torch.ones(1, 4))]) == [(0, (4, 1))]


@pytest.mark.parametrize("name", ["norm", "new_scale", "exp"])
def test_a_backward_is_not_judged_by_the_names_in_it(name):
    node = calling(as_a_function(name, torch.neg), (3,))
    assert linearity.is_linear(type("Traced", (), {"backward": node.graph, "num_tangents": 1}))


@pytest.mark.parametrize("target", [operator.mul, torch.mul, torch.Tensor.mul, aten.mul, aten.mul.Scalar])
def test_every_spelling_of_an_operator_has_one_name(target):
    assert nodes.pytorch_name(calling(target)) == "mul"


def test_a_patch_of_pytorch_is_not_pytorchs(monkeypatch):
    for owner, name in ((F, "cross_entropy"), (F, "linear"), (torch.Tensor, "view")):
        monkeypatch.setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *_: None))
        assert not nodes.name_in_pytorch(getattr(owner, name))
    assert not nodes.name_in_pytorch(torch.masked.log_softmax)


def test_a_method_that_a_subclass_replaces_is_not_pytorchs():
    graph = Graph()
    node = graph.call_method("view", (graph.placeholder("x"),))
    assert nodes.pytorch_name(node) == "view"
    node.args[0].meta["example_value"] = torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {"view": print}))
    assert not nodes.pytorch_name(node) and examples.name_of(node) == "view"
