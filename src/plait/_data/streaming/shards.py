"""What a loader needs of data that is read as it goes, whether that is raw files or stores.

A *shard* is one file or one store. It is divided into *sections*, each of which can be read without the others: a
range of lines, some row groups, a run of records. A section gives *slices*, one after another. Most give one, but a
compressed file is a single section with many.
"""

from __future__ import annotations

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait._core.arrays import Arrays
from plait._core.errors import Origin
from plait._core.notes import CountedNote
from plait._core.ragged import Array
from plait._data.dataset.concatenation import Makeup
from plait._data.dataset.summary import Skipped
from plait._encoding.spec import Spec
from plait._encoding.spec.added import Added
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.label_values import PerLabel


class Shard(NamedTuple):
    """One file or store, as far as it is known before its records are read.

    Attributes:
        name: Its path or URL, for messages. A state knows it by the last part of that, its `size` and its `digest`.
        digest: A hash of some or all of its content, or "" if none was taken.
        sections: How many sections suit it.
        slices: About how many slices it has in all.
        is_sequential: Whether a section is expected to give several slices.
    """

    name: str
    size: int
    digest: str
    sections: int
    slices: int
    is_sequential: bool


@dataclass(frozen=True)
class EncodedSlice:
    """What a store of one slice's records would hold. It pickles, and numbers its records from 0.

    Attributes:
        arrays: They have a stored row for each record, skipped ones too, and refer to nothing outside themselves.
        origins: Gives the file and line of some records. That may read the file, so it is called only on demand.
        first_record: The number of its first record in the whole dataset, or None if that is not known.
        reasons, dropped, notes: The skipped records by their reason, what `map` dropped, and the notes.
        skipped: Lists the skipped records, on demand.
    """

    arrays: Arrays
    origins: Callable[[Array], list[Origin]]
    first_record: int | None = None
    reasons: Mapping[str, int] = field(default_factory=dict)
    dropped: int = 0
    notes: Sequence[CountedNote] = ()
    skipped: Callable[[], Sequence[Skipped]] = list
    added: Added = field(default_factory=dict)
    per_label: PerLabel = field(default_factory=dict)


class Shards(ABC):
    """The engine's side of a `StreamingDataset`. It keeps no position, pickles, and may be used by several threads.

    Attributes:
        compiled: The spec as it lays out the slices.
        options: All else that decides the slices' records, as JSON values under the names of the user's arguments.
        needs_workers: Whether `encode` is slow enough to be worth sending to another process.
    """

    spec: Spec
    compiled: CompiledSpec
    shards: Sequence[Shard]
    options: Mapping[str, Any]
    needs_workers: bool

    @property
    def makeup(self) -> Makeup:
        return Makeup(self.compiled, None, {})

    @property
    def name(self) -> str:
        others = len(self.shards) - 1
        return self.shards[0].name + (f" and {others:,} more" if others else "")

    @abstractmethod
    def read(self, shard: int, section: int, sections: int) -> Generator[Any, None, None]:
        """Yield the slices of one of a shard's sections, which may be none, as picklable input for `encode`.

        Whatever the number of `sections`, they hold each record once, in order. All waiting for files is done here,
        and as little else as possible, since the way to a later slice passes over the earlier ones.
        """

    @abstractmethod
    def encode(self, raw: Any, today: datetime.date) -> EncodedSlice:
        """Turn what `read` gave into arrays. It may run in another process. `today` is for chat templates."""
