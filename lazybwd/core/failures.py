"""The one way to try something that has a fallback, such as a compile."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    error: Exception

    def __str__(self) -> str:
        """One line for a warning. The log has the whole error."""
        lines = str(self.error).strip().splitlines()
        return f"{type(self.error).__name__}: {lines[0][:300] if lines else 'no message'}"


def attempt(action: Callable[[], T], passes_on: Callable[[Exception], bool] = lambda _: False) -> T | Failure:
    """The action's result, or its failure, which is logged. The caller falls back, and tells the record why.

    An error that `passes_on` accepts is raised. So is running out of memory, since the next try may well succeed.
    """
    try:
        return action()
    except Exception as error:
        if passes_on(error) or _is_out_of_memory(error):
            raise
        logging.getLogger("lazybwd").info("lazybwd falls back after this error", exc_info=error)
        return Failure(error)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Inductor wraps the errors of a compile in one of its own."""
    import torch  # Here, because `import lazybwd` must not import torch.

    while error is not None and not isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        error = getattr(error, "inner_exception", None) or error.__cause__
    return error is not None
