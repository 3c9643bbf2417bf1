"""Backwards that hold hand-written kernels and subgraphs, with the padding that Inductor applies on a GPU."""

import pytest
import torch
import triton
import triton.language as tl
from gpu_support import DEVICE, MARKS, cuda_only, leaf, randn, take_gradients
from support import check
from support.cases import slow
from support.padded_regions import READERS, program_reading_by
from torch.nn.attention.flex_attention import flex_attention

import lazybwd

pytestmark = MARKS


@pytest.mark.parametrize("reader", [each if each == "custom operator" else slow(each) for each in READERS])
def test_a_padded_activation_is_read_with_eagers_strides(inductor, reader):
    check(program_reading_by(READERS[reader], DEVICE), inductor, 1e-4)


@triton.jit
def copy_in_blocks(source, result, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + index, tl.load(source + index, index < count), index < count)


autotuned = triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 1024})], key=[])(copy_in_blocks)


@cuda_only
@pytest.mark.parametrize("tuned", [False, True])
def test_a_hand_written_kernel_reads_a_padded_activation_with_eagers_strides(inductor, tuned):
    def read(x):
        result, count = torch.empty_like(x), x.numel()
        if tuned:
            autotuned[lambda chosen: (triton.cdiv(count, chosen["BLOCK"]),)](x, result, count)
        else:
            copy_in_blocks[(triton.cdiv(count, 256),)](x, result, count, BLOCK=256)
        return result

    check(program_reading_by(read, DEVICE), inductor, 1e-4)


@cuda_only
def test_flex_attention_takes_a_transposed_tangent_and_an_unused_output(inductor):
    def region(query, key, value, other):
        return flex_attention(query, key, value, lambda score, batch, head, row, column: score * 0.5), other.sin()

    def program(compile):
        inputs = [leaf(1, 2, 128, 16) for _ in range(4)]
        compile(region)(*inputs)[0].backward(randn(1, 2, 16, 128).mT)
        return take_gradients(inputs)

    check(program, inductor, 1e-4)
    assert lazybwd.stats()["variants"] == 1
