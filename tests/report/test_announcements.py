"""A compile in the middle of a run says so on a terminal."""

import io
import sys

import pytest
import torch
from support import leaf
from support.views import transposed
from support.ways_in import DEBUG


def breaks(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def lines_by_step(monkeypatch, is_a_terminal=True, **options):
    class Stream(io.StringIO):
        def isatty(self):
            return is_a_terminal

    fn, found = torch.compile(breaks, backend=DEBUG, options=options), []
    for rows, tangent in (4, torch.ones), (4, torch.ones), (5, torch.ones), (6, torch.ones), (6, transposed):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream := Stream())
            fn(leaf(rows, 3)).backward(tangent(rows, 3))
        found.append([line.removeprefix("\r\x1b[K") for line in stream.getvalue().split("\n")[:-1]])
    return found


def test_each_step_but_the_first_has_one_line_if_it_compiles(monkeypatch):
    hint = "announce_compiles=False hides this line."
    again, backward = f"lazybwd is compiling breaks again. {hint}", f"lazybwd is compiling a new backward. {hint}"
    for _ in range(2):
        assert lines_by_step(monkeypatch) == [[], [], [again], [], [backward]]
        torch.compiler.reset()


@pytest.mark.parametrize("how", [{"announce_compiles": False}, {"is_a_terminal": False}])
def test_the_option_silences_it_and_so_does_a_file(monkeypatch, how):
    assert not any(lines_by_step(monkeypatch, **how))


def test_only_the_first_rank_of_a_machine_speaks(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert not any(lines_by_step(monkeypatch))
