"""The units of work. Readers make pieces, a worker gets a slice of pieces, and it encodes them chunk by chunk.

A piece is not parsed yet, and a chunk is. What the worker writes for its slice is a part.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

from plait._core.errors import Fault, Origin
from plait._core.hashing import fingerprint
from plait._core.notes import Note

CHUNK_RECORDS = 4096
CHUNK_BYTES = 4 << 20
SLICE_BYTES = 128 << 20

RecordOrFault: TypeAlias = dict[str, Any] | Fault
Located: TypeAlias = tuple[Origin, RecordOrFault | Note]
T = TypeVar("T")

_NOWHERE = Origin(None, "note", 0)


@dataclass(frozen=True)
class Chunk:
    """Records to encode together. A Fault stands in for a record that cannot be read, so that the numbering holds.

    Attributes:
        size: The chunk's share of `Scan.size`, for the progress bar.
        notes: The reader's notes, each with the index of the record that it is about or that it follows.
        weight: The chunk's decoded bytes, if its piece could only estimate them.
    """

    records: list[RecordOrFault]
    origins: list[Origin]
    size: int = 0
    notes: Sequence[tuple[int, Note]] = ()
    weight: int = 0


class Piece(NamedTuple):
    """Consecutive records that are not parsed yet.

    Attributes:
        read: A picklable function that gives the records.
        digest: A hash of their content.
        records: Their number.
        weight: Their bytes, once decompressed.
        size: Their share of `Scan.size`, for the progress bar.
        carried: Whether `read` holds the data itself. If not, it reads the data from the file.
    """

    read: Callable[[], Iterable[Chunk]]
    digest: str
    records: int
    weight: int
    size: int
    carried: bool


@dataclass(frozen=True)
class Slice:
    """The input of one part of a store."""

    pieces: list[Piece]

    @property
    def digest(self) -> str:
        return fingerprint(*(piece.digest for piece in self.pieces))

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def chunks(self) -> Iterator[Chunk]:
        for pieces in runs(self.pieces, lambda piece: (piece.records, piece.weight), CHUNK_RECORDS, CHUNK_BYTES):
            if len(pieces) == 1:
                yield from _with_sizes(pieces[0])
                continue
            small = (chunk for piece in pieces for chunk in _with_sizes(piece))
            yield from map(_joined, runs(small, lambda chunk: (0, chunk.weight), CHUNK_RECORDS, CHUNK_BYTES))


def slices_of(pieces: Iterable[Piece], most_records: int) -> Iterator[Slice]:
    def measure(piece: Piece) -> tuple[int, int]:
        # Carried bytes count twice, because they wait in the driver's memory and then cross the network.
        return piece.records, 2 * piece.weight if piece.carried else piece.weight

    return map(Slice, runs(pieces, measure, most_records, SLICE_BYTES))


def records_in(pieces: Iterable[Piece]) -> Iterator[Located]:
    """Read the pieces here, and yield each record followed by its notes."""
    for piece in pieces:
        for chunk in piece.read():
            notes = defaultdict(list)
            for index, note in chunk.notes:
                notes[index].append((_NOWHERE, note))
            for index, entry in enumerate(zip(chunk.origins, chunk.records, strict=True)):
                yield entry
                yield from notes.pop(index, ())
            yield from chain.from_iterable(notes.values())


def runs(
    items: Iterable[T], measure: Callable[[T], tuple[int, int]], most_records: int, most_bytes: int
) -> Iterator[list[T]]:
    """Group consecutive items into the longest runs within both limits. An item over a limit is a run by itself.

    `measure` gives an item's number of records and its bytes.
    """
    run: list[T] = []
    records = weight = 0
    for item in items:
        more_records, more_weight = measure(item)
        records, weight = records + more_records, weight + more_weight
        if run and (records > most_records or weight > most_bytes):
            yield run
            run, records, weight = [], more_records, more_weight
        run.append(item)
    if run:
        yield run


def _joined(chunks: list[Chunk]) -> Chunk:
    firsts = accumulate((len(chunk.records) for chunk in chunks), initial=0)
    return Chunk(
        [record for chunk in chunks for record in chunk.records],
        [origin for chunk in chunks for origin in chunk.origins],
        sum(chunk.size for chunk in chunks),
        [(first + at, note) for first, chunk in zip(firsts, chunks, strict=False) for at, note in chunk.notes],
    )


def _with_sizes(piece: Piece) -> Iterator[Chunk]:
    """Read the piece's chunks, and share its size among them by their numbers of records."""
    records = given = 0
    for chunk in piece.read():
        records += len(chunk.records)
        size = min(piece.size * records // max(piece.records, 1), piece.size) - given
        given += size
        yield replace(chunk, size=size)
