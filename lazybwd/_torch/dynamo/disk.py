"""Small files beside Inductor's cache, and the name under which a later run of the same program finds a region's.

Private APIs:
- `cache_dir`, `write_atomic`, `inductor.config.fx_graph_cache`: where Inductor's cache is, and whether it is on.
"""

import hashlib
import inspect
import linecache
import traceback
from pathlib import Path

import torch
from torch._inductor import config as inductor_config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx import GraphModule

from lazybwd._torch.dynamo import origins, probe
from lazybwd._torch.dynamo.settings import Settings, code_version


def folder(settings: Settings) -> Path | None:
    """None if what is compiled under these settings is not cached."""
    options = {name: getattr(inductor_config, name) for name in ("fx_graph_cache", "force_disable_caches")}
    options |= settings.inductor_options
    is_cached = settings.inductor and options["fx_graph_cache"] and not options["force_disable_caches"]
    return Path(cache_dir(), "lazybwd") if is_cached else None


def name_for(module: GraphModule, settings: Settings) -> str:
    """Call this while Dynamo compiles the graph. An edit to any file whose code has called it gives another name."""
    examples = probe.tensors_in([probe.example(node) for node in module.graph.find_nodes(op="placeholder")])
    inputs = [(each.dtype, each.device.type, each.dim(), each.requires_grad) for each in examples]
    sizes = [None if each.is_nested else each.shape for each in examples]
    callers = [
        (line, linecache.getlines(frame.f_code.co_filename))
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if not origins.is_torchs_or_ours(frame.f_code.co_filename)
    ]
    versions = code_version(), torch.__version__, torch.compiler.config.cache_key_tag
    facts = versions, module.code, inputs, sizes, settings.grad_enabled, settings.autocast, callers
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def write(path: Path, text: str) -> None:
    """Another process that reads it meanwhile gets the old text or the new."""
    write_atomic(str(path), text, make_dirs=True)
