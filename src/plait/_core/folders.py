"""The cache's folder, and temporary folders."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait._core.errors import StoreError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_owners: dict[str, int] = {}  # a forked process inherits the handler, and must leave its parent's folders alone


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder that is also removed on SIGTERM. If it fills up, the error says what to do."""
    try:
        with tempfile.TemporaryDirectory(prefix="plait-", ignore_cleanup_errors=True) as name, _gone_on_sigterm(name):
            yield Path(name)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise StoreError(
            f"Cannot write in the temporary folder {tempfile.gettempdir()}: {os.strerror(error.errno).lower()}. "
            "Free some space, or set TMPDIR to another folder."
        ) from error


@contextmanager
def _gone_on_sigterm(name: str) -> Iterator[None]:
    """Install a handler, unless the program has its own. If that one raises, the folder is removed as usual."""
    handles = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    _owners[name] = os.getpid()
    if handles:
        signal.signal(signal.SIGTERM, _clean_up_and_end)
    try:
        yield
    finally:
        del _owners[name]
        if handles and signal.getsignal(signal.SIGTERM) is _clean_up_and_end:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _clean_up_and_end(number: int, frame: object) -> None:
    for name, process in list(_owners.items()):
        if process == os.getpid():
            shutil.rmtree(name, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def cache_folder() -> Path:
    """Return the folder for what plait could make again."""
    import platformdirs

    return Path(os.environ.get("PLAIT_CACHE") or platformdirs.user_cache_dir("plait")).expanduser().absolute()
