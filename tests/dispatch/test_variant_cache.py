"""One compile for each kind of backward, within a bound."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Heads, assert_same, backwards_served, check, counts, grads, leaf
from support.views import LAYOUTS, expanded, sliced, transposed
from torch.utils.checkpoint import checkpoint

import lazybwd


def assert_slope_of_sine(fn, tangent, **keywords):
    x = leaf(*tangent.shape)
    assert_same(torch.autograd.grad(fn(x), x, tangent, **keywords)[0], tangent * x.detach().cos())


@pytest.mark.parametrize("dynamic", [False, True])
def test_no_backward_is_compiled_before_its_tangents_arrive(inductor, dynamic):
    graphs = []
    fn = inductor(lambda x: x.sin().view(-1), dynamic=dynamic, options={"post_grad_custom_post_pass": graphs.append})
    for _ in range(3):
        fn(leaf(4, 3))
    assert len(graphs) == 1
    assert counts("plans", "variants") == [1, 0]


def test_inference_has_no_plan(both):
    fn, x = both(lambda x: x.sin()), leaf(3)
    with torch.no_grad():
        assert_same(fn(x), x.sin())
    with torch.inference_mode():
        assert_same(fn(torch.ones(3)), torch.ones(3).sin())
    assert counts("regions", "plans") == [2, 0]


def test_a_layout_seen_before_is_a_hit(debug):
    fn = debug(lambda x: x.sin())
    for _ in range(3):
        for make in (torch.randn, transposed, expanded):
            assert_slope_of_sine(fn, make(4, 5))
    assert counts("misses", "hits", "variants", "copies") == [3, 6, 3, 0]


def test_one_variant_serves_every_size_and_pitch(inductor):
    fn = inductor(lambda x: x.sin(), dynamic=True)
    for rows, columns, pitch in [(12, 5, 12), (9, 5, 12), (9, 4, 8), (2, 2, 3), (4, 7, 30)]:
        assert_slope_of_sine(fn, torch.randn(rows, pitch)[:, :columns])
    assert counts("variants", "hits") == [1, 4]


def test_a_variant_checks_what_inductor_assumed(inductor):
    def pass_that_specialises(graph):
        sizes = [node.meta["val"] for node in graph.find_nodes(op="placeholder") if node.name.startswith("symbol")]
        assert all(int(size) for size in sizes)

    fn = inductor(lambda x: x.sin(), dynamic=True, options={"post_grad_custom_post_pass": pass_that_specialises})
    for length in (5, 9, 5):
        assert_slope_of_sine(fn, torch.randn(length))
    assert counts("regions", "variants") == [1, 2]


def test_saved_strides_that_follow_a_dynamic_size_are_never_frozen(inductor):
    def program(compile):
        fn, results = compile(lambda x, i: x.gather(1, i[..., None].expand(-1, -1, 4)).sin(), dynamic=True), []
        for length in (7, 3, 9):
            x = leaf(2, 12, 4)
            results += torch.autograd.grad(fn(x, torch.randint(12, (2, length))).sum(), x)
        return results

    check(program, inductor)
    assert counts("variants") == [1]


def test_a_convolution_of_dynamic_size_reads_its_saved_tensors_as_inductor_left_them(inductor):
    def program(compile):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.SiLU(), torch.nn.Conv2d(8, 4, 3))
        fn = compile(model, dynamic=True)
        for size in [(2, 3, 9, 8), (4, 3, 7, 11)]:
            y = fn(torch.randn(size))
            y.backward(torch.empty_like(y).copy_(torch.randn(y.shape)) / y.numel())
        return grads(model)

    check(program, inductor, 1e-4)
    assert counts("copies") == [0]


@pytest.mark.parametrize("limit", [1, 3])
def test_past_the_bound_tangents_are_copied(debug, limit):
    fn = debug(lambda x: x.sin(), options={"max_variants": limit})
    for pitch in range(6, 16):
        assert_slope_of_sine(fn, torch.randn(4, pitch)[:, :5], retain_graph=pitch % 2 == 0)
    assert counts("variants", "copies") == [limit, 11 - limit]


@pytest.mark.parametrize("limit", [1, 2, 4])
def test_many_layouts_leave_room_for_the_scope_and_for_the_general_variant(debug, limit):
    fn, x = debug(lambda x: (x.sin(), x.exp()), options={"max_variants": limit}), leaf(4, 5)
    for pitch in range(6, 12):
        tangent = torch.randn(4, pitch)[:, :5]
        assert_same(torch.autograd.grad(fn(x)[0], x, tangent)[0], tangent * x.cos())
    assert bool(lazybwd.stats()["zero_bytes_not_allocated"]) == (limit > 1)
    assert counts("variants") == [max(1, limit - 1)]
    assert_same(torch.autograd.grad(fn(x)[1].sum(), x)[0], x.exp())
    assert counts("variants") == [limit]


def test_what_no_variant_can_serve_runs_uncompiled_and_warns_once(debug):
    """The general variant reads `w`, which has changed."""

    def program(compile):
        fn, x, w = compile(lambda x, w: (x.sin(), w.sin()), options={"max_variants": 1}), leaf(4, 5), leaf(4, 5)
        outputs = [fn(x, w)[0] for _ in range(3)]
        w.detach().add_(1)
        return [torch.autograd.grad(y, x, transposed(4, 5)) for y in outputs]

    with pytest.warns(lazybwd.FallbackWarning, match="max_variants=1") as warned:
        check(program, debug, reaches_backward=False)
    assert sum(issubclass(warning.category, lazybwd.FallbackWarning) for warning in warned) == 1
    assert counts("variants", "fallbacks") == [1, 3]


def test_a_backward_that_redraws_a_mask_is_compiled_even_past_the_bound(inductor):
    def dropped(x):
        return torch.nn.functional.dropout(x.exp(), 0.5)

    fn = inductor(lambda x, w: (w.sin(), checkpoint(dropped, x, use_reentrant=False)), options={"max_variants": 1})
    x, w = leaf(64), leaf(64)
    y = fn(x, w)[1]
    w.detach().add_(1)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert counts("variants") == [2]


def test_retain_graph_may_come_and_go(both):
    def program(compile):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8), torch.nn.SiLU())
        fn, x = compile(model), torch.randn(4, 8)
        for retained in (0, 2, 0, 1):
            y = fn(x)
            for _ in range(retained):
                y.sum().backward(retain_graph=True)
            y.sum().backward()
        return grads(model)

    check(program, both)
    assert counts("variants") == [2]


def test_a_single_call_for_fewer_gradients_compiles_nothing_and_a_second_does(debug):
    model, x = Heads().side, leaf(8, 32)
    fn, tangent = debug(model), torch.randn(8, 32)
    fn(x).backward(tangent)
    for variants in (1, 2):
        assert_same(torch.autograd.grad(fn(x), x, tangent), torch.autograd.grad(model(x), x, tangent))
        assert counts("variants") == [variants]


def test_a_call_for_fewer_gradients_does_not_mind_changes_to_what_it_does_not_read(debug):
    fn, x, w = debug(lambda x, w: x * w), leaf(3), leaf(3)
    fn(x, w).backward(torch.ones(3))
    y = fn(x, w)
    x.detach().add_(1)
    assert_same(torch.autograd.grad(y, x, torch.ones(3))[0], w.detach())
    assert counts("variants") == [2]


def test_threads_that_miss_together_compile_each_variant_once(debug):
    fn, x = debug(lambda x: x.sin()), leaf(4, 5)
    tangents = [make(4, 5) for make in (transposed, expanded, sliced)] * 4
    outputs, barrier = [fn(x) for _ in tangents], threading.Barrier(len(tangents))

    def backward(y, tangent):
        barrier.wait()
        return torch.autograd.grad(y, x, tangent)[0]

    with ThreadPoolExecutor(len(tangents)) as pool:
        assert_same(list(pool.map(backward, outputs, tangents)), [t * x.detach().cos() for t in tangents])
    assert counts("variants") == [3]


def test_stock_inductor_in_the_same_process_is_untouched(inductor):
    def heads(x, w):
        return x.sin(), w.cos()

    for compile, unused in [(inductor, None), (torch.compile, torch.zeros(3)), (inductor, None)]:
        x, w = leaf(3), leaf(3)
        compile(heads)(x, w)[0].sum().backward()
        assert_same(w.grad, unused)
    assert backwards_served() == 2


def test_a_backward_inside_a_compiled_training_step(debug):
    def program(compile):
        def step(x, tangent):
            x.sin().backward(tangent)
            return x.grad * 2

        fn = compile(step, fullgraph=False)
        return [fn(leaf(4, 5), make(4, 5)) for make in LAYOUTS]

    check(program, debug)


@pytest.mark.parametrize("other", ["output", "gradient", "layout"])
def test_a_call_for_fewer_gradients_borrows_no_variant_that_would_be_wrong(debug, other):
    def program(compile):
        fn, inputs = compile(lambda a, b, c: (a * b * c, a + b + c)), [leaf(4, 5) for _ in range(3)]
        torch.autograd.grad(fn(*inputs)[0], inputs[:2], torch.randn(4, 5))
        output, wanted = fn(*inputs)[other == "output"], inputs[2 * (other == "gradient")]
        return torch.autograd.grad(output, wanted, (transposed if other == "layout" else torch.randn)(4, 5))

    check(program, debug)
    assert counts("variants") == [2]


def test_only_a_tangent_that_is_read_in_place_counts_as_bytes_not_copied(debug):
    fn = debug(lambda x: x.sin(), options={"max_variants": 2})
    for make in (torch.randn, transposed, transposed, sliced):
        assert_slope_of_sine(fn, make(4, 5))
    assert counts("bytes_not_copied", "copies") == [2 * 4 * 5 * 4, 1]


def test_a_backward_that_computes_no_gradient_compiles_nothing(debug):
    def program(compile):
        x, w = leaf(3), leaf(3)
        first, _ = compile(lambda x, w: (x.sin(), w.cos()))(x, w)
        return torch.autograd.grad(first.sum(), w, allow_unused=True)

    check(program, debug, reaches_backward=False)
    assert counts("plans", "variants") == [1, 0]
