"""Work for child processes that start at once, since they do not import PyTorch."""

import os
import time


def leaves_an_orphan(folder, seconds):
    """The orphan has a session of its own, and its id is in the file `pid`."""
    if not (child := os.fork()):
        os.setsid()
        if orphan := os.fork():
            (folder / "new").write_text(str(orphan))
        else:
            time.sleep(600)
        os._exit(0)
    os.waitpid(child, 0)
    (folder / "new").rename(folder / "pid")
    time.sleep(seconds)


def waits_for(path):
    while not path.exists():
        time.sleep(0.01)
