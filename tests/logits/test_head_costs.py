"""What a head that goes by chunks computes, holds and compiles."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, grads, leaf, memory, operators_run, reasons
from support.language_models import BATCH, LOSSES, LanguageModel, by_token, chunked
from support.stand_ins.graph_trees import graph_trees
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from lazybwd.logits.chunked.kernel import KERNELS

WIDTH, CLASSES, LENGTH = 16, 4096, 512


def rows_multiplied(step):
    """By the head's weight, in all its matmuls."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        step()
    factors = [
        event.input_shapes[event.name != "aten::mm" :][:2]
        for event in profiler.events()
        if event.name in ("aten::mm", "aten::addmm_", "aten::addmm")
    ]
    return sum(a[0] * a[1] * b[1] for a, b in factors if CLASSES in (*a, *b)) / (WIDTH * CLASSES)


def wide(loss="mean", **keywords):
    return LanguageModel(LOSSES[loss], width=WIDTH, classes=CLASSES, returned=False, **keywords)


@pytest.mark.parametrize(
    ("loss", "frozen", "matmuls"),
    [
        ("mean", False, 3),
        ("mean", True, 2),
        ("a mean for each text", False, 3),
        ("squared by token", True, 2),
        ("squared by token", False, 4),
    ],
)
def test_only_the_labelled_rows_are_multiplied(debug, loss, frozen, matmuls):
    model = wide(loss)
    model.head.requires_grad_(not frozen)
    forward, batch = chunked(debug, model), model.batch(0.3, LENGTH)
    forward(*batch)[0].backward()
    assert rows_multiplied(lambda: forward(*batch)[0].backward()) == matmuls * (batch[1] >= 0).sum()


@pytest.mark.limit("A fourth matmul")
def test_a_late_gradient_keeps_no_logits_and_takes_only_the_rows_that_have_a_tangent(both):
    model = LanguageModel(by_token, width=WIDTH, classes=CLASSES, returned=False)
    forward, batch, rows = chunked(both, model), model.batch(1, LENGTH), BATCH * LENGTH
    tangent = torch.randn(BATCH, LENGTH) * (torch.arange(LENGTH) % 4 == 0)
    forward(*batch)[0].backward(tangent)
    assert rows_multiplied(lambda: forward(*batch)[0].backward(tangent)) == rows + 3 * rows / 4
    assert memory(lambda: forward(*batch)).held < rows * CLASSES * 4 / 20


@pytest.mark.limit("Losses that need whole logits")
def test_under_cuda_graphs_a_late_gradient_has_its_whole_logits():
    model = wide("squared by token")
    with graph_trees():
        torch.compile(model, backend="lazybwd", mode="reduce-overhead")(*model.batch(length=LENGTH))[0].backward()
    assert counts("chunked_forwards") == [0] and "a CUDA graph would" in reasons("not_chunked")


def test_rows_that_a_mask_leaves_out_are_not_multiplied(debug):
    model = wide("masked")
    forward, batch = chunked(debug, model), model.batch(1, LENGTH)
    forward(*batch)[0].backward()
    assert rows_multiplied(lambda: forward(*batch)[0].backward()) == 3 * (batch[1] % 3 > 0).sum()


@pytest.mark.limit("A forward with no backward")
def test_only_a_forward_in_grad_mode_computes_gradients(debug):
    model = wide()
    forward, batch = chunked(debug, model), model.batch(1, LENGTH)
    for enabled, matmuls in ((True, 3), (False, 1)):
        with torch.set_grad_enabled(enabled):
            forward(*batch)
            assert rows_multiplied(lambda: forward(*batch)) == matmuls * BATCH * LENGTH


def test_returned_logits_cost_no_matmul_until_they_are_read(debug):
    model = LanguageModel(width=WIDTH, classes=CLASSES)
    forward, batch = chunked(debug, model), model.batch(0.3, LENGTH)
    loss, logits = forward(*batch)
    loss.backward()
    assert counts("chunked_forwards", "deferred_forwards", "deferred_computed") == [1, 1, 0]
    assert rows_multiplied(lambda: forward(*batch)[0].backward()) == 3 * (batch[1] >= 0).sum()
    assert rows_multiplied(logits.data_ptr) == BATCH * LENGTH


def test_padded_batches_hold_one_chunk_and_compile_nothing_more(unpadded):
    model = LanguageModel(tied=True, width=WIDTH, classes=CLASSES)
    forward = unpadded(model)
    for step in range(3):
        batch = model.batch(length=LENGTH - step)
        for each in batch:
            torch._dynamo.maybe_mark_dynamic(each, 1)  # As Dynamo would, after a compile for the first length alone.
        forward(*batch)[0].backward()
    before = dict(counters["inductor"]), counts("plans", "variants")
    for labelled, length in ((1, LENGTH), (0.001, 333), (0, 2), (0.5, 417)):
        batch = model.batch(labelled, length)
        assert memory(lambda: forward(*batch)[0].backward()).peak < 4 * BATCH * LENGTH * CLASSES / 3  # noqa: B023
    assert (dict(counters["inductor"]), counts("plans", "variants")) == before


def test_a_changing_number_of_classes_compiles_nothing_more(inductor, small_heads):
    """As with in-batch negatives. Some of the numbers are aligned, and some are not."""

    def program(compile):
        forward, found = compile(lambda q, k: F.cross_entropy(q @ k.T, torch.arange(len(q))), dynamic=True), []
        for rows in (192, 70, 320, 333):
            inputs = leaf(rows, 4), leaf(rows, 4)
            found.append(torch.autograd.grad(forward(*inputs), inputs))
            compiled.append(dict(counters["inductor"]))
        return found

    compiled = []
    check(program, inductor, 1e-4)
    assert compiled[-4] == compiled[-1] and counts("chunked_forwards") == [4]


def test_a_tied_weight_has_one_gradient(unpadded):
    model = LanguageModel(tied=True, returned=False, width=512, classes=CLASSES)
    model.body.requires_grad_(False)
    forward, batch = chunked(unpadded, model), model.batch(0.05, 86)
    for _ in range(2):
        forward(*batch)[0].backward()
    for has_grad in (True, False):
        if not has_grad:
            model.zero_grad()
        assert memory(lambda: forward(*batch)[0].backward()).peak < 1.5 * model.head.weight.nbytes


def test_a_bfloat16_head_with_few_rows_holds_its_logits_and_no_float32_gradient(debug):
    model = LanguageModel(returned=False, width=256, classes=CLASSES).bfloat16()
    forward, batch = chunked(debug, model), model.batch(0.5, 100)
    forward(*batch)[0].backward()
    assert memory(lambda: forward(*batch)).held < model.head.weight.nbytes
    assert rows_multiplied(lambda: forward(*batch)[0].backward()) == 3 * (batch[1] >= 0).sum() * 256 / WIDTH


def test_a_kept_loss_holds_nothing_of_its_step(debug, small_heads):
    model = LanguageModel(width=WIDTH, classes=CLASSES)
    forward = chunked(debug, model)
    forward()[0].backward()

    def step():
        loss = forward()[0]
        loss.backward()
        return loss

    assert memory(step).held < 100


def test_a_loss_without_a_backward_is_freed_at_once(debug, small_heads):
    forward = chunked(debug, LanguageModel())
    gc.disable()
    try:
        node = weakref.ref(forward()[0].grad_fn)
        assert node() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("loss", "reads"), [("masked", 1), ("squared by token", 2)])
def test_a_head_reads_one_number_of_its_device_for_each_pass(debug, small_heads, loss, reads):
    forward = chunked(debug, LanguageModel(LOSSES[loss], returned=False))
    forward()[0].backward()
    assert operators_run(lambda: forward()[0].backward()).count("lazybwd::count_rows") == reads


@pytest.mark.parametrize("returned", [False, True])
def test_under_cuda_graphs_it_reads_none(small_heads, returned):
    def program(compile):
        model, found = LanguageModel(returned=returned), []
        forward = chunked(compile, model)
        for labelled in (0.5, 0.2, 1, 0.7):
            model.zero_grad()
            batch = model.batch(labelled)
            assert "lazybwd::count_rows" not in operators_run(lambda: forward(*batch)[0].backward())  # noqa: B023
            found.append([each.clone() for each in grads(model)])
        return found

    with graph_trees() as trees:
        check(program, functools.partial(torch.compile, backend="lazybwd", mode="reduce-overhead"), 1e-4)
    assert trees.calls[-2:] == ["replay forward at 0", "replay backward at 1"]


def test_a_warm_start_traces_nothing(inductor, small_heads):
    model = LanguageModel(LOSSES["masked"], returned=False)
    for _ in range(2):
        torch.compiler.reset()
        KERNELS.clear()
        before = counters["aot_autograd"].copy()
        chunked(inductor, model)()[0].backward()
    found = counters["aot_autograd"] - before
    assert [found[f"autograd_cache_{outcome}"] for outcome in ("hit", "miss", "bypass")] == [2, 0, 0]
