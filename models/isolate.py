"""Call a function in a process of its own, with a time limit."""

import atexit
import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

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


def call(function: str, *args: Any, timeout: float, log: Path | None = None) -> Any:
    """What `module:name` returns for these arguments. Its output goes to `log`, if any, and with a failure."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log = log or folder / "log"
        (folder / "job").write_bytes(pickle.dumps((function, args)))
        with log.open("wb") as file:
            status = _wait(folder, file, timeout)
        output = log.read_text(errors="replace")
        if status == -signal.SIGALRM:
            raise ProcessFailed("timeout", "still compiling when the others had to be timed", output)
        if status is None:
            raise ProcessFailed("timeout", f"still running after {timeout:.0f} s", output)
        if status == 0 and (folder / "result").exists():
            return pickle.loads((folder / "result").read_bytes())
        if (folder / "error").exists():
            raise ProcessFailed("fail_to_run", (folder / "error").read_text(), output)
        raise ProcessFailed("fail_to_run", exit_reason(status), output)


def _wait(folder: Path, log: Any, timeout: float) -> int | None:
    child = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", "-m", "models.isolate", str(folder)],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment(),
        start_new_session=True,
    )

    def stop() -> None:
        if child.poll() is None:
            # Its whole group, or the compilers that it started would disturb the next measurement.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    atexit.register(stop)  # Ctrl-C interrupts only the main thread, and this may be another.
    try:
        return child.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        stop()
        atexit.unregister(stop)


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
