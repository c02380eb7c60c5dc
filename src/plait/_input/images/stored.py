"""An image that is not decoded yet, and its bytes in a store."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from plait._core.arrays import Arrays, ragged_arrays
from plait._core.errors import Fault
from plait._core.ragged import Array, Ragged, starts_and_lengths
from plait._input.images.decoding import decode

_HEADER = struct.Struct("<II16sQ?Q")  # width, height, checksum, file size, whether a path follows, and its length
_KEY_BYTES = np.arange(8, 16)  # of a header: the start of its checksum


@dataclass(frozen=True)
class StoredImage:
    """An image whose header has been read: its file's bytes, or else the file's path.

    Attributes:
        width, height: Its size once it is upright, as `load` gives it.
        path: The absolute path of its file, or None if the record held the image itself.
    """

    width: int
    height: int
    checksum: bytes = field(repr=False)
    file_size: int
    path: str | None = None
    content: bytes | memoryview = field(default=b"", repr=False, compare=False)

    @property
    def key(self) -> int:
        """64 bits that are equal for equal files, wherever those lie and in whatever form a record gave them."""
        return int.from_bytes(self.checksum[:8], "little")

    def load(self) -> Any:
        """Decode it into a PIL image, upright and in RGB, as `transformers.image_utils.load_image` does."""
        data = bytes(self.content) if self.path is None else self._read(self.path)
        return decode(data, self.path or "the image")

    def _read(self, path: str) -> bytes:
        cure = "Put back the image as it was, or run prepare again"
        try:
            data = Path(path).read_bytes() if Path(path).stat().st_size == self.file_size > 0 else b""
        except OSError as error:
            problem = f"{path} cannot be read any more ({str(error.strerror).lower()})"
            raise Fault("missing image", None, problem, cure) from error
        if xxhash.xxh3_128_digest(data) != self.checksum:
            raise Fault("changed image", None, f"{path} has changed since its record was encoded", cure)
        return data


def as_rows(rows: Iterable[Sequence[StoredImage]]) -> Ragged:
    """Return the bytes of each row's images, end to end. Each image says how long it is."""
    parts, lengths = [], []
    for row in rows:
        own = [part for image in row for part in _parts_of(image)]
        parts += own
        lengths.append(sum(map(len, own)))
    return Ragged.from_lengths(np.frombuffer(b"".join(parts), np.uint8), lengths)


def image_arrays(name: str, rows: Iterable[Sequence[StoredImage]]) -> dict[str, Array]:
    """Return the two arrays that store some images for each row."""
    return ragged_arrays(name, as_rows(rows))


def images_in(arrays: Arrays, name: str, rows: Array) -> list[list[StoredImage]]:
    """Return the images that `image_arrays` stored for these rows. Only their headers are read."""
    starts, lengths = starts_and_lengths(arrays[f"{name}.offsets"], rows)
    bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return [list(_images_of(arrays[name][start:stop].data)) if start < stop else [] for start, stop in bounds]


def first_image_keys(arrays: Arrays, name: str, rows: Array) -> Array:
    """Return the `key` of the first image that `image_arrays` stored for each of these rows, or 0 if it has none."""
    starts, lengths = starts_and_lengths(arrays[f"{name}.offsets"], rows)
    keys, filled = np.zeros(len(rows), np.uint64), lengths > 0
    if filled.any():
        keys[filled] = arrays[name].take((starts[filled, None] + _KEY_BYTES).ravel()).view("<u8")
    return keys


def _parts_of(image: StoredImage) -> tuple[bytes, bytes | memoryview]:
    body = image.content if image.path is None else os.fsencode(image.path)
    has_path = image.path is not None
    return _HEADER.pack(image.width, image.height, image.checksum, image.file_size, has_path, len(body)), body


def _images_of(data: memoryview) -> Iterator[StoredImage]:
    while len(data):
        width, height, checksum, file_size, has_path, length = _HEADER.unpack_from(data)
        body, data = data[_HEADER.size : _HEADER.size + length], data[_HEADER.size + length :]
        if has_path:
            yield StoredImage(width, height, checksum, file_size, os.fsdecode(bytes(body)))
        else:
            yield StoredImage(width, height, checksum, file_size, None, body)
