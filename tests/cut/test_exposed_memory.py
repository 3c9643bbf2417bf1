"""Between a forward and its backward, the user changes what eager's backward does not read."""

from contextlib import nullcontext

import pytest
import torch
from support import SETTLING_STEPS, Heads, assert_same, check, counts, forwards_by_plan, grads, leaf, memory, settle
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazybwd
from lazybwd.cut.exposure import SMALL_BYTES

WRITES = {
    "in place": lambda tensor: tensor.detach().add_(1),
    "through .data": lambda tensor: tensor.data.add_(1),
    "through NumPy": lambda tensor: tensor.detach().numpy().fill(7),
}
SILENT = WRITES["through .data"]


def test_a_steady_loop_may_refill_its_batch_before_the_backward(both):
    def program(compile):
        head, gain, found = Heads(width=64).side, leaf(64), []
        batch = torch.randint(255, (1024, 64), dtype=torch.uint8)
        fn = compile(lambda pixels: ((x := pixels.float() / 255) * gain, head(x)))
        for _ in range(SETTLING_STEPS + 1):
            y = fn(batch)[0]
            batch.numpy()[:] = torch.randint_like(batch, 255).numpy()
            found += torch.autograd.grad(y.square().mean(), gain)
        return found

    check(program, both)
    assert forwards_by_plan()[1] > 0


@pytest.mark.parametrize("write", WRITES)
def test_a_revived_head_is_right_after_a_teacher_a_bias_and_a_batch_have_changed(debug, write):
    def program(compile):
        layers = stem, student, teacher = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
        head = Heads(width=128).side

        def region(h, raw):
            s = student(h.relu() + raw / 255)
            with torch.no_grad():
                target = teacher(h).tanh()
            return s, (head(s.tanh()) - target).square().mean()

        fn = compile(region)
        settle(lambda: fn(stem(torch.randn(512, 128)), torch.randint(255, (512, 128), dtype=torch.uint8)))
        h, raw = stem(torch.randn(512, 128)), torch.randint(255, (512, 128), dtype=torch.uint8)
        distance = fn(h, raw)[1]
        for tensor in (teacher.weight, student.bias, head[0].bias, raw):
            WRITES[write](tensor)
        (100 * distance).backward()
        return grads(layers), grads(head)

    check(program, debug, 1e-4)
    assert forwards_by_plan()[1] > 0
    assert counts("replays") == [0]


def test_a_revived_head_does_not_read_the_weights_of_another(debug):
    def program(compile):
        model, x = Heads(), torch.randn(256, 32)
        fn = compile(model)
        for head in [0] * SETTLING_STEPS + [1]:
            y = fn(x)[head]
            (model.main if head else model.side[0]).weight.detach().mul_(0.9)
            y.mean().backward()
        return grads(model)

    check(program, debug)
    assert forwards_by_plan()[1] > 0


@pytest.mark.parametrize("write", ["in place", "through .data"])
def test_a_statistic_that_only_stock_would_save_may_change(both, write):
    def program(compile):
        gain, spread, x = leaf(8), torch.rand(8) + 1, torch.randn(64, 8)
        loss = compile(lambda x: (x * gain * spread.rsqrt()).sum())(x)
        WRITES[write](spread)
        return torch.autograd.grad(loss, gain)

    check(program, both, 1e-4)


def test_a_batch_may_change_in_a_region_whose_running_mean_stock_would_misread(debug):
    def program(compile):
        gain, mean, x = leaf(64), torch.randn(64), torch.randn(512, 64)

        def centred(x):
            y = (x - mean).tanh() * gain
            mean.lerp_(x.mean(0), 0.25)
            return y

        loss = compile(centred)(x).sum()
        SILENT(x)
        return torch.autograd.grad(loss, gain), mean

    check(program, debug, 1e-4)


def test_a_small_output_that_only_stock_would_save_may_change(inductor):
    def program(compile):
        x, w = leaf(2, 3, 4), leaf(4, 4)
        hidden, reads_it = compile(lambda x, w: (hidden := x @ w, (hidden + 1).sin()))(x, w)
        hidden.add_(1)
        return torch.autograd.grad(reads_it.sum(), (x, w))

    check(program, inductor, 1e-4)


LARGE = {
    "an output": lambda x, w, gate, table: ((hidden := x @ w), (hidden + 1).sin()),
    "an input": lambda x, w, gate, table: (gate, (x @ w) * gate.sigmoid()),
    "a frozen weight": lambda x, w, gate, table: (table, ((x @ w).tanh() + table[:2048]).sin()),
    "an input that only another output saves": lambda x, w, gate, table: (gate, (x @ w) * gate.cos(), gate @ w),
}


@pytest.mark.parametrize(
    ("backend", "changed", "write"),
    [
        *(("debug", changed, write) for changed in LARGE for write in ("in place", "through .data")),
        ("inductor", "an output", "through .data"),
    ],
)
def test_a_large_tensor_that_only_stock_would_save_may_change(request, backend, changed, write):
    def program(compile):
        w, table = leaf(8, 8), nn.Parameter(torch.randn(4096, 8), requires_grad=False)
        tensor, result, *_ = compile(LARGE[changed])(torch.randn(2, 2048, 8), w, torch.randn(2, 2048, 8), table)
        WRITES[write](tensor)
        return torch.autograd.grad(result.mean(), w)

    check(program, request.getfixturevalue(backend), 1e-4)


def test_one_value_is_saved_in_place_of_copies_of_all_that_it_is_computed_from(debug):
    tables, w = nn.ParameterList(torch.randn(2048, 8) for _ in range(3)).requires_grad_(False), leaf(8)
    fn = debug(lambda: ((tables[0] + tables[1]) * tables[2] * w).sum())
    fn().backward()
    assert memory(fn).held // tables[0].nbytes == 1


def gated(a, b):
    """Eager saves `a` only for its own gradient. For that of `b` it saves the sine, which stock recomputes."""
    return a.sin() * b


@pytest.mark.parametrize(("rows", "is_expected"), [(8, False), (2048, False), (2048, True)])
@pytest.mark.limit("A write to a saved tensor")
def test_a_gradient_for_which_eager_does_not_read_a_changed_input_is_right_or_refused(debug, rows, is_expected):
    a, b, fn = leaf(rows, 8), leaf(rows, 8), debug(gated)
    fn(a, b).sum().backward()
    if is_expected:
        assert_same(torch.autograd.grad(fn(a, b).sum(), b)[0], a.sin())
    y, expected = fn(a, b), a.sin()
    a.data[(5, 3) if is_expected else (..., 3)] += 1
    if a.nbytes <= SMALL_BYTES:
        assert_same(torch.autograd.grad(y.sum(), b)[0], expected)
    else:
        with pytest.raises(RuntimeError, match="a has changed since the forward"):
            torch.autograd.grad(y.sum(), b)


def test_an_input_that_eager_saves_is_not_copied(debug):
    a, b, fn = leaf(2048, 8), leaf(2048, 8), debug(lambda a, b: gated(a, b).sum())
    fn(a, b).backward()
    assert memory(lambda: fn(a, b)).held < a.nbytes / 16


def test_changing_a_large_weight_that_a_revived_head_reads_is_an_error_as_in_eager(debug):
    model, x = Heads(width=128), leaf(256, 128)
    fn = debug(model)
    settle(lambda: fn(x))
    side = fn(x)[1]
    WRITES["in place"](model.side[2].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        side.mean().backward()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.limit("A write to a saved tensor")
def test_a_silent_change_to_a_large_weight_that_a_revived_head_reads_is_refused_and_ends_the_bets(debug, hooked):
    """Eager reads that weight too, so its gradients upstream are no longer the forward's either."""
    model, x = Heads(width=128), leaf(256, 128)
    fn = debug(model, options={"defer_outputs": False})

    def step(head):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach) if hooked else nullcontext():
            y = fn(x)[head]
        model.side[2].weight.data[5, 77] += 1
        y.mean().backward()

    for _ in range(SETTLING_STEPS):
        step(0)
    with pytest.raises(RuntimeError, match=r"side\.2\.weight has changed since the forward"):
        step(1)
    bets = forwards_by_plan()[1]
    for head in [0] * 60 + [1]:
        step(head)
    assert forwards_by_plan()[1:] == [bets]


def test_a_lost_bet_works_under_hooks_that_compress(debug):
    def program(compile):
        model, x = Heads(width=128), leaf(256, 128)
        fn = compile(model, options={"defer_outputs": False})
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.dtype, t.half()), lambda t: t[1].to(t[0])):
            settle(lambda: fn(x))
            return torch.autograd.grad(fn(x)[1].sum(), x)

    check(program, debug, 1e-2)
    assert forwards_by_plan()[1] > 0


@pytest.mark.limit("A changed input")
def test_a_penalty_is_refused_if_a_batch_that_the_backward_recomputes_from_was_refilled(debug):
    fn, x, w = debug(lambda x, w: (x * w).sin().sum()), torch.randn(512, 64), leaf(64)
    loss = fn(x, w)
    SILENT(x)
    with pytest.warns(lazybwd.FallbackWarning, match="x has changed"):
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
    with pytest.raises(RuntimeError, match="x has changed"):
        slope.sum().backward()


def test_a_bias_may_change_although_a_checkpoint_ends_with_it(debug):
    def program(compile):
        x, bias, w = torch.randn(64, 8), leaf(8), leaf(8)
        y = compile(lambda x: (checkpoint(torch.add, x, bias, use_reentrant=False).sin() * w).sum())(x)
        SILENT(bias)
        return torch.autograd.grad(y, (bias, w))

    check(program, debug, 1e-4)


@pytest.mark.limit("A write to a checkpointed weight")
def test_changing_a_weight_that_a_checkpoint_recomputes_from_is_an_error(debug):
    w = leaf(8, 8)
    y = debug(lambda x: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False).sum())(torch.randn(4, 8))
    WRITES["in place"](w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_cloning_two_rows_copies_only_those(both):
    def program(compile):
        table, w = torch.randn(65536, 16), leaf(16)
        fn = compile(lambda: (table[:2].clone() * w).sin())
        y = fn()
        assert memory(fn).allocated < table.nbytes / 100
        SILENT(table)
        return torch.autograd.grad(y.sum(), w)

    check(program, both)


def test_a_region_may_change_its_input_and_also_a_buffer_that_it_returns(debug):
    def program(compile):
        stem, normed = nn.Linear(4, 4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        y = compile(nn.Sequential(nn.LeakyReLU(0.2, inplace=True), normed))(stem(torch.randn(3, 4)))
        y.square().sum().backward()
        return y, grads(stem), grads(normed)

    check(program, debug)
