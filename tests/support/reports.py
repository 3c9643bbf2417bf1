"""What lazybwd says that it did, from `stats()` and `explain()`."""

import lazybwd


def counts(*names):
    return [lazybwd.stats()[name] for name in names]


def plans():
    return [plan for region in lazybwd.explain().regions for plan in region["plans"]]


def variants():
    return [variant for plan in plans() for variant in plan["variants"]]


def reasons(key):
    """Of `not_added`, `not_staged`, `not_deferred`, `not_chunked` or `not_skipped`, in one text."""
    return "; ".join(reason for region in lazybwd.explain().regions for reason in region[key])


def forwards_by_plan():
    return [plan["forwards"] for plan in plans()]


def backwards_served():
    """Rises with each backward that runs a variant or a replay."""
    return sum(variant["calls"] for variant in variants()) + lazybwd.stats()["replays"]


def residual_forwards():
    """For each region that has taken the residual form, how many forwards have run in it."""
    regions = [each for each in lazybwd.explain().regions if each["name"].startswith("the forward with residuals")]
    return [sum(plan["forwards"] for plan in region["plans"]) for region in regions]
