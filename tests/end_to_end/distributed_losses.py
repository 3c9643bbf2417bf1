"""Programs for two ranks whose head is parted from its loss by FSDP or DDP, or is split across the ranks."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import counts, eager, grads
from support.language_models import WIDTH, flat
from support.logit_losses import LOSSES, Logits
from support.thresholds import HEAD_THRESHOLDS, patched
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import lazybwd

STEPS, CLASSES = 4, 100


class WithANorm(Logits):
    def __init__(self, loss=None, *, tied=False):
        super().__init__(classes=CLASSES)
        self.norm, self.loss = nn.LayerNorm(WIDTH), loss
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        logits = self.head(self.norm(self.body(self.embed(ids)).tanh()))
        return (self.loss(logits, None, ids) if self.loss else None), logits


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(compile, model, forward, outside):
    """Each rank has its own batches. The first alone reads its logits once, after the weight has been resharded."""
    optimiser, found = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(STEPS):
        loss, logits = forward(ids := (model.batch() + dist.get_rank()) % CLASSES)
        (loss := outside(logits, None, ids) if outside else loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        found += [loss.detach(), *([logits.detach().cumsum(-1)] if (step, dist.get_rank()) == (1, 0) else [])]
    if compile is not eager:
        expected = [STEPS, STEPS, 1 - dist.get_rank()]
        assert counts("chunked_forwards", "deferred_forwards", "deferred_computed") == expected, (
            lazybwd.explain().details()
        )
    return found, [full(each) for each in model.parameters()]


@patched(HEAD_THRESHOLDS)
def sharded(compile, inside=None, outside=None, *, tied=False, reshards=False, **policy):
    """As accelerate and transformers do it: the last norm and the head are a unit, with a tied embedding."""
    model, mesh = WithANorm(inside, tied=tied), init_device_mesh("cpu", (2,))
    forward, unit = compile(model, fullgraph=False), [model.norm, *[model.embed] * tied, model.head]
    for modules, reshards_it in [(model.body, True), (unit, reshards), (model, False)]:
        fully_shard(modules, mesh=mesh, reshard_after_forward=reshards_it, mp_policy=MixedPrecisionPolicy(**policy))
    return train(compile, model, forward, outside)


def fsdp_whose_head_is_a_unit(compile):
    return sharded(compile, LOSSES["masked labels"])


def fsdp_whose_tied_head_is_a_unit_and_whose_loss_is_outside(compile):
    return sharded(compile, outside=LOSSES["label smoother"], tied=True)


def fsdp_that_frees_the_heads_weight_before_its_loss_and_casts_its_logits(compile):
    return sharded(compile, LOSSES["z-loss"], reshards=True, output_dtype=torch.float32, param_dtype=torch.float64)


@patched(HEAD_THRESHOLDS)
def ddp_that_searches_for_unused_parameters_and_whose_loss_is_outside(compile):
    """`Trainer` asks for that search by default."""
    forward = compile(DistributedDataParallel(model := WithANorm(), find_unused_parameters=True), fullgraph=False)
    found = train(compile, model, forward, LOSSES["label smoother"])
    for is_hooked_first in (True, False):
        logits = forward(ids := model.batch())[1]
        loss = None if is_hooked_first else flat(logits, ids)
        logits.register_hook(torch.neg)
        (flat(logits, ids) if loss is None else loss).backward()
    return found, grads(model)


@patched(HEAD_THRESHOLDS)
def split_by_dtensor(compile, layout):
    model, is_split = WithANorm(), isinstance(layout, Shard)
    style = ColwiseParallel(output_layouts=layout, use_local_output=not is_split)
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"head": style})
    with loss_parallel() if is_split else nullcontext():
        (loss := flat(compile(model)(ids := model.batch())[1], ids)).backward()
    return full(loss.detach()), list(map(full, grads(model)))


def a_head_that_is_split_and_gathers_its_logits(compile):
    return split_by_dtensor(compile, Replicate())


def a_head_that_is_split_under_loss_parallel(compile):
    return split_by_dtensor(compile, Shard(-1))


class SummedOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, tangent):
        return tangent


@patched(HEAD_THRESHOLDS)
def a_head_that_is_split_by_hand_goes_by_chunks(compile):
    """As in Megatron, each rank has half of the classes, and only numbers for each row go between the ranks."""
    model, ids = Logits(classes=CLASSES), Logits(classes=CLASSES).batch()
    expected, first = F.cross_entropy(model(ids).mT, ids), dist.get_rank() * (half := CLASSES // 2)
    model.head.weight, model.head.bias = (nn.Parameter(each[first:][:half].clone()) for each in model.head.parameters())
    logits = compile(model)(ids)
    dist.all_reduce(largest := logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    logits, is_here = logits - largest, (ids >= first) & (ids < first + half)
    picked = logits.gather(-1, ((ids - first) * is_here)[..., None])[..., 0] * is_here
    (loss := (SummedOverRanks.apply(logits.exp().sum(-1)).log() - SummedOverRanks.apply(picked)).mean()).backward()
    torch.testing.assert_close(loss, expected)
    assert compile is eager or counts("chunked_forwards", "deferred_computed") == [1, 0]
    return grads(model)


PROGRAMS = [
    ddp_that_searches_for_unused_parameters_and_whose_loss_is_outside,
    fsdp_whose_head_is_a_unit,
    fsdp_whose_tied_head_is_a_unit_and_whose_loss_is_outside,
    fsdp_that_frees_the_heads_weight_before_its_loss_and_casts_its_logits,
    a_head_that_is_split_and_gathers_its_logits,
    a_head_that_is_split_under_loss_parallel,
    a_head_that_is_split_by_hand_goes_by_chunks,
]
