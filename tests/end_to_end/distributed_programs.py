"""Programs for two gloo ranks, each compared with eager. Run by test_distributed_training.py."""

import datetime
import functools
import json
import sys
import traceback
import warnings
from contextlib import nullcontext
from unittest import mock

import distributed_losses
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from support import SETTLING_STEPS, Heads, check, counts, eager, encoders, grads, leaf, mlp, operators_run
from support.haste import compile_with_haste, reset_compiler
from support.language_models import LOSSES, LanguageModel
from support.thresholds import ROW_THRESHOLDS, patched
from support.views import expanded, transposed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import lazybwd


def data(*size):
    return torch.randn(size) + dist.get_rank()


def mesh():
    return init_device_mesh("cpu", (2,))


def ddp_whose_ranks_use_different_heads(compile):
    model = Heads()
    fn = compile(DistributedDataParallel(model, find_unused_parameters=True), fullgraph=False)
    for head in [0] * SETTLING_STEPS + [dist.get_rank()] * 2:
        model.zero_grad()
        fn(data(256, 32))[head].square().mean().backward()
    assert compile is eager or counts("plans", "replays") == [2, 0]
    return grads(model)


def ddp_with_a_static_graph(compile):
    model = Heads()
    fn = compile(DistributedDataParallel(model, static_graph=True), fullgraph=False)
    for _ in range(SETTLING_STEPS):
        model.zero_grad()
        main, side = fn(data(256, 32))
        (main.mean() + side.t()[0].mean()).backward()
    return grads(model)


def ddp_split_into_buckets(compile):
    model, results = Heads(width=512), []
    fn = compile(DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True), fullgraph=False)
    for head, make in [(1, transposed), (1, expanded), *[(0, transposed)] * 2 * SETTLING_STEPS, (1, torch.randn)]:
        model.zero_grad()
        y = fn(data(16, 512))[head]
        y.backward(make(*y.shape))
        results.append(grads(model))
    assert lazybwd.stats()["regions"] != 1
    return results


class WideHead(torch.nn.Module):
    """Its logits are lazy, and no loss reduces them. A tied head needs no search for unused parameters."""

    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.trunk = torch.nn.Embedding(2048, 48), mlp(48, 2)
        self.head = torch.nn.Linear(48, 2048, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.trunk(self.embed(ids))
        return hidden, self.head(hidden)


STEPS, READ_LATE, READ_AT_ONCE = 9, 1, range(3, 9)
"""Rank 0 alone reads its logits: once after the optimiser's step, and then in every step until they are plain."""


def train_with_lazy_logits(compile, model, forward):
    """`forward` takes the number of the step, and returns a loss and logits. Returns what was read, and the weights."""
    optimiser, reads, found = torch.optim.SGD(model.parameters(), lr=0.5), dist.get_rank() == 0, []
    for step in range(STEPS):
        loss, logits = forward(step)
        if reads and step in READ_AT_ONCE:
            found.append(logits.detach().flip(0))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if reads and step == READ_LATE:
            found.append(logits.detach().flip(0))
        if compile is not eager and step == STEPS - 2:
            assert counts("deferred_forwards", "deferred_computed") == ([6, 4] if reads else [STEPS - 1, 0])
    return found, [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def train_without_a_loss_head(compile, model, fn):
    """The logits join the loss in the last step, where one rank has them plain and the other lazy."""

    def forward(step):
        hidden, logits = fn(torch.randint(1024, (256,)) + dist.get_rank())
        return hidden.square().mean() + (logits.square().mean() if step == STEPS - 1 else 0), logits

    return train_with_lazy_logits(compile, model, forward)


def train_by_chunks(compile, model, fn):
    """One rank has no label in the last step."""

    def forward(step):
        ids, labels = (each.roll(dist.get_rank(), 1) for each in model.batch(length=96))
        return fn(ids, labels.masked_fill(torch.tensor(step == STEPS - 1 and dist.get_rank() == 1), -100))

    found = train_with_lazy_logits(compile, model, forward)
    assert compile is eager or counts("chunked_forwards") == [STEPS]
    return found


def under_ddp(train, compile, model, **arguments):
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 64):
        return train(compile, model, compile(DistributedDataParallel(model, **arguments), fullgraph=False))


def under_fsdp(train, compile, model):
    """Every read comes after the weight has been resharded."""
    model.forward = compile(model.forward)
    fully_shard(model, mesh=mesh(), reshard_after_forward=True)
    return train(compile, model, model)


def ddp_with_an_unread_head(compile):
    return under_ddp(train_without_a_loss_head, compile, WideHead(), find_unused_parameters=True)


def ddp_split_into_buckets_with_an_unread_head(compile):
    found = under_ddp(train_without_a_loss_head, compile, WideHead(), bucket_cap_mb=0.001, find_unused_parameters=True)
    assert compile is eager or lazybwd.stats()["regions"] > 2
    return found


def ddp_hears_of_an_unread_head_that_it_does_not_search_for(compile):
    with torch._dynamo.config.patch(optimize_ddp=False):
        return under_ddp(train_without_a_loss_head, compile, WideHead(), find_unused_parameters=compile is eager)


def fsdp_with_an_unread_head(compile):
    return under_fsdp(train_without_a_loss_head, compile, WideHead(tied=True))


def ddp_with_a_head_by_chunks(compile, **arguments):
    return under_ddp(train_by_chunks, compile, LanguageModel(tied=True, classes=2048), **arguments)


def ddp_split_into_buckets_with_a_head_by_chunks(compile):
    return ddp_with_a_head_by_chunks(compile, bucket_cap_mb=0.0001, find_unused_parameters=True)


@mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 64)
def ddp_split_into_buckets_with_padded_micro_batches_in_bfloat16(compile):
    """What `Trainer` does. Each rank compares its own gradients, since `check` has one tolerance for all programs."""
    if compile is eager:
        return None

    def gradients(compile):
        torch.manual_seed(0)
        model = LanguageModel(LOSSES["padded labels"], tied=True, width=128, classes=8192)
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.01)
        forward = compile(wrapped, fullgraph=False)
        for step, length in enumerate((60, 52, 64, 56)):
            with nullcontext() if step % 2 else wrapped.no_sync():
                with torch.autocast("cpu", torch.bfloat16):
                    loss = forward(*model.batch(length=length + dist.get_rank()))[0]
                loss.backward()
        return torch.cat([each.flatten() for each in grads(model)])

    expected = gradients(eager)
    assert (gradients(compile) - expected).norm() < 2e-2 * expected.norm()
    stats = lazybwd.stats()
    assert stats["regions"] > 2 and stats["chunked_forwards"] == 4 and stats["bytes_added_in_place"] > 0
    assert (stats["deferred_computed"], stats["fallbacks"]) == (0, 0) and any(stats["saved_bytes"])


def fsdp_with_a_head_by_chunks(compile):
    return under_fsdp(train_by_chunks, compile, LanguageModel(classes=2048))


def fsdp_with_an_unused_head(compile):
    model = Heads()
    model.forward = compile(model.forward)
    fully_shard(model, mesh=mesh())
    results = []
    for head in [0] * SETTLING_STEPS + [1]:
        model.zero_grad()
        model(data(256, 32))[head].square().mean().backward()
        results.append([None if p.grad is None else p.grad.full_tensor() for p in model.parameters()])
    assert compile is eager or counts("plans", "replays") == [2, 0]
    return results


def accumulate(model, forward, defer_sync):
    """Three steps of three micro-batches. `defer_sync` gives the context for one, and is told if more follow."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        for micro_batch in range(3):
            with defer_sync(micro_batch < 2):
                forward(data(4, 256)).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad(set_to_none=step == 1)
    assert not lazybwd.stats()["regions"] or counts("bytes_added_in_place")[0] >= 6 * 2 * 256 * 256 * 4


class Wide(torch.nn.Module):
    """Behind DDP, Dynamo does not trace a module of PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(256, 2)

    def forward(self, x):
        return self.layers(x)


def ddp_with_accumulation(compile, as_bucket_view=False):
    model = Wide()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=as_bucket_view)
    accumulate(model, compile(wrapped, fullgraph=False), lambda defer: wrapped.no_sync() if defer else nullcontext())
    return list(model.parameters())


def ddp_with_accumulation_into_its_buckets(compile):
    return ddp_with_accumulation(compile, as_bucket_view=True)


def fsdp_with_accumulation(compile):
    model = mlp(256, 2)
    model.forward = compile(model.forward)
    fully_shard(model, mesh=mesh())
    accumulate(model, model, lambda defer: nullcontext(model.set_requires_gradient_sync(not defer)))
    return [parameter.full_tensor() for parameter in model.parameters()]


def fsdp_with_offloading_and_an_output_that_feeds_another(compile):
    model = mlp(256, 3)
    model.forward = compile(lambda x: ((hidden := model[1](model[0](x))), model[4](model[3](model[2](hidden)))))
    fully_shard(model, mesh=mesh())
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        outputs = model(data(4, 256))
    outputs[1].square().mean().backward()
    assert compile is eager or counts("variants", "staged_backwards") == [1, 1]
    return [parameter.grad.full_tensor() for parameter in model.parameters()]


def hooks_that_reduce_each_gradient_as_it_finishes(compile):
    model, pending = mlp(256, 3), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: pending.append(dist.all_reduce(p.grad, async_op=True)))
    compile(model)(data(4, 256)).square().mean().backward()
    for work in pending:
        work.wait()
    assert compile is eager or counts("staged_backwards") == [1]
    return grads(model)


def dtensor_tangents_keep_their_placement(compile):
    devices, full, results = mesh(), torch.randn(8, 6), []
    x, fn = distribute_tensor(torch.randn(8, 6), devices, [Replicate()]).requires_grad_(), compile(lambda x: x * 3)
    tangents = [distribute_tensor(full, devices, [placement]) for placement in (Shard(0), Replicate(), Shard(1))]
    for tangent in [*tangents, DTensor.from_local(full / 2, devices, [Partial()])]:
        (gradient,) = torch.autograd.grad(fn(x), x, tangent)
        ran = operators_run(functools.partial(torch.autograd.grad, fn(x), x, tangent))
        results.append((str(gradient.placements), gradient.full_tensor(), [name for name in ran if "c10d" in name]))
    return results


def dtensor_with_a_slim_plan_and_a_revived_head(compile):
    devices = mesh()
    x, w = (distribute_tensor(torch.randn(512, 64), devices, [Shard(0)]).requires_grad_() for _ in range(2))
    fn, results = compile(lambda x, w: (x.sin(), (x * w).exp())), []
    for head in [0] * SETTLING_STEPS + [1]:
        y = fn(x, w)[head]
        results += torch.autograd.grad(y, (x, w), torch.ones_like(y), allow_unused=True)
    assert compile is eager or counts("plans", "replays") == [2, 0]
    return [None if gradient is None else gradient.full_tensor() for gradient in results]


def a_region_with_collectives_takes_any_placement(compile):
    devices, full = mesh(), torch.randn(8, 6)
    x = distribute_tensor(torch.randn(8, 6), devices, [Shard(0)]).requires_grad_()
    fn = compile(lambda x: x.redistribute(placements=[Replicate()]).sin())
    tangents = [distribute_tensor(full, devices, [placement]) for placement in (Replicate(), Shard(1))]
    results = [torch.autograd.grad(fn(x), x, tangent)[0].full_tensor() for tangent in tangents]
    assert lazybwd.stats()["replays"] == 0
    return results


class AllReducesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        return collectives.wait_tensor(collectives.all_reduce(tangent, "sum", dist.group.WORLD))


def ranks_that_use_different_outputs_run_the_same_collectives(compile):
    """Eager would hang, so it is given zeros for the output that a rank leaves out."""
    x, w = leaf(512, 64), leaf(512, 64)
    fn = compile(lambda x, w: (x.exp(), AllReducesItsGradient.apply(w).sin()))
    for _ in range(SETTLING_STEPS):
        first, second = fn(x, w)
        in_eager = not lazybwd.stats()["regions"]
        (first.mean() + (second.mean() * dist.get_rank() if in_eager or dist.get_rank() else 0)).backward()
    assert lazybwd.stats()["plans"] <= 1
    return x.grad, dist.get_rank() and w.grad


def a_collective_between_two_outputs_is_never_run_twice(compile):
    x = leaf(4)
    features, scores = compile(lambda x: ((features := x.sin()), AllReducesItsGradient.apply(features)))(x)
    if compile is not eager:
        with features.register_hook(print), pytest.raises(RuntimeError, match="must not run twice"):
            scores.sum().backward(retain_graph=True)
    scores.sum().backward()
    return x.grad


def a_tangent_that_is_still_being_reduced(compile):
    x = leaf(4, 6)
    tangent = collectives.all_reduce(data(4, 6), "sum", dist.group.WORLD)
    assert isinstance(tangent, collectives.AsyncCollectiveTensor)
    return torch.autograd.grad(compile(lambda x: x.sin())(x), x, tangent)[0] + 0


def create_graph_through_a_collective(compile):
    x = data(4).requires_grad_()
    y = compile(lambda x: AllReducesItsGradient.apply(x).sin())(x)
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0].detach()


def batches_by_rank():
    """The second rank begins without padding, so it compiles other code than the first does."""
    batches = [(encoders.padded(), encoders.unpadded()), (encoders.padded(20, 9), encoders.padded())]
    return [pair[dist.get_rank()] for pair in batches]


@patched(ROW_THRESHOLDS)
def ddp_whose_ranks_have_different_rows(compile):
    model = encoders.Encoder()
    fn = compile(DistributedDataParallel(model), fullgraph=False)
    results = [encoders.step(fn, *batch) for batch in batches_by_rank()]
    assert compile is eager or counts("rows_skipped")[0]
    return results, grads(model)


@patched(ROW_THRESHOLDS)
def ddp_split_into_buckets_whose_ranks_have_different_rows(compile):
    model = encoders.Encoder(depth=2, width=192)
    fn = compile(DistributedDataParallel(model, bucket_cap_mb=1), fullgraph=False)
    for batch in batches_by_rank():
        encoders.step(fn, *batch)
    assert compile is eager or (counts("regions")[0] > 1 and counts("rows_skipped")[0])
    return grads(model)


def ddp_split_into_buckets_ignores_skip_padding(compile):
    model = encoders.Encoder(loss=None, depth=2, width=192)
    fn = compile(DistributedDataParallel(model, bucket_cap_mb=1), fullgraph=False, options={"skip_padding": True})
    with nullcontext() if compile is eager else pytest.warns(lazybwd.FallbackWarning, match="optimize_ddp"):
        return encoders.step(fn, *encoders.padded()), grads(model)


@patched(ROW_THRESHOLDS)
def fsdp_whose_ranks_have_different_rows(compile):
    model = encoders.Encoder(depth=2)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh())
    fn = compile(model, fullgraph=False)
    results = [encoders.step(fn, *batch) for batch in batches_by_rank()]
    assert compile is eager or counts("rows_skipped")[0]
    return results, [grad.full_tensor() for grad in grads(model)]


PROGRAMS = [
    ddp_whose_ranks_have_different_rows,
    ddp_split_into_buckets_whose_ranks_have_different_rows,
    ddp_split_into_buckets_ignores_skip_padding,
    fsdp_whose_ranks_have_different_rows,
    ddp_whose_ranks_use_different_heads,
    ddp_with_a_static_graph,
    ddp_split_into_buckets,
    ddp_with_an_unread_head,
    ddp_split_into_buckets_with_an_unread_head,
    ddp_hears_of_an_unread_head_that_it_does_not_search_for,
    fsdp_with_an_unread_head,
    ddp_with_a_head_by_chunks,
    ddp_split_into_buckets_with_a_head_by_chunks,
    ddp_split_into_buckets_with_padded_micro_batches_in_bfloat16,
    fsdp_with_a_head_by_chunks,
    fsdp_with_an_unused_head,
    ddp_with_accumulation,
    ddp_with_accumulation_into_its_buckets,
    fsdp_with_accumulation,
    fsdp_with_offloading_and_an_output_that_feeds_another,
    hooks_that_reduce_each_gradient_as_it_finishes,
    dtensor_tangents_keep_their_placement,
    dtensor_with_a_slim_plan_and_a_revived_head,
    a_region_with_collectives_takes_any_placement,
    ranks_that_use_different_outputs_run_the_same_collectives,
    a_collective_between_two_outputs_is_never_run_twice,
    a_tangent_that_is_still_being_reduced,
    create_graph_through_a_collective,
    *distributed_losses.PROGRAMS,
]
ON_INDUCTOR = [a_region_with_collectives_takes_any_placement, ranks_that_use_different_outputs_run_the_same_collectives]
CASES = [(p, "lazybwd_eager") for p in PROGRAMS] + [(p, "lazybwd") for p in ON_INDUCTOR]

if __name__ == "__main__":
    compile_with_haste()
    rank, store = int(sys.argv[1]), sys.argv[2]
    warnings.simplefilter("error", lazybwd.FallbackWarning)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    outcomes = {}
    for program, backend in CASES:
        reset_compiler()
        try:
            check(program, functools.partial(torch.compile, backend=backend, fullgraph=True), 1e-4)
            outcomes[f"{program.__name__}-{backend}"] = "ok"
        except Exception:
            outcomes[f"{program.__name__}-{backend}"] = traceback.format_exc()
    print(json.dumps(outcomes))
    dist.destroy_process_group()
