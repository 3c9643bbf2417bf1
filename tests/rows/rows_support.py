"""Compares a step with eager's, in its values and in its matmuls."""

import copy

import pytest
from support import assert_same, grads
from support.encoders import masked_mean, padded, step
from support.profiling import products

places_of_the_loss = pytest.mark.parametrize("loss", [masked_mean, None], ids=["inside", "outside"])


def share_of_matmuls(model, fn, batch=None, *, reference=None, warm=True, tol=1e-4, **keywords):
    """Of one step of `fn`, which runs `model`, against eager's. Their results and gradients must agree."""
    reference, batch, results = reference or copy.deepcopy(model), batch or padded(), []
    if warm:
        step(fn, *batch, **keywords)
    model.zero_grad()
    reference.zero_grad()
    spent = [products(lambda each=each: results.append(step(each, *batch, **keywords))) for each in (fn, reference)]
    assert_same([results[0], grads(model)], [results[1], grads(reference)], tol)
    return spent[0] / spent[1]
