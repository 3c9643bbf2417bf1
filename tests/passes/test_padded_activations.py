"""Inductor pads the activations that a forward saves. Whatever reads them by address must still see eager's strides."""

import functools
from unittest import mock

import pytest
import torch
from support import assert_same, check, eager
from support.padded_regions import READERS, WIDTH, program_reading_by

import lazybwd


@pytest.mark.parametrize("reader", READERS)
def test_beside_a_subgraph(inductor, reader):
    strides = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: strides.append((t.shape[-1:], t.stride())) or t, lambda t: t
    ):
        check(program_reading_by(READERS[reader]), inductor, 1e-4)
    assert ((WIDTH,), (2080, 1)) in strides


def test_as_strided_without_a_subgraph(inductor):
    check(program_reading_by(READERS["as_strided"], beside_a_subgraph=False), inductor, 1e-4)


@pytest.mark.parametrize("reader", ["custom operator", "custom operator in a branch"])
def test_in_a_backward_that_runs_uncompiled(inductor, reader):
    program = program_reading_by(READERS[reader], beside_a_subgraph=False)
    failing = mock.patch("lazybwd._torch.aot.inductor.compile_backward", side_effect=RuntimeError("no code"))
    expected = program(eager)
    torch.manual_seed(0)
    with failing, pytest.warns(lazybwd.FallbackWarning, match="runs uncompiled"):
        assert_same(program(inductor), expected, 1e-4)


def test_in_the_general_variant(inductor):
    program = functools.partial(program_reading_by(READERS["custom operator"], beside_a_subgraph=False), first=[1])
    check(program, functools.partial(inductor, options={"max_variants": 1}), 1e-4)


def test_a_backward_with_a_subgraph_keeps_the_input_names_that_inductor_plans_memory_by(inductor):
    def names(backend):
        seen = []

        def note(graph):
            seen.append([node.target for node in graph.find_nodes(op="placeholder")])

        compile = functools.partial(inductor, backend=backend, options={"post_grad_custom_post_pass": note})
        program_reading_by(READERS["custom operator"])(compile)
        return next(inputs for inputs in seen if "tangents_1" in inputs)

    ours = names("lazybwd")
    assert any(not name.startswith(("primals", "tangents")) for name in ours)
    assert ours == [name for name in names("inductor") if name != "tangents_2"]
