"""A row that a head skips spreads a NaN through the gradients just where it does in eager."""

import pytest
import torch
from support.spoiled_heads import IN_THE_HIDDEN_STATE, LOSSES, assert_spoiled_as_in_eager, in_one_row, overflowing

pytestmark = pytest.mark.usefixtures("small_heads")

IN_THE_LAYER = [
    lambda hidden, weight, bias: weight[3, 2].fill_(torch.nan),
    lambda hidden, weight, bias: weight[3, 2].fill_(torch.inf),
    lambda hidden, weight, bias: bias[0].fill_(-torch.inf),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_an_ignored_row_may_hold_anything(debug, loss):
    assert_spoiled_as_in_eager(debug, loss, IN_THE_HIDDEN_STATE)


@pytest.mark.parametrize("loss", ["mean", "by token", "masked", "sliced"])
def test_its_logits_may_overflow_or_come_from_a_spoiled_layer(debug, loss):
    assert_spoiled_as_in_eager(debug, loss, [overflowing, *IN_THE_LAYER])


@pytest.mark.parametrize("loss", ["masked", "sliced", "sliced after the softmax"])
def test_it_spoils_a_gradient_with_a_graph_too(debug, loss):
    assert_spoiled_as_in_eager(debug, loss, [in_one_row(torch.nan)], create_graph=True)
