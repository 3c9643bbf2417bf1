"""A tangent is read where it lies, and its gradient leaves in the layout of its leaf."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_same, backwards_served, check, counts, forwards_by_plan, leaf, memory
from support.cases import on_both
from support.views import LAYOUTS, expanded, misaligned, sliced, transposed, view_chains

import lazybwd
from lazybwd.compiler import input_layouts

SIZE = (3, 4, 6)


def four_heads(x, w, b):
    hidden = (x @ w + b).tanh()
    flat = hidden.transpose(0, 1).reshape(4, -1).sin()
    return hidden * 2, F.layer_norm(hidden, (6,), b), flat.view(4, 3, 6).transpose(0, 1), x.exp() @ w


@pytest.mark.parametrize(
    ("backend", "examples", "dynamic"),
    [
        ("lazybwd_eager", 150, False),
        ("lazybwd_eager", 150, True),
        pytest.param("lazybwd", 6, False, marks=pytest.mark.slow),
        ("lazybwd", 6, True),
    ],
)
def test_any_views_as_tangents_of_any_outputs_give_eager_gradients(backend, examples, dynamic):
    fn = torch.compile(four_heads, backend=backend, dynamic=dynamic, fullgraph=True, options={"max_variants": 1000})

    @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.dictionaries(st.integers(0, 3), view_chains(SIZE), min_size=1))
    def compare(makers):
        inputs, tangents = (leaf(3, 4, 5), leaf(5, 6), leaf(6)), [make() for make in makers.values()]
        before = [tangent.clone() for tangent in tangents]
        got, want = (
            torch.autograd.grad([outputs[i] for i in makers], inputs, tangents, allow_unused=True)
            for outputs in (fn(*inputs), four_heads(*inputs))
        )
        assert_same(got, want, 1e-4)
        assert_same(tangents, before, 0)

    compare()
    assert lazybwd.stats()["bytes_not_copied"] > 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pointwise_backward_allocates_only_its_gradient(unpadded, dynamic):
    fn, x = unpadded(lambda x: x.tanh() * x, dynamic=dynamic), leaf(16, 24, 40)
    for make in (transposed, expanded, sliced, misaligned):
        tangent = make(*x.shape)
        fn(x).backward(tangent)
        x.grad, y = None, fn(x)
        assert memory(lambda: y.backward(tangent)).allocated == x.nbytes  # noqa: B023
        assert_same(x.grad, torch.autograd.grad(x.tanh() * x, x, tangent)[0])
    assert lazybwd.stats()["copies"] == 0


def test_a_matmul_reads_a_transposed_or_sliced_tangent_in_place(inductor):
    fn, x, w = inductor(lambda x, w: x @ w), leaf(64, 8), leaf(8, 256)
    for make in (transposed, sliced):
        tangent = make(64, 256)
        assert_same(torch.autograd.grad(fn(x, w), (x, w), tangent), torch.autograd.grad(x @ w, (x, w), tangent), 1e-4)
        y = fn(x, w)
        assert memory(lambda: torch.autograd.grad(y, (x, w), tangent)).allocated < tangent.nbytes  # noqa: B023
    assert counts("variants", "copies") == [2, 0]


def test_a_tangent_that_a_matmul_would_copy_anyway_shares_the_dense_variant(debug):
    fn, x, w = debug(lambda x, w: x @ w), leaf(6, 8), leaf(8, 5)
    fn(x, w).backward(torch.randn(6, 5))
    fn(x, w).sum().backward()
    assert (lazybwd.stats()["variants"], lazybwd.stats()["copies"]) == (1, 1)


@pytest.mark.parametrize("copying_is_faster", [False, True])
def test_max_autotune_follows_the_timing(inductor, monkeypatch, copying_is_faster):
    time, results = input_layouts.inductor.milliseconds, iter([2, 1] if copying_is_faster else [1, 2])
    monkeypatch.setattr(input_layouts.inductor, "milliseconds", lambda run, device: time(run, device) and next(results))

    def program(compile):
        x = leaf(8, 16)
        return torch.autograd.grad(compile(lambda x: x.sin(), mode="max-autotune")(x), x, transposed(8, 16))

    check(program, inductor)
    assert next(results, None) is None
    assert lazybwd.stats()["copies"] == copying_is_faster


def test_max_autotune_does_not_hold_the_activations_twice_while_it_times(unpadded, monkeypatch):
    def deep(x, *weights):
        for weight in weights:
            x = (x @ weight).sin()
        return x

    monkeypatch.setattr(input_layouts.inductor, "milliseconds", lambda run, device: run() or 1)
    x, weights, tangent = leaf(1024, 16), [leaf(16, 16) for _ in range(12)], transposed(1024, 16)
    with torch._inductor.config.patch(max_autotune_gemm_backends="ATEN"):
        y = unpadded(deep, mode="max-autotune")(x, *weights)
    activations = lazybwd.stats()["saved_bytes"][0]
    assert activations >= 12 * x.nbytes
    assert 2 * x.nbytes <= memory(lambda: y.backward(tangent)).peak < activations * 0.6


def test_a_gradient_leaves_in_the_layout_of_its_leaf(inductor):
    fn, x, other = (
        inductor(lambda x, other: (other * x).sin()),
        transposed(48, 32).requires_grad_(),
        torch.randn(48, 32),
    )
    tangent = torch.randn(48, 32)
    fn(x, other).backward(tangent)
    x.grad, y = None, fn(x, other)
    assert memory(lambda: y.backward(tangent)).allocated == x.nbytes
    assert x.grad.stride() == x.stride()
    assert backwards_served() == 2


@pytest.mark.parametrize("make", [torch.randn, transposed])
def test_a_gradient_that_accumulates_is_not_a_view_of_the_tangent(both, make):
    def program(compile):
        fn, a, b, tangent = compile(lambda a, b: (a.view(6, 4) + b.t()) * 1.0), leaf(24), leaf(4, 6), make(6, 4)
        for _ in range(3):
            fn(a, b).backward(tangent)
        return a.grad, b.grad, tangent

    check(program, both)


HALVES = {
    "chunk": lambda tangent: tangent.chunk(2),
    "unbind": lambda tangent: tangent.view(2, 3, 4).unbind(),
    "as_strided": lambda tangent: tuple(tangent.as_strided((3, 4), (4, 1), offset) for offset in (0, 12)),
}


@pytest.mark.parametrize("halves", HALVES)
def test_a_gradient_that_accumulates_is_not_a_part_of_the_tangent(both, halves):
    class Join(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return torch.cat([a, b])

        @staticmethod
        def backward(ctx, tangent):
            return HALVES[halves](tangent)

    def program(compile):
        fn, a, b, tangent = compile(lambda a, b: Join.apply(a, b) * 1.0), leaf(3, 4), leaf(3, 4), torch.randn(6, 4)
        for _ in range(3):
            fn(a, b).backward(tangent)
        return a.grad, b.grad, tangent

    check(program, both)


def test_two_gradients_never_share_memory(both):
    def program(compile):
        a, b = leaf(4, 6), leaf(24)
        fn = compile(lambda a, b: (a + b.view(4, 6)).sin())
        for _ in range(2):
            fn(a, b).backward(torch.randn(4, 6))
        return a.grad, b.grad

    check(program, both)


class ScalesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        return tangent.mul_(2)


def test_a_backward_that_works_in_place_does_not_write_to_the_tangent(both):
    x, tangent = leaf(4, 3), torch.randn(4, 3)
    before = tangent.clone()
    (gradient,) = torch.autograd.grad(both(lambda x: ScalesInPlace.apply(x))(x), x, tangent)
    assert_same((tangent, gradient), (before, 2 * before))
    assert backwards_served() == 1


class ReadsStorage(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        dense = tangent.clone(memory_format=torch.contiguous_format)
        return dense.as_strided((4, 4), (1, 4), 0) + (tangent * 2).contiguous().as_strided((4, 4), (1, 1))


def test_as_strided_in_a_backward_sees_the_strides_that_it_asked_for(both):
    def program(compile):
        fn, x = compile(lambda x: ReadsStorage.apply(x)), leaf(4, 4)
        return [torch.autograd.grad(fn(x), x, make(4, 4)) for make in LAYOUTS]

    check(program, both)
    # On the debug backend the tangents are read in place. Through Inductor they are copied before the call.
    assert lazybwd.stats()["copies" if both.keywords["backend"] == "lazybwd" else "bytes_not_copied"] > 0


@torch.library.custom_op("lazybwd_tests::row_sums", mutates_args=())
def row_sums(matrix: torch.Tensor) -> torch.Tensor:
    assert matrix.stride() == (matrix.shape[1], 1)
    assert matrix.data_ptr() % 16 == 0
    return matrix.cumsum(1)


row_sums.register_fake(lambda matrix: matrix.new_empty(matrix.shape))


class NeedsRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1, x * 2

    @staticmethod
    def backward(ctx, first, second):
        return row_sums(first.contiguous()) + row_sums((second * 3).contiguous())


def test_a_custom_operator_gets_the_strides_that_it_demands(both):
    def program(compile):
        fn, x = compile(lambda x: NeedsRows.apply(x)), leaf(5, 4)
        return [torch.autograd.grad(fn(x)[i], x, make(5, 4)) for make in (transposed, expanded) for i in (0, 1)]

    check(program, both)


def test_a_custom_operator_gets_an_aligned_copy_of_a_misaligned_tangent(debug):
    fn, x, tangent = debug(lambda x: NeedsRows.apply(x)), leaf(5, 4), misaligned(5, 4)
    assert_same(torch.autograd.grad(fn(x)[0], x, tangent)[0], tangent.cumsum(1))
    assert counts("copies") == [1]


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.float32, lambda: torch.randn(5, 4, dtype=torch.cfloat).conj().imag),
        (torch.float32, lambda: torch.randn(5, 4).relu().to_sparse()),
        (torch.cfloat, lambda: torch.randn(4, 5, dtype=torch.cfloat).mH),
        (torch.cfloat, lambda: torch.randn(21, dtype=torch.cfloat)[1:].view(5, 4)),
    ],
    ids=["negative", "sparse", "conjugate", "misaligned_complex"],
)
@pytest.mark.limit("Sparse and DTensor tangents")
def test_lazy_and_sparse_tangents_are_converted(both, dtype, make):
    fn, x, tangent = both(lambda x: x * x + x), leaf(5, 4, dtype=dtype), make()
    fn(x).backward(torch.randn_like(x))
    assert_same(torch.autograd.grad(fn(x), x, tangent), torch.autograd.grad(x * x + x, x, tangent.to_dense()))
    assert backwards_served() == 2


TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float64: 1e-12}


@on_both("dtype", TOLERANCES, inductor=[torch.float16])
def test_other_dtypes(both, dtype):
    def program(compile):
        x = leaf(6, 20, dtype=dtype)
        return torch.autograd.grad(compile(lambda x: (x.sin(), x.exp()))(x)[0], x, torch.randn(20, 6).to(dtype).t())

    check(program, both, TOLERANCES[dtype])


def test_empty_and_zero_dimensional_tensors(both):
    def program(compile):
        nothing, number = leaf(0, 3), leaf()
        first, second = compile(lambda a, b: (a * b, b.sin()))(nothing, number)
        return torch.autograd.grad([first, second], [nothing, number], [torch.randn(3, 0).t(), torch.randn(4)[3]])

    check(program, both)


def test_forward_outputs_keep_eager_strides(inductor):
    def program(compile):
        return [y.stride() for y in compile(lambda x: (x.t().sin(), x.t() + 1, x.sum(0).expand(2, 4)))(leaf(3, 4))]

    check(program, inductor, reaches_backward=False)
    assert forwards_by_plan() == [1]


def test_saved_tensors_may_come_back_from_a_hook_with_other_strides(both):
    def program(compile):
        x, w = leaf(6, 8), leaf(5, 8)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().t().contiguous().t(), lambda t: t):
            y = compile(lambda x, w: (x @ w.t()).sin() * x[:, :1].expand(6, 5))(x, w)
        return torch.autograd.grad(y.sum(), (x, w))

    check(program, both, 1e-4)


def test_size_one_strides_of_a_weight_recompile_nothing(both):
    model, x = torch.nn.Conv2d(8, 8, 1), torch.randn(2, 8, 5, 5)
    fn = both(model)
    before = fn(x)
    before.backward(torch.randn_like(before))
    model.weight.data = model.weight.data.as_strided(model.weight.shape, (8, 1, 8, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        after = fn(x)
        got = torch.autograd.grad(after, model.weight, before.detach())
    assert after.stride() == before.stride()
    assert_same(got, torch.autograd.grad(model(x), model.weight, before.detach()), 1e-4)
    assert backwards_served() == 2
