"""Noise in the elements that the analysis calls dead changes nothing, and those that it calls zero are zero."""

import functools

import pytest
import torch
from fuzz.fuzz_sequences import PARTS, POOLINGS
from noise_programs import SIZES, Program, check, draw

from lazybwd.rows import program
from lazybwd.rows.analysis import table
from lazybwd.rows.analysis.masks import Scores

pytestmark = pytest.mark.usefixtures("few_rows")
aten = torch.ops.aten


def assert_that_rows_die_safely(programs):
    checkers, skipped = zip(*map(check, programs))
    assert any(checker.dead_in_joint_graphs for checker in checkers)
    assert any(checker.dead_in_backward_graphs for checker in checkers)
    assert any(skipped)


def test_noise_in_dead_elements_changes_nothing():
    assert_that_rows_die_safely(map(draw, [3, 5, 6, 8, 10, 12, 14]))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(20, 200, 20))
def test_noise_changes_nothing_in_many_more_programs(first):
    assert_that_rows_die_safely(map(draw, range(first, first + 20)))


@pytest.mark.slow
@pytest.mark.parametrize("pools_outside", [False, True])
def test_noise_changes_nothing_around_any_part(pools_outside):
    for seed, kind in enumerate(PARTS):
        parts, pooling = (("causal_attention",), kind) if kind in POOLINGS else ((kind,), "masked_mean")
        check(Program(seed, parts, pooling, pools_outside, SIZES[seed % len(SIZES)]))


def test_the_noise_finds_a_scan_that_is_taken_for_pointwise(monkeypatch):
    monkeypatch.setitem(table._RULES, aten.cumsum.default, functools.partial(table._same, packs=table.Packs.NEVER))
    with pytest.raises(AssertionError, match="Noise in dead elements"):
        check(Program(0, ("summed_so_far",), "masked_mean"))


def test_the_noise_finds_a_query_that_sees_every_key_of_an_empty_sequence(monkeypatch):
    monkeypatch.setattr(Scores, "hidden", lambda scores, _: scores.least)
    with pytest.raises(AssertionError, match="is not zero"):
        check(Program(0, ("added_attention",), "first_token"))


def test_the_noise_finds_a_misplaced_slice_in_a_backward_graph(monkeypatch):
    narrow = program.STEPS["narrow"]
    monkeypatch.setitem(program.STEPS, "narrow", lambda flags, shape, window: narrow(flags, shape, [window[0], 0, 1]))
    with pytest.raises(AssertionError, match="is not zero") as caught:
        check(Program(0, ("shifted_by_a_cat",), "masked_mean", pools_outside=True))
    assert any(entry.name == "_check_backward" for entry in caught.traceback)
