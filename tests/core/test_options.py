import pytest
import torch
from support import backwards_served, check, leaf

import lazybwd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_variant": 2}, "'max_variant'.*'max_variants'"),
        ({"fallback_randon": True}, "'fallback_randon'.*'fallback_random'"),
        ({"max_variants": "2"}, "'max_variants' must be an int"),
        ({"max_variants": 0}, "at least 1"),
        ({"unused_gradients": "zero"}, "'unused_gradients'.*closest is 'zeros'"),
        ({"keep_inputs": "true"}, "'keep_inputs'.*closest is True"),
        ({"repartition": 1}, "'repartition'"),
        ({"fuse_accumulation": "no"}, "'fuse_accumulation'"),
        ({"defer_outputs": 0}, "'defer_outputs'"),
        ({"chunk_loss": "no"}, "'chunk_loss'"),
        ({"stage": False}, "'stage'.*'stages'"),
        ({"fallback_random": "yes"}, "fallback_random"),
    ],
)
def test_a_bad_option_is_named_with_the_closest_valid_one(both, options, message):
    with pytest.raises(Exception, match=message):
        both(lambda x: x + 1, options=options)(leaf(2))


def test_an_unknown_mode_is_an_error(debug):
    with pytest.raises(Exception, match="fastest"):
        debug(lambda x: x + 1, mode="fastest")(leaf(2))


def test_inductor_options_hold_for_a_backward_compiled_later(inductor):
    graphs = []
    fn = inductor(lambda x: x.sin(), options={"post_grad_custom_post_pass": graphs.append})
    y = fn(leaf(4))
    assert len(graphs) == 1
    y.sum().backward()
    assert len(graphs) == 2
    assert backwards_served() == 1


def test_a_config_patched_around_the_forward_holds_for_its_backward(inductor):
    graphs = []
    with torch._inductor.config.patch(post_grad_custom_post_pass=graphs.append):
        y = inductor(lambda x: x.sin())(leaf(4))
    y.sum().backward()
    assert len(graphs) == 2
    assert backwards_served() == 1


def test_reduce_overhead_is_accepted_without_a_gpu(inductor):
    def program(compile):
        x = leaf(4, 3)
        return torch.autograd.grad(compile(lambda x: x.sin(), mode="reduce-overhead")(x), x, torch.randn(3, 4).t())

    check(program, inductor)
    assert lazybwd.stats()["variants"] == 1


@pytest.mark.limit("Random numbers")
def test_fallback_random_draws_eagers_masks(inductor):
    def program(compile):
        x = leaf(64)
        y = compile(lambda x: torch.dropout(x.sin(), 0.5, True), options={"fallback_random": True})(x)
        return y, torch.autograd.grad(y.sum(), x)

    check(program, inductor)
