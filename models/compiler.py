"""Keeps contenders that compile in one process from helping or hindering each other, and counts what they compile."""

import contextlib
from collections.abc import Iterator

import sympy.core.cache
import torch
import torch._dynamo.config
import torch._dynamo.pgo
import torch._dynamo.utils
import torch._inductor.codecache
import torch._inductor.config
import torch._inductor.utils
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import lazybwd
from models.contenders import STOCK, TESTED, Contender, compile_arguments
from models.settings import Settings
from models.task import Task

LAZYBWD_COUNTS = ("fallbacks", "plans", "variants", "replays", "copies", "chunked_forwards", "rows_skipped")


@contextlib.contextmanager
def own_dynamo_state() -> Iterator[None]:
    """Dynamo keeps its recompile count, and the sizes that it has seen vary, by code object: contenders share those."""
    torch._dynamo.pgo.reset_code_state()
    with torch._dynamo.config.patch(recompile_limit=4 * torch._dynamo.config.recompile_limit):
        yield


@contextlib.contextmanager
def cold_caches() -> Iterator[None]:
    """Nothing that an earlier compile left, on disk or in memory: graphs, C++ and Triton kernels, shape arithmetic."""
    FakeTensorMode.cache_clear()
    sympy.core.cache.clear_cache()
    with torch._inductor.utils.fresh_cache():
        yield


def pay_one_off_costs(task: Task, settings: Settings) -> None:
    """Get through imports, pattern-matcher set-up, CPU probing and precompiled headers before anyone is timed."""
    vectorised = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Flatten(2), nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU())
    images = torch.randn(2, 3, 4, 4, device=settings.device)
    scalar = torch.randn((), device=settings.device, requires_grad=True)
    # A hit in the graph cache would skip the very set-up that is wanted.
    with torch._inductor.config.patch(fx_graph_cache=False):
        for role in (STOCK, TESTED):
            arguments = compile_arguments(role, settings)
            torch.compile(vectorised.to(settings.device), **arguments)(images).sum().backward()
            # Kernels without vector code have a precompiled header of their own.
            torch.compile(lambda x: x.sin(), **arguments)(scalar).backward()
    torch._inductor.codecache.torch_key()  # The cache's hash of PyTorch's own source.
    # Dynamo reads the source of a library, and imports its support for it, when it first meets it.
    Contender(TESTED, task, Settings(backend="eager", device=settings.device, amp=settings.amp)).step()
    torch.compiler.reset()


def counts() -> dict[str, int]:
    """Running totals, under the names of their CSV columns."""
    counters, stats = torch._dynamo.utils.counters, lazybwd.stats()
    return {
        "unique_graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        **{name: stats[name] for name in LAZYBWD_COUNTS},
    }


def counts_since(before: dict[str, int]) -> dict[str, int]:
    return {name: total - before[name] for name, total in counts().items()}
