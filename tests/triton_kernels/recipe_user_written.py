"""Runs a hand-written Triton kernel in a custom backward, in Triton's interpreter.

It cannot share a process with generated kernels. Interpreting one that calls `tl.sum` leaves Triton's language patched,
and PyTorch can then no longer work out which arguments a hand-written kernel writes to.
"""

import functools

import torch
import triton
import triton.language as tl
import triton_stubs
from triton_cases import TANGENTS, against_eager
from triton_harness import write_report

ROWS = 8


@triton.jit
def square_and_cube_backward(of_square, of_cube, x, result):
    """Assumes that rows of 16 follow each other. Inductor cannot launch an interpreted kernel with a `constexpr`."""
    index = tl.program_id(0) * 16 + tl.arange(0, 16)
    value = tl.load(x + index)
    tl.store(result + index, 2 * value * tl.load(of_square + index) + 3 * value * value * tl.load(of_cube + index))


traceable_backward = triton_stubs.traceable(square_and_cube_backward)


class SquareAndCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x, x * x * x

    @staticmethod
    def backward(ctx, of_square, of_cube):
        (x,) = ctx.saved_tensors
        result = torch.empty_like(x)
        kernel = traceable_backward if torch.compiler.is_compiling() else square_and_cube_backward
        # On the contiguous tangents that it is traced with, `.contiguous()` leaves no node in the graph.
        kernel[(ROWS,)](of_square.contiguous(), of_cube.contiguous(), x, result)
        return result


def region(x, y):
    return *SquareAndCube.apply(x), y.sin()


def interpreted(*layouts):
    torch.compiler.reset()
    torch.manual_seed(0)
    tangents = [layout and TANGENTS[layout](ROWS) for layout in layouts]
    launches, report = against_eager(region, tangents, triton_stubs.launches())
    ours = [launch for launch in launches if launch.kernel.startswith("square_and_cube_backward")]
    return {**report, "strides": [[tensor.stride() for tensor in launch.tensors] for launch in ours]}


CASES = {
    "dense": functools.partial(interpreted, "dense", "dense", "dense"),
    "transposed and expanded": functools.partial(interpreted, "transposed", "expanded inner", "transposed"),
    "sliced and misaligned": functools.partial(interpreted, "16 of 17 columns", "misaligned", None),
    "transposed, second unused": functools.partial(interpreted, "transposed", None, None),
    "expanded, second unused": functools.partial(interpreted, "expanded scalar", None, None),
    "both unused": functools.partial(interpreted, None, None, "transposed"),
}

if __name__ == "__main__":
    triton_stubs.interpret_on_the_cpu()
    write_report(CASES)
