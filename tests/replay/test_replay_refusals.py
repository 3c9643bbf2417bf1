"""A replay would not compute what its forward did. It never goes on: a fallback serves, or an error names the cause."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, counts, grads, leaf
from torch import nn

import lazybwd


def biased(x, w, bias):
    """Eager's backward does not read `bias`."""
    return (x @ w + bias).tanh()


def second_derivative(y, x):
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


CHANGES = {
    "in place": (lambda bias: bias.add_(1), "modified by an inplace operation: bias"),
    "through .data": (lambda bias: bias.data.add_(1), r"an input \(.*bias.*\) has changed since"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.limit("A changed input")
def test_after_an_input_has_changed_the_first_derivative_is_right_and_the_second_names_it(both, change):
    x, w, bias, (write, cause) = leaf(4, 4), leaf(4, 4), torch.randn(4), CHANGES[change]
    y, expected = both(biased)(x, w, bias), torch.autograd.grad(biased(x, w, bias).sum(), x)
    write(bias)
    with pytest.warns(lazybwd.FallbackWarning, match=cause):
        first = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_same(first, expected)
    with pytest.raises(RuntimeError, match=cause):
        first[0].sum().backward()


@pytest.mark.parametrize("change", CHANGES)
def test_after_an_input_has_changed_a_vmapped_backward_goes_row_by_row(debug, change):
    def program(compile):
        x, w, bias = leaf(4, 4), leaf(4, 4), torch.randn(4)
        y = compile(biased)(x, w, bias)
        CHANGES[change][0](bias)
        return torch.autograd.grad(y, (x, w), torch.randn(3, 4, 4), is_grads_batched=True)

    with pytest.warns(lazybwd.FallbackWarning, match="row by row"):
        check(program, debug)


@pytest.mark.limit("Autocast or vmap without a replay")
def test_a_late_vmapped_backward_whose_large_input_is_gone_goes_row_by_row(debug):
    def program(compile):
        fn, w = compile(lambda x, w: (x + w).sum(0).exp()), leaf(4)
        fn(torch.randn(32768, 4) / 256, w / 32768).sum().backward()
        y = fn(torch.randn(32768, 4) / 256, w / 32768)
        return torch.autograd.grad(y, w, torch.randn(3, 4), is_grads_batched=True)

    with pytest.warns(lazybwd.FallbackWarning, match=r"row by row.*x has been freed.*keep_inputs"):
        check(program, debug, 1e-3)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.limit("A separate backward without a replay")
def test_a_separate_backward_through_a_shared_trunk_names_an_input_that_has_changed(debug, change):
    bias, (write, cause) = torch.randn(4), CHANGES[change]
    fn = debug(lambda x, w, bias: ((hidden := biased(x, w, bias)).sin(), hidden.cos()))
    first, second = fn(leaf(4, 4), leaf(4, 4), bias)
    first.sum().backward()
    write(bias)
    with pytest.raises(RuntimeError, match=f"a second time without retain_graph=True.*{cause}"):
        second.sum().backward()


@torch.library.custom_op("lazybwd_tests::own_generator", mutates_args=())
def own_generator(like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng().random(like.shape, dtype="float32"))


own_generator.register_fake(torch.empty_like)


@pytest.mark.limit("Random numbers that cannot be rewound")
def test_an_operator_with_a_generator_of_its_own_is_named(debug):
    x = leaf(64)
    y = debug(lambda x: x.exp() * own_generator(x.detach()))(x)
    with pytest.warns(lazybwd.FallbackWarning), pytest.raises(RuntimeError, match="own_generator"):
        second_derivative(y, x)


draws = []


@torch.library.custom_op("lazybwd_tests::as_another_thread", mutates_args=())
def as_another_thread(x: torch.Tensor) -> torch.Tensor:
    """Draws as many numbers as the test says for this call, as a loader's thread might in the middle of a forward."""
    torch.rand(draws.pop(0) if draws else 0)
    return x.clone()


as_another_thread.register_fake(torch.empty_like)


@pytest.mark.parametrize("schedule", [[7], [0, 7], [0, 0, 7]], ids=["the forward", "the check", "the replay"])
@pytest.mark.limit("Random numbers that cannot be rewound")
def test_another_thread_that_draws_during_any_run_of_the_forward_is_noticed(debug, schedule):
    x, rows, draws[:] = leaf(256), torch.randn(2, 256), schedule
    y = debug(lambda x: x.exp() * F.dropout(as_another_thread(torch.ones(256))))(x)
    with pytest.warns(lazybwd.FallbackWarning, match="another thread"):
        assert_same(torch.autograd.grad(y, x, rows, is_grads_batched=True)[0], rows * y.detach())


def compressing():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float())


@pytest.mark.limit("Saved-tensor hooks that compress")
def test_under_hooks_that_compress_a_replay_is_exact_or_refused(debug):
    x, w, bias, fn = leaf(4, 4), leaf(4, 4), torch.randn(4), debug(biased)
    with compressing():
        fn(x, w, bias).sum().backward()
        late = fn(x, w, bias)
    with pytest.warns(lazybwd.FallbackWarning), pytest.raises(RuntimeError, match="hooks have compressed"):
        second_derivative(late, x)
    with compressing():
        expected, changed = fn(x, w, bias), fn(x, w, bias)
    assert_same(second_derivative(expected, x), second_derivative(biased(x, w, bias), x))
    bias.data.mul_(1.001)
    with pytest.raises(RuntimeError, match="has changed since"):  # It has warned of that cause already.
        second_derivative(changed, x)


def logged_zeta(x, w):
    return (x * w).sin().sum(), torch.special.zeta(w, 2.0)


def test_an_ordinary_backward_that_has_to_replay_works_under_hooks_that_compress(debug):
    def program(compile):
        w = (torch.rand(64) + 2).requires_grad_()
        with compressing():
            loss = compile(logged_zeta)(torch.rand(64) / 8, w)[0]
        return torch.autograd.grad(loss, w)

    check(program, debug, 1e-2)
    assert counts("replays") == [1]


def test_a_shuffle_that_leaves_the_loss_as_it_was_is_noticed(debug):
    x, w = torch.randn(512, 1), (torch.rand(64) + 2).requires_grad_()
    loss = debug(logged_zeta)(x, w)[0]
    x.data.copy_(x.flip(0))
    with pytest.raises(RuntimeError, match=r"an input \(x\) has changed"):
        loss.backward()


@pytest.mark.parametrize("hooked", [False, True])
def test_a_batch_that_is_shuffled_between_separate_backwards_is_noticed(debug, hooked):
    x, w, bias = torch.randn(512, 64), torch.randn(64, 64) / 8, leaf(64)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach) if hooked else nullcontext():
        first, second = debug(lambda x: ((hidden := biased(x, w, bias)).sin(), hidden.cos()))(x)
    first.sum().backward()
    x.data[[3, 4]] = x[[4, 3]]
    with pytest.raises(RuntimeError, match=r"an input \(.*x.*\) has changed"):
        second.sum().backward()


@pytest.mark.parametrize("keep_inputs", ["auto", True])
@pytest.mark.limit("Separate backwards without `retain_graph`")
def test_a_late_separate_backward_is_checked_or_refused(debug, keep_inputs):
    fn = debug(lambda *inputs: ((h := biased(*inputs)).sin(), h.cos()), options={"keep_inputs": keep_inputs})
    inputs = leaf(4, 4), leaf(4, 4), torch.randn(4)
    for _ in range(2):
        first, second = fn(*inputs)
        first.sum().backward()
    if keep_inputs is True:
        assert_same(*(torch.autograd.grad(y.sum(), inputs[0]) for y in (second, biased(*inputs).cos())))
    else:
        with pytest.raises(RuntimeError, match="Pass retain_graph=True"):
            second.sum().backward()


def test_half_precision_does_not_hide_a_change_to_one_row(debug):
    x, shift = leaf(16384, 4), torch.zeros(16384, 4)
    y = debug(lambda x: (x.bfloat16() + shift.bfloat16()).cumsum(1).tanh())(x)
    shift.data[7] += 0.25
    with pytest.warns(lazybwd.FallbackWarning), pytest.raises(RuntimeError, match="shift"):
        second_derivative(y, x)


@torch.library.custom_op("lazybwd_tests::as_atomic_adds", mutates_args=())
def as_atomic_adds(x: torch.Tensor) -> torch.Tensor:
    """Each run rounds a few elements in another way."""
    return x * torch.from_numpy(1 + (np.random.default_rng().random(x.shape) < 0.05) / 128).to(x.dtype)


as_atomic_adds.register_fake(torch.empty_like)


def test_a_forward_whose_rounding_varies_is_replayed(debug):
    x = leaf(4096)
    y = debug(lambda x: x.exp().bfloat16() * as_atomic_adds(torch.ones(4096, dtype=torch.bfloat16)))(x)
    assert_same(second_derivative(y, x)[0], 2 * y.detach().float().square(), 5e-2)


def test_a_silent_change_is_not_taken_for_the_loss_of_hooks_that_offload(debug):
    def program(compile):
        x, w, bias = leaf(4, 4), leaf(4, 4), torch.randn(4)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            y = compile(biased)(x, w, bias)
        w.data.neg_()
        return torch.autograd.grad(y.sum(), (x, w), create_graph=True)

    with pytest.warns(lazybwd.FallbackWarning, match="has changed since"):
        check(program, debug)


def test_a_late_backward_under_autocast_whose_input_is_gone_keeps_full_precision(debug):
    fn = debug(lambda x, w: x.sin().cumsum(0) @ w, options={"keep_inputs": False})
    x, w, tangent = torch.randn(16, 8), leaf(8, 4), torch.randn(16, 4)
    (want,) = torch.autograd.grad(fn(x, w), w, tangent)
    y = fn(x + 0, w)
    with pytest.warns(lazybwd.FallbackWarning, match="keep_inputs"), torch.autocast("cpu", torch.bfloat16):
        assert_same(torch.autograd.grad(y, w, tangent)[0], want)


@pytest.mark.limit("Autocast or vmap without a replay")
def test_a_backward_under_autocast_after_an_in_place_residual_keeps_full_precision(debug):
    def program(compile):
        layers = stem, up, router = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        in_full_precision = torch.autocast("cpu", enabled=False)(lambda h: router(h.float()))
        with torch.autocast("cpu", torch.bfloat16):
            h = stem(torch.randn(8, 16))
            h += compile(lambda x: in_full_precision(up(x * 2)))(h)
            h.float().mean().backward()
        return grads(layers)

    with pytest.warns(lazybwd.FallbackWarning, match="full precision"):
        check(program, debug, 2e-2)


def test_a_backward_that_can_neither_replay_nor_use_its_saved_tensors_says_why(debug):
    fn = debug(lambda x, a, b: ((hidden := (x + a).exp()).sin(), (hidden + b).exp()), options={"keep_inputs": False})
    a, b = leaf(3), leaf(3)
    first, second = fn(torch.randn(3), a, b)
    first.sum().backward(inputs=[a])
    with pytest.raises(RuntimeError, match=r"a second time without retain_graph=True.*x has been freed"):
        second.sum().backward()
    with pytest.raises(RuntimeError, match=r"has create_graph=True.*x has been freed"):
        torch.autograd.grad(second.sum(), b, create_graph=True)


@pytest.mark.limit("Mutated metadata or aliases")
def test_a_region_that_changes_an_inputs_metadata_cannot_be_replayed(debug):
    def fn(x, w):
        torch.ops.aten.t_(x)  # Dynamo breaks the graph at the method.
        return (hidden := x @ w).sin(), hidden.cos()

    first, second = debug(fn)(torch.randn(3, 4), leaf(3, 2))
    first.sum().backward()
    with pytest.raises(RuntimeError, match="it changes an input's metadata"):
        second.sum().backward()
    assert counts("variants") == [1]
