"""The report's verdict, and its estimates for one steady step. PyTorch's FLOP counter on eager is the oracle."""

import gc
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import Heads, counts, leaf, mlp, settle, step_in_hooks
from support.cases import slow
from support.profiling import products
from support.views import transposed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lazybwd

SPARED = "flops_spared", "bytes_moved_spared", "memory_bytes_spared"


def counted(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def dense_backward(*outputs):
    torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])


def train(fn, *inputs, steps=1, model=None):
    for _ in range(steps):
        (model or fn).zero_grad()
        dense_backward(fn(*inputs))


def step():
    return json.loads(json.dumps(lazybwd.explain().step))


def spared():
    return [step()[key] for key in SPARED]


def test_a_few_bytes_are_no_gain_however_small_the_step_and_however_long_the_run(debug):
    fn, x = debug(lambda x: x.sin()), leaf(4, 4)
    for _ in range(1100):
        fn(x).backward(transposed(4, 4))
    report = lazybwd.explain()
    assert report.regions[0]["bytes_not_copied"] == 1100 * 64
    assert report.step["memory_bytes_spared"] == 64
    assert not report.helped
    assert str(report).startswith("lazybwd made no measurable gain")


@pytest.mark.parametrize(("depth", "helps"), [(1, True), (64, False)])
def test_one_gain_is_weighed_against_the_step(debug, depth, helps):
    blocks, x = [debug(mlp(128, 1)) for _ in range(depth)], leaf(256, 128)
    for block in blocks:
        x = block(x)
    x.backward(transposed(256, 128))
    assert step()["memory_bytes_spared"] == x.nbytes
    assert lazybwd.explain().helped == helps


def test_a_backward_that_stock_refuses_always_helps(debug):
    x = leaf(3)
    torch.autograd.grad(debug(lambda x: x.sin())(x).sum(), x, create_graph=True)
    assert lazybwd.explain().helped
    assert "lazybwd helped: it ran 1 backward that stock refuses" in str(lazybwd.explain())


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        x = torch.einsum("...ij,jk->...ik", x @ self.weight, self.weight)
        return torch.baddbmm(x, x.bmm(x.mT), x)


MODELS = {
    "linear": (lambda: mlp(8, 2), (3, 5, 8)),
    "products": (Products, (3, 5, 8)),
    "convolutions": (lambda: nn.Sequential(nn.Conv2d(4, 6, 3, 2), nn.ConvTranspose2d(6, 2, 2)), (2, 4, 9, 9)),
    "recurrent": (lambda: nn.GRUCell(8, 6), (3, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0), (5, 3, 8)),
}


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [(name, dynamic) for name in MODELS for dynamic in (False, True) if name != "transformer"]
    + [("transformer", False), slow("transformer", True)],
)
def test_a_plain_step_has_eagers_flops_and_spares_nothing(debug, name, dynamic):
    model, size = MODELS[name][0](), MODELS[name][1]
    fn, larger = debug(model, dynamic=dynamic), (7, *size[1:])
    with sdpa_kernel(SDPBackend.MATH):  # The counter does not know the CPU's fused kernel.
        train(fn, torch.randn(size))
        train(fn, torch.randn(larger), steps=2)
        assert step()["flops"] == counted(lambda: train(model, torch.randn(larger)))
    assert spared() == [0, 0, 0]
    assert not lazybwd.explain().helped


def test_fused_attention_counts_as_it_does_on_a_gpu(debug):
    q, k, v = leaf(2, 3, 5, 8), leaf(2, 3, 7, 8), leaf(2, 3, 7, 8)
    dense_backward(debug(lambda *each: F.scaled_dot_product_attention(*each))(q, k, v))
    formulas = torch.utils.flop_counter
    shapes = q.shape, k.shape, v.shape
    assert step()["flops"] == formulas.sdpa_flop_count(*shapes) + formulas.sdpa_backward_flop_count(q.shape, *shapes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_pruned_work_is_that_of_one_step_under_the_plan_in_use(debug, dynamic):
    model, x = Heads(), torch.randn(256, 32)
    fn = debug(model, dynamic=dynamic)
    fn(x)[0].square().mean().backward()
    first = step()
    settle(lambda: fn(x))
    settle(lambda: fn(x))
    stock, ours = counted(lambda: dense_backward(*model(x))), counted(lambda: dense_backward(model(x)[0]))
    assert (step()["flops"], step()["flops_spared"]) == (first["flops"], first["flops_spared"]) == (stock, stock - ours)
    not_saved = lazybwd.explain().regions[0]["plans"][1]["bytes_not_saved"]
    assert step()["memory_bytes_spared"] - first["memory_bytes_spared"] == not_saved > 0


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(128, 1), nn.Linear(128, 2048)

    def forward(self, x):
        hidden = self.body(x)
        return hidden.square().mean(), self.head(hidden)


def test_lazy_logits_spare_their_forward_until_they_are_read(debug):
    model, x = Wide(), torch.randn(1024, 128)
    fn, head = debug(model), counted(lambda: model.head(x))
    stock, ours = counted(lambda: dense_backward(*model(x))), counted(lambda: dense_backward(model.body(x)))
    model.zero_grad()
    fn(x)[0].backward()
    assert counts("deferred_forwards") == [1]
    assert (step()["flops"], step()["flops_spared"]) == (stock, stock - ours)
    unread, logits_size = step()["memory_bytes_spared"], 1024 * 2048 * 4
    assert 1.5 * logits_size < unread < 2.1 * logits_size  # The logits and their zeros, less the copy of the weight.
    for lazy_forwards in (2, 3, 4, 4, 4):
        model.zero_grad()
        loss, logits = fn(x)
        logits.sum(0)
        loss.backward()
        assert counts("deferred_forwards") == [lazy_forwards]
        assert (step()["flops"], step()["flops_spared"]) == (stock, stock - ours - head)
        assert step()["memory_bytes_spared"] == pytest.approx(unread - logits_size, rel=0.25)


@pytest.mark.parametrize("trained", ["body head", "body", "head"])
def test_a_loss_outside_the_model_that_needs_whole_logits_is_no_gain(debug, trained):
    model, x, labels = Wide(), torch.randn(1024, 128), torch.randint(2048, (1024,))
    for name, part in model.named_children():
        part.requires_grad_(name in trained)

    def logits():
        return model.head(model.body(x))

    fn, stock = debug(logits), counted(lambda: dense_backward(logits()))
    for lazy_forwards in (1, 2, 3, 3, 3):
        model.zero_grad()
        F.cross_entropy(fn().flip(0), labels).backward()
        assert counts("deferred_forwards") == [lazy_forwards]
        assert (step()["flops"], step()["flops_spared"]) == (stock, 0)
        assert str(lazybwd.explain()).startswith("lazybwd made no measurable gain")
    assert step()["memory_bytes_spared"] == pytest.approx(0, abs=0.1 * 1024 * 2048 * 4)


@pytest.mark.parametrize("trained", ["body head", "body", "head"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_outside_the_model_spares_its_logits_and_its_ignored_rows(debug, trained, reduction):
    model, x, labels = Wide(), torch.randn(1024, 128), torch.arange(1024).masked_fill(torch.arange(1024) < 600, -100)
    for name, part in model.named_children():
        part.requires_grad_(name in trained)

    def logits():
        return model.head(model.body(x))

    def train(forward):
        model.zero_grad()
        F.cross_entropy(forward(), labels, reduction=reduction).sum().backward()

    fn, stock = debug(logits, options={"skip_rows": False}), 2 * products(lambda: train(logits))
    train(fn)
    ours = 2 * products(lambda: train(fn))
    assert (step()["flops"], step()["flops_spared"]) == (stock, stock - ours) and ours < stock
    assert step()["memory_bytes_spared"] > 1024 * 2048 * 4 and lazybwd.explain().helped


def test_logits_that_are_read_beside_their_loss_cost_one_more_matmul_until_they_are_plain(debug):
    model, x, labels = Wide(), torch.randn(1024, 128), torch.randint(2048, (1024,))

    def region():
        logits = model.head(model.body(x))
        return F.cross_entropy(logits, labels), logits

    fn, stock, head = debug(region), counted(lambda: region()[0].backward()), counted(lambda: model.head(x))
    for is_lazy in (True, True, True, False, False, False, False):
        model.zero_grad()
        loss, logits = fn()
        logits.sum(0)
        loss.backward()
        assert (step()["passes"], step()["flops"], step()["flops_spared"]) == (1, stock, -head * is_lazy)


def test_a_hook_on_the_logits_is_no_gain(debug):
    model, x, labels = Wide(), torch.randn(1024, 128), torch.randint(2048, (1024,))
    loss, logits = debug(lambda: (F.cross_entropy(z := model.head(model.body(x)), labels), z))()
    logits.register_hook(torch.neg)
    loss.backward()
    assert step()["flops_spared"] == -3 * counted(lambda: model.head(x))
    assert not lazybwd.explain().helped


@pytest.mark.parametrize("returned", [False, True])
def test_a_chunked_head_spares_its_ignored_rows_and_its_logits(debug, returned):
    body, head, x = mlp(16, 1), nn.Linear(16, 1024, bias=False), torch.randn(1024, 16)
    labels = torch.arange(1024).masked_fill(torch.arange(1024) >= 256, -100)

    def model(x, labels):
        logits = head(body(x))
        return F.cross_entropy(logits, labels), logits if returned else None

    fn = debug(model)
    fn(x, labels)[0].backward()
    assert counts("chunked_forwards") == [1]
    assert step()["flops"] == counted(lambda: model(x, labels)[0].backward())
    assert step()["flops_spared"] == counted(lambda: dense_backward(head(leaf(768, 16))))
    assert step()["memory_bytes_spared"] > 1.5 * 1024 * 1024 * 4
    assert lazybwd.explain().helped


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_block_counts_once_for_each_call(debug, checkpointed):
    blocks, x = [mlp(16, 1) for _ in range(3)], leaf(8, 16)

    def run(blocks):
        y = x * 2
        for block in blocks:
            y = checkpoint(block, y, use_reentrant=False, early_stop=False) if checkpointed else block(y)
        dense_backward(y)

    compiled = list(map(debug, blocks))
    run(compiled)
    assert counts("regions") == [1]
    assert (step()["passes"], step()["forwards"]) == (1, 6 if checkpointed else 3)
    assert step()["flops"] == counted(lambda: run(blocks))


def test_weights_count_once_however_often_their_block_is_called(debug):
    def memory(blocks):
        dense_backward(blocks[1](blocks[0](leaf(2, 64) * 2)))
        return step()["memory_bytes"]

    first, second = debug(nn.Linear(64, 64, bias=False)), debug(nn.Linear(64, 64, bias=False))
    assert memory([first, second]) - memory([first, first]) == 2 * first.weight.nbytes  # With its gradient.


def test_micro_batches_make_one_step_wherever_the_loop_stops(debug):
    model, x = nn.Linear(512, 512, bias=False), torch.randn(4, 512)
    fn, one = debug(model), counted(lambda: train(model, x))
    for number in range(13):  # The last one finds no `.grad`.
        if number % 4 == 0:
            model.zero_grad()
        dense_backward(fn(x))
    assert (step()["passes"], step()["flops"]) == (4, 4 * one)
    assert step()["memory_bytes_spared"] == model.weight.nbytes
    assert lazybwd.explain().helped


def test_a_region_that_a_recompile_replaced_is_no_part_of_the_step(debug):
    model = mlp(128, 1)
    fn = debug(model)
    fn(torch.randn(256, 128)).backward(transposed(256, 128))
    assert lazybwd.explain().helped
    for rows in (5, 6, 7):
        train(fn, torch.randn(rows, 128))
    report = lazybwd.explain()
    assert [region["step"] is None for region in report.regions] == [True, False]
    assert report.step["flops"] == counted(lambda: train(model, torch.randn(7, 128)))
    assert not report.helped
    assert "It is no part of the steady step." in report.details()


def test_a_teacher_is_a_part_of_the_step_and_an_evaluation_is_not(debug):
    student, teacher, x = mlp(16, 1), Heads(width=16), torch.randn(8, 16)

    def distil(student, teacher):
        with torch.no_grad():
            target = teacher(x)[1]
        (student(x) - target).square().mean().backward()

    compiled, expected = (debug(student), debug(teacher)), counted(lambda: distil(student, teacher))
    for _ in range(3):
        for _ in range(4):
            distil(*compiled)
            assert step()["flops"] == expected
        with torch.no_grad():
            for _ in range(2500):  # More than a region remembers.
                compiled[0](x)
        assert step()["flops"] == expected


def test_without_a_backward_a_step_is_one_round_of_forwards(debug):
    blocks, x = nn.Sequential(mlp(16, 1), mlp(16, 1)), torch.randn(8, 16)
    compiled = nn.Sequential(*map(debug, blocks))
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
        assert step()["flops"] == counted(lambda: blocks(x))


@pytest.mark.parametrize("frees", [False, True])
def test_stages_spare_memory_only_if_the_hooks_free_the_gradients(debug, frees):
    model = mlp(256, 4)
    for parameter in [] if frees else model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: None)
    train(debug(step_in_hooks(model, lr=0.1) if frees else model), torch.randn(4, 256))
    assert counts("staged_backwards") == [1]
    assert (step()["memory_bytes_spared"] >= 2 * model[0].weight.nbytes) == lazybwd.explain().helped == frees


def test_zeros_that_are_given_are_not_spared(debug):
    def memory(unused_gradients):
        model = Heads()
        dense_backward(debug(model, options={"unused_gradients": unused_gradients})(torch.randn(4, 32))[0])
        return step()["memory_bytes_spared"]

    assert memory("none") - memory("zeros") == sum(each.nbytes for each in Heads().side.parameters())


def test_a_report_and_its_records_keep_no_model_and_no_batch_alive(debug):
    model, x = Heads(), torch.randn(256, 32)
    fn, references = debug(model), [weakref.ref(each) for each in (model, model.main.weight, x)]
    dense_backward(fn(x)[0])
    report = lazybwd.explain(fn)
    del model, fn, x
    gc.collect()
    assert [each() for each in references] == [None] * 3
    assert lazybwd.explain().step == report.step


def test_stages_spare_the_saved_tensors_that_hooks_have_not_unpacked_yet(debug):
    x = torch.randn(1024, 128)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.half(), lambda tensor: tensor.float()):
        output = debug(mlp(128, 4))(x)
    dense_backward(output)
    assert counts("staged_backwards") == [1]
    assert step()["memory_bytes_spared"] >= 2 * x.nbytes


def test_a_lost_bet_costs_more_than_stock(debug):
    model, x = Heads(), torch.randn(256, 32)
    fn = debug(model)
    settle(lambda: fn(x))
    dense_backward(*fn(x))
    assert step()["flops_spared"] < 0
    assert step()["work_share"] < 0
