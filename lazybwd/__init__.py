"""A torch.compile backend that compiles each backward for the gradients that really arrive."""

from lazybwd.core.records import FallbackWarning, stats
from lazybwd.frontend.api import compile, disable, enable
from lazybwd.report.explain import explain

__all__ = ["FallbackWarning", "compile", "disable", "enable", "explain", "stats"]
