"""A leaf that gets no gradient is left alone, though the engine visits its node: its hooks are not called."""

import pytest
import torch
from support import Heads, check, grads, leaf, step_in_hooks
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

KINDS = ["tensor", "post-accumulate", "node", "node, before"]


def watch(tensor, kind, seen):
    """Returns what must be kept alive."""
    node = get_gradient_edge(tensor).node
    register, read = {
        "tensor": (tensor.register_hook, lambda gradient: gradient),
        "post-accumulate": (tensor.register_post_accumulate_grad_hook, lambda tensor: tensor.grad),
        "node": (node.register_hook, lambda _, gradients: gradients[0]),
        "node, before": (node.register_prehook, lambda gradients: gradients[0]),
    }[kind]
    return node, register(lambda *arguments: seen.append(read(*arguments).clone()))


@pytest.mark.parametrize("kind", KINDS)
def test_its_hook_is_called_only_in_the_steps_that_reach_it(debug, kind):
    def program(compile):
        x, w, seen, found = leaf(3), leaf(3), [], []
        fn, _kept = compile(lambda x, w: (x.sin(), w.cos())), watch(w, kind, seen)
        for given in (w, w.exp()):
            for head, outside in [(0, False), (1, False), (0, True), (0, False)]:
                w.grad = None
                (fn(x, given)[head].sum() + (w.square().sum() if outside else 0)).backward(retain_graph=True)
                found.append(w.grad)
        return seen, found, torch.autograd.grad(fn(x, w)[0].sum(), [x, w], allow_unused=True)

    check(program, debug)


def test_a_leaf_behind_an_earlier_region_is_left_alone_too(debug):
    hooked, neighbour, seen = leaf(3), leaf(3), []
    hooked.register_hook(seen.append)
    hidden = debug(lambda a, b: a * b)(hooked, neighbour)
    debug(lambda x, h: (x.sin(), h.cos()))(leaf(3), hidden)[0].sum().backward()
    assert (seen, hooked.grad, neighbour.grad) == ([], None, None)


def test_weight_decay_in_a_hook_moves_a_head_only_when_it_is_used(debug, at_any_size):
    def program(compile):
        model = step_in_hooks(Heads(), lr=0.1, weight_decay=0.5)
        fn = compile(model)
        for head in [0] * 10 + [1, 0]:
            fn(torch.randn(256, 32))[head].square().mean().backward()
        return list(model.parameters())

    check(program, debug)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_gradient_that_another_call_added_in_place_still_calls_the_hook(debug, at_any_size, order):
    def program(compile):
        model, seen = Heads(), []
        fn, _kept = compile(model), watch(model.side[0].weight, "post-accumulate", seen)
        for _ in range(3):
            sum(fn(torch.randn(4, 32))[head].sum() for head in order).backward()
        return seen, grads(model)

    check(program, debug, 1e-4)


def test_a_hook_on_several_leaves_is_still_called_with_none_for_it(debug):
    def program(compile):
        x, w, seen = leaf(3), leaf(3), []
        register_multi_grad_hook([x, w], seen.append)
        compile(lambda x, w: (x.sin(), w.cos()))(x, w)[0].sum().backward()
        return seen

    check(program, debug)


def test_the_hooks_are_the_users_own_again_even_after_an_error(debug):
    x, w = leaf(3), leaf(3)
    hooks = w.register_hook(print).hooks_dict_ref()
    x.register_hook(lambda _: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        debug(lambda x, w: (x.sin(), w.cos()))(x, w)[0].sum().backward()
    assert list(hooks.values()) == [print]


def test_zeros_can_still_be_asked_for(debug):
    w, seen = leaf(3), []
    w.register_hook(seen.append)
    debug(lambda x, w: (x.sin(), w.cos()), options={"unused_gradients": "zeros"})(leaf(3), w)[0].sum().backward()
    torch.testing.assert_close([*seen, w.grad], [torch.zeros(3)] * 2)


@pytest.mark.parametrize("unused_gradients", ["none", "zeros"])
def test_a_leaf_that_no_output_ever_depends_on_is_left_alone(debug, unused_gradients):
    used, detached, calls = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True), []
    detached.register_post_accumulate_grad_hook(calls.append)
    forward = debug(lambda: (used * detached.detach()).sin(), options={"unused_gradients": unused_gradients})
    forward().sum().backward()
    assert used.grad is not None and detached.grad is None and not calls
