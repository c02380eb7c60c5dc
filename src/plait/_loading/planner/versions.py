"""The planners, by the version that a loader's state names.

A state is a place in a plan, so a planner never changes what it plans: `tests/plan` pins that. A better one gets a new
version, and the old one stays for the states that name it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from plait._core.ragged import Ragged
from plait._loading.planner.cost import Footprints
from plait._loading.planner.planner import Settings, plan_epoch


@dataclass(frozen=True)
class Planner:
    """Every state of this version holds the `settings`. A later setting is in a state only if it is not the default."""

    version: int
    plan_epoch: Callable[[int, Footprints, Settings, int, Ragged | None], Ragged]
    settings: tuple[str, ...]

    def saved(self, settings: Settings) -> dict[str, Any]:
        return {
            option.name: getattr(settings, option.name)
            for option in fields(settings)
            if option.name in self.settings or getattr(settings, option.name) != option.default
        }


def settings_in(state: Mapping[str, Any]) -> Settings:
    return Settings(**{option.name: state[option.name] for option in fields(Settings) if option.name in state})


PLANNERS = {
    1: Planner(
        1, plan_epoch, ("batch_size", "max_tokens", "shuffle", "seed", "drop_last", "group_by_length", "largest_first")
    )
}
NEWEST_PLANNER = PLANNERS[max(PLANNERS)]
