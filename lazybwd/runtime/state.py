"""What the forwards and backwards of one region share."""

from dataclasses import dataclass

from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.higher_order.selector import HigherOrderSelector
from lazybwd.planning.planner import Planner
from lazybwd.runtime.accumulation import Accumulation
from lazybwd.runtime.pooled_grads import PooledGrads
from lazybwd.runtime.region_info import RegionInfo
from lazybwd.runtime.retention import Retention
from lazybwd.runtime.stage_chain import Stager


@dataclass(frozen=True)
class RegionState:
    info: RegionInfo
    retention: Retention
    planner: Planner
    higher_order: HigherOrderSelector
    accumulation: Accumulation
    stager: Stager
    pooled_grads: PooledGrads | None
    """Only under CUDA graphs."""
    options: Options
    record: RegionRecord
