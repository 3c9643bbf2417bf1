"""What the tests share."""

from support.comparison import assert_same, check, eager
from support.profiling import memory, operators_run
from support.reports import backwards_served, counts, forwards_by_plan, residual_forwards
from support.training import SETTLING_STEPS, Heads, PassesNone, grads, leaf, settle

__all__ = [
    "SETTLING_STEPS",
    "Heads",
    "PassesNone",
    "assert_same",
    "backwards_served",
    "check",
    "counts",
    "eager",
    "forwards_by_plan",
    "grads",
    "leaf",
    "memory",
    "operators_run",
    "residual_forwards",
    "settle",
]
