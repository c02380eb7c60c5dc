"""A file on any file system, as bytes and as text."""

from __future__ import annotations

import io
import lzma
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, Any

import xxhash

from plait._core.errors import Origin, RecordError
from plait._input.reading.endings import compression_of, suffix_of
from plait._input.reading.partitions import Partition
from plait._input.reading.records import wrong_encoding
from plait._input.reading.remote import RemoteStream, request

HEAD_CHARACTERS = 1 << 18

_NOT_TEXT = {
    "\x1f\ufffd": ("this is a gzip file", "Add .gz to its name"),
    "(\ufffd/\ufffd": ("this is a Zstandard file", "Add .zst to its name"),
    "PAR1\x15": ("this is a Parquet file", "End its name with .parquet"),
    "PK\x03\x04": ("this is a ZIP archive or a workbook", "Unpack it, or save the sheet as CSV"),
    "version https://git-lfs": ("this is a Git LFS pointer, not the data", "Run git lfs pull"),
}


@dataclass(frozen=True, slots=True)
class File:
    name: str  # for messages, and it gives the format
    path: str
    system: Any = None  # an fsspec file system, or None for the local one
    shared: bool = True  # whether workers can open it too
    partition: Partition = ()

    @property
    def compression(self) -> str | None:
        return compression_of(self.name)

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def sliceable(self) -> bool:
        return self.shared and not self.compression

    def line(self, number: int) -> Origin:
        return Origin(self.name, "line", number)

    def open(self) -> IO[bytes]:
        """The bytes as stored. Python's own `open` is several times quicker than fsspec's on a tiny file."""
        if self.system:
            return io.BufferedReader(RemoteStream(self.name, self.path, self.system))
        return open(self.path, "rb")  # noqa: PTH123

    def stamp(self) -> int:
        """Changes when the file does."""
        if self.system:
            return hash(request(self.name, partial(self.system.ukey, self.path)))
        status = os.stat(self.path)  # noqa: PTH116
        return hash((status.st_size, status.st_mtime_ns, status.st_ino))

    def digest(self) -> tuple[str, int]:
        """The hash of the stored bytes, and their number."""
        state, size = xxhash.xxh3_128(), 0
        with self.open() as stored:
            while block := stored.read(1 << 20):
                state.update(block)
                size += len(block)
        return state.hexdigest(), size

    def changed(self) -> RecordError:
        return RecordError(self.name, None, "the file changed while it was read", "Run again when it is complete")

    @contextmanager
    def as_bytes(self, stored: IO[bytes]) -> Iterator[IO[bytes]]:
        """The open file, decompressed."""
        if not self.compression:
            yield stored
            return
        from fsspec.compression import compr

        own_error = _register_zstandard() if self.compression == "zstandard" else OSError
        try:
            yield compr[self.compression](stored, mode="rb")
        except (OSError, EOFError, zlib.error, lzma.LZMAError, own_error) as error:
            problem = f"the file cannot be read as {self.compression} ({error})"
            cure = "Copy it again if it is incomplete, or rename it if it is not compressed"
            raise RecordError(self.name, None, problem, cure) from error

    @contextmanager
    def as_text(
        self, stored: IO[bytes], encoding: str | None, *, errors: str = "strict", newline: str | None = None
    ) -> Iterator[IO[str]]:
        """The open file, decompressed and decoded, without a byte-order mark."""
        with self.as_bytes(stored) as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig" if is_utf8(encoding) else encoding, errors, newline)
            try:
                yield text
            except UnicodeError:
                raise wrong_encoding(encoding).at(self._first_undecodable(encoding)) from None
            finally:
                text.detach()

    def head(self, encoding: str | None) -> str:
        """The start of the text, which tells how to read the rest."""
        with self.open() as stored, self.as_text(stored, encoding, errors="replace") as text:
            head = text.read(HEAD_CHARACTERS)
        for start, (problem, cure) in _NOT_TEXT.items():
            if head.startswith(start):
                raise RecordError(self.name, None, problem, cure)
        if "\0" in head[:8] or head.startswith("\ufffd"):  # no line of it would be read rightly
            raise wrong_encoding(encoding).at(self.line(1))
        return head.removeprefix("\ufeff")

    def _first_undecodable(self, encoding: str | None) -> Origin:
        with self.open() as stored, self.as_bytes(stored) as stream:
            lines = io.TextIOWrapper(stream, encoding or "utf-8", "replace")
            try:
                return self.line(next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1))
            except UnicodeError:  # UTF-16 refuses a file without its mark, whatever `errors` says
                return self.line(1)


@cache
def _register_zstandard() -> type[Exception]:
    """Give fsspec Python's own reader, and return its error. fsspec's choice may take a file cut short for whole."""
    from fsspec.compression import register_compression

    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options = {zstd.DecompressionParameter.window_log_max: 31}  # large dumps are made with `zstd --long=31`
    register_compression("zstandard", partial(zstd.ZstdFile, options=options), [], force=True)
    return zstd.ZstdError


def is_utf8(encoding: str | None) -> bool:
    return encoding is None or encoding.lower().replace("_", "-") in ("utf8", "utf-8", "utf-8-sig")
