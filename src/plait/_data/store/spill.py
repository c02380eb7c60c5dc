"""Files for values that may not fit in memory. They last for as long as any process uses them."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from plait._core.errors import StoreError
from plait._core.folders import NO_ROOM, cache_folder
from plait._core.ragged import Array
from plait._data.store.leases import READERS, lease, without_readers

_PREFIX = "plait-values-"


class Spill:
    """A folder of flat files. Each process that has it open holds a lease, and the last to let go deletes it."""

    def __init__(self, folder: Path, *, is_own: bool = False) -> None:
        if not (folder / READERS).exists():
            raise StoreError(
                f"The values for each label were in {folder}, which is gone or on another machine. Such values last "
                "only while they are in use. Keep them with data.save(path), and open that with plait.load."
            )
        self.folder = folder
        weakref.finalize(self, _let_go, folder, lease(folder, self), os.getpid() if is_own else None)

    def __reduce__(self) -> tuple[object, ...]:
        return Spill, (self.folder,)

    @classmethod
    def create(cls) -> Spill:
        """Make one in the cache, or else in the temporary folder, which on many systems is itself in memory."""
        with suppress(OSError):
            return cls._create_in(cache_folder())
        return cls._create_in(Path(tempfile.gettempdir()))

    @classmethod
    def _create_in(cls, parent: Path) -> Spill:
        for abandoned in parent.glob(f"{_PREFIX}*"):  # by processes that were killed
            _remove_if_unused(abandoned, if_unknown=False)
        name = uuid.uuid4().hex
        unnamed = parent / f".{name}"
        unnamed.mkdir(parents=True)
        (unnamed / READERS).touch()
        release = lease(unnamed, cls)  # so that no other process takes it for abandoned
        spill = cls(unnamed.rename(parent / f"{_PREFIX}{name}"), is_own=True)
        release()
        return spill

    def append(self, name: str, content: bytes | memoryview) -> None:
        try:
            with (self.folder / name).open("ab") as file:
                file.write(content)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise StoreError(
                f"Cannot write the values in {self.folder.parent}: {os.strerror(error.errno).lower()}. "
                "Free some space, or set PLAIT_CACHE to a folder on a larger disk."
            ) from error

    def mapped(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        if 0 in shape:
            return np.zeros(shape, dtype)
        return np.asarray(np.memmap(self.folder / name, dtype, "r", shape=shape))


def _let_go(folder: Path, release: Callable[[], object], creator: int | None) -> None:
    release()
    _remove_if_unused(folder, if_unknown=creator == os.getpid())


def _remove_if_unused(folder: Path, *, if_unknown: bool) -> None:
    with without_readers(folder, if_unknown=if_unknown) as free:
        if free:
            shutil.rmtree(folder, ignore_errors=True)
    if free:
        shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a file for as long as it is open, as the lock was
