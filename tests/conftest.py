import functools
import gc
import os

import pytest
import torch
import torch._inductor.config
from support.haste import compile_with_haste, reset_compiler
from support.thresholds import HEAD_THRESHOLDS, ROW_THRESHOLDS, SIZE_THRESHOLDS

# The tests run side by side, where OpenMP's spinning threads would only take each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# With each empty cache, Inductor would spend half a minute on trying the compiler with the CPU's vector instructions.
if os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1") == "1":
    torch._inductor.config.cpp.vec_isa_ok = True

compile_with_haste()


def pytest_configure(config):
    """Unless the CUDA tests are asked for by their marker, they run without a device."""
    if "gpu" not in config.option.markexpr:
        os.environ.setdefault("LAZYBWD_TEST_DEVICE", "none")


def pytest_itemcollected(item):
    """Lets `-k "not inductor"` leave out every test that asks for Inductor, whatever its name."""
    if "inductor" in item.fixturenames:
        item.extra_keyword_matches.add("inductor")


def pytest_collection_finish():
    """What has been imported stays, so that a test's own `gc.collect()` need not search it."""
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_compiler():
    reset_compiler()
    torch.manual_seed(0)
    yield
    reset_compiler()


@pytest.fixture
def debug():
    """torch.compile on the debug backend, for breadth."""
    return functools.partial(torch.compile, backend="lazybwd_eager", fullgraph=True)


@pytest.fixture
def inductor():
    """torch.compile through Inductor, for depth. It pads strides as on a GPU, and those of small tensors too."""
    with torch._inductor.config.patch(disable_padding_cpu=False, padding_stride_threshold=1):
        yield functools.partial(torch.compile, backend="lazybwd", fullgraph=True)


@pytest.fixture
def unpadded(inductor):
    """As `inductor`, with a CPU's own strides, for the tests that count its bytes."""
    with torch._inductor.config.patch(disable_padding_cpu=True):
        yield inductor


@pytest.fixture
def at_any_size(monkeypatch):
    """Even a small model adds its gradients in place, and runs in stages."""
    for name in SIZE_THRESHOLDS:
        monkeypatch.setattr(name, 0)


@pytest.fixture
def small_heads(monkeypatch):
    """Even a small head goes by chunks, of at most 16 rows."""
    for name, value in HEAD_THRESHOLDS.items():
        monkeypatch.setattr(name, value)


@pytest.fixture
def few_rows(monkeypatch):
    """Even a small model skips its dead rows."""
    for name, value in ROW_THRESHOLDS.items():
        monkeypatch.setattr(name, value)


@pytest.fixture(params=["debug", "inductor"])
def both(request):
    return request.getfixturevalue(request.param)
