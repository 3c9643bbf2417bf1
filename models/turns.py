"""Lets several processes compile side by side, and gives each the machine to itself while it is timed."""

import contextlib
import fcntl
import signal
from collections.abc import Iterator

import torch

from models.settings import Settings

PREPARING_SHARE = 0.8
"""Of a process's time limit. One that is still compiling then is stopped, so that the others can be timed."""


@contextlib.contextmanager
def _holding(path: str, kind: int) -> Iterator[None]:
    with open(path, "a") as file:
        fcntl.flock(file, kind)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough: a forked compile worker has the file open too.


@contextlib.contextmanager
def side_by_side(settings: Settings) -> Iterator[None]:
    if settings.lock_file is None:
        yield
        return
    with _holding(settings.lock_file, fcntl.LOCK_SH):
        signal.setitimer(signal.ITIMER_REAL, PREPARING_SHARE * settings.timeout)
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)
        torch.cuda.empty_cache()


def alone(settings: Settings) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if settings.lock_file is None else _holding(settings.lock_file, fcntl.LOCK_EX)
