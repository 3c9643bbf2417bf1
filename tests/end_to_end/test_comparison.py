"""The comparison with eager can fail."""

import functools

import pytest
import torch
from support import check, leaf


def slope_of_sine(compile):
    x = leaf(3)
    return torch.autograd.grad(compile(lambda x: x.sin())(x).sum(), x)


@pytest.mark.parametrize(
    "program",
    [lambda compile: slope_of_sine(lambda fn: fn), lambda compile: compile(lambda x: x.sin())(leaf(3))],
    ids=["ignores compile", "runs only the forward"],
)
def test_a_program_without_a_compiled_backward_fails_even_after_one_that_had_one(debug, program):
    check(slope_of_sine, debug)
    with pytest.raises(AssertionError, match="no backward went through lazybwd"):
        check(program, debug)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_another_backend_fails(backend):
    with pytest.raises(AssertionError, match="no backward went through lazybwd"):
        check(slope_of_sine, functools.partial(torch.compile, backend=backend))


def test_a_region_that_is_left_to_stock_fails(debug):
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(AssertionError, match="no backward went through lazybwd"),
    ):
        check(slope_of_sine, debug)


def test_a_backward_that_was_ruled_out_fails(debug):
    with pytest.raises(AssertionError, match=r"^a backward went through lazybwd"):
        check(slope_of_sine, debug, reaches_backward=False)


@pytest.mark.parametrize(("wrong", "message"), [(None, "None"), (torch.ones(3), "not close")], ids=["none", "ones"])
def test_another_result_than_eagers_zeros_fails(debug, wrong, message):
    with pytest.raises(AssertionError, match=message):
        check(lambda compile: (slope_of_sine(compile), wrong if compile is debug else torch.zeros(3)), debug)
