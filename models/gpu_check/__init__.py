"""`make gpu-check`: the CUDA tests, accuracy and benchmarks, for a GPU that is borrowed for minutes at a time."""

import time

STARTED = time.monotonic()
"""`--minutes` counts from here, before PyTorch is imported."""
