"""The one interface through which a loader gets its batches, whatever kind of data it was given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Generic, TypeVar

from plait._core.errors import SpecError, show
from plait._data.dataset import Summary
from plait._encoding.spec.batch import Batch
from plait._loading.loader.delivery import DeliveryOptions
from plait._loading.planner.planner import Settings

Place = TypeVar("Place")
"""How far an epoch has come. It never changes, and only the source that made it looks inside."""


@dataclass(frozen=True)
class LoaderOptions:
    """The loader's arguments.

    Attributes:
        sizes: "batch_size" or "max_tokens", as the user gave it. For a mix it may map the datasets' names to numbers.
        distinct: True, False or the sorted names of some fields.
        group: The ranks' process group, if the user gave one.
    """

    settings: Settings
    sizes: Mapping[str, Any]
    distinct: bool | list[str]
    rank: int
    world_size: int
    group: Any
    delivery: DeliveryOptions


class Pass(ABC, Generic[Place]):
    """One rank's way through the rest of an epoch."""

    @abstractmethod
    def batches(self) -> Generator[Batch, None, None]:
        """Yield the batches. It is called once."""

    @property
    @abstractmethod
    def position(self) -> Place:
        """The position after the batches that were yielded."""

    @property
    @abstractmethod
    def steps_left(self) -> int | None:
        """The number of batches to come, or None if that is not known."""


class PlanSource(ABC, Generic[Place]):
    """What one rank gets in any epoch, from any position in it. It keeps no position of its own.

    A `WholeSource` plans a whole epoch at once, and a `StreamingSource` a little at a time. Neither has to do with
    `plait.Source`, which reads files.
    """

    options: LoaderOptions

    @abstractmethod
    def start(self, epoch: int, previous: Place | None = None) -> Place:
        """Return the position at which an epoch starts, for a loader that comes from `previous`."""

    @abstractmethod
    def begin_pass(self, epoch: int, position: Place) -> Pass[Place]: ...

    @abstractmethod
    def count_steps(self, epoch: int) -> int: ...

    @abstractmethod
    def save(self, epoch: int, position: Place) -> dict[str, Any]:
        """Return a position as a state, with all that it must be a position in."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any], *, changed: bool = False) -> tuple[int, Place]:
        """Return a state's epoch and position. Unless `changed`, refuse one of other data or other settings."""

    @abstractmethod
    def describe(self, epoch: int) -> str:
        """Name the data, as in "1,200 records"."""

    @abstractmethod
    def summary(self, position: Place) -> Summary: ...

    @abstractmethod
    def with_labels(self, filler: Batch, epoch: int) -> Batch:
        """Return the row that a filler was made from, as an ordinary batch."""


@singledispatch
def plan_source(data: object, options: LoaderOptions) -> PlanSource[Any]:
    """Make the source of plans for a loader's data. Each kind of data registers its own."""
    raise SpecError(f"data must be a prepared dataset, not {show(data)}. Pass it through plait.prepare first.")
