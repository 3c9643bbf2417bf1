"""What the tests share."""

from support.comparison import assert_same, check, eager
from support.profiling import memory, operators_run
from support.reports import backwards_served, counts, forwards_by_plan, reasons, residual_forwards, variants
from support.training import SETTLING_STEPS, Heads, PassesNone, grads, leaf, mlp, settle, step_in_hooks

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
    "mlp",
    "operators_run",
    "reasons",
    "residual_forwards",
    "settle",
    "step_in_hooks",
    "variants",
]
