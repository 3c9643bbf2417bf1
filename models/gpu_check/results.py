"""The results so far, and the few files that carry them from one call to the next."""

import contextlib
import json
import stat
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from models.rows import Row, write_csv

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not run"
JOURNAL, SUMMARY, LOG = "results.jsonl", "summary.md", "log.txt"
"""Only the journal is read back for results. A line is a whole result, so a cut loses no part of another."""
LOG_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Result:
    """Of one test, or of one workload with all its contenders."""

    device: str
    part: str
    name: str
    outcome: str
    reason: str = ""
    machine: str = ""
    rows: list[Row] = field(default_factory=list)

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def parse(lines: Iterable[bytes]) -> Iterator[Result]:
    """A line that is cut or damaged is passed over, so that its work is done again."""
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            found = json.loads(line)
            yield Result(**{**found, "rows": [Row(**row) for row in found["rows"]]})


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


class Results:
    def __init__(self, folder: Path, earlier: Iterable[Path] = ()) -> None:
        """The folders in `earlier` are only read. A pass in any of them counts."""
        self.folder = folder
        self._all: dict[tuple[str, str, str], Result] = {}
        self._log = b""
        for each in dict.fromkeys([*earlier, folder]):
            for result in parse(_read(each / JOURNAL).splitlines()):
                if not self.is_done(result.device, result.part, result.name):
                    self.add(result)
            log = _read(each / LOG)
            self._log = log if log.startswith(self._log) else self._log + log
        folder.mkdir(parents=True, exist_ok=True)
        if not (mode := folder.stat().st_mode) & stat.S_IWUSR:  # A copy of a read-only folder is one too.
            folder.chmod(mode | stat.S_IWUSR)

    def add(self, result: Result) -> None:
        """To learn that something has not run does not undo its earlier result."""
        key = (result.device, result.part, result.name)
        if result.outcome != NOT_RUN or key not in self._all:
            self._all[key] = result

    def keep_only(self, device: str, part: str, names: set[str]) -> None:
        """A test that has been renamed or removed must not stay a failure for ever."""
        self._all = {key: each for key, each in self._all.items() if key[:2] != (device, part) or key[2] in names}

    def get(self, device: str, part: str, name: str) -> Result:
        return self._all.get((device, part, name), Result(device, part, name, NOT_RUN))

    def is_done(self, device: str, part: str, name: str) -> bool:
        return self.get(device, part, name).outcome in (PASSED, SKIPPED)

    def of_part(self, device: str, part: str) -> list[Result]:
        return [each for key, each in self._all.items() if key[:2] == (device, part)]

    def log(self, title: str, text: str) -> None:
        self._log = (self._log + f"===== {title}\n{text[-LOG_BYTES // 8 :]}\n".encode(errors="replace"))[-LOG_BYTES:]

    def write(self, summary: str) -> None:
        with self._replacing(JOURNAL) as path:
            # Passes go last, so that a cut cannot leave only passes where something had not passed.
            in_order = sorted(self._all.values(), key=lambda each: each.outcome in (PASSED, SKIPPED))
            path.write_text("".join(result.line() for result in in_order))
        with self._replacing(SUMMARY) as path:
            path.write_text(summary, encoding="utf-8")
        with self._replacing(LOG) as path:
            path.write_bytes(self._log)
        rows = [row for result in self._all.values() for row in result.rows]
        for name, is_accuracy in (("accuracy.csv", True), ("performance.csv", False)):
            with self._replacing(name) as path:
                write_csv([row for row in rows if bool(row.accuracy) == is_accuracy], path)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        """The old file stays whole until the new one is, and it may be read-only."""
        unfinished = self.folder / "unfinished.tmp"
        unfinished.unlink(missing_ok=True)
        yield unfinished
        unfinished.replace(self.folder / name)
