"""Writing a store into its folder, such that being killed at any moment leaves the old store or the new one.

    manifest.json    names the current edition; replacing it is the one step that changes the store
    data-<key>/      an edition: the files of one build, and a copy of its manifest
    .plait-lock      held by the one process that builds
    .plait-work/     finished parts, and the edition in the making

Nothing is ever deleted but `.plait-work` and the files that an edition's manifest lists. An edition of
another revision stays, since a stopped run may need it, and opens as a store of its own.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plait._core.errors import StoreError, show
from plait._data.store.files import Bytes, flush, npy, seal_of, write
from plait._data.store.joining import Streamed
from plait._data.store.leases import READERS, without_readers
from plait._data.store.manifest import EDITION, MANIFEST, REVISION, Damaged, Manifest, read_manifest
from plait._data.store.parts import remove_unfinished
from plait._data.store.store import WORK

LOCK = ".plait-lock"


class StagedSnapshot:
    """An edition in the making. Files put in `staging` become part of it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.parts, self.staging = folder, folder / WORK / "parts", folder / WORK / "edition"

    def __enter__(self) -> StagedSnapshot:
        _retire_editions(self.folder)
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True)
        self.parts.mkdir(exist_ok=True)
        remove_unfinished(self.parts)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        with suppress(OSError):  # finished parts stay for the next run
            self.parts.rmdir()
            self.parts.parent.rmdir()

    def drop_parts(self) -> None:
        shutil.rmtree(self.parts, ignore_errors=True)

    def publish(
        self,
        key: str,
        about: dict[str, Any],
        columns: Mapping[str, Streamed],
        files: Mapping[str, Iterable[Bytes]],
    ) -> None:
        staged = (path for path in self.staging.rglob("*") if path.is_file())
        seals = {path.relative_to(self.staging).as_posix(): seal_of(path) for path in staged}
        names = {column: f"{number}.npy" for number, column in enumerate(columns)}
        for name, blocks in {**files, **{names[column]: npy(columns[column]) for column in columns}}.items():
            seals[name] = write(self.staging / name, blocks)
        manifest = Manifest(key, about, names, dict(sorted(seals.items())))
        switch = self.staging / "switch.json"
        for path in (self.staging / MANIFEST, switch):
            path.write_bytes(manifest.encode())
        flush(self.staging / name for name in (switch.name, MANIFEST, *manifest.files))

        # File by file, since the edition may be there already, damaged or still leased. Its manifest goes first, so
        # that it lists whatever a kill leaves behind.
        edition = self.folder / manifest.edition
        for name in (MANIFEST, *manifest.files):
            (edition / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(edition / name)
        (edition / READERS).touch()
        flush({self.folder, *((edition / name).parent for name in manifest.files)})
        switch.replace(self.folder / MANIFEST)
        flush([self.folder])
        tidy(self.folder)


def claim(folder: Path) -> None:
    """Make sure that the folder exists, and holds a store or nothing else."""
    if folder.exists() and not folder.is_dir():
        raise StoreError(f"out must be a folder, and {folder} is a file. Choose a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    # Listed before the manifest is read, since another process may publish one at any moment.
    others = sorted(entry.name for entry in folder.iterdir() if not _is_ours(entry.name))
    with suppress(Damaged):
        if others and not read_manifest(folder):
            raise StoreError(
                f"{folder} is not a store, and holds {show(others[0])}, which plait will not touch. "
                "Give out a new or an empty folder."
            )


@contextmanager
def locked(folder: Path, *, wait: float) -> Iterator[bool]:
    """Whether this is the one process that may write the folder, after at most `wait` seconds."""
    import filelock

    lock = filelock.FileLock(folder / LOCK)
    with suppress(filelock.Timeout):
        lock.acquire(timeout=wait)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def is_tidy(folder: Path) -> bool:
    found = editions(folder)
    return (len(found) <= 1 or sum(not _is_kept(each) for each in found) <= 1) and not (folder / WORK).exists()


def tidy(folder: Path) -> None:
    """Remove what the current store does not need. The caller holds the lock."""
    shutil.rmtree(folder / WORK, ignore_errors=True)
    _retire_editions(folder)


def editions(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if EDITION.fullmatch(entry.name)]


def _is_kept(edition: Path) -> bool:
    with suppress(StoreError, OSError):
        return (manifest := read_manifest(edition)) is not None and manifest.revision != REVISION
    return False


def _is_ours(name: str) -> bool:
    return name in (LOCK, WORK) or bool(EDITION.fullmatch(name))


def _retire_editions(folder: Path) -> None:
    with suppress(Damaged):  # then there is no telling which edition is current
        current = read_manifest(folder)
        for edition in editions(folder):
            if not (_is_kept(edition) or (current and edition.name == current.edition)):
                _retire(edition)


def _retire(edition: Path) -> None:
    with suppress(OSError, StoreError), without_readers(edition) as free:
        if not free:
            return
        manifest = read_manifest(edition)
        for name in (*manifest.files, READERS, MANIFEST) if manifest else ():
            (edition / name).unlink(missing_ok=True)
    for path in (*sorted(edition.rglob("*"), reverse=True), edition):
        with suppress(OSError):  # a file of the user's stays, with its folders
            path.rmdir()
