"""What a region settled on, noted on disk, so that the next run of the same program can begin with it.

A note is a few masks and counts. It is one more bet, and a cache entry: one that is missing or damaged is a miss.
"""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from torch.fx import GraphModule

from lazybwd._torch.dynamo import disk
from lazybwd._torch.dynamo.settings import Settings

_written: set[Path] = set()
"""By this process, which never reads them: the same lines may go on to train in another way, as in a sweep."""


class Note:
    def __init__(self, path: Path | None = None) -> None:
        """Without a path, it is always empty."""
        self._path = path

    @staticmethod
    def of(module: GraphModule, settings: Settings) -> "Note":
        folder = disk.folder(settings)
        return Note(folder and folder / disk.name_for(module, settings))

    def on(self, subject: str) -> "Note":
        """Another note of the same region."""
        return Note(self._path and self._path.with_name(f"{self._path.name}-{subject}"))

    def read(self, count: int) -> list[int] | None:
        if self._path is None or self._path in _written:
            return None
        try:
            numbers = [int(each, 16) for each in json.loads(self._path.read_bytes())]
        except (OSError, ValueError, TypeError):
            return None
        return numbers if len(numbers) == count and min(numbers) >= 0 else None

    def sizes_to_trace_with(self, sizes: Sequence[int], is_warm: bool) -> Sequence[int]:
        """AOTAutograd's cache key has the values of dynamic sizes, and a warm start compiles at another batch."""
        if not sizes:
            return sizes
        if is_warm and (noted := self.read(len(sizes))):
            return noted
        self.write(sizes)
        return sizes

    def write(self, numbers: Sequence[int] | None) -> None:
        """None erases it."""
        if self._path is not None:
            _written.add(self._path)
            with contextlib.suppress(OSError):
                if numbers is None:
                    self._path.unlink()
                else:
                    disk.write(self._path, json.dumps(list(map(hex, numbers))))
