"""Tangents that are vmapped, or tensor subclasses."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, backwards_served, check, counts, leaf
from support.cases import on_both
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import lazybwd


def heads(x, w):
    return (x @ w).softmax(-1), x.sin()


@on_both("dynamic", [False, True], inductor=[True])
def test_batched_tangents_get_a_plan_and_stop_replaying(both, dynamic):
    def program(compile):
        fn, x, w = compile(heads, dynamic=dynamic), leaf(3, 4), leaf(4, 5)
        return [torch.autograd.grad(fn(x, w)[0], (x, w), torch.randn(6, 3, 5), is_grads_batched=True) for _ in range(3)]

    check(program, both)
    assert lazybwd.stats()["replays"] == 1


def test_vmap_over_autograd_grad_with_one_tangent_that_is_not_mapped(debug):
    def program(compile):
        x, w, fixed = leaf(3, 4), leaf(4, 5), torch.randn(3, 4)
        outputs = compile(heads)(x, w)
        rows = torch.randn(3, 6, 5)
        return torch.vmap(lambda row: torch.autograd.grad(outputs, (x, w), (row, fixed)), in_dims=1)(rows)

    check(program, debug)


@pytest.mark.limit("Tangents that cannot be traced")
def test_nested_vmaps_replay_uncompiled(debug):
    def program(compile):
        x = leaf(4)
        y = compile(lambda x: x.sin())(x)
        return torch.vmap(torch.vmap(lambda row: torch.autograd.grad(y, x, row)))(torch.randn(2, 3, 4))

    with pytest.warns(lazybwd.FallbackWarning, match="cannot trace"):
        check(program, debug)
    assert counts("variants", "replays") == [0, 1]


@pytest.mark.limit("Tangents that cannot be traced")
def test_inductors_random_numbers_are_never_replayed_uncompiled(inductor):
    x = leaf(4)
    y = inductor(lambda x: F.dropout(x.sin()))(x)
    with pytest.raises(RuntimeError, match="fallback_random"):
        torch.vmap(torch.vmap(lambda row: torch.autograd.grad(y, x, row)))(torch.randn(2, 3, 4))


class Tagged(torch.Tensor):
    pass


def test_a_plain_python_subclass(debug):
    def program(compile):
        x = leaf(3, 4)
        (gradient,) = torch.autograd.grad(compile(lambda x: x.exp())(x), x, torch.randn(4, 3).t().as_subclass(Tagged))
        return gradient.as_subclass(torch.Tensor)

    check(program, debug)
    assert lazybwd.stats()["replays"] == 0


class Opaque(torch.Tensor):
    """A wrapper without `__tensor_flatten__`."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda tensor: tensor.inner, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, cls, result)


@pytest.mark.limit("Tangents that cannot be traced")
def test_a_subclass_that_cannot_be_traced_replays_uncompiled(debug):
    def program(compile):
        x = leaf(3)
        return torch.autograd.grad(compile(lambda x: x.sin())(x), x, Opaque(torch.randn(3)))[0].inner

    with pytest.warns(lazybwd.FallbackWarning, match="cannot trace"):
        check(program, debug)
    assert counts("variants", "replays") == [0, 1]


def pair(*size):
    return TwoTensor(torch.randn(size), torch.randn(size))


SIDES = {"both": (pair, pair), "inputs": (pair, torch.randn), "tangents": (torch.randn, pair)}


def parts(gradients):
    return [(type(g), g.a, g.b) if isinstance(g, TwoTensor) else g for g in gradients]


@pytest.mark.filterwarnings("ignore:TwoTensor does not implement")
@on_both("side", SIDES, inductor=["both"])
def test_a_wrapper_subclass_on_either_side_with_an_unused_output(both, side):
    inputs, tangents = SIDES[side]

    def program(compile):
        x, w = inputs(3, 4).requires_grad_(), inputs(3, 4).requires_grad_()
        fn = compile(lambda x, w: (x.sin(), x * w))
        return [
            parts(torch.autograd.grad(fn(x, w)[0], (x, w), tangents(4, 3).t(), allow_unused=True)) for _ in range(3)
        ]

    check(program, both)
    assert lazybwd.stats()["replays"] == (inputs is not tangents)


def test_create_graph_through_a_wrapper_subclass(debug):
    def program(compile):
        x = pair(3).requires_grad_()
        (first,) = torch.autograd.grad(compile(lambda x: x.sin())(x), x, pair(3), create_graph=True)
        return parts(torch.autograd.grad(first, x, pair(3)))

    check(program, debug)


@on_both("used", [0, 1, 2], inductor=[0])
def test_jagged_nested_tensors(both, used):
    def program(compile):
        fn, w, results = compile(lambda x, w: (F.linear(x, w).sin(), x.cos(), x.values().exp())), leaf(5, 4), []
        for offsets in ([0, 2, 7], [0, 3, 4, 9]):
            values = leaf(offsets[-1], 4)
            y = fn(torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets)), w)[used]
            loss = (y.values() if y.is_nested else y).t().sum(0).square().sum()
            results += torch.autograd.grad(loss, (values, w), allow_unused=True)
        return results

    check(program, both, 1e-4)


def test_torch_func_inside_a_region(debug):
    def program(compile):
        x, w = torch.randn(5, 3), leaf(3)
        per_row = compile(lambda x, w: torch.vmap(torch.func.grad(lambda row: (row @ w).sin()))(x))(x, w)
        return per_row, torch.autograd.grad(per_row.sum(), w)

    check(program, debug)


def outcome(run):
    try:
        return run()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap, torch.func.jacrev])
def test_torch_func_around_a_region_does_what_it_does_around_stock(transform):
    x = torch.randn(3)

    def run(backend):
        torch.compiler.reset()
        return outcome(lambda: transform(torch.compile(lambda x: x.sin().sum(), backend=backend))(x))

    assert_same(run("lazybwd_eager"), run("aot_eager"))


@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.limit("Compiled autograd")
def test_compiled_autograd(debug, from_the_start):
    def compiled_autograd():
        return torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))

    fn, x, w = debug(heads), leaf(3, 4), leaf(4, 5)
    want = torch.autograd.grad(heads(x, w)[0].t()[0].sum(), (x, w))
    for _ in range(3):
        x.grad = w.grad = None
        with torch._dynamo.config.patch(compiled_autograd=from_the_start):
            y = fn(x, w)[0]
        with compiled_autograd():
            y.t()[0].sum().backward()
        assert_same((x.grad, w.grad), want)
    assert bool(lazybwd.explain().regions[0]["left_to_stock"]) == from_the_start
    assert backwards_served() == (0 if from_the_start else 3)


@pytest.mark.parametrize("changed", ["small", "large"])
def test_a_plan_for_vmapped_tangents_never_replays_a_silently_changed_weight_for_another_backward(debug, changed):
    def program(compile):
        x, weight, gain, bias = leaf(8, 96), leaf(96, 96), leaf(96), leaf(96)
        fn = compile(lambda: (torch.layer_norm(x, (96,), gain, bias) @ weight / 10).tanh())
        for _ in range(10):
            torch.autograd.grad(fn().sum(1), weight, torch.eye(8), is_grads_batched=True)
        output = fn()
        (bias if changed == "small" else weight).data.add_(0.1)
        return torch.autograd.grad(output.sum(), bias)

    if changed == "small":
        check(program, debug, 1e-4)
    else:
        with pytest.raises(RuntimeError, match=r"weight.* has changed since"):
            program(debug)
