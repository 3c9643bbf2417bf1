"""Which of lazybwd's mechanisms a program reached. A fuzzer that reaches none of them passes, and proves nothing."""

import contextlib
import re
from unittest import mock

import lazybwd
from lazybwd.core.records import RegionRecord
from lazybwd.logits.chunked import chunks
from lazybwd.logits.lazy import layer, long_way, recipe

ROWS_FAILED = re.compile("the analysis of its rows failed|it has no forward that")


class Coverage:
    def __init__(self):
        self.later_plan = False
        """A plan other than the first ran a forward. One that only serves replays does not count."""
        self.lost_bet = False
        """Such a forward's backward needed a replay, or an output or gradient that the plan's first did not."""
        self.replayed = False
        self.fell_back = False
        self.added_in_place = False
        self.ran_in_stages = False
        self.watched_an_output = False
        self.lazy = self.read = False
        self.read_late = False
        """Lazy logits were read after their weight had changed."""
        self.went_plain = self.lazy_again = self.long_way = self.chunked = False
        self.chunked_several = False
        """One region computed several heads by chunks."""
        self.skipped_in_a_forward = self.skipped_in_a_backward = False
        """These two are of dead rows."""
        self.failed_on_rows = ""
        """Why a region runs every row after all. Its values are then right, so nothing else would show that."""
        self._regions = []

    @contextlib.contextmanager
    def observing(self):
        """Observes what no report tells."""

        def on_lazy(*_):
            self.lazy, self.lazy_again = True, self.went_plain

        def on_plain(*_):
            self.went_plain = self.lazy

        def on_weight(weight, _, copy):
            self.read_late |= weight is copy

        def on_chunks(*_):
            self.chunked = True

        def on_long_way(*_):
            self.long_way = True

        def on_rows(*_, in_forward):
            self.skipped_in_a_forward |= in_forward
            self.skipped_in_a_backward |= not in_forward

        with (
            spy(RegionRecord, "count_rows", on_rows),
            spy(layer.Layer, "lazy", on_lazy),
            spy(layer.Layer, "plain", on_plain),
            spy(recipe.Original, "in_place_of", on_weight),
            spy(long_way, "_take", on_long_way),
            spy(chunks, "_by_chunks", on_chunks),
        ):
            yield

    def observe(self):
        """Call this after each step."""
        regions = lazybwd.explain().regions
        for region, before in zip(regions, self._regions):
            replayed = region["replays"] > before["replays"]
            forwards = [plan["forwards"] for plan in before["plans"]]
            for index, plan in enumerate(region["plans"]):
                if index and plan["forwards"] > sum(forwards[index : index + 1]):
                    self.later_plan = True
                    self.lost_bet |= replayed or has_grown(plan["variants"])
        self.replayed = any(region["replays"] for region in regions)
        self.fell_back = any(region["fallbacks"] for region in regions)
        reasons = (reason for region in regions for reason in region["fallbacks"])
        self.failed_on_rows = next(filter(ROWS_FAILED.search, reasons), "")
        called = [each for region in regions for plan in region["plans"] for each in plan["variants"] if each["calls"]]
        self.added_in_place |= any(variant["added_in_place"] for variant in called)
        self.ran_in_stages |= any(variant["stages"] > 1 for variant in called)
        self.watched_an_output |= any(variant["watched_outputs"] for variant in called)
        self.read |= any(region["deferred_computed"] for region in regions)
        self.chunked_several |= any(len(region["chunked_heads"]) > 1 for region in regions)
        self._regions = regions


def spy(owner, name, see):
    """`see` gets the result and the arguments. A `Mock` would keep them alive."""
    real = getattr(owner, name)

    def call(*arguments, **named):
        see(result := real(*arguments, **named), *arguments, **named)
        return result

    return mock.patch.object(owner, name, call)


def has_grown(variants):
    return any(
        set(variants[0][key]) - set(later[key]) for later in variants for key in ("unused_outputs", "no_gradient")
    )
