"""What the engine asks of every field: a way from records to stored arrays, and from those to a batch."""

from __future__ import annotations

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, Literal, NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, ranges
from plait._core.randomness import Epoch, hash_with
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.field import Field
from plait._encoding.fields.groups.table import Table
from plait._encoding.fields.items import Items
from plait._encoding.layouts.layout import Layout
from plait._encoding.text.token_row import TokenRow
from plait._input.images import StoredImage


class Request(NamedTuple):
    """What the field named `by` needs of the `stream` beside it.

    Attributes:
        kind: Its "tokens" to borrow, the "positions" of some spans of text, or the first token of each of its "words".
        slot: The column of the stream's template that the spans or words are in, if the user named it.
        needs_offsets: Whether the stream must have `offsets` in inference, to turn a prediction back into text.
    """

    by: str
    stream: str
    kind: Literal["tokens", "positions", "words"]
    slot: str | None = None
    needs_offsets: bool = False


@dataclass(frozen=True)
class Placement:
    """Where in a spec a field stands.

    Attributes:
        path: Such as "query", or "passages/text" for the field `text` of the group `passages`.
        main: Whether it is the spec's main stream.
        new_tokens: In inference, the room that a prompt leaves for its answer. None in training.
        requests: What the fields beside it need of it.
        beside: The nodes beside it that are compiled already, by name. Those that it needs are among them.
    """

    path: str
    main: bool = False
    new_tokens: int | None = None
    requests: Sequence[Request] = ()
    beside: Mapping[str, Node] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def in_group(self) -> bool:
        return "/" in self.path

    @property
    def inference(self) -> bool:
        return self.new_tokens is not None


class EncodedStream(NamedTuple):
    """One chunk of a stream, as the fields beside it see it while they are encoded.

    Attributes:
        ids: `ids(item)` gives an item's tokens, after its cut.
        locate: `locate(item, slot, start, end)` finds a span in each window that holds all of it. It gives the window's
            number, the span's first token and the token after its last. An item without windows is its own window 0.
        windows: How many windows each item has.
        token_rows: For a stream of text, each item's tokens before they are stored, or None for a faulty item.
    """

    ids: Callable[[int], Array]
    locate: Callable[[int, str | None, int, int], list[tuple[int, int, int]]]
    windows: Sequence[int]
    token_rows: Sequence[TokenRow | None] = ()


@dataclass
class EncodeState:
    """What lasts from one chunk of records to the next, within one part of the input.

    Attributes:
        needs_keys: False for a single batch that draws nothing, and so never reads its records' keys.
        is_table: Whether the items are a table's rows. Those are found by number, so equal ones may not be merged.
        today: The date for chat templates that print it.
        kept: The columns that the spec hands on as they are.
        streams: The current chunk of each stream that another field needs, by its path.
    """

    tables: Mapping[str, Table] = field(default_factory=dict)
    fast: bool = False
    needs_keys: bool = True
    is_table: bool = False
    today: datetime.date = field(default_factory=datetime.date.today)
    kept: Sequence[str] = ()
    streams: dict[str, EncodedStream] = field(default_factory=dict)
    _deduplicators: dict[str, Deduplicator] = field(default_factory=dict)

    def deduplicator(self, path: str) -> Deduplicator:
        return self._deduplicators.setdefault(path, Deduplicator())


class ContentKeys(NamedTuple):
    """For each encoded item, a uint64 hash of its content and whether it was cut."""

    keys: Array
    cut: Array

    def folded(self, bounds: Array) -> ContentKeys:
        """Combine each run of items into one, such as a record's members. Their order changes the hash."""
        keys = hash_with(self.keys, ranges(0, np.diff(bounds)))
        return ContentKeys(Ragged(keys, bounds).reduce(np.add), Ragged(self.cut, bounds).reduce(np.logical_or))


class FieldArrays(NamedTuple):
    """What `Node.encode` makes of a chunk. Without `keys`, the field has no say in which records count as equal."""

    arrays: dict[str, Array]
    keys: ContentKeys | None = None


@dataclass(slots=True)
class BatchContext:
    """One batch while it is laid out.

    Attributes:
        members: What each group has drawn, by its name.
        filler: Whether the batch only evens out the ranks, and so must have no targets.
        row_keys: A hash for each row, or in a group for each member. Only a spec with a user's field has them.
        layouts: The layout of each stream that is laid out already, by its path.
    """

    arrays: Arrays
    members: Mapping[str, Any]
    epoch: Epoch
    seed: int
    filler: bool = False
    row_keys: Array | None = None
    layouts: dict[str, Layout] = field(default_factory=dict)


class Node(ABC):
    """A field at its place in a spec. It needs `reads`, `encode` and `lay_out`, and all else has a default.

    `Value("score", "float32")` under the name "teacher" encodes the records [{"score": 2}, {"score": 5}] as the array
    "teacher.values" = [2.0, 5.0]. It lays out the stored rows [1, 1] as `out["teacher"]` = [5.0, 5.0].

    Attributes:
        reads: The columns that it reads, each with whether a record may lack it.
        also_reads: Columns that it reads if a record has them, though no declaration names them.
        reads_images: Whether it reads images, as `_input/images` describes.
        subject_names: The names under which it gives `subjects`.
        keys: The entries that it adds to the batch.
        varies: Whether a record's entries differ from one epoch to the next.
        token_arrays: Its large stored arrays, which joining stores does not copy. Each has an entry for each token,
            unless it has `.offsets` of its own.
        row_bounds: If it makes several rows of one record, the name of the array that says which are each record's.
            `lay_out` and `footprints` are then given those rows, while the other fields repeat the record's entries.
    """

    reads: Mapping[str, bool]
    also_reads: tuple[str, ...] = ()
    reads_images = False
    subject_names: tuple[str, ...] = ()
    keys: tuple[str, ...]
    varies = False
    is_slow_to_lay_out = False  # if so, a streaming loader's workers build the batches too
    token_arrays: tuple[str, ...] = ()
    row_bounds: str | None = None

    def __init__(self, where: Placement) -> None:
        self.where, self.path, self.name = where, where.path, where.name
        self.keys = (self.name,)

    @abstractmethod
    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        """Return arrays whose names start with `path`. A faulty item is reported to `items`, and keeps its row."""

    @abstractmethod
    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        """Add this field's entries for the stored `rows` to `out`. Raise a `Fault` if one of them has gone bad."""

    def footprints(self, arrays: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        """Return the room that the rows take in each of its streams. With no `epoch`, the most in any epoch."""
        return {}

    def images(self, arrays: Arrays, rows: Array) -> list[list[StoredImage]]:
        """Return the images of each of the rows that `lay_out` is given, for `inspect`."""
        return [[] for _ in rows]

    def has_tokens(self, arrays: Arrays) -> bool:
        """Say whether it holds tokens, or an input like them. Where any field does, records are told apart by those."""
        return False

    def content_keys(self, arrays: Arrays, rows: Array) -> Array | None:
        """Return a hash that is equal for records, or members, that a model cannot tell apart."""
        return None

    def subjects(self, arrays: Arrays, rows: Array) -> dict[str, Array]:
        """Return, by name, a hash of what each record or member is about, such as its image, or 0 if it has no such.

        A split keeps records with one subject on one side. `by=`, `together=` and `distinct=` take these names.
        """
        return {}


# A built-in field registers with `compile_field` in its own file, and with the other two if their defaults do not fit.


@singledispatch
def compile_field(field: Field, where: Placement) -> Node:
    """Make the field's node."""
    raise NotImplementedError


@singledispatch
def requests_of(field: Field, where: Placement) -> Sequence[Request]:
    """List what the field needs of the streams beside it."""
    return ()


@singledispatch
def as_stored(field: Field) -> Field:
    """Return the field without the options that only draw or lay out. Fields that agree in this store the same.

    Set such an option to its default. Keys leave defaults out, so existing stores then keep their keys. A field that
    holds other fields must pass them through this function itself, as `Group` does.
    """
    return field
