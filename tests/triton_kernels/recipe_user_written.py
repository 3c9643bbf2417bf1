"""Runs a hand-written Triton kernel in a custom backward, in Triton's interpreter.

It cannot share a process with generated kernels. Interpreting one that calls `tl.sum` leaves Triton's language patched,
and PyTorch can then no longer work out which arguments a hand-written kernel writes to.
"""

import functools

import torch
import triton
import triton.language as tl
import triton_stubs
from support.haste import reset_compiler
from torch import Tensor
from triton_cases import TANGENTS, against_eager
from triton_harness import write_report

ROWS = 8


@triton.jit
def square_and_cube_backward(of_square, of_cube, x, result):
    """Assumes that rows of 16 follow each other. Inductor cannot launch an interpreted kernel with a `constexpr`."""
    index = tl.program_id(0) * 16 + tl.arange(0, 16)
    value = tl.load(x + index)
    tl.store(result + index, 2 * value * tl.load(of_square + index) + 3 * value * value * tl.load(of_cube + index))


@triton.jit
def square_and_cube_backward_in_blocks(of_square, of_cube, x, result, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    value, first, second = (
        tl.load(x + index, inside),
        tl.load(of_square + index, inside),
        tl.load(of_cube + index, inside),
    )
    tl.store(result + index, 2 * value * first + 3 * value * value * second, inside)


by_rows = triton_stubs.traceable(square_and_cube_backward)
in_blocks = triton_stubs.traceable(square_and_cube_backward_in_blocks)
autotuned = triton_stubs.autotuned(in_blocks, [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 256})])


def launch_by_rows(*tensors):
    by_rows[(ROWS,)](*tensors)


def launch_with_a_constexpr(*tensors):
    in_blocks[(2,)](*tensors, ROWS * 16, BLOCK=ROWS * 8)


def launch_autotuned(*tensors):
    autotuned[lambda chosen: (triton.cdiv(ROWS * 16, chosen["BLOCK"]),)](*tensors, ROWS * 16)


@torch.library.triton_op("lazybwd_tests::square_and_cube_backward", mutates_args=["result"])
def launch_as_an_operator(of_square: Tensor, of_cube: Tensor, x: Tensor, result: Tensor) -> None:
    torch.library.wrap_triton(by_rows)[(ROWS,)](of_square, of_cube, x, result)


def region_with(launch):
    class SquareAndCube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x, x * x * x

        @staticmethod
        def backward(ctx, of_square, of_cube):
            (x,) = ctx.saved_tensors
            result = torch.empty_like(x)
            # On the contiguous tangents that it is traced with, `.contiguous()` leaves no node in the graph.
            launch(of_square.contiguous(), of_cube.contiguous(), x, result)
            return result

    return lambda x, y: (*SquareAndCube.apply(x), y.sin())


def interpreted(*layouts, launch=launch_by_rows, backend="lazybwd"):
    reset_compiler()
    torch.manual_seed(0)
    tangents = [layout and TANGENTS[layout](ROWS) for layout in layouts]
    launches, report = against_eager(region_with(launch), tangents, triton_stubs.launches(), backend)
    ours = [each for each in launches if each.kernel.startswith("square_and_cube_backward")]
    return {**report, "strides": [[tensor.stride() for tensor in each.tensors] for each in ours]}


CASES = {
    "dense": functools.partial(interpreted, "dense", "dense", "dense"),
    "transposed and expanded": functools.partial(interpreted, "transposed", "expanded inner", "transposed"),
    "sliced and misaligned": functools.partial(interpreted, "16 of 17 columns", "misaligned", None),
    "transposed, second unused": functools.partial(interpreted, "transposed", None, None),
    "expanded, second unused": functools.partial(interpreted, "expanded scalar", None, None),
    "both unused": functools.partial(interpreted, None, None, "transposed"),
    "triton_op": functools.partial(interpreted, "transposed", None, None, launch=launch_as_an_operator),
    "constexpr": functools.partial(
        interpreted, "transposed", None, None, launch=launch_with_a_constexpr, backend="lazybwd_eager"
    ),
    "autotuned": functools.partial(
        interpreted, "transposed", None, None, launch=launch_autotuned, backend="lazybwd_eager"
    ),
}

if __name__ == "__main__":
    triton_stubs.interpret_on_the_cpu()
    write_report(CASES)
