"""Files that are read a range at a time, with nothing held open in between."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from plait._input.reading.files.opening import File
from plait._input.reading.files.remote import with_retries

_BUFFER_BYTES = 1 << 18


@dataclass(frozen=True, slots=True, kw_only=True)
class RangedFile(File):
    """A file of known `size`, on any file system."""

    size: int

    def read_range(self, start: int, stop: int) -> bytes:
        """Return exactly these bytes, or those up to the file's end. A request that fails is tried again."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if self.system:
            return with_retries(self.name, partial(self._download, start, stop))
        with open(self.path, "rb") as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size != self.size:
                raise self.changed()
            file.seek(start)
            return file.read(stop - start)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_RangeStream(self), _BUFFER_BYTES)

    def open_unbuffered(self) -> _RangeStream:
        return _RangeStream(self)

    def _download(self, start: int, stop: int) -> bytes:
        data: bytes = self.system.cat_file(self.path, start, stop)
        if len(data) != stop - start:
            raise ConnectionError
        return data


class _RangeStream(io.RawIOBase):
    def __init__(self, file: RangedFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_range(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
