"""A view that was taken under `no_grad` requires a gradient, but has no node that could receive one."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, counts, eager, leaf

pytestmark = pytest.mark.usefixtures("at_any_size", "small_heads")


def model(first, body, head, last, labels):
    logits = ((first @ body).tanh() * last) @ head.t()
    return F.cross_entropy(logits, labels), logits


def plain(loss, logits, weights):
    loss.backward()


def through_the_logits(loss, logits, weights):
    (loss + logits.square().mean()).backward()


def second_order(loss, logits, weights):
    slopes = torch.autograd.grad(loss + logits.mean(), weights, create_graph=True)
    sum(each.square().sum() for each in slopes).backward()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("viewed", range(4))
def test_it_passes_no_gradient_to_its_base(viewed, hooked, debug):
    def train(compile, last_step):
        torch.manual_seed(0)
        leaves, labels = [leaf(32, 4), leaf(4, 4), leaf(64, 4), leaf(4)], torch.randint(64, (32,))
        inputs, weights, run, seen = list(leaves), leaves[:viewed] + leaves[viewed + 1 :], compile(model), []
        with torch.no_grad():
            inputs[viewed] = leaves[viewed][:]
        for weight in weights if hooked else ():
            weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.shape))
        for step in (plain, plain, last_step):
            step(*run(*inputs, labels), weights)
        return [each.grad for each in (*leaves, inputs[viewed])], len(seen)

    names = "deferred_forwards", "chunked_forwards", "bytes_added_in_place", "staged_backwards"
    for last_step in (plain, through_the_logits, second_order):
        before = counts(*names)
        assert_same(train(debug, last_step), train(eager, last_step))
        assert [now > then for now, then in zip(counts(*names), before)] == [True, True, True, hooked]
