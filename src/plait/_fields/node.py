"""What every field gives the engine: a way from records to columns, and from columns to a batch."""

from __future__ import annotations

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait._core.columns import Columns
from plait._core.ragged import Array, Ragged
from plait._core.revision import REVISION
from plait._fields.pool import Pool
from plait._fields.rows import Rows
from plait._fields.table import Table
from plait._layouts import Canvas, Layout


@dataclass(frozen=True)
class Site:
    """Where in a spec a field stands. `new_tokens` is the room left for an answer, or None in training.

    `revision` is an earlier one only for a store that was made with it.
    """

    path: str
    main: bool = False
    new_tokens: int | None = None
    revision: int = REVISION

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def in_group(self) -> bool:
        return "/" in self.path

    @property
    def inference(self) -> bool:
        return self.new_tokens is not None


class Field(ABC):
    @abstractmethod
    def _compile(self, site: Site) -> Node: ...


class Sibling(NamedTuple):
    """A stream as the fields beside it see it. `locate(row, slot, start, end)` finds a place after the cut."""

    ids: Callable[[int], Array]
    locate: Callable[[int, str | None, int, int], tuple[int, int] | None]


@dataclass
class Part:
    """One part of the input while it is encoded. `columns` and `siblings` are the current chunk's."""

    tables: Mapping[str, Table] = field(default_factory=dict)
    fast: bool = False
    digests: bool = True  # one batch with no random draw needs no keys of its records
    is_table: bool = False  # its rows are found by their number, so none may be merged
    today: datetime.date = field(default_factory=datetime.date.today)  # for chat templates that print it
    pools: dict[str, Pool] = field(default_factory=dict)
    columns: dict[str, Array] = field(default_factory=dict)
    siblings: dict[str, Sibling] = field(default_factory=dict)

    def pool(self, path: str) -> Pool:
        return self.pools.setdefault(path, Pool())


class Digest(NamedTuple):
    """For each encoded row, a uint64 of its content and whether it was cut."""

    keys: Array
    cut: Array


class Extent(NamedTuple):
    """For each row, how many sequences it adds to a stream, the longest of them and all their tokens."""

    layout: Layout
    rows: Array
    longest: Array
    tokens: Array


@dataclass(slots=True)
class Scene:
    """One batch while it is laid out: each group's members, and each stream's canvas so far."""

    columns: Columns
    members: Mapping[str, Any]
    filler: bool = False
    canvases: dict[str, Canvas] = field(default_factory=dict)


class Node(ABC):
    """A field at its site.

    Attributes:
        reads: The columns that it reads, each with whether it may be missing.
        also_reads: Columns that it reads where a record has them, though no declaration names them.
        needs: The sibling streams that it stands on.
        keys: What it adds to the batch.
    """

    reads: Mapping[str, bool]
    also_reads: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    keys: tuple[str, ...]

    def __init__(self, site: Site) -> None:
        self.site, self.path, self.name = site, site.path, site.name
        self.keys = (self.name,)

    @abstractmethod
    def encode(self, rows: Rows, part: Part) -> Digest | None:
        """Add this field's columns to `part`. A faulty row is reported to `rows`, and keeps its place."""

    @abstractmethod
    def lay_out(self, rows: Array, scene: Scene, out: dict[str, Any]) -> None:
        """Add this field's arrays for the stored `rows` to `out`."""

    @property
    def reads_today(self) -> bool:
        """Whether its columns depend on the day on which they are made."""
        return False

    def content_keys(self, columns: Columns, rows: Array) -> Array | None:
        """Equal for rows that a model cannot tell apart."""
        return None

    def extents(self, columns: Columns, rows: Array) -> Iterator[tuple[str, Extent]]:
        return iter(())


def put_ragged(columns: dict[str, Array], name: str, rows: Ragged) -> None:
    columns[name], columns[f"{name}.offsets"] = rows.values, rows.offsets


def get_ragged(columns: Columns, name: str) -> Ragged:
    return Ragged(columns[name], columns[f"{name}.offsets"])
