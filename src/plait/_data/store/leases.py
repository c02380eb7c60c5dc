"""Leases: how readers keep a snapshot's files on disk while a rebuild replaces it.

A map alone would not do: a worker that starts later opens the files by path, and on a network file system a file
deleted by one machine vanishes under the others. A lease is a shared `flock`, so it ends with its process. Where there
is no `flock` there are no leases, and a reader that comes too late gets an error.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

READERS = "readers.lock"


def lease(snapshot: Path, holder: object) -> Callable[[], object]:
    """Keep the snapshot for as long as `holder` lives, or until the function that this returns is called."""
    release: Callable[[], object] = _nothing
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(snapshot / READERS, os.O_RDONLY)
            release = weakref.finalize(holder, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return release


def _nothing() -> None:
    pass


@contextmanager
def without_readers(snapshot: Path, *, if_unknown: bool = True) -> Iterator[bool]:
    """Yield whether nobody reads the snapshot. If so, nobody starts to until the block ends.

    Where there are no leases, yield `if_unknown`.
    """
    with ExitStack() as stack:
        free = if_unknown
        if sys.platform != "win32":
            try:
                fcntl.flock(stack.enter_context((snapshot / READERS).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = True
            except OSError as error:
                free = if_unknown and not isinstance(error, BlockingIOError)
        yield free
