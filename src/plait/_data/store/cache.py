"""The cache: a folder of stores, each named by its key, and hints of which stores hold which tokens.

A store's manifest lists a key for each thing that another build could reuse, such as a table's tokens. For each such
key, the cache has a small file that names the store's folder, wherever that is. These files are only hints: a store
is verified in full before anything is taken from it.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from plait._core.errors import StoreError
from plait._core.folders import cache_folder
from plait._core.hashing import fingerprint
from plait._data.store.folder import LOCK, locked, snapshots
from plait._data.store.leases import without_readers
from plait._data.store.manifest import MANIFEST, Manifest, read_manifest
from plait._data.store.store import WORK, Store

SOURCE = "source.txt"  # names the input for `plait cache list`, since a store does not know where it came from


class CachedStore(NamedTuple):
    """A folder of the cache. It has no `manifest` while its store is unfinished or damaged."""

    folder: Path
    source: str
    size: int  # 0 where a build failed and left only its lock
    modified: float
    manifest: Manifest | None


def hints_folder() -> Path:
    return cache_folder() / "plait-hints"


def cached_stores() -> list[CachedStore]:
    """List the finished and unfinished stores, oldest first. The cache may share its folder with other things."""
    folders = (folder for folder in cache_folder().glob("*") if re.fullmatch("[0-9a-f]{32}", folder.name))
    found = [_look_at(folder) for folder in folders if (folder / LOCK).exists() or (folder / SOURCE).exists()]
    return sorted(found, key=lambda store: store.modified)


def remove_cached(folder: Path) -> bool:
    """Delete a cached store, unless a process is building it or has it open. Return whether it was deleted."""
    with locked(folder, wait=0) as alone:
        with ExitStack() as stack:
            if not alone or not all(stack.enter_context(without_readers(snapshot)) for snapshot in snapshots(folder)):
                return False
            (folder / MANIFEST).unlink(missing_ok=True)  # first, so that nothing half-deleted opens
        for inner in _inner_folders(folder):
            shutil.rmtree(inner)
    for name in (SOURCE, LOCK):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
    return True


def _inner_folders(folder: Path) -> list[Path]:
    return [*snapshots(folder), *folder.glob(WORK)]


def _look_at(folder: Path) -> CachedStore:
    manifest = None
    source = ""
    size = 0
    with suppress(StoreError):
        manifest = read_manifest(folder)
    with suppress(FileNotFoundError):
        source = (folder / SOURCE).read_text("utf-8")
    for inner in _inner_folders(folder):
        for path in inner.rglob("*"):
            with suppress(FileNotFoundError):  # a build may be renaming its files
                size += path.stat().st_size if path.is_file() else 0
    return CachedStore(folder, source, size, folder.stat().st_mtime, manifest)


def offer(folder: Path, keys: Iterable[str]) -> None:
    """Leave hints that the store in `folder` holds what these keys stand for."""
    with suppress(OSError):  # the cache may be read-only
        hints_folder().mkdir(parents=True, exist_ok=True)
        for key in keys:
            (hints_folder() / f"{key}-{fingerprint(str(folder))}").write_bytes(bytes(folder))


def find_store(key: str, folder: Path, *, other_than: str) -> Store | None:
    """Find a sound store that holds `key`, looking in `folder` first. Pass over the store whose key is `other_than`."""
    for hint in [None, *sorted(hints_folder().glob(f"{key}-*"))]:
        with suppress(OSError, StoreError, ValueError):
            candidate = folder if hint is None else Path(hint.read_bytes().decode(errors="surrogateescape"))
            manifest = read_manifest(candidate)
            if manifest is None or key not in manifest.about.get("holds", ()):
                if hint is not None:
                    hint.unlink()  # that store was deleted or rebuilt
            elif manifest.key != other_than:
                store = Store(candidate, manifest)
                store.verify()
                return store
    return None
