"""Lets several processes compile side by side, and gives each the machine to itself while it is timed."""

import fcntl
import os
import signal
import time

import torch

from models.settings import Sharing


class Turn:
    """This process's share of the machine. It lasts until the process has gone, since exiting is work too."""

    def __init__(self, sharing: Sharing | None) -> None:
        self._file = None
        if sharing:
            self._file = os.open(sharing.lock_file, os.O_CREAT | os.O_RDWR)
            fcntl.flock(self._file, fcntl.LOCK_SH)
            signal.setitimer(signal.ITIMER_REAL, max(sharing.compile_until - time.monotonic(), 0.001))

    def wait_until_alone(self) -> None:
        if self._file is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            torch.cuda.empty_cache()
            fcntl.flock(self._file, fcntl.LOCK_EX)
