"""A torch.compile backend that compiles each backward for the gradients that really arrive."""

from lazybwd.records import FallbackWarning, stats
from lazybwd.report import explain
from lazybwd.wrapper import compile, disable, enable

__all__ = ["FallbackWarning", "compile", "disable", "enable", "explain", "stats"]
