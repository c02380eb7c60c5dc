"""Writing files with their checksums."""

from __future__ import annotations

import errno
import hashlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from plait._data.store.joining import StreamedArray

Bytes = bytes | memoryview


class Checksum(NamedTuple):
    """A file's size in bytes, and a hash of its content."""

    size: int
    digest: str


def write(path: Path, blocks: Iterable[Bytes]) -> Checksum:
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
            digest.update(block)
        return Checksum(file.tell(), digest.hexdigest())


def checksum_of(path: Path) -> Checksum:
    with path.open("rb") as file:
        return Checksum(path.stat().st_size, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())


def npy(array: StreamedArray) -> Iterator[Bytes]:
    """Yield the bytes of a `.npy` file, block by block."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    )
    yield header.getvalue()
    yield from array.bytes()


def flush(paths: Iterable[Path]) -> None:
    """Wait until these files, and these folders' lists of names, would survive a power cut."""
    with ThreadPoolExecutor(8) as threads:  # a file system serves requests that wait together with one commit
        list(threads.map(_flush, paths))


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounted file systems cannot
            raise
    finally:
        os.close(descriptor)
