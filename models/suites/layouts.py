"""Memory-bound regions whose tangent arrives in another layout than their output, and one where only overhead counts.

Sums and pooling really run. After a transpose, a `cat` or a change to channels_last comes the rest of some network,
which would swamp the measurement: there a tangent made beforehand, in the layout that it would have, stands in for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.settings import Settings
from models.task import Batch, Task, Workload, everything, regression_task

BATCH, CHANNELS, HEIGHT, WIDTH = 8, 64, 100, 256
"""50 MiB in float32."""


class Pointwise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x) * 1.5 + x


class RestOfNetwork(torch.autograd.Function):
    """A loss that costs nothing, and whose gradient is given."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, tangent: Tensor) -> Tensor:
        ctx.tangent = tangent
        return y.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.tangent, None


REGIONS: dict[str, Callable[[], nn.Module]] = {"pointwise": Pointwise, "norm": partial(nn.LayerNorm, WIDTH)}

# The shape of the data that a consumer needs, less the batch, and its loss of the region's output and that data.
CONSUMERS: dict[str, tuple[tuple[int, ...], Callable[[Tensor, Tensor], Tensor]]] = {
    "sum": ((), lambda y, _: y.sum()),
    "pooling": ((CHANNELS, WIDTH), lambda y, target: F.mse_loss(y.sum(2) / HEIGHT, target)),
    "transpose": ((CHANNELS, WIDTH, HEIGHT), lambda y, tangent: RestOfNetwork.apply(y.transpose(2, 3), tangent)),
    "cat": ((CHANNELS, HEIGHT, 2 * WIDTH), lambda y, tangent: RestOfNetwork.apply(y, tangent[..., WIDTH:])),
    "channels_last": ((HEIGHT, WIDTH, CHANNELS), lambda y, tangent: RestOfNetwork.apply(y.movedim(1, 3), tangent)),
}


def region(kind: str, consumer: str, settings: Settings) -> Task:
    size = settings.batch_size or BATCH
    shape, consume = CONSUMERS[consumer]

    def loss(y: Tensor, batch: Batch) -> Tensor:
        assert batch.target is not None
        return consume(y, batch.target)

    x = torch.randn(size, CHANNELS, HEIGHT, WIDTH, requires_grad=True)
    return Task(REGIONS[kind](), [Batch((x,), target=torch.randn(size, *shape))], loss)


def linear(consumer: str, settings: Settings) -> Task:
    """The tangent goes straight to a matmul. A `cat` with one more column leaves its rows unaligned."""
    rows = (settings.batch_size or BATCH) * CHANNELS * HEIGHT
    tangent = torch.randn(WIDTH, rows) if consumer == "transpose" else torch.randn(rows, WIDTH + 1)

    def loss(y: Tensor, batch: Batch) -> Tensor:
        assert batch.target is not None
        return RestOfNetwork.apply(y, batch.target.t() if consumer == "transpose" else batch.target[:, :WIDTH])

    return Task(nn.Linear(WIDTH, WIDTH), [Batch((torch.randn(rows, WIDTH, requires_grad=True),), target=tangent)], loss)


def tiny_region(settings: Settings) -> Task:
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    return regression_task(model, Batch((torch.randn(settings.batch_size or 16, 16),)), everything)


WORKLOADS = [
    *(
        Workload(f"{kind}_{consumer}", "layouts", "layouts", partial(region, kind, consumer))
        for kind in REGIONS
        for consumer in CONSUMERS
    ),
    *(Workload(f"linear_{each}", "layouts", "extra", partial(linear, each)) for each in ("transpose", "odd_cat")),
    Workload("tiny_region", "layouts", "overhead", tiny_region),
]
