"""Parts: the unit of work that `prepare` keeps when it is stopped.

A part is one file: its columns, a JSON footer, the footer's length and a checksum of all that. It gets its name only
once it is whole.
"""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from plait._core.ragged import Array
from plait._data.store.joining import Streamed

_ALIGNMENT, _LENGTH_BYTES, _CHECKSUM_BYTES = 64, 8, 16


class PartFile(Mapping[str, Array]):
    """A part's columns, each mapped only while it is in use, so that thousands of parts hold no file open."""

    def __init__(self, path: Path, layout: Mapping[str, tuple[str, tuple[int, ...], int]], notes: Any) -> None:
        self.path, self.layout, self.notes = path, layout, notes

    def __getitem__(self, name: str) -> Array:
        dtype, shape, offset = self.layout[name]
        if not math.prod(shape):
            return np.zeros(shape, dtype)
        return np.asarray(np.memmap(self.path, dtype, "r", offset, tuple(shape)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)


def write_part(path: Path, columns: Mapping[str, Streamed], notes: Any = None) -> PartFile:
    """`notes` is any JSON value. Two workers may write the same part at once."""
    unfinished = path.with_name(f"{uuid.uuid4().hex}.unfinished")
    digest, layout = xxhash.xxh3_128(), {}
    try:
        with unfinished.open("wb") as file:

            def put(block: bytes | memoryview) -> None:
                file.write(block)
                digest.update(block)

            for name, column in columns.items():
                put(bytes(-file.tell() % _ALIGNMENT))
                layout[name] = (column.dtype.str, column.shape, file.tell())
                for block in column.bytes():
                    put(block)
            footer = json.dumps([layout, notes]).encode()
            put(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))
            file.write(digest.digest())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return PartFile(path, layout, notes)


def read_part(path: Path) -> PartFile | None:
    """The part that an earlier run left there, if there is one and it is undamaged."""
    if not path.exists() or not path.stat().st_size:
        return None
    content = np.memmap(path, np.uint8, "r").data
    if xxhash.xxh3_128_digest(content[:-_CHECKSUM_BYTES]) != content[-_CHECKSUM_BYTES:]:
        return None
    end = len(content) - _CHECKSUM_BYTES - _LENGTH_BYTES
    length = int.from_bytes(content[end:-_CHECKSUM_BYTES], "little")
    return PartFile(path, *json.loads(bytes(content[end - length : end])))


def remove_unfinished(folder: Path) -> None:
    for path in folder.glob("*.unfinished"):
        path.unlink(missing_ok=True)
