"""A backward finds the streams and events of its own forward, whatever has run since."""

import contextlib

import pytest
import torch
from support import backwards_served, counts, leaf
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index, store_user_object_weakrefs

seen = []


class Stream:
    """Generated code only looks a stream up by its index, so any object will do."""


@torch.library.custom_op("lazybwd_tests::on_second_stream", mutates_args=())
def on_second_stream(value: torch.Tensor) -> torch.Tensor:
    with contextlib.suppress(AssertionError):  # Compiling empties the table.
        seen.append(get_external_object_by_index(1))
    return value.clone()


on_second_stream.register_fake(torch.empty_like)
on_second_stream.register_autograd(lambda ctx, tangent: on_second_stream(tangent))


@pytest.mark.parametrize("create_graph", [False, True], ids=["variant", "replay"])
def test_the_table_of_streams_is_put_back(debug, create_graph):
    fn, x, stream = debug(lambda x: on_second_stream(x).sin()), leaf(3), Stream()
    torch.autograd.grad(fn(x).sum(), x, create_graph=create_graph)
    store_user_object_weakrefs(Stream(), stream)  # The first dies at once, and leaves a gap.
    y = fn(x)
    store_user_object_weakrefs()
    seen.clear()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], x.cos())
    store_user_object_weakrefs()
    assert set(seen) == {stream}
    assert (backwards_served(), *counts("replays")) == (2, 2 * create_graph)
