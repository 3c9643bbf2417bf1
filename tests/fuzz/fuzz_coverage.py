"""Which of lazybwd's mechanisms a program reached. A fuzzer that reaches none of them passes, and proves nothing."""

import lazybwd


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
        self.deferred = self.computed_late = self.chunked = False
        self.chunked_several = False
        """One region computed several heads by chunks."""
        self.began_with_a_bet = None
        self._regions = []

    def observe(self):
        """Call this after each step."""
        regions = lazybwd.explain().regions
        if self.began_with_a_bet is None:
            later = [plan for region in regions for plan in region["plans"][1:] if plan["forwards"]]
            self.began_with_a_bet = bool(later or lazybwd.stats()["deferred_forwards"])
        for region, before in zip(regions, self._regions):
            replayed = region["replays"] > before["replays"]
            forwards = [plan["forwards"] for plan in before["plans"]]
            for index, plan in enumerate(region["plans"]):
                if index and plan["forwards"] > sum(forwards[index : index + 1]):
                    self.later_plan = True
                    self.lost_bet |= replayed or has_grown(plan["variants"])
        self.replayed = any(region["replays"] for region in regions)
        self.fell_back = any(region["fallbacks"] for region in regions)
        called = [each for region in regions for plan in region["plans"] for each in plan["variants"] if each["calls"]]
        self.added_in_place |= any(variant["added_in_place"] for variant in called)
        self.ran_in_stages |= any(variant["stages"] > 1 for variant in called)
        self.watched_an_output |= any(variant["watched_outputs"] for variant in called)
        self.deferred |= any(region["deferred_forwards"] for region in regions)
        self.computed_late |= any(region["deferred_computed"] for region in regions)
        self.chunked |= any(region["chunked_forwards"] for region in regions)
        self.chunked_several |= any(len(region["chunked_heads"]) > 1 for region in regions)
        self._regions = regions


def has_grown(variants):
    return any(
        set(variants[0][key]) - set(later[key]) for later in variants for key in ("unused_outputs", "no_gradient")
    )
