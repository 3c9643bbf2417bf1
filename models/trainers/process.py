"""A job's process, seen from the harness. It computes only when it is given a turn."""

import contextlib
import json
import multiprocessing
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, NoReturn

from models import isolate
from models.trainers.messages import PIPE_VARIABLE, Crash, Ending, Orders, Step

_POLL_SECONDS = 1
_EXIT_SECONDS = 10


class JobProcess:
    def __init__(
        self, name: str, command: list[str], variables: dict[str, str], orders: Orders, log: Path, timeout: float
    ) -> None:
        """`timeout` is for all its turns together, so that waiting for the others costs it nothing."""
        self._name, self._log, self._steps = name, log, orders.steps
        self._timeout = self._seconds_left = timeout
        self._pipe, theirs = multiprocessing.Pipe()
        self._pipe.send(orders)
        with theirs, log.open("wb") as file:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={**isolate.environment(), **variables, PIPE_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def wait_until_loaded(self) -> None:
        if self._receive() is not None:
            self._fail("ended without building an optimiser")

    def start_turn(self) -> None:
        with contextlib.suppress(OSError):  # If it has died, `_receive` says how.
            self._pipe.send(None)

    def step(self) -> Step:
        """Waits for the end of the turn that has been started."""
        answer = self._receive()
        if not isinstance(answer, Step):
            self._fail(f"took fewer than the {self._steps} optimiser steps that were asked for")
        return answer

    def finish(self) -> tuple[Ending, dict[str, Any]]:
        """Let the script end. Returns the probe's last answer, and the script's last words."""
        self.start_turn()
        answer = self._receive()
        if not isinstance(answer, Ending):
            self._fail(f"took more than the {self._steps} optimiser steps that were asked for")
        trained = re.findall(r'\{"trained": \d+.*?\}', self._log.read_text(errors="replace"))
        if not trained:
            self._fail('did not print {"trained": N}')
        self._wait_for_exit()
        return answer, json.loads(trained[-1])

    def close(self) -> None:
        """Ends its whole group, which has its compilers and data loaders."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._pipe.close()

    def _receive(self) -> Any:
        deadline = time.monotonic() + self._seconds_left
        # A forked worker keeps the pipe open after the process itself has died.
        while not self._pipe.poll(_POLL_SECONDS) and self._child.poll() is None:
            if time.monotonic() > deadline:
                self._fail(f"still running after {self._timeout:.0f} s of its own turns", "timeout")
        self._seconds_left = deadline - time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll():
                answer = self._pipe.recv()
                if isinstance(answer, Crash):
                    self._wait_for_exit()  # for its traceback
                    self._fail(answer.reason)
                return answer
        self._wait_for_exit()
        status = self._child.poll()
        self._fail("closed its pipe" if status is None else isolate.exit_reason(status))

    def _wait_for_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)

    def _fail(self, reason: str, status: str = "fail_to_run") -> NoReturn:
        raise isolate.ProcessFailed(status, f"{self._name}: {reason}", self._log.read_text(errors="replace"))
