"""What Dynamo knows of a dynamic size reaches Inductor in every later compile, since it picks kernels by that."""

import math

import pytest
import torch
from support import SETTLING_STEPS, Heads, check
from torch.fx.experimental.symbolic_shapes import statically_known_true

import lazybwd
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.fx.symbols import evaluate, expression


@pytest.fixture
def known():
    """For each graph that Inductor compiles: whether it knows that the rows are at most 512, 16 or more, and by 8."""
    seen = []

    def note(graph):
        values = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        rows = next(v.shape[0] for v in values if isinstance(v, torch.Tensor) and type(v.shape[0]) is torch.SymInt)
        seen.append([statically_known_true(fact) for fact in (rows <= 512, rows >= 16, rows % 8 == 0)])

    with torch._inductor.config.patch(post_grad_custom_post_pass=note):
        yield seen


def training(sizes, marked, create_graph=False):
    def program(compile):
        model, gradients = Heads(), []

        def checked(x):
            for fact in (x.shape[0] <= 512, x.shape[0] >= 16, x.shape[0] % 8 == 0):
                torch._check(fact)
            return model(x)

        forward = compile(model if marked else checked)
        for rows in sizes:
            x = torch.randn(rows, 32)
            torch._dynamo.mark_dynamic(x, 0, **({"min": 16, "max": 512} if marked else {}))
            loss = forward(x)[0].square().mean()
            gradients += torch.autograd.grad(loss, model.trunk[0].weight, create_graph=create_graph)
        return gradients

    return program


@pytest.mark.parametrize("marked", [True, False], ids=["mark_dynamic", "torch._check"])
def test_variants_and_later_plans_know_the_bounds_and_serve_every_size_within_them(inductor, known, marked):
    check(training([256] * SETTLING_STEPS + [16, 512, 40], marked), inductor)
    assert (lazybwd.stats()["plans"], lazybwd.stats()["variants"]) == (2, 2)
    assert known == [[True, True, not marked]] * 4


def test_a_derivative_knows_the_bounds(inductor, known):
    check(training([256, 512], marked=True, create_graph=True), inductor)
    assert known == [[True, True, False]] * 2


def test_a_size_that_is_rounded_up_by_a_true_division_moves_to_another_shape_env():
    """Efficient attention saves a tensor of such a size."""
    (first,), (second,) = FreshShapes([70]).symints, FreshShapes([100]).symints
    assert int(evaluate(expression(math.ceil(first / 32) * 32), {expression(first): second})) == 128
