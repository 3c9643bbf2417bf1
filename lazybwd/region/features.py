"""The one place where the features are joined to the engine: their passes, and their state for each region."""

from dataclasses import dataclass

from lazybwd.accumulation import rewrite
from lazybwd.accumulation.pooled_grads import PooledGrads
from lazybwd.accumulation.safe_grads import Accumulation
from lazybwd.compiler.region_graph import Pipeline
from lazybwd.higher_order.derivatives import Derivatives
from lazybwd.output_hooks import marks
from lazybwd.output_hooks.light_nodes import OutputLinks
from lazybwd.passes import column_sums, eager_strides, gradients, tangent_layout
from lazybwd.replay.kept_inputs import InputKeeper
from lazybwd.rows import backward
from lazybwd.rows.backward import BackwardRows
from lazybwd.stages import staged
from lazybwd.stages.chain import Stager

PIPELINE = Pipeline(
    cut_at_outputs=marks.cut_at_outputs,
    passes=(
        backward.pack,
        eager_strides.restore,
        gradients.scatter_into_addends,
        rewrite.add_into_grads,
        gradients.match_leaves,
        tangent_layout.read_in_place,
        column_sums.sum_in_blocks,
    ),
    lower=staged.lower,
)


@dataclass(frozen=True)
class Features:
    """Each of a region's autograd nodes has this as its `features`."""

    keeper: InputKeeper
    derivatives: Derivatives
    links: OutputLinks
    stager: Stager
    accumulation: Accumulation
    pooled_grads: PooledGrads | None
    """Only under CUDA graphs."""
    rows: BackwardRows | None
    """Only where a backward may skip rows."""
