"""Several runs of one program in one process, of which each finds the notes of the one before."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import torch

from lazybwd.planning import notes


@contextlib.contextmanager
def keeping_notes():
    """On the debug backend too. Yields their folder."""
    with tempfile.TemporaryDirectory() as name, mock.patch("lazybwd._torch.dynamo.disk.folder", lambda _: Path(name)):
        yield Path(name)


def as_in_a_new_process():
    torch.compiler.reset()
    notes._written.clear()
