"""The engine runs the nodes behind an input that gets no gradient. Their Python hooks must not be given None."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from support import assert_same, backwards_served, leaf
from torch import nn

from lazybwd._torch.eager import hooks


@pytest.fixture
def first_only(debug):
    """A loss that does not depend on its argument, though that is an input of the region."""
    fn = debug(lambda x, h: (x.sin(), h.cos()))
    return lambda hidden: fn(leaf(3), hidden)[0].sum()


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("where", ["operator", "region"])
def test_a_hook_on_a_node_upstream_of_an_unused_input_gets_zeros(debug, first_only, where, register):
    w, neighbour, seen = leaf(3), leaf(3), []
    hooked = {"operator": w.exp(), "region": debug(lambda w: w.tanh())(w)}[where]
    node = torch.autograd.graph.get_gradient_edge(hooked).node
    getattr(node, register)(lambda *gradients: seen.append(gradients[-1][0]))
    (first_only(hooked * 2 + 1) + first_only(neighbour * 2)).backward()
    assert_same((seen, neighbour.grad), ([torch.zeros(3)], None))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "backward_hook"])
def test_a_module_hook_upstream_of_an_unused_input_gets_zeros(first_only, kind):
    module, seen = nn.Tanh(), []
    getattr(module, f"register_{kind}")(lambda _, *gradients: seen.append(gradients[-1][0]))
    first_only(module(leaf(3)) * 2).backward()
    assert_same(seen, [torch.zeros(3)])


def test_every_input_that_leads_to_a_hook_gets_zeros_and_no_other(first_only):
    hooked, shared, beside = leaf(3), leaf(3), [leaf(3) for _ in range(4)]
    hooked = hooked.exp()
    hooked.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    clean = shared.exp()
    trunk = (clean * hooked * clean).sin()
    sum(first_only(source * each) for source, each in zip([clean, trunk, clean, trunk], beside)).backward()
    assert [each.grad is not None for each in beside] == [False, True, False, True]


def test_a_hook_that_was_removed_or_will_not_run_leaves_none(first_only):
    w, other = leaf(3), leaf(3)
    hidden, aside = w.exp(), other.exp()
    hidden.grad_fn.register_hook(print).remove()
    aside.grad_fn.register_hook(print)
    assert torch.autograd.grad(first_only(hidden * aside), w, allow_unused=True) == (None,)


def test_looking_for_hooks_leaves_none_behind_and_copies_no_gradient(first_only):
    w, addresses = leaf(3), []
    accumulator = torch.autograd.graph.get_gradient_edge(w).node
    for _ in range(2):
        first_only(w).backward()
    assert w.grad is None
    product = w * 2
    product.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[0].data_ptr()))
    product.sum().backward()
    assert addresses == [w.grad.data_ptr()]
    assert not hooks.has_node_hook(accumulator)


def test_a_region_upstream_of_an_unused_input_is_not_given_a_hook(debug, first_only):
    """With one, the engine would hold its tangents until it returns."""
    hidden = debug(lambda w: w.tanh())(leaf(3))
    with mock.patch.object(type(hidden.grad_fn), "register_hook", side_effect=AssertionError):
        (first_only(hidden) + hidden.sum()).backward()
    assert backwards_served() == 2


@pytest.mark.parametrize("hooked", [False, True])
def test_one_backward_looks_at_each_node_once(first_only, hooked):
    hidden, loss = leaf(3).exp(), 0
    if hooked:
        hidden.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    for _ in range(30):
        hidden = hidden.tanh()
        loss = loss + first_only(hidden)
    with mock.patch.object(hooks, "has_node_hook", wraps=hooks.has_node_hook) as look:
        loss.backward()
    assert (look.call_count, backwards_served()) == (31 + (not hooked), 30)


def test_a_hook_that_comes_between_two_backwards_is_found(first_only):
    hidden, seen = leaf(3).exp(), []
    loss = first_only(hidden * 2)
    loss.backward(retain_graph=True)
    hidden.grad_fn.register_prehook(seen.extend)
    loss.backward()
    assert_same(seen, [torch.zeros(3)])


@pytest.mark.parametrize("raises", [False, True])
def test_no_node_is_held_after_the_backward(first_only, raises):
    def run():
        w = leaf(3)
        w.register_hook(lambda gradient: gradient * (1 // (not raises)))
        try:
            (first_only(w.exp()) + w.sum()).backward()
        except ZeroDivisionError:
            assert raises
        return weakref.ref(w)

    run()
    reference = run()
    gc.collect()
    assert reference() is None
