"""Programs whose dead rows are easy to get wrong. Each must give eager's values, which are finite."""

import functools

import pytest
import torch
import torch.nn.functional as F
from fuzz.fuzz_sequences import kept, keys, least, unit

import lazybwd
from lazybwd.rows.analysis.finiteness import Finiteness

BATCH, LENGTH, WIDTH = 4, 6, 8
MASK = (torch.arange(LENGTH) < torch.tensor([2, 6, 1, 4])[:, None]).long()
ACTIVATIONS = [F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.logsigmoid, lambda y: y.log_softmax(-1)]


@pytest.fixture(autouse=True)
def at_any_gain(few_rows, monkeypatch):
    for name in ("joint.LEAST_SPARED", "joint.LEAST_SPARED_BESIDE_A_BACKWARD", "backward.LEAST_SPARED"):
        monkeypatch.setattr(f"lazybwd.rows.{name}", 1e-9)


def rows_skipped_by(function, compile):
    """It compares with eager. The function takes states, a mask, and two weights."""
    before, x = lazybwd.stats()["rows_skipped"], torch.randn(BATCH, LENGTH, WIDTH).double().requires_grad_()
    weights = [torch.randn(WIDTH, WIDTH).double().div(3).requires_grad_() for _ in range(2)]
    results = [each(x, MASK, *weights) for each in (compile(function), function)]
    tangent = torch.randn_like(results[0])
    gradients = [torch.autograd.grad(result, [x, *weights], tangent) for result in results]
    torch.testing.assert_close([results[0], gradients[0]], [results[1], gradients[1]])
    return lazybwd.stats()["rows_skipped"] - before


def total(x, mask):
    return (x * kept(mask)).sum(1)


def of_a_slice(function, x, m, a, b):
    """The slice runs on the rows of both its readers, but the layer before it has only those of the first."""
    shifted, m = (x @ a)[:, 1:].sin(), m[:, 1:]
    return total(function(shifted) @ b, m) + total((x[:, 1:] + shifted * kept(m)) @ b, 1 - m)


def unit_of_a_slice(x, m, a, b):
    return of_a_slice(unit, x, m, a, b)


def index_of_a_slice(x, m, a, b):
    return of_a_slice(lambda y: y * y.gather(2, (y != 0).sum(-1, keepdim=True) - 1), x, m, a, b)


def half_precision_norm_of_a_slice(x, m, a, b):
    """This epsilon is zero in float16."""
    return of_a_slice(lambda y: y / (y.detach().abs().sum(-1, keepdim=True).half() + 1e-12), x, m, a, b)


def far_out(y, sign):
    """It changes no row that was computed. In a row of zeros, an exponential of it overflows or vanishes."""
    return y + sign * 1000 * (y == 0)


def exponential_of_a_slice(x, m, a, b):
    return of_a_slice(lambda y: far_out(y, 1).exp(), x, m, a, b)


def gates_from_a_matmul(x, m, a, b):
    gates = x[:, 0] @ a[:, :LENGTH]
    return total((x * gates[..., None]) @ b, m)


def attend(scores, x, a):
    return (scores.softmax(-1).to(x.dtype) @ (x @ a)[:, None])[:, 0]


def scores_of(x, b):
    return ((x @ b) @ x.mT)[:, None]


def mask_that_is_taken_back(x, m, a, b):
    undone = -least(~keys(m) & (torch.arange(LENGTH) == 3), x)
    return total(attend(scores_of(x, b) + least(~keys(m), x) + undone, x, a), m)


def mask_that_is_filled_back(x, m, a, b):
    undone = x.new_zeros(m.shape).masked_fill((m == 0) & (torch.arange(LENGTH) == 3), torch.finfo(x.dtype).max)
    return total(attend(scores_of(x, b) + least(~keys(m), x) + undone[:, None, None], x, a), m)


def least_of_a_narrower_type(x, m, a, b):
    """Float16's least is far above the other mask, so a query whose every key is hidden sees the padding."""
    scores = scores_of(x, b).half().masked_fill(~keys(m), torch.finfo(torch.float16).min)
    return total(attend(scores + keys(m).to(x.dtype) * -1e9, x, a), m)


def least_of_single_precision(x, m, a, b):
    scores = scores_of(x, b) + least(~keys(m), x.float()).to(x.dtype) + keys(m).to(x.dtype) * -1e100
    return total(attend(scores, x, a), m)


def name_of(function):
    return function.__name__


@pytest.mark.parametrize(
    "function",
    [unit_of_a_slice, index_of_a_slice, half_precision_norm_of_a_slice, exponential_of_a_slice],
    ids=name_of,
)
def test_rows_that_only_another_reader_needs_make_no_nan_and_no_error(debug, function):
    rows_skipped_by(function, debug)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.gelu(F.layer_norm(y, [WIDTH])) + F.silu(F.rms_norm(y, [WIDTH], eps=1e-6)),
        lambda y: F.normalize(y, dim=-1) + y.log_softmax(-1) + F.softplus(y) * y.max(-1, keepdim=True).values,
        lambda y: sum(activation(y) for activation in ACTIVATIONS),
    ],
    ids=["norms", "other_quotients", "activations"],
)
def test_operators_that_are_finite_for_any_row_keep_no_row_alive(debug, monkeypatch, function):
    unsafe, find = [], Finiteness.unsafe
    monkeypatch.setattr(Finiteness, "unsafe", lambda self: unsafe.extend(find(self)) or set())
    assert rows_skipped_by(lambda x, m, a, b: total(function((x @ a)[:, 1:].sin()) @ b, m[:, 1:]), debug)
    assert not unsafe


@pytest.mark.parametrize(
    "function",
    [mask_that_is_taken_back, mask_that_is_filled_back, least_of_a_narrower_type, least_of_single_precision],
    ids=name_of,
)
def test_the_least_float_hides_no_key_if_another_addend_makes_up_for_it(debug, function):
    rows_skipped_by(function, debug)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_activation_makes_no_nan_of_rows_that_only_another_reader_needs(debug, sign):
    def activated(y):
        return sum(activation(far_out(y, sign)) for activation in ACTIVATIONS)

    assert rows_skipped_by(functools.partial(of_a_slice, activated), debug)


def test_a_matmul_may_give_one_number_for_each_row(debug):
    assert rows_skipped_by(gates_from_a_matmul, debug)


def test_an_assertion_sees_every_row(debug):
    def asserted(x, m, a, b):
        y = x @ a
        torch._assert_async((y != 0).all(), "no zeros")
        return total(y @ b, m)

    rows_skipped_by(asserted, debug)


@pytest.mark.parametrize("how", ["asked", "retained"])
def test_an_output_that_feeds_the_loss_has_its_whole_gradient(debug, how):
    """The output is zero in the padding, so the loss needs no other factor there. The output's gradient does."""

    def function(x, m, a, b):
        hidden = (x @ a) * kept(m)
        return (hidden * (x @ b)).sum(), hidden

    def gradient(function):
        loss, hidden = function(x, MASK, a, b)
        if how == "asked":
            return torch.autograd.grad(loss, hidden)
        hidden.retain_grad()
        loss.backward()
        return hidden.grad

    x, (a, b) = torch.randn(BATCH, LENGTH, WIDTH), (torch.randn(WIDTH, WIDTH, requires_grad=True) for _ in range(2))
    torch.testing.assert_close(gradient(debug(function)), gradient(function))
