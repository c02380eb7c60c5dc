"""Opening a file on any file system, as bytes or as text."""

from __future__ import annotations

import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import xxhash

from plait._core.errors import Fault, Origin, RecordError
from plait._input.limits import MAX_RECORD_BYTES, too_large
from plait._input.reading.files.names import Partition, compression_of, suffix_of
from plait._input.reading.files.remote import RemoteStream, with_retries

HEAD_CHARACTERS = 1 << 18

# The starts of files that are not the text that their names promise, as they read after decoding.
_NOT_TEXT = {
    "\x1f\ufffd": ("this is a gzip file", "Add .gz to its name"),
    "(\ufffd/\ufffd": ("this is a Zstandard file", "Add .zst to its name"),
    "PAR1\x15": ("this is a Parquet file", "End its name with .parquet"),
    "PK\x03\x04": ("this is a ZIP archive or a workbook", "Unpack it, or save the sheet as CSV"),
    "version https://git-lfs": ("this is a Git LFS pointer, not the data", "Run git lfs pull"),
}


@dataclass(frozen=True, slots=True)
class File:
    name: str  # for messages; its ending gives the format
    path: str
    system: Any = None  # an fsspec file system, or None for the local one
    shared: bool = True  # whether workers can open it too
    partition: Partition = ()
    index: File | None = None  # the `.idx` beside one of Megatron's files of token ids

    @property
    def compression(self) -> str | None:
        return compression_of(self.name)

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def sliceable(self) -> bool:
        """Whether a worker can read a range of the file by itself."""
        return self.shared and not self.compression

    def line(self, number: int) -> Origin:
        return Origin(self.name, "line", number)

    def open(self) -> IO[bytes]:
        """Open the bytes as they are stored. Python's own `open` is several times quicker than fsspec's."""
        if self.system:
            return io.BufferedReader(RemoteStream(self.name, self.path, self.system))
        return open(self.path, "rb")  # noqa: PTH123

    def stamp(self) -> int:
        """Return a number that changes when the file does."""
        if self.system:
            return hash(with_retries(self.name, partial(self.system.ukey, self.path)))
        status = os.stat(self.path)  # noqa: PTH116
        return hash((status.st_size, status.st_mtime_ns, status.st_ino))

    def digest(self) -> tuple[str, int]:
        """Return the hash of the stored bytes, and their number."""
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
        """Decompress the stream that `open` gave."""
        if not self.compression:
            yield stored
            return
        decompress, own_error = _decompressor(self.compression)
        try:
            yield decompress(stored, mode="rb")
        except (OSError, EOFError, zlib.error, lzma.LZMAError, own_error) as error:
            problem = f"the file cannot be read as {self.compression} ({error})"
            cure = "Copy it again if it is incomplete, or rename it if it is not compressed"
            raise RecordError(self.name, None, problem, cure) from error

    @contextmanager
    def as_text(
        self, stored: IO[bytes], encoding: str | None, *, errors: str = "strict", newline: str | None = None
    ) -> Iterator[IO[str]]:
        """Decompress and decode the stream that `open` gave, without a byte-order mark."""
        with self.as_bytes(stored) as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig" if is_utf8(encoding) else encoding, errors, newline)
            try:
                yield text
            except UnicodeError:
                raise wrong_encoding(encoding).at(self._first_undecodable(encoding)) from None
            finally:
                text.detach()

    def numbered_lines(self, text: IO[str]) -> Iterator[tuple[int, str]]:
        """Yield each line of this file's open `text` with its number, from 1. Refuse a line over the size limit."""
        for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise too_large().at(self.line(number))
            yield number, line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks

    def head(self, encoding: str | None) -> str:
        """Return the start of the text, which tells how to read the rest. Refuse a file that is no text."""
        with self.open() as stored, self.as_text(stored, encoding, errors="replace") as text:
            head = text.read(HEAD_CHARACTERS)
        for start, (problem, cure) in _NOT_TEXT.items():
            if head.startswith(start):
                raise RecordError(self.name, None, problem, cure)
        if "\0" in head[:8] or head.startswith("\ufffd"):  # such as UTF-16, of which no line would be read rightly
            raise wrong_encoding(encoding).at(self.line(1))
        return head.removeprefix("\ufeff")

    def _first_undecodable(self, encoding: str | None) -> Origin:
        with self.open() as stored, self.as_bytes(stored) as stream:
            lines = io.TextIOWrapper(stream, encoding or "utf-8", "replace")
            try:
                return self.line(next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1))
            except UnicodeError:  # UTF-16 refuses a file without a byte-order mark, whatever `errors` says
                return self.line(1)


def _decompressor(compression: str) -> tuple[Callable[..., Any], type[Exception]]:
    """Return the function that opens a compressed stream, and the error that it raises for a damaged one."""
    if compression != "zstandard":
        from fsspec.compression import compr

        return compr[compression], OSError
    # For Zstandard, fsspec may choose a library that takes a cut-off file for a whole one.
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options = {zstd.DecompressionParameter.window_log_max: 31}  # large dumps are made with `zstd --long=31`
    return partial(zstd.ZstdFile, options=options), zstd.ZstdError


def is_utf8(encoding: str | None) -> bool:
    return encoding is None or encoding.lower().replace("_", "-") in ("utf8", "utf-8", "utf-8-sig")


def wrong_encoding(encoding: str | None) -> Fault:
    cure = "Name the file's encoding with encoding=, such as 'cp1252' or 'utf-16', or save it as UTF-8"
    return Fault("wrong encoding", None, f"this is not {encoding or 'UTF-8'} text", cure)
