"""Which records go together, in which order and to which rank. The planner sees lengths alone, never tokens."""

from plait._loading.planner.cost import Footprints, batch_costs, record_costs
from plait._loading.planner.distinct import shared_keys
from plait._loading.planner.limits import check_limits
from plait._loading.planner.planner import Settings, plan_epoch
from plait._loading.planner.ranks import count_steps, deal, split_batches
from plait._loading.planner.steps import Position, Steps
from plait._loading.planner.versions import NEWEST_PLANNER, PLANNERS, Planner, settings_in

__all__ = [
    "NEWEST_PLANNER",
    "PLANNERS",
    "Footprints",
    "Planner",
    "Position",
    "Settings",
    "Steps",
    "batch_costs",
    "check_limits",
    "count_steps",
    "deal",
    "plan_epoch",
    "record_costs",
    "settings_in",
    "shared_keys",
    "split_batches",
]
