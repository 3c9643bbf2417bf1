"""The sizes below which lazybwd neither adds a gradient in place nor runs in stages, and those for dead rows."""

SIZE_THRESHOLDS = (
    "lazybwd.accumulation.safe_grads.SMALLEST_ADDED",
    "lazybwd.accumulation.safe_grads.LEAST_ADDED",
    "lazybwd.stages.boundaries.SMALLEST_STAGE",
)

ROW_THRESHOLDS = {
    "lazybwd.rows.forward.LEAST_PRODUCTS": 0,
    "lazybwd.rows.forward.LEAST_PRODUCTS_ON_A_DEVICE": 0,
    "lazybwd.rows.analysis.layout.LEAST_WIDTH": 0,
}
