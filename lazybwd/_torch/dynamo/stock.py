"""The torch versions that lazybwd is tested on, and the way to stock on any version.

Private APIs, the only ones that must still be there when the self-check fails:
- `torch._dynamo.lookup_backend`, `torch._inductor.list_options`, `list_mode_options`, `reset_cudagraph_trees`.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo
import torch._inductor

from lazybwd.core.values import Values

TESTED = ("2.11.0", "2.14.1", "2.16.0")


def is_tested() -> bool:
    return torch.__version__.partition("+")[0] in TESTED


def describe_support() -> str:
    return f"lazybwd supports torch {', '.join(TESTED)}, and this is {torch.__version__}"


def inductor_option_names() -> list[str]:
    return torch._inductor.list_options()


def compile_by_name(
    module: torch.fx.GraphModule, inputs: Values, inductor: bool, mode: str | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    if not inductor:
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)  # type: ignore[arg-type]
    patches = {**torch._inductor.list_mode_options(mode or "default"), **options}
    return torch._dynamo.lookup_backend("inductor")(module, inputs, config_patches=patches)  # type: ignore[arg-type,call-arg]


def reset_cudagraphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
