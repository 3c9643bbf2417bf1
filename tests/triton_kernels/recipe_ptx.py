"""Lowers lazybwd's variants to PTX for sm_90, and finds the instructions that load the tangents."""

import functools
import re
from dataclasses import replace
from unittest import mock

import torch
import triton_stubs
from support.haste import reset_compiler
from triton_cases import (
    HEADS,
    TANGENTS,
    accumulating,
    against_eager,
    flexible,
    kernel_calls,
    normalised,
    pointwise,
    two_heads,
)
from triton_harness import write_report

from lazybwd._torch.dynamo.settings import Settings
from lazybwd.logits.chunked.kernel import kernel_for

ROWS = 4096
"""Enough for Inductor to give each thread four elements."""


def tangent_loads(code, kernel):
    """The loads whose address is computed from a parameter for which the wrapper `code` passes a tangent."""
    arguments = re.search(rf"\b{kernel.name}\.run\((.*)\)", code)[1].split(", ")
    pointers = {f"{kernel.name}_param_{index}" for index, name in enumerate(arguments) if "tangents_" in name}
    loads = []
    for operation, operands in re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]+)\s+(.*);", kernel.ptx, re.MULTILINE):
        result, *sources = re.findall(r"[%\w$]+", operands)
        if not pointers.isdisjoint(sources):
            if operation.startswith("ld.global"):
                loads.append(operation)
            else:
                pointers.add(result)
    return loads


def lowered(region, *layouts, rows=ROWS):
    reset_compiler()
    torch.manual_seed(0)
    tangents = [layout and TANGENTS[layout](rows) for layout in layouts]
    (backward,), report = against_eager(region, tangents, triton_stubs.lowerings())
    return {
        **report,
        "code": backward.code,
        "kernels": [kernel.name for kernel in backward.kernels],
        "targets": [re.search(r"\.target (\w+)", kernel.ptx)[1] for kernel in backward.kernels],
        "tangent_loads": [load for kernel in backward.kernels for load in tangent_loads(backward.code, kernel)],
    }


def added_in_place():
    """The real tensors are on the CPU, so the `.grad`s are not asked whether they suit the fake device."""
    with mock.patch("lazybwd.accumulation.safe_grads._why_not", return_value=None):
        (backward,), _, report = accumulating(triton_stubs.lowerings())
    return {**report, "code": backward.code, "ptx": [kernel.ptx for kernel in backward.kernels]}


def head(program):
    """The first kernel of a backward by chunks, for GPT-2's odd vocabulary."""
    settings = Settings(True, None, {"joint_graph_constant_folding": False})  # That would run a kernel.
    with triton_stubs.lowerings() as graphs:
        kernel_for(replace(program, device=torch.device("cuda", 0)), settings).prepare(2048, 50_257, True)
    (graph,) = graphs
    rows = int(re.search(r"rand_strided\(\((\d+), 50257\)", graph.code)[1])
    temporaries = rows / 2048 * len(re.findall(r"empty_strided_cuda\(\(\w+, 50257\)", graph.code))
    return {"temporary_chunks": temporaries, "ptx": [kernel.ptx for kernel in graph.kernels]}


CASES = {
    "added in place": added_in_place,
    **{f"pointwise, {layout}": functools.partial(lowered, pointwise, layout) for layout in TANGENTS},
    **{f"normalised, {layout}": functools.partial(lowered, normalised, layout) for layout in TANGENTS},
    "second undefined": functools.partial(lowered, two_heads, "dense", None),
    "first undefined": functools.partial(lowered, two_heads, None, "misaligned"),
    "flex attention": functools.partial(lowered, flexible, "transposed", None, rows=256),
}

if __name__ == "__main__":
    programs = {name: next(iter(kernel_calls(*case, 50_257))) for name, case in HEADS.items()}
    torch._C._ensureCUDADeviceGuardSet()
    triton_stubs.pretend_to_have_an_h100()
    write_report(CASES | {f"head, {name}": functools.partial(head, program) for name, program in programs.items()})
