"""Parts: the unit of work that `prepare` keeps when it is stopped.

A part is one file: its arrays, a JSON footer, the footer's length and a checksum of all that. It gets its name only
once it is whole. `np.savez` would not do, since its arrays can neither be streamed into it nor mapped from it.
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
from plait._data.store.joining import StreamedArray

_ALIGNMENT, _LENGTH_BYTES, _CHECKSUM_BYTES = 64, 8, 16


class PartFile(Mapping[str, Array]):
    """A part's arrays, each mapped only while it is in use, so that thousands of parts hold no file open."""

    def __init__(self, path: Path, index: Mapping[str, tuple[str, tuple[int, ...], int]], about: Any) -> None:
        self.path, self.index, self.about = path, index, about

    def __getitem__(self, name: str) -> Array:
        dtype, shape, offset = self.index[name]
        if not math.prod(shape):
            return np.zeros(shape, dtype)
        return np.asarray(np.memmap(self.path, dtype, "r", offset, tuple(shape)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.index)

    def __len__(self) -> int:
        return len(self.index)


def write_part(path: Path, arrays: Mapping[str, StreamedArray], about: Any = None) -> PartFile:
    """Write arrays and `about`, which is any JSON value. Two workers may write the same part at once."""
    unfinished = path.with_name(f"{uuid.uuid4().hex}.unfinished")
    digest, index = xxhash.xxh3_128(), {}
    try:
        with unfinished.open("wb") as file:

            def put(block: bytes | memoryview) -> None:
                file.write(block)
                digest.update(block)

            for name, array in arrays.items():
                put(bytes(-file.tell() % _ALIGNMENT))
                index[name] = (array.dtype.str, array.shape, file.tell())
                for block in array.bytes():
                    put(block)
            footer = json.dumps([index, about]).encode()
            put(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))
            file.write(digest.digest())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return PartFile(path, index, about)


def read_part(path: Path) -> PartFile | None:
    """Return the part that an earlier run left there, if there is one and it is undamaged."""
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
