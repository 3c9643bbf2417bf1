"""Runs the Triton kernels that Inductor generates for lazybwd's variants, in Triton's interpreter."""

import functools

import torch
import triton_stubs
from triton_cases import TANGENTS, accumulating, against_eager, normalised, pointwise, two_heads
from triton_harness import write_report

ROWS = 24


def interpreted(region, *layouts):
    torch.compiler.reset()
    torch.manual_seed(0)
    tangents = [layout and TANGENTS[layout](ROWS) for layout in layouts]
    launches, report = against_eager(region, tangents, triton_stubs.launches())
    addresses = {tensor.data_ptr() for launch in launches for tensor in launch.tensors}
    return {
        **report,
        "kernels": [launch.kernel for launch in launches],
        "read_in_place": all(tangent.data_ptr() in addresses for tangent in tangents if tangent is not None),
    }


def added_in_place():
    launches, grads, report = accumulating(triton_stubs.launches())
    kernels = [[each.kernel for each in launches if grad in map(torch.Tensor.data_ptr, each.tensors)] for grad in grads]
    return {**report, "kernels": kernels}


CASES = {
    "added in place": added_in_place,
    **{f"pointwise, {layout}": functools.partial(interpreted, pointwise, layout) for layout in TANGENTS},
    **{f"normalised, {layout}": functools.partial(interpreted, normalised, layout) for layout in TANGENTS},
    "second undefined": functools.partial(interpreted, two_heads, "transposed", None),
    "first undefined": functools.partial(interpreted, two_heads, None, "expanded inner"),
    "two layouts": functools.partial(interpreted, two_heads, "16 of 17 columns", "transposed"),
}

if __name__ == "__main__":
    triton_stubs.interpret_on_the_cpu()
    write_report(CASES)
