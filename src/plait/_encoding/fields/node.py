"""What every field gives the engine: a way from records to columns, and from columns to a batch."""

from __future__ import annotations

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, ranges
from plait._core.randomness import Epoch, hash_with
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.rows import Rows
from plait._encoding.fields.survey import LabelCounts
from plait._encoding.fields.table import Table
from plait._encoding.layouts import Layout
from plait._encoding.text.token_row import TokenRow

FIELD_TYPES: dict[str, type[Field]] = {}
"""By the names that a saved spec gives them."""


@dataclass(frozen=True)
class FieldPath:
    """Where in a spec a field stands: "query", or "passages/text" for the `text` of the group `passages`.

    Attributes:
        main: Whether it is the spec's main stream.
        new_tokens: In inference, the room that a prompt leaves for its answer. None in training.
    """

    path: str
    main: bool = False
    new_tokens: int | None = None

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
    """A frozen dataclass that users write. It compiles to a `Node`, which does the work."""

    def __init_subclass__(cls) -> None:
        if "_compile" in vars(cls):
            FIELD_TYPES.setdefault(cls.__name__, cls)

    @abstractmethod
    def _compile(self, where: FieldPath) -> Node: ...

    def _with_classes(self, classes: Sequence[Any] | None, several: bool) -> Field:
        """For a field that `finds_classes`: the field once it knows them, and whether a record has `several`."""
        raise NotImplementedError

    def _as_stored(self) -> Field:
        """The field without the options that only draw or lay out. Fields that agree in this store the same columns."""
        return self


class Sibling(NamedTuple):
    """A stream as the fields beside it see it while they are encoded.

    Attributes:
        ids: A row's tokens, after its cut.
        locate: `locate(row, slot, start, end)` finds a span in each window that holds all of it. It gives the window's
            number, the span's first token and the one after its last. A row that has no windows is its own window 0.
        windows: How many each row has.
        token_rows: For a stream of text, each row before it is stored; None for a faulty one.
    """

    ids: Callable[[int], Array]
    locate: Callable[[int, str | None, int, int], list[tuple[int, int, int]]]
    windows: Sequence[int]
    token_rows: Sequence[TokenRow | None] = ()


@dataclass
class EncodeState:
    """What lasts from one chunk of records to the next, within one part of the input.

    Attributes:
        needs_keys: False for a single batch with no random draw, which never reads its records' keys.
        is_table: A table's rows are found by their number, so equal ones may not be merged.
        today: For chat templates that print the date.
        kept: The columns that the spec hands on as they are.
        siblings: The current chunk's streams that other fields stand on, by their paths.
    """

    tables: Mapping[str, Table] = field(default_factory=dict)
    fast: bool = False
    needs_keys: bool = True
    is_table: bool = False
    today: datetime.date = field(default_factory=datetime.date.today)
    kept: Sequence[str] = ()
    siblings: dict[str, Sibling] = field(default_factory=dict)
    _deduplicators: dict[str, Deduplicator] = field(default_factory=dict)

    def deduplicator(self, path: str) -> Deduplicator:
        return self._deduplicators.setdefault(path, Deduplicator())


class RowKeys(NamedTuple):
    """For each encoded row, a uint64 of its content and whether it was cut."""

    keys: Array
    cut: Array

    def folded(self, bounds: Array) -> RowKeys:
        """One for each run of rows, whose order counts."""
        keys = hash_with(self.keys, ranges(0, np.diff(bounds)))
        return RowKeys(Ragged(keys, bounds).reduce(np.add), Ragged(self.cut, bounds).reduce(np.logical_or))


class FieldColumns(NamedTuple):
    """What `encode` makes of a chunk. Without `row_keys`, the field has no say in which records count as equal."""

    columns: dict[str, Array]
    row_keys: RowKeys | None = None


@dataclass(slots=True)
class BatchContext:
    """One batch while it is laid out.

    Attributes:
        members: What each group has drawn, by its name.
        filler: Whether the batch only evens out the ranks, and so must have no targets.
        canvases: The shape of each stream that is laid out already, by its path.
    """

    columns: Arrays
    members: Mapping[str, Any]
    epoch: Epoch
    seed: int
    filler: bool = False
    canvases: dict[str, Layout] = field(default_factory=dict)


class Numbers(NamedTuple):
    """A number or a vector for each of some rows, and whether the row has it."""

    values: Array
    present: Array


class Node(ABC):
    """A field at its place in a spec. It needs `reads`, `encode` and `lay_out`, and all else has a default.

    `Value("score", "float32")` under the name "teacher" encodes the records [{"score": 2}, {"score": 5}] as the column
    "teacher.values" = [2.0, 5.0], and lays out the stored rows [1, 1] as `out["teacher"]` = [5.0, 5.0].

    Attributes:
        reads: The columns of a record that it reads, each with whether it may be missing.
        also_reads: Columns that it reads where a record has them, though no declaration names them.
        needs: The sibling streams that it stands on.
        keys: What it adds to the batch.
        varies: Whether a record's entries differ from one epoch to the next.
        token_columns: Its stored columns with an entry for each token, which joining stores does not copy.
        finds_classes: Whether it may yet have to learn its classes from the data, through `survey`.
        model_keys: Those of its `keys` that go to the model with the main stream, if they have no usual name.
        row_bounds: If it makes several rows of one record, the column that says which are each record's. `lay_out`,
            `footprints` and `marked_tokens` are then given such rows. The other fields repeat the record's entries.
    """

    reads: Mapping[str, bool]
    also_reads: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    keys: tuple[str, ...]
    varies = False
    token_columns: tuple[str, ...] = ()
    finds_classes = False
    model_keys: tuple[str, ...] = ()
    row_bounds: str | None = None

    def __init__(self, where: FieldPath) -> None:
        self.where, self.path, self.name = where, where.path, where.name
        self.keys = (self.name,)

    @abstractmethod
    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        """Columns whose names start with `path`. A faulty row is reported to `rows`, and keeps its place."""

    @abstractmethod
    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        """Add this field's arrays for the stored `rows` to `out`."""

    @property
    def reads_today(self) -> bool:
        """Whether its columns depend on the day on which they are made."""
        return False

    def meet(self, siblings: Sequence[Node]) -> None:  # noqa: B027
        """Called once all the spec's top-level nodes exist."""

    def survey(self, rows: Rows, survey: LabelCounts) -> None:  # noqa: B027
        """Add the rows' labels."""

    def may_be_classes(self, survey: LabelCounts) -> bool:
        """Whether the names that the survey has seen may be numbered."""
        return True

    def class_counts(self, columns: Arrays, rows: Array) -> dict[str, int]:
        """How often these rows have each of its classes, for `inspect`."""
        return {}

    def dataset_columns(self, columns: Arrays, rows: Array) -> dict[str, Array]:
        """More columns for `lay_out`, which follow from all the dataset's records. They are not stored."""
        return {}

    def footprints(self, columns: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        """What the rows add to each of its streams. With no `epoch`, the most that they can add in any."""
        return {}

    def content_keys(self, columns: Arrays, rows: Array) -> Array | None:
        """Equal for records, or members, that a model cannot tell apart."""
        return None

    def distinct_keys(self, columns: Arrays, rows: Array) -> Ragged | None:
        """The keys that two records of one batch may not share, under a loader's `distinct`."""
        keys = self.content_keys(columns, rows)
        return None if keys is None else Ragged(keys, np.arange(len(rows) + 1))

    def numbers(self, columns: Arrays, rows: Array) -> Numbers | None:
        """What `inspect` prints beside a row, and plots."""
        return None

    def marked_tokens(self, columns: Arrays, row: int) -> Iterator[tuple[str, Mapping[int, str]]]:
        """A sibling stream's name, and the places that `inspect` underlines there, with what it adds to each token."""
        return iter(())
