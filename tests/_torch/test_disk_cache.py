"""A second process starts warm, and a damaged cache is a miss."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from disk_cache_program import GRAPH_CACHES, damage, entries
from support import counts, leaf, settle
from torch._dynamo.utils import counters

PROGRAM = Path(__file__).with_name("disk_cache_program.py")
WARM = {"traced": 0, "lowered": 0, "built": 0}

ANOTHER_TORCH = "import torch._inductor.codecache as cache; cache.torch_key.set(b'another')"
ANOTHER_LAZYBWD = "from lazybwd._torch.aot import capture; capture.code_version = lambda: 'another'"
# Root ignores permissions, so the writes are made to fail. A read-only cache fails in the same place.
FULL_DISK = f"""
import errno, pathlib
real_open = pathlib.Path.open
def refusing(path, mode="r", *args, **kwargs):
    if "w" in mode and set(path.parts) & set({GRAPH_CACHES}):
        raise OSError(errno.ENOSPC, "No space left on device")
    return real_open(path, mode, *args, **kwargs)
pathlib.Path.open = refusing
"""


def start(cache, *backends, action="none", artifacts="", prelude=""):
    """The program compares its own gradients with eager's."""
    code = f"import runpy, torch\n{prelude}\nrunpy.run_path({str(PROGRAM)!r}, run_name='__main__')"
    command = [sys.executable, "-W", "error:lazybwd", "-c", code, action, artifacts, *backends]
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def forget_graphs(cache):
    for name in GRAPH_CACHES:
        shutil.rmtree(cache / name)


def test_a_second_process_starts_warm_and_a_damaged_entry_is_a_miss(tmp_path):
    """The first process trains, damages what it has stored, and trains again."""
    assert finish(start(tmp_path, "lazybwd", action="damage"))["traced"] == 2
    assert finish(start(tmp_path, "lazybwd")) == WARM


@pytest.mark.slow
def test_one_cache_through_its_life(tmp_path):
    """One test, because each stage reuses the kernels that the first one took most of the time to build."""
    cache, artifacts = tmp_path / "cache", tmp_path / "artifacts"

    racing = [start(cache, "lazybwd", action="save", artifacts=artifacts), start(cache, "lazybwd")]
    cold, _ = map(finish, racing)
    assert cold["traced"] > 0
    assert finish(start(cache, "lazybwd")) == WARM
    assert finish(start(cache, "inductor"))["traced"] == 1, "stock loaded an entry of ours"
    assert finish(start(cache, "inductor", "lazybwd")) == WARM

    forget_graphs(cache)
    assert finish(start(cache, "lazybwd", action="load", artifacts=artifacts)) == WARM

    damage(cache)
    assert finish(start(cache, "lazybwd"))["traced"] == 2

    assert finish(start(cache, "lazybwd", prelude=ANOTHER_TORCH))["traced"] == 2
    assert finish(start(cache, "lazybwd", prelude=ANOTHER_LAZYBWD))["traced"] == 2

    forget_graphs(cache)
    assert finish(start(cache, "lazybwd", prelude=FULL_DISK))["traced"] == 2
    assert not entries(cache)


def test_a_bet_without_a_gain_is_dropped_and_is_not_traced_again(inductor):
    """Eager does not save `x` for the second output, so its frontier would be a copy as large as that output."""
    x, w = leaf(256, 64), torch.randn(64, 64) / 8

    def train():
        torch.compiler.reset()
        before, fn = counters["aot_autograd"].copy(), inductor(lambda x, w: (x.sin(), (x @ w).exp()))
        settle(lambda: fn(x, w))
        assert counts("plans") == [1]
        return counters["aot_autograd"] - before

    train()
    again = train()
    assert (again["autograd_cache_hit"], again["autograd_cache_miss"]) == (2, 0)
