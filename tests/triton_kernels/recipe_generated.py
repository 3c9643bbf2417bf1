"""Runs the Triton kernels that Inductor generates for lazybwd's variants, in Triton's interpreter."""

import functools
from unittest import mock

import padded_encoder
import torch
import triton_stubs
from padded_encoder import BATCH, WEIGHTS, WIDTH, hidden_states, loss, mask_of, pooled, summary_of
from support import assert_same, leaf
from support.haste import reset_compiler
from torch._inductor.graph import GraphLowering
from triton_cases import (
    HEADS,
    INTERPRETED,
    TANGENTS,
    accumulating,
    against_eager,
    kernel_calls,
    normalised,
    pointwise,
    two_heads,
)
from triton_harness import write_report

import lazybwd
from lazybwd._torch.dynamo.settings import Settings
from lazybwd.cut import exposure
from lazybwd.logits.chunked.kernel import kernel_for, new_chunk

ROWS = 24
LENGTH, TEXTS = 10, [(10, 3, 6), (1, 4, 2)]
"""The length of two padded batches, and those of the texts in each."""


def interpreted(region, *layouts):
    reset_compiler()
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


def head(loss, dtype):
    """The kernels of a loss by chunks, beside the same programs in PyTorch's own operators."""

    def results(settings, program, by_row, shared, tangent):
        chunks = [new_chunk(each, *each.shape).copy_(each) for each in by_row[: len(program.chunks)]]
        return kernel_for(program, settings)([*chunks, *by_row[len(chunks) :]], shared, tangent), chunks

    calls = kernel_calls(loss, dtype, 3001)
    with triton_stubs.launches() as launches:
        for program, arguments in calls.items():
            torch.testing.assert_close(
                *(results(each, program, *arguments) for each in (Settings(True, None, {}), None))
            )
    return {"kernels": [launch.kernel for launch in launches], "programs": len(calls)}


def packed(region):
    """Two batches with different shares of padding, beside eager."""
    reset_compiler()
    torch.manual_seed(0)
    compiled, codes, skipped = torch.compile(region, backend="lazybwd", fullgraph=True), [], []
    weights = [(torch.randn(size) / 4).requires_grad_() for size in WEIGHTS]

    def step(forward, x, mask):
        result = forward(x, mask, *weights)
        return result, torch.autograd.grad(pooled(result, mask) if result.dim() else result, [x, *weights])

    with padded_encoder.few_rows(), mock.patch.object(GraphLowering, "save_output_code", codes.append):
        for lengths in TEXTS:
            batch, before = (leaf(BATCH, LENGTH, WIDTH), mask_of(lengths, LENGTH)), lazybwd.stats()["rows_skipped"]
            assert_same(step(compiled, *batch), step(region, *batch))
            skipped.append(lazybwd.stats()["rows_skipped"] - before)
    padding = [BATCH * LENGTH - sum(lengths) for lengths in TEXTS]
    return {"skipped": skipped, "padding": padding, "graphs": list(map(summary_of, codes))}


CASES = {
    "packed forward": functools.partial(packed, loss),
    "packed backward": functools.partial(packed, hidden_states),
    **{f"head, {name}": functools.partial(head, *case) for name, case in HEADS.items()},
    "added in place": added_in_place,
    **{f"pointwise, {layout}": functools.partial(interpreted, pointwise, layout) for layout in INTERPRETED},
    **{f"normalised, {layout}": functools.partial(interpreted, normalised, layout) for layout in INTERPRETED},
    "second undefined": functools.partial(interpreted, two_heads, "transposed", None),
    "first undefined": functools.partial(interpreted, two_heads, None, "expanded inner"),
    "two layouts": functools.partial(interpreted, two_heads, "16 of 17 columns", "transposed"),
}

if __name__ == "__main__":
    # The interpreter is too slow for inputs of a real size, which a backward recomputes from without a copy.
    exposure.SMALL_BYTES = 0
    triton_stubs.interpret_on_the_cpu()
    write_report(CASES)
