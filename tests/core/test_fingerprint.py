"""A fingerprint changes with any element and with their order."""

import pytest
import torch

from lazybwd.core.fingerprint import fingerprint, sample

TENSORS = {
    "small": lambda: torch.randn(4, 6),
    "a batch": lambda: torch.randn(512, 64),
    "float64": lambda: torch.randn(64, 509).double(),
    "several blocks": lambda: torch.randn(4096, 1024),
    "one-hot": lambda: torch.eye(512).bool()[torch.randperm(512)],
    "bfloat16, at an odd offset": lambda: torch.randn(64 * 99 + 1).bfloat16()[1:].view(64, 99),
    "with gaps": lambda: torch.randn(64, 200)[:, :99],
    "channels_last": lambda: torch.randn(8, 32, 3, 3).contiguous(memory_format=torch.channels_last),
    "masked": lambda: torch.randn(64, 64).masked_fill(torch.ones(64, 64).triu(1).bool(), -torch.inf),
    "complex": lambda: torch.randn(64, 64, dtype=torch.complex64).conj(),
}


def other(values):
    return ~values if values.dtype == torch.bool else -values


CHANGES = {
    "rows reversed": lambda tensor: tensor.copy_(tensor.flip(0)),
    "columns reversed": lambda tensor: tensor.copy_(tensor.flip(1)),
    "two rows swapped": lambda tensor: tensor[1:3].copy_(tensor[1:3].flip(0)),
    "every sign": lambda tensor: tensor.copy_(other(tensor)),
    "the last element": lambda tensor: tensor[-1, -1:].copy_(other(tensor[-1, -1:])),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_it_is_the_same_only_for_the_same_values(kind):
    for name, change in CHANGES.items():
        tensor = TENSORS[kind]()
        before = fingerprint(tensor)
        assert before.equal(fingerprint(tensor))
        change(tensor)
        assert not before.equal(fingerprint(tensor)), name


def test_it_takes_a_nan_an_expanded_tensor_and_an_empty_one():
    for tensor in (torch.full((999,), torch.nan), torch.ones(()).expand(999, 9), torch.ones(0, 3), torch.ones(())):
        assert fingerprint(tensor).equal(fingerprint(tensor))


@pytest.mark.parametrize("shape", [(8, 4096), (4096, 2), (256, 256, 3, 3), (1, 99999), (2,) * 8])
def test_a_sample_spans_every_dimension(shape):
    for dim, size in enumerate(shape):
        indices = torch.arange(size).view([size if each == dim else 1 for each in range(len(shape))]).expand(shape)
        few = sample(indices.contiguous()).view(torch.int64)
        assert few.min() == 0
        assert few.max() >= size // 2
        assert few.numel() <= 256
