"""The sizes below which lazybwd neither adds a gradient in place nor runs in stages."""

SIZE_THRESHOLDS = (
    "lazybwd.accumulation.safe_grads.SMALLEST_ADDED",
    "lazybwd.accumulation.safe_grads.LEAST_ADDED",
    "lazybwd.stages.boundaries.SMALLEST_STAGE",
)
