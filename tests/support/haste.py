"""Spares the tests, and the programs that they start, the work of PyTorch's compiler that no test looks at."""

import gc
import shutil
from unittest import mock

import torch
from torch._dynamo import guards
from torch._inductor import cpp_builder
from torch._subclasses.fake_tensor import FakeTensorMode


def compile_with_haste():
    # Tracing makes objects by the million, and at its usual pace the collector takes a seventh of the time.
    gc.set_threshold(50_000)
    torch._dynamo.config.run_gc_after_compile = False
    # Dynamo flushes the CPU's cache after every compile, only to log how long its guards take.
    guards.profile_guard_manager = lambda *_: 0.0
    # GNU ld reads all of libtorch's symbols for every kernel, which takes a quarter of the time that g++ needs.
    if shutil.which("ld.gold"):
        run = cpp_builder.run_compile_cmd
        cpp_builder.run_compile_cmd = lambda command, cwd: run(f"{command} -w -fuse-ld=gold", cwd)


def reset_compiler():
    """The cache of fake tensors' results stays, as it does between the compiles of one program."""
    with mock.patch.object(FakeTensorMode, "cache_clear"):
        torch.compiler.reset()
