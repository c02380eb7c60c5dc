"""Which rows go together, in which order and to which rank. The planner sees only what rows cost.

`planner` makes an epoch's plan: it sorts rows by length (`order`), then `cut`s them into batches or `pack`s them
within a budget (`cost`), and keeps `distinct` ones apart. `ranks` deals the batches out. `limits` refuses what could
never fit. No row loses tokens here: a cut is the end of a batch. `records` here are rows of the plan, of which a record
may have several.

Under a budget of distinct tokens, rows that share tokens are first joined into `bundles`, which are planned as packed
rows are. `update` plans the batches of one update, which need no randomness.

A loader's saved state is a position in a plan, so what these functions plan never changes, and tests pin it. A better
planner needs a new version of the state.
"""

from plait._loading.planner.cost import Footprints, batch_costs, record_costs
from plait._loading.planner.distinct import shared_keys
from plait._loading.planner.limits import check_limits
from plait._loading.planner.planner import Settings, plan_epoch
from plait._loading.planner.ranks import Position, Steps, count_steps, deal, split_batches

__all__ = [
    "Footprints",
    "Position",
    "Settings",
    "Steps",
    "batch_costs",
    "check_limits",
    "count_steps",
    "deal",
    "plan_epoch",
    "record_costs",
    "shared_keys",
    "split_batches",
]
