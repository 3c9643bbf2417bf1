"""The masks of `Reach` say, for every scope, what pruning the graph for that scope finds."""

import gc
import itertools

import pytest
import torch
from support import Heads, leaf

from lazybwd.compiler.plan import Plan
from lazybwd.core.values import mask_of


class AddsATerm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return tangent, ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_masks_agree_with_pruning(debug, dynamic):
    model = Heads()
    fn = debug(lambda x, y: (*model(x), AddsATerm.apply(x.sin(), y), y.floor() * x), dynamic=dynamic)
    gc.collect()
    earlier = [each for each in gc.get_objects() if type(each) is Plan]
    fn(leaf(5, 32), leaf(5, 32))
    (plan,) = (each for each in gc.get_objects() if type(each) is Plan and each not in earlier)
    for defined, needed in itertools.product(range(1, 16), [-1, *(1 << i for i in plan.traced.requires_grad)]):
        pruned = plan.pruned(defined, needed)
        assert plan.reach.gradients_for(defined, needed) == pruned.gradients
        assert plan.reach.reads_for(defined, needed) == mask_of(arg for arg in pruned.reads if arg in plan.args.saved)
