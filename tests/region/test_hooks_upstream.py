"""The engine runs the nodes behind an input that gets no gradient. Eager does not, so they must do nothing."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from support import backwards_served, check, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

from lazybwd._torch.eager import hooks


@pytest.fixture
def first_only(debug):
    """A loss that does not depend on its argument, though that is an input of the region."""
    fn = debug(lambda x, h: (x.sin(), h.cos()))
    return lambda hidden: fn(leaf(3), hidden)[0].sum()


class Affine(torch.autograd.Function):
    """Its backward turns zeros into ones."""

    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        ctx.seen.append(tangent)
        return tangent + 1, None


def on_the_node(register, inner=lambda compile: torch.exp):
    def upstream(compile, w, seen):
        hooked = inner(compile)(w)
        getattr(hooked.grad_fn, register)(lambda *gradients: seen.append(gradients[-1][0] + 0))
        return hooked * 2

    return upstream


def on_a_module(kind):
    def upstream(compile, w, seen):
        module = nn.Tanh()
        getattr(module, f"register_{kind}")(lambda _, *gradients: seen.append(gradients[-1][0] + 0))
        upstream.modules = [*getattr(upstream, "modules", ()), module]
        return module(w) * 2

    return upstream


def on_a_tensor(make, then=lambda hooked: hooked):
    def upstream(compile, w, seen):
        hooked = make(compile, w)
        hooked.register_hook(lambda gradient: seen.append(gradient + 0))
        return then(hooked)

    return upstream


def pooled_in_cpp(compile, w, seen):
    roi_align = pytest.importorskip("torchvision").ops.roi_align
    return roi_align(w.view(1, 3, 1, 1), torch.zeros(1, 5), 1).view(3)


UPSTREAM = {
    "a hook on the input": on_a_tensor(lambda compile, w: w * 2),
    "a hook on a region's output": on_a_tensor(lambda compile, w: compile(torch.tanh)(w), torch.exp),
    "a hook on a node": on_the_node("register_hook"),
    "a pre-hook on a node": on_the_node("register_prehook"),
    "a hook on a region's node": on_the_node("register_hook", lambda compile: compile(lambda w: w.tanh())),
    "a pre-hook on a region's node": on_the_node("register_prehook", lambda compile: compile(lambda w: w.tanh())),
    **{kind: on_a_module(kind) for kind in ("full_backward_hook", "full_backward_pre_hook", "backward_hook")},
    "a custom Function": lambda compile, w, seen: Affine.apply(w, seen).sin(),
    "a Function in C++": pooled_in_cpp,
    "a reentrant checkpoint": lambda compile, w, seen: checkpoint(torch.exp, w, use_reentrant=True),
    "a region of stock's": lambda compile, w, seen: torch.compile(lambda w: w.tanh(), backend="aot_eager")(w),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("upstream", UPSTREAM)
def test_what_lies_upstream_of_an_unused_input_runs_only_if_another_gradient_arrives(debug, upstream):
    def program(compile):
        fn, found = compile(lambda x, h: (x.sin(), h * 2), options={"keep_inputs": False}), []
        for is_used_outside in (False, True, False):
            w, seen = leaf(3), []
            hidden = UPSTREAM[upstream](compile, w, seen)
            loss = fn(leaf(3), hidden)[0].sum() + (hidden.sum() if is_used_outside else 0)
            del hidden
            loss.backward()
            found += [len(seen), seen, w.grad]
        return found

    check(program, debug)


@pytest.mark.parametrize("upstream", ["a hook on the input", "a hook on a node", "a custom Function"])
def test_it_runs_again_in_a_later_backward_that_does_reach_it(debug, upstream):
    def program(compile):
        w, seen = leaf(3), []
        hidden = UPSTREAM[upstream](compile, w, seen)
        hidden.register_hook(torch.neg)
        unused, used = compile(lambda x, h: (x.sin(), h.cos()))(leaf(3), hidden)
        unused.sum().backward(retain_graph=True)
        hidden.register_hook(torch.neg)
        unused.sum().backward(retain_graph=True)
        used.sum().backward()
        return seen, w.grad

    check(program, debug)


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
    assert (look.call_count, backwards_served()) == (32, 30)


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
