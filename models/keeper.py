"""Runs a command, and leaves none of its descendants alive once it has ended or this process's stdin is closed.

The caller holds the other end of that pipe, so its own death, by any signal, ends them too. This file is run as a
script, and imports only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It has ended meanwhile.
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(folder.name))
    found = list(children[ancestor])
    for each in found:
        found += children[each]
    return found


def signal_descendants(ancestor: int, number: int) -> None:
    """That includes those which start while the others are being signalled."""
    signalled = set[int]()
    while new := [each for each in descendants(ancestor) if each not in signalled]:
        for each in new:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, number)
        signalled.update(new)
        if number == signal.SIGCONT:  # Those that run again may start others for ever.
            return


def _keep(status_file: str, *command: str) -> None:
    if sys.platform == "linux":  # An orphan then becomes a child of this process, even if it has left its session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def kill_all() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # Its group is all that shows without /proc.
            os.killpg(worker.pid, signal.SIGKILL)
        signal_descendants(os.getpid(), signal.SIGKILL)

    def kill_all_when_told() -> None:
        os.read(0, 1)
        kill_all()

    threading.Thread(target=kill_all_when_told, daemon=True).start()
    status = worker.wait()
    with contextlib.suppress(ChildProcessError):
        while True:
            kill_all()
            os.wait()
    Path(status_file).write_text(str(status))


if __name__ == "__main__":
    _keep(*sys.argv[1:])
