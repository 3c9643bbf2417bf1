"""Run by every Python that `python -m lazybwd` starts, directly or not, before its program.

It enables lazybwd when the program imports torch, and no earlier: many children never do, and a script may set
environment variables first. Then it steps aside for any other `sitecustomize`. A child may be another installation of
Python, so this file needs nothing but the standard library.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class EnableAfterImport:
    """An import hook that waits for torch, or for lazybwd, which may import torch and cannot be used half imported."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords = keywords

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("torch", "lazybwd"):
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    if spec.loader is not None:
                        spec.loader = EnablingLoader(spec.loader, self)  # type: ignore[assignment]
                    return spec
        return None


class EnablingLoader:
    """Libraries ask for torch's spec just to see whether it is installed, so only loading it counts."""

    def __init__(self, loader: Any, hook: EnableAfterImport) -> None:
        self.loader = loader
        self.hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        is_first = self.hook in sys.meta_path
        if is_first:
            sys.meta_path.remove(self.hook)
        try:
            self.loader.exec_module(module)
        except BaseException:
            if is_first:
                sys.meta_path.insert(0, self.hook)
            raise
        if is_first:
            enable(self.hook.keywords)


def enable(keywords: dict[str, Any]) -> None:
    try:
        import lazybwd
    except ImportError as error:
        warnings.warn(f"{sys.executable} runs without lazybwd, which it cannot import: {error}", stacklevel=1)
    else:
        lazybwd.enable(**keywords)


def explain(pid: int, is_launched_process: bool, in_detail: bool) -> None:
    """Print the report. A child with nothing to tell stays silent, and so does a fork, whose records are copies."""
    if os.getpid() != pid:
        return
    lazybwd = sys.modules.get("lazybwd")
    found = lazybwd.explain() if lazybwd is not None else None
    if found and (is_launched_process or found.regions or any(entry["functions"] for entry in found.not_compiled)):
        report = found.details() if in_detail else str(found)
    elif is_launched_process:
        report = "Nothing was compiled: this process never imported torch."
    else:
        return
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK"))
    process = f"process {pid}" if rank is None else f"rank {rank}"
    sys.stderr.write(f"lazybwd report for {process}:\n{report}\n")  # One write, so that ranks do not interleave.


def start(settings: dict[str, Any]) -> None:
    if settings["explain"]:
        atexit.register(explain, os.getpid(), os.getpid() == settings["pid"], settings["explain"] == "details")
    if "torch" in sys.modules:
        enable(settings["enable"])
    else:
        sys.meta_path.insert(0, EnableAfterImport(settings["enable"]))


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if "LAZYBWD_LAUNCH" in os.environ:
        start(json.loads(os.environ["LAZYBWD_LAUNCH"]))
    # If there is no other, this raises the very ImportError that `site` expects and ignores.
    del sys.modules[__name__]
    import sitecustomize  # noqa: F401
