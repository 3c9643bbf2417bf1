"""Canonical layouts, with no compiler."""

import pytest
import torch
from hypothesis import given, settings
from support.views import view_chains

from lazybwd.core.layout import Layout


def layout(tensor, **keywords):
    return Layout.of(tensor.shape, tensor.stride(), **keywords)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(view_chains((2, 3, 1, 4)))
def test_a_layout_gives_back_the_strides_that_are_stepped_along(make):
    tensor = make()
    for dynamic in (False, True):
        canonical = layout(tensor, dynamic=dynamic)
        strides = canonical.strides(tensor.shape, iter(canonical.free_strides(tensor.stride())))
        assert torch.equal(tensor.as_strided(tensor.shape, strides), tensor)


def test_strides_of_size_one_dimensions_do_not_count():
    assert Layout.of((8, 4, 1, 1), (4, 1, 1, 1)) == Layout.of((8, 4, 1, 1), (4, 1, 0, 77))


def test_a_dynamic_layout_is_the_same_at_every_size_and_pitch():
    one, other = torch.empty(5, 12)[:, :7], torch.empty(9, 40)[:, :3]
    assert layout(one, dynamic=True) == layout(other, dynamic=True)
    assert layout(one) != layout(other)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.empty(2, 3), "contiguous"),
        (torch.empty(2, 3).t(), "transposed"),
        (torch.empty(2, 3, 4, 5).to(memory_format=torch.channels_last), "channels_last"),
        (torch.empty(2, 3, 4).permute(2, 0, 1), "permuted to (1, 2, 0)"),
        (torch.empty(2, 1).expand(2, 3), "expanded along (1,)"),
        (torch.empty(2, 5)[:, :3], "sliced"),
    ],
)
def test_layouts_in_words(tensor, words):
    assert layout(tensor).describe() == words
