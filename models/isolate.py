"""Call a function in a process of its own, with a time limit."""

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models import keeper

LOG_LINES = 30


class ProcessFailed(Exception):
    def __init__(self, status: str, reason: str, log: str) -> None:
        super().__init__(reason)
        self.status, self.reason, self.log = status, reason, log

    def tail(self, name: str) -> str:
        """The end of the log, and the reason."""
        return "\n".join([*self.log.splitlines()[-LOG_LINES:], f"{name}: {self.reason}"])


def exit_reason(status: int) -> str:
    return f"killed by a signal: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def summary(error: Exception) -> str:
    message = " ".join(str(error).strip().split("\n\n")[0].split())
    return f"{type(error).__name__}: {message[:300]}"


def environment() -> dict[str, str]:
    """For a child that can import whatever this process can."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class Child:
    """Calls `module:name` with these arguments. Nothing that it starts outlives it, or this process."""

    def __init__(self, function: str, *args: Any, variables: Mapping[str, str] | None = None) -> None:
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = folder = Path(self._temporary.name)
        (folder / "job").write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-u", "-X", "faulthandler", "-m", "models.isolate", str(folder)]
        with (folder / "log").open("wb") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(folder / "status"), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**environment(), **(variables or {})},
                start_new_session=True,
            )

    def has_ended(self, within: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(within)
        return self._keeper.returncode is not None

    def signal_all(self, number: int) -> None:
        if not self.has_ended():
            keeper.signal_descendants(self._keeper.pid, number)

    def output(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def result(self) -> Any:
        """Once it has ended, what the function returned."""
        folder = self._folder
        status = int((folder / "status").read_text()) if (folder / "status").exists() else self._keeper.returncode
        if status == 0 and (folder / "result").exists():
            return pickle.loads((folder / "result").read_bytes())
        reason = (folder / "error").read_text() if (folder / "error").exists() else exit_reason(status)
        raise ProcessFailed("fail_to_run", reason, self.output())

    def kill(self) -> None:
        """It does not wait, so that several can end side by side."""
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()

    def close(self) -> None:
        self.kill()
        self._keeper.wait()
        self._temporary.cleanup()


def call(function: str, *args: Any, timeout: float) -> Any:
    """What `module:name` returns for these arguments. Its output comes with a failure."""
    with contextlib.closing(Child(function, *args)) as child:
        if not child.has_ended(within=timeout):
            raise ProcessFailed("timeout", f"still running after {timeout:.0f} s", child.output())
        return child.result()


def _serve(folder: Path) -> int:
    try:
        function, args = pickle.loads((folder / "job").read_bytes())
        (folder / "result").write_bytes(pickle.dumps(pkgutil.resolve_name(function)(*args)))
    except Exception as error:
        traceback.print_exc()
        (folder / "error").write_text(summary(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_serve(Path(sys.argv[1])))
