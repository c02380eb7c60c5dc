"""Files that are read a range at a time, with no copy on disk. Each range is checked to be of the same file."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Protocol

import xxhash

from plait._input.reading.files.locations import Location, protocols_of, version_in
from plait._input.reading.files.names import Partition
from plait._input.reading.files.opening import File
from plait._input.reading.files.remote import with_retries
from plait._input.reading.files.web import Response, is_web

_READ_AHEAD_BYTES = 1 << 19
_HASHED_BYTES = 1 << 12  # at each end
_ARCHIVES = {"tar", "zip"}
_ARCHIVE_LOCK = threading.Lock()  # an archive's members share one open file


class _Body(Protocol):
    """A file's bytes from some position on. It may end before or after the range that was asked for."""

    def read(self, count: int, /) -> bytes: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class RangedFile(File):
    """A file of known `size`, on any file system.

    Attributes:
        has_size: False if its server does not tell. `size` is then 0.
        is_seekable: False if the way to a range leads through all the bytes before it.
        version: What changes with its content, as an ETag does, or "" if only its size may. None to spare the check.
    """

    size: int
    has_size: bool = True
    is_seekable: bool = True
    version: str | None = None

    @classmethod
    def at(cls, location: Location, partition: Partition = ()) -> RangedFile:
        """Look up the file's size and version, unless its folder's listing gave them."""
        name, path, system = location.name, location.path, location.system
        size, version, is_seekable = location.size, location.version, True
        if not system:
            status = os.stat(path)  # noqa: PTH116
            size, version = status.st_size, str(status.st_mtime_ns)
        elif is_web(system):
            response = with_retries(name, partial(Response, system, path, (0, 1)))
            response.close()
            size, version, is_seekable = response.size, response.version, response.is_range
        elif size is None:
            details = with_retries(name, partial(system.info, path))
            size, version = details["size"], version_in(details)
        return cls(
            name,
            path,
            system,
            shared=False,
            partition=partition,
            size=size or 0,
            has_size=size is not None,
            is_seekable=is_seekable and size is not None and not _is_archive(system),
            version=version,
        )

    @property
    def is_in_archive(self) -> bool:
        return _is_archive(self.system)

    def read_range(self, start: int, stop: int) -> bytes:
        """Return exactly these bytes, or those up to the file's end. A request that fails is tried again."""
        with self.open_unbuffered() as stream:
            stream.seek(start)
            return stream.read(max(stop - start, 0))

    def open(self) -> IO[bytes]:
        return io.BufferedReader(RangeStream(self, _READ_AHEAD_BYTES))

    def open_unbuffered(self) -> RangeStream:
        """Open a stream that asks for no more than each read needs."""
        return RangeStream(self, 0)

    @contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """Open the decompressed bytes. Where it is slow to seek in those, they are copied to a temporary file."""
        if self.is_seekable and not self.compression:
            with self.open_unbuffered() as stream:
                yield stream
            return

        with tempfile.TemporaryFile(prefix="plait-") as copy:
            with self.open() as stored, self.as_bytes(stored) as source:
                shutil.copyfileobj(source, copy)
            yield copy

    def digest_of_ends(self) -> str:
        """Hash the first and the last few bytes. Return "" if the last are out of reach."""
        if not self.is_seekable:
            return ""
        tail = self.read_range(max(self.size - _HASHED_BYTES, _HASHED_BYTES), self.size)
        return xxhash.xxh3_64_hexdigest(self.read_range(0, _HASHED_BYTES) + tail)

    def request(self, start: int, stop: int) -> _Body:
        """Ask for a range, once."""
        if not self.system:
            with open(self.path, "rb") as file:  # noqa: PTH123
                file.seek(start)
                data, status = file.read(stop - start), os.fstat(file.fileno())
            self._require_same(status.st_size, str(status.st_mtime_ns))
            return io.BytesIO(data)
        if is_web(self.system):
            response = Response(self.system, self.path, (start, stop) if self.has_size else None)
            self._require_same(response.size, response.version)
            response.skip_to(start)
            return response
        if not self.is_seekable:
            stream: IO[bytes] = self.system.open(self.path, "rb")
            stream.seek(start)
            return stream
        data = self.system.cat_file(self.path, start, stop)
        if self.version is not None:
            if self.version:
                self.system.invalidate_cache(self.path)
            details = self.system.info(self.path)
            self._require_same(details["size"], version_in(details))
        return io.BytesIO(data)

    def _require_same(self, size: int | None, version: str) -> None:
        has_other_size = self.has_size and size not in (None, self.size)
        if has_other_size or (self.version and version and version != self.version):
            raise self.changed()


class RangeStream(io.RawIOBase):
    """A `RangedFile` as a stream. After a request that fails or is cut off, it asks again from where it stands."""

    def __init__(self, file: RangedFile, least_bytes: int) -> None:
        self._file, self._least_bytes = file, least_bytes
        self._position = 0
        self._body: _Body | None = None
        self._lock = _ARCHIVE_LOCK if file.is_in_archive else nullcontext()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        if offset != self._position:
            self._drop_body()
            self._position = offset
        return offset

    def read(self, count: int = -1, /) -> bytes:
        """Return `count` bytes, or fewer only at the file's end."""
        if count < 0:
            return self.readall()
        file, blocks = self._file, []
        stop = min(self._position + count, file.size) if file.has_size else self._position + count
        while self._position < stop:
            attempt = partial(self._read_some, stop - self._position)
            if not (block := with_retries(file.name, attempt) if file.system else attempt()):
                break
            blocks.append(block)
            self._position += len(block)
        return b"".join(blocks)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._drop_body()
        super().close()

    def _read_some(self, count: int) -> bytes:
        file, start = self._file, self._position
        try:
            with self._lock:
                if self._body and ((data := self._body.read(count)) or not file.has_size):
                    return data
                self._drop_body()
                self._body = file.request(start, min(start + max(count, self._least_bytes), file.size))
                data = self._body.read(count)
            if not data and file.has_size:
                raise ConnectionError
        except BaseException:
            self._drop_body()
            raise
        return data

    def _drop_body(self) -> None:
        body, self._body = self._body, None
        if body:
            body.close()


def _is_archive(system: Any) -> bool:
    return bool(system and protocols_of(system) & _ARCHIVES)
