"""The sizes from which lazybwd adds a gradient in place, runs in stages, takes a head by chunks and skips rows."""

import contextlib
from unittest import mock

SIZE_THRESHOLDS = (
    "lazybwd.accumulation.safe_grads.SMALLEST_ADDED",
    "lazybwd.accumulation.safe_grads.LEAST_ADDED",
    "lazybwd.stages.boundaries.SMALLEST_STAGE",
)

HEAD_THRESHOLDS = {
    "lazybwd.logits.analysis.layers.LEAST_LOGITS": 0,
    "lazybwd.logits.analysis.layers.LEAST_CLASSES": 0,
    "lazybwd.logits.chunked.chunks._CPU_ROWS": (16, 16),
    "lazybwd.logits.chunked.chunks._DEVICE_ROWS": (16, 16),
}

ROW_THRESHOLDS = {
    "lazybwd.rows.forward.LEAST_PRODUCTS": 0,
    "lazybwd.rows.forward.LEAST_PRODUCTS_ON_A_DEVICE": 0,
    "lazybwd.rows.analysis.layout.LEAST_WIDTH": 0,
}


@contextlib.contextmanager
def patched(values):
    """Sets each dotted name to its value, for code that has no `monkeypatch`."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(mock.patch(name, value))
        yield
