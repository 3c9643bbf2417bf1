"""`torch.func` and forward-mode AD, inside and around a compiled function, keep a custom Function's own rules."""

import pytest
import torch
from support import assert_same, check, eager, leaf
from torch import func
from torch.autograd import forward_ad

import lazybwd


class Reverse(torch.autograd.Function):
    """No rule of it is what its forward implies."""

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, tangent):
        return torch.neg(tangent)


class WithGeneratedVmap(Reverse):
    generate_vmap_rule = True


class WithEveryRule(Reverse):
    @staticmethod
    def jvp(ctx, tangent):
        return 3 * tangent

    @staticmethod
    def vmap(info, dims, x):
        return 5 * x, dims[0]


class WithState(Reverse):
    strength = 1

    @staticmethod
    def backward(ctx, tangent):
        return -WithState.strength * tangent


def slope(function):
    return func.grad(lambda x: function(x).sum())


def dual_slope(function):
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    return run


TRANSFORMS = {
    "grad": (slope, Reverse),
    "grad of grad": (lambda function: slope(slope(lambda x: function(x * 2))), Reverse),
    "jacrev": (func.jacrev, Reverse),
    "vmap of grad": (lambda function: func.vmap(func.grad(function)), WithGeneratedVmap),
    "generated vmap": (func.vmap, WithGeneratedVmap),
    "own vmap": (func.vmap, WithEveryRule),
    "jvp": (lambda function: lambda x: func.jvp(function, (x,), (x,))[1], WithEveryRule),
    "dual": (dual_slope, WithEveryRule),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_inside_a_region_keeps_a_functions_rules(debug, name):
    transform, function = TRANSFORMS[name]

    def program(compile):
        result = compile(transform(lambda x: function.apply(x).sin()))(x := leaf(3))
        return result, torch.autograd.grad(result.sum(), x)

    check(program, debug)


@pytest.mark.limit("A stateful Function inside a transform")
def test_a_function_that_reads_other_state_stays_out_of_the_graph(debug, monkeypatch):
    x, transformed = torch.randn(3), slope(lambda x: WithState.apply(x).sin())
    with pytest.raises(RuntimeError, match=r"lazybwd leaves WithState out.*reads 'WithState'"):
        debug(transformed)(x)
    torch.compiler.reset()
    compiled = debug(transformed, fullgraph=False)
    for strength in (1, 2):
        monkeypatch.setattr(WithState, "strength", strength)
        assert_same(compiled(x), -strength * x.cos())


def test_a_function_has_its_backward_after_a_write_through_a_view(debug):
    def region(x):
        padded = torch.zeros(3)
        padded[:2].copy_(x)
        return Reverse.apply(padded)

    check(lambda compile: torch.autograd.grad(compile(region)(x := leaf(2)).sum(), x), debug)


@pytest.mark.filterwarnings("ignore:.*uncompiled under forward-mode AD:lazybwd.FallbackWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.limit("Transforms around compiled code")
def test_a_transform_around_a_function_that_has_been_compiled_gives_eagers_value(debug, name):
    transform, function = TRANSFORMS[name]
    x, plain = torch.randn(3), lambda x: function.apply(x).sin()
    compiled = debug(plain, fullgraph=False)
    compiled(x)
    assert_same(transform(compiled)(x), transform(plain)(x))


@pytest.mark.limit("Transforms around compiled code")
def test_a_graph_that_was_compiled_under_forward_mode_passes_tangents_on(inductor):
    x, compiled = torch.randn(3), inductor(lambda x: x.sin())
    with forward_ad.dual_level(), pytest.warns(lazybwd.FallbackWarning, match="forward-mode AD"):
        compiled(x)
    assert_same(dual_slope(compiled)(x), dual_slope(eager(torch.sin))(x))
