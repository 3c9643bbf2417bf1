"""A torch.compile backend that compiles each backward for the gradients that really arrive."""

from lazybwd.records import FallbackWarning, stats

__all__ = ["FallbackWarning", "stats"]
