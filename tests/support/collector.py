"""The pace of Python's garbage collector, in the tests and in the programs that they start."""

import gc


def collect_seldom():
    """Tracing makes objects by the million, and at its usual pace the collector takes a seventh of the time."""
    gc.set_threshold(50_000)
