"""The two ways through a source: hashed and cut into slices for `prepare`, or record by record."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import xxhash

from plait._core.errors import Fault, Origin
from plait._core.hashing import fingerprint
from plait._reading.files import File
from plait._reading.finding import FORMATS, find_files
from plait._reading.formats import file_pieces
from plait._reading.objects import as_json, given_records, is_dataset, mapped
from plait._reading.records import Entry, carry, describe
from plait._reading.slices import Piece, Record, Slice, slices_of
from plait._reading.source import Request, Source, SourceLike

_PART_RECORDS = 32_768


@dataclass(frozen=True)
class Scan:
    """A source that has been hashed, which is all that a cached `prepare` needs."""

    digest: str  # of the content and the way to read it, not of paths
    size: int
    dropped: int  # records for which `map` gave nothing
    _pieces: Callable[[], Iterator[Piece]]
    _part_records: int

    def slices(self) -> Iterator[Slice]:
        """Lazy, and the same on every call."""
        return slices_of(self._pieces(), self._part_records)


@contextmanager
def scan(source: SourceLike, wanted: Collection[str], *, part_records: int = _PART_RECORDS) -> Iterator[Scan]:
    """`wanted` holds every top-level column that may be read. Others may come with None for their values."""
    with tempfile.TemporaryDirectory(prefix="plait-") as scratch:
        reading = _Reading(source, wanted, part_records, Path(scratch))
        yield reading.spool(Path(scratch, "spool")) if reading.has_objects else reading.hash_files()


def read_records(source: SourceLike, wanted: Collection[str]) -> Iterator[tuple[Origin, dict[str, Any]]]:
    """The records that `scan` gives, one by one. The first that cannot be read raises RecordError."""
    with tempfile.TemporaryDirectory(prefix="plait-") as scratch:
        for origin, record in _records(_Reading(source, wanted, _PART_RECORDS, Path(scratch)).pieces()):
            if isinstance(record, Fault):
                raise record.at(origin)
            yield origin, record


class _Reading:
    """One pass over a source."""

    def __init__(self, source: SourceLike, wanted: Collection[str], most_records: int, scratch: Path) -> None:
        source = source if isinstance(source, Source) else Source(source)
        self._wanted, self._map, self._dropped = wanted, source.map, 0
        self._request = Request(source, wanted if source.map is None else None, most_records)
        paths, self._objects = _paths_or_objects(source.path)
        self._files = find_files(paths, source.encoding, scratch)
        self.has_objects = self._objects is not None or self._map is not None

    def pieces(self) -> Iterator[Piece]:
        if self.has_objects:
            return carry(self._entries(), self._request.most_records)
        return self._file_pieces()

    def hash_files(self) -> Scan:
        source, state, seen = self._request.source, xxhash.xxh3_128(), []
        state.update(fingerprint(source.columns, source.encoding, source.quoting).encode())
        for file in self._files:
            stamp, (digest, size) = file.stamp(), file.digest()
            kind = "json" if FORMATS.get(file.suffix) == "json" else file.suffix
            state.update(f"{digest} {kind} {file.compression}".encode())
            seen.append((file, size, stamp))
        pieces = partial(_unchanged_pieces, seen, self._request)
        return Scan(state.hexdigest(), sum(size for _, size, _ in seen), 0, pieces, self._request.most_records)

    def spool(self, path: Path) -> Scan:
        """Objects may come only once, and `map` may not repeat itself, so what is hashed waits on disk."""
        state, size = xxhash.xxh3_128(), 0

        def hashed(entry: Entry) -> Entry:
            state.update(describe(entry).encode(errors="surrogatepass"))
            return entry

        with path.open("wb") as spool:
            for piece in carry(map(hashed, self._entries()), self._request.most_records):
                pickle.dump(piece, spool)
                size += piece.size
        return Scan(state.hexdigest(), size, self._dropped, partial(_spooled, path), self._request.most_records)

    def _file_pieces(self) -> Iterator[Piece]:
        for file in self._files:
            yield from file_pieces(file, 0, self._request)

    def _entries(self) -> Iterator[Entry]:
        objects, wanted = self._objects, self._wanted.__contains__
        for origin, record in (
            _records(self._file_pieces()) if objects is None else given_records(objects, self._request)
        ):
            if self._map is None or isinstance(record, Fault):
                yield origin, as_json(record, wanted)
                continue
            dropped = True
            for where, output in mapped(self._map, origin, record):
                dropped = False
                yield where, as_json(output, wanted)
            self._dropped += dropped


def _paths_or_objects(given: Any) -> tuple[Iterable[Any], Iterable[Any] | None]:
    if isinstance(given, str | os.PathLike):
        return [given], None
    if is_dataset(given):
        return [], given
    items = iter(given)
    first = list(islice(items, 1))
    if first and isinstance(first[0], str | os.PathLike):
        return chain(first, items), None
    return [], chain(first, items)


def _unchanged_pieces(files: list[tuple[File, int, int]], request: Request) -> Iterator[Piece]:
    """A store must hold the content that its key was made from."""
    for file, size, stamp in files:
        yield from file_pieces(file, size, request)
        if file.stamp() != stamp:
            raise file.changed()


def _spooled(path: Path) -> Iterator[Piece]:
    with path.open("rb") as spool:
        while spool.peek(1):
            yield pickle.load(spool)  # written a moment ago by this process, in a folder of its own


def _records(pieces: Iterable[Piece]) -> Iterator[tuple[Origin, Record]]:
    for piece in pieces:
        for chunk in piece.read():
            yield from zip(chunk.origins, chunk.records, strict=True)
