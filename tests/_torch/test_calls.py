"""Steady steps skip Inductor's wrapper around a graph, unless a profiler listens."""

from unittest import mock

import torch
from support import check, leaf
from torch._inductor.output_code import CompiledFxGraph


def test_only_first_calls_and_profiled_ones_go_through_inductors_wrapper(inductor):
    def program(compile):
        fn, x = compile(torch.sin), leaf(8)
        for _ in range(3):
            fn(x).square().sum().backward()
        with torch.profiler.profile() as profiler:
            fn(x).square().sum().backward()
        named.append(sum("Call CompiledFxGraph" in event.name for event in profiler.events()))
        return x.grad

    named = []
    with mock.patch.object(CompiledFxGraph, "__call__", autospec=True, side_effect=CompiledFxGraph.__call__) as wrapper:
        check(program, inductor, 1e-5)
    forwards = 4 if torch.__version__.startswith("2.11") else 2
    assert (named, wrapper.call_count) == ([0, 2], forwards + 2)
