"""Reading some rows of a store's arrays: in whole pages, in few requests, and checked where the store allows it."""

from __future__ import annotations

import io
import math
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from plait._core.ragged import Array, ranges
from plait._data.store.joining import BLOCK_BYTES, in_blocks, row_bytes
from plait._data.store.pages import PAGE_BYTES, PAGES, SUM_BYTES, page_sums, pages_in
from plait._data.store.ranged import RangedStore

# A request reads on through a gap of up to so many pages, which is quicker than to make another.
_LOCAL_GAP, _REMOTE_GAP = 16, 256
_SUMS_AT_ONCE = 8192  # they cover 32 MB
_DENSE = 4  # rows that lie within so many times their number are read as one range
_LONG = 512  # ranges of so many rows are quicker to copy one by one than to index

PageRun = tuple[int, int]
"""The number of a page in its file, and of the page after the last."""


class PageReader:
    """Reads a store's files for one task, and keeps the checksums that it has fetched until that is done."""

    def __init__(self, store: RangedStore, *, verify: bool) -> None:
        self.store, self._verify, self.bytes_read = store, verify, 0
        self._gap = _REMOTE_GAP if store.folder.system else _LOCAL_GAP
        self._sums: dict[int, bytes] = {}

    def arrays(self) -> dict[str, PagedArray]:
        return {name: PagedArray(self, name) for name in self.store.manifest.columns}

    def read(self, name: str, start: int, stop: int) -> memoryview:
        """Return these bytes of a file, or those up to its end."""
        first = start // PAGE_BYTES
        pages = self.read_pages(name, [(first, pages_in(stop))])
        return memoryview(pages)[start - first * PAGE_BYTES : stop - first * PAGE_BYTES]

    def read_pages(self, name: str, runs: list[PageRun]) -> bytes:
        """Return some runs of a file's pages, which are in order, end to end."""
        pieces = []
        for request in self._requests(runs):
            start = request[0][0] * PAGE_BYTES
            data = self.store.read_range(name, start, request[-1][1] * PAGE_BYTES)
            self.bytes_read += len(data)
            own = [data[first * PAGE_BYTES - start : end * PAGE_BYTES - start] for first, end in request]
            if self._verify and not self._is_sound(name, data, request, own):
                raise self.store.damaged(name, "does not match its checksum")
            pieces += own
        return b"".join(pieces)

    def _requests(self, runs: list[PageRun]) -> list[list[PageRun]]:
        """Group the runs that lie close together."""
        requests = [[runs[0]]]
        for (_, end_before), (first, end) in pairwise(runs):
            if first - end_before > self._gap or (end - requests[-1][0][0]) * PAGE_BYTES > BLOCK_BYTES:
                requests.append([])
            requests[-1].append((first, end))
        return requests

    def _is_sound(self, name: str, data: bytes, runs: list[PageRun], pieces: list[bytes]) -> bool:
        """Check a request's `data` as a whole file if it is one, and else the `pieces` that are wanted of it."""
        checksum = self.store.manifest.files[name]
        if len(data) == checksum.size:
            return xxhash.xxh3_128_hexdigest(data) == checksum.digest
        if (before := self.store.first_pages.get(name)) is None:
            return True
        return all(
            page_sums(piece) == self._stored_sums(before + first, pages_in(len(piece)))
            for (first, _), piece in zip(runs, pieces, strict=True)
        )

    def _stored_sums(self, first: int, count: int) -> bytes:
        block_bytes, start, stop = _SUMS_AT_ONCE * SUM_BYTES, first * SUM_BYTES, (first + count) * SUM_BYTES
        found = b""
        for at in range(start - start % block_bytes, stop, block_bytes):
            if at not in self._sums:
                if len(self._sums) * block_bytes >= BLOCK_BYTES:
                    self._sums.clear()
                self._sums[at] = self.store.read_range(PAGES, at, at + block_bytes)
            found += self._sums[at][max(start - at, 0) : stop - at]
        return found


def form_of(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    """Write an array's type and shape for the manifest, as in "<f4 1000 3"."""
    return " ".join([dtype.str, *map(str, shape)])


@lru_cache(256)
def _parsed(form: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, *shape = form.split()
    return np.dtype(dtype), tuple(map(int, shape))


class PagedArray:
    """A stored array, of which only the rows that are asked for are read."""

    def __init__(self, reader: PageReader, name: str) -> None:
        self._reader, self._name, self._file = reader, name, reader.store.manifest.columns[name]

    def __len__(self) -> int:
        return self.form[1][0]

    @property
    def form(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """Its type and its shape."""
        forms = self._reader.store.forms
        if self._name not in forms:
            forms[self._name] = self._read_header()
        return _parsed(forms[self._name])

    def between(self, start: int, stop: int) -> Array:
        self._require(0 <= start <= stop <= len(self))
        dtype, (_, *row) = self.form
        if start == stop or not self._row_bytes:
            return np.zeros((stop - start, *row), dtype)
        data = self._reader.read(self._file, self._position(start), self._position(stop))
        return np.frombuffer(data, dtype).reshape(stop - start, *row)

    def take(self, rows: Array) -> Array:
        if len(rows) and (end := int(rows.max()) + 1) - (first := int(rows.min())) <= _DENSE * len(rows):
            return self.between(first, end).take(rows - first, axis=0)
        return self.gather(rows, np.ones_like(rows))

    def gather(self, starts: Array, lengths: Array) -> Array:
        """Return these ranges of rows, end to end."""
        if not len(starts):
            return self.between(0, 0)
        ends = starts + lengths
        self._require(lengths.min() >= 0)
        breaks = (starts[1:] != ends[:-1]).nonzero()[0]
        if not len(breaks):
            return self.between(int(starts[0]), int(ends[-1]))
        starts, ends = starts[np.append(0, breaks + 1)], ends[np.append(breaks, -1)]
        self._require(starts.min() >= 0 and ends.max() <= len(self) and (starts <= ends).all())
        starts, ends = starts[starts < ends], ends[starts < ends]
        if not len(starts) or not self._row_bytes:
            return np.zeros((int(lengths.sum()), *self.form[1][1:]), self.form[0])
        starts, ends = self._position(starts), self._position(ends)
        # Few rows may touch many pages, so those are read a block at a time.
        sizes = ends - starts + np.minimum(np.abs(np.diff(starts, prepend=starts[0])), 2 * PAGE_BYTES)
        blocks = [self._read_ranges(starts[block], ends[block]) for block in in_blocks(sizes)]
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks)).reshape(-1, *self.form[1][1:])

    def _read_ranges(self, starts: Array, ends: Array) -> Array:
        """Return the values in these ranges of the file's bytes, flat."""
        firsts = starts // PAGE_BYTES
        pages = np.unique(ranges(firsts, (ends - 1) // PAGE_BYTES + 1 - firsts))
        breaks = (np.diff(pages) > 1).nonzero()[0]
        runs = zip(pages[np.append(0, breaks + 1)].tolist(), (pages[np.append(breaks, -1)] + 1).tolist(), strict=True)
        dtype = self.form[0]
        unit = np.dtype(f"u{math.gcd(dtype.itemsize, 8)}")  # pages and headers are multiples of it
        values = np.frombuffer(self._reader.read_pages(self._file, list(runs)), unit)
        places = (pages.searchsorted(firsts) * PAGE_BYTES + starts % PAGE_BYTES) // unit.itemsize
        lengths = (ends - starts) // unit.itemsize
        if lengths.mean() < _LONG:
            return values[ranges(places, lengths)].view(dtype)
        bounds = zip(places.tolist(), (places + lengths).tolist(), strict=True)
        return np.concatenate([values[start:end] for start, end in bounds]).view(dtype)

    @property
    def _row_bytes(self) -> int:
        return row_bytes(self.form[0], self.form[1][1:])

    def _position(self, row: Any) -> Any:
        """Return where a row, or each of an array of rows, starts in the file."""
        return self._reader.store.manifest.files[self._file].size - (len(self) - row) * self._row_bytes

    def _read_header(self) -> str:
        store, header = self._reader.store, io.BytesIO(self._reader.read(self._file, 0, PAGE_BYTES))
        try:
            np.lib.format.read_magic(header)
            shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        except Exception as error:  # NumPy's parser of headers lets several kinds through
            raise store.damaged(self._file, "has a broken header") from error
        if not shape or header.tell() + row_bytes(dtype, shape) != store.manifest.files[self._file].size:
            raise store.damaged(self._file, "has a broken header")
        return form_of(dtype, shape)

    def _require(self, is_inside: Any) -> None:
        """Without checksums, this is how damage to an `.offsets` or a `.ref` array shows."""
        if not is_inside:
            raise self._reader.store.damaged(self._file, "lacks rows that another array refers to")
