"""Control flow, attention, data-dependent sizes and autograd's debugging modes."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    SETTLING_STEPS,
    Heads,
    PassesNone,
    assert_same,
    backwards_served,
    check,
    counts,
    forwards_by_plan,
    leaf,
    settle,
)
from support.cases import on_both
from support.views import expanded, transposed
from torch.nn.attention.flex_attention import flex_attention


def every_use(fn, inputs, layouts=(transposed, expanded)):
    """Each output alone, then all together."""
    count, results = len(fn(*inputs)), []
    differentiable = [each for each in inputs if each.requires_grad]
    for step, used in enumerate([*([index] for index in range(count)), range(count)]):
        outputs = fn(*inputs)
        ends = [outputs[index] for index in used]
        tangents = [layouts[step % len(layouts)](*end.shape) for end in ends]
        results.append(torch.autograd.grad(ends, differentiable, tangents, allow_unused=True))
    return results


@on_both("dynamic", [False, True], inductor=[True])
def test_cond(both, dynamic):
    def branching(x, w):
        return torch.cond(x.sum() > 0, lambda x, w: (x @ w).sin(), lambda x, w: x.cos() @ w, (x, w)), x.exp()

    def program(compile):
        fn, x, w = compile(branching, dynamic=dynamic), torch.rand(3, 4), leaf(4, 5)
        return [every_use(fn, ((sign * x).requires_grad_(), w)) for sign in (1, -1)]

    check(program, both, 1e-4)


def test_a_slim_plan_and_a_revived_head_in_a_region_with_cond(debug):
    def branching(x, w):
        return x.exp(), torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), ((x @ w).tanh() @ w,))

    def program(compile):
        fn, x, w = compile(branching), leaf(256, 64), leaf(64, 64)
        settle(lambda: fn(x, w))
        return torch.autograd.grad(fn(x, w)[1].mean(), (x, w))

    check(program, debug)
    assert counts("plans", "replays") == [2, 0]


def test_scaled_dot_product_attention(both):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True), k.sin()

    check(lambda compile: every_use(compile(attention), [leaf(2, 2, 6, 8) for _ in range(3)]), both, 1e-4)


def test_flex_attention(debug, monkeypatch):
    """Inductor has no flex backward for the CPU, and PyTorch refuses one there even without Inductor."""
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)

    def flexible(q, k, v):
        return flex_attention(q, k, v, lambda score, batch, head, row, column: score + 0.1 * (row - column)), k.sin()

    def reference(q, k, v):
        distance = torch.arange(6)[:, None] - torch.arange(6)
        return F.scaled_dot_product_attention(q, k, v, 0.1 * distance), k.sin()

    results = []
    for fn in (debug(flexible), reference):
        torch.manual_seed(0)
        results.append(every_use(fn, [leaf(2, 2, 6, 16) for _ in range(3)]))
    assert_same(*results, 1e-4)
    assert backwards_served() == 3


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_data_dependent_sizes_of_any_length(both):
    def selecting(x, w):
        chosen = x[x[:, 0] > 0]
        return (chosen * w).sin(), x.exp()

    def program(compile):
        fn, w, results = compile(selecting), leaf(3), []
        for positives in (4, 2, 1, 0):
            x = torch.rand(6, 3)
            x[positives:] *= -1
            inputs = x.requires_grad_(), w
            y = fn(*inputs)[0]
            results += torch.autograd.grad(y, inputs, transposed(*y.shape))
        return results, torch.autograd.grad(fn(*inputs)[1].sum(), inputs, allow_unused=True)

    check(program, both)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_slim_plan_and_a_revived_head_with_data_dependent_sizes(debug):
    def program(compile):
        fn, w = compile(lambda x, w: (x[x[:, 0] > 0].sum(0) * w[0], ((x @ w).sin() @ w)[x[:, 1] > 0])), leaf(64, 64)
        settle(lambda: fn(torch.randn(256, 64), w))
        return torch.autograd.grad(fn(torch.randn(256, 64), w)[1].mean(), w)

    check(program, debug, 1e-4)
    assert counts("plans", "replays") == [2, 0]


def test_python_numbers_that_change_between_steps(both):
    def program(compile):
        fn = compile(lambda x, w, scale, rows: ((x[:rows] * scale).sin(), (x @ w).tanh() @ w * scale), dynamic=True)
        x, w = leaf(256, 64), leaf(64, 64)
        for step in range(SETTLING_STEPS):
            fn(x, w, 0.1 * step + 0.05, step + 2)[0].sum().backward()
        fn(x, w, 0.7, 3)[1].mean().backward()
        return x.grad, w.grad

    check(program, both, 1e-4)
    assert counts("plans", "replays") == [2, 0]


def test_anomaly_mode_ignores_an_unused_nan_and_finds_a_used_one(debug):
    fn, x = debug(lambda x: (x * 2, x.sqrt())), torch.tensor([-1.0], requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        fn(x)[0].backward()
        with pytest.raises(RuntimeError, match="nan"), pytest.warns(UserWarning, match="Error detected"):
            fn(x)[1].backward()
    assert x.grad == 2
    assert backwards_served() == 2


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode(both, deterministic):
    deterministic()
    index = torch.randint(5, (40,))
    check(lambda compile: every_use(compile(lambda x: (x[index].sin(), x.cos())), [leaf(5, 3)]), both)


@pytest.mark.limit("Deterministic mode turned on late")
def test_deterministic_mode_turned_on_after_the_forward_is_refused_as_in_stock(debug, deterministic):
    y = debug(lambda x: x.sin())(leaf(3))
    deterministic()
    with pytest.raises(RuntimeError, match="before the forward"):
        y.sum().backward()
    assert forwards_by_plan() == [1]


def test_complex_numbers(both):
    def program(compile):
        x = leaf(3, 4, dtype=torch.cfloat)
        fn = compile(lambda x: (x * x.conj().sin(), x.abs()))
        tangents = torch.randn(4, 3, dtype=torch.cfloat).t(), expanded(3, 4)
        return [torch.autograd.grad(fn(x)[used], x, tangents[used]) for used in (0, 1)]

    check(program, both, 1e-4)


def test_a_nested_compile_region(both):
    @torch.compiler.nested_compile_region
    def block(x, w):
        return (x @ w).tanh()

    def stack(x, a, b):
        hidden = block(x, a)
        return hidden * 2, block(hidden, b)

    check(lambda compile: every_use(compile(stack), [leaf(3, 4), leaf(4, 4), leaf(4, 4)]), both, 1e-4)


calls = []


@torch.library.custom_op("lazybwd_tests::note", mutates_args=())
def note(value: torch.Tensor) -> None:
    calls.append(value.sum().item())


note.register_fake(lambda value: None)
torch.library._register_effectful_op("lazybwd_tests::note", torch.library.EffectType.ORDERED)


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        note(tangent)
        return tangent


@pytest.mark.limit("An effect behind an unused output")
def test_an_effect_in_a_backward_runs_even_for_an_unused_output(both):
    fn, x, w = both(lambda x, w: (x.sin(), Noted.apply(w))), leaf(3), leaf(3)
    calls.clear()
    fn(x, w)[0].sum().backward()
    assert w.grad is None
    fn(x, w)[1].sum().backward()
    assert calls == [0, 3]


@pytest.mark.limit("Separate backwards without `retain_graph`")
def test_a_forward_with_an_effect_is_not_replayed_for_a_separate_backward(debug):
    first, second = debug(lambda x: (note(x.detach()), (trunk := x.exp()).sin(), trunk.cos())[1:])(leaf(3))
    first.sum().backward()
    with pytest.raises(RuntimeError, match=r"retain_graph=True.*side effects"):
        second.sum().backward()


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_region_with_an_effect_stays_with_its_first_plan(debug, where):
    model, x = Heads(), leaf(256, 32)

    def noting(x):
        if where == "forward":
            note(x.detach())
        return model(Noted.apply(x) if where == "backward" else x)

    fn = debug(noting)
    settle(lambda: fn(x))
    assert forwards_by_plan() == [SETTLING_STEPS]


def test_an_effect_in_a_backward_runs_even_without_any_tangent(debug):
    y = debug(lambda w: Noted.apply(w))(leaf(3))
    calls.clear()
    PassesNone.apply(y).sum().backward()
    assert calls == [0]
    assert backwards_served() == 1
