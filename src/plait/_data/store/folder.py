"""Writing a store into its folder, such that being killed at any moment leaves the old store or the new one.

    manifest.json    names the current snapshot; replacing it is the one step that changes the store
    data-<key>/      a snapshot: the files of one build, and a copy of its manifest
    .plait-lock      held by the one process that builds
    .plait-work/     finished parts, and the snapshot in the making

Nothing is ever deleted but `.plait-work` and the files that a snapshot's manifest lists. A snapshot of
another revision stays, since a stopped run may need it, and opens as a store of its own.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plait._core.errors import StoreError, show
from plait._data.store.files import Bytes, checksum_of, flush, npy
from plait._data.store.joining import StreamedArray
from plait._data.store.leases import READERS, without_readers
from plait._data.store.manifest import MANIFEST, REVISION, SNAPSHOT, VERSION, Damaged, Manifest, read_manifest
from plait._data.store.paged import form_of
from plait._data.store.pages import write_with_pages
from plait._data.store.parts import remove_unfinished
from plait._data.store.store import WORK

LOCK = ".plait-lock"


class StagedSnapshot:
    """A snapshot in the making. Files put in `staging` become part of it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.parts, self.staging = folder, folder / WORK / "parts", folder / WORK / "edition"

    def __enter__(self) -> StagedSnapshot:
        _retire_snapshots(self.folder)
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
        arrays: Mapping[str, StreamedArray],
        files: Mapping[str, Iterable[Bytes]],
        version: int = VERSION,
    ) -> None:
        staged = (path for path in self.staging.rglob("*") if path.is_file())
        checksums = {path.relative_to(self.staging).as_posix(): checksum_of(path) for path in staged}
        names = {array: f"{number}.npy" for number, array in enumerate(arrays)}
        checksums |= write_with_pages(self.staging, {**files, **{names[array]: npy(arrays[array]) for array in arrays}})
        forms = {name: form_of(array.dtype, array.shape) for name, array in arrays.items()}
        manifest = Manifest(key, about, names, dict(sorted(checksums.items())), version, forms)
        switch = self.staging / "switch.json"
        for path in (self.staging / MANIFEST, switch):
            path.write_bytes(manifest.encode())
        flush(self.staging / name for name in (switch.name, MANIFEST, *manifest.files))

        # File by file, since the snapshot may be there already, damaged or still leased. Its manifest goes first, so
        # that it lists whatever a kill leaves behind.
        snapshot = self.folder / manifest.snapshot
        for name in (MANIFEST, *manifest.files):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(snapshot / name)
        (snapshot / READERS).touch()
        flush({self.folder, *((snapshot / name).parent for name in manifest.files)})
        switch.replace(self.folder / MANIFEST)
        flush([self.folder])
        tidy(self.folder)


def claim(folder: Path, argument: str = "out") -> None:
    """Make sure that the folder exists, and holds a store or nothing else. Errors name it as `argument`."""
    if folder.exists() and not folder.is_dir():
        raise StoreError(f"{argument} must be a folder, and {folder} is a file. Choose a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    # Listed before the manifest is read, since another process may publish one at any moment.
    others = sorted(entry.name for entry in folder.iterdir() if not _is_ours(entry.name))
    with suppress(Damaged):
        if others and not read_manifest(folder):
            raise StoreError(
                f"{folder} is not a store, and holds {show(others[0])}, which plait will not touch. "
                f"Give {argument} a new or an empty folder."
            )


@contextmanager
def locked(folder: Path, *, wait: float) -> Iterator[bool]:
    """Try to become the one process that may write the folder, for at most `wait` seconds. Yield whether it did."""
    import filelock

    lock = filelock.FileLock(folder / LOCK)
    with suppress(filelock.Timeout):
        lock.acquire(timeout=wait)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def is_tidy(folder: Path) -> bool:
    found = snapshots(folder)
    return (len(found) <= 1 or sum(not _is_of_other_revision(each) for each in found) <= 1) and not (
        folder / WORK
    ).exists()


def tidy(folder: Path) -> None:
    """Remove what the current store does not need. The caller holds the lock."""
    shutil.rmtree(folder / WORK, ignore_errors=True)
    _retire_snapshots(folder)


def snapshots(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if SNAPSHOT.fullmatch(entry.name)]


def _is_of_other_revision(snapshot: Path) -> bool:
    with suppress(StoreError, OSError):
        manifest = read_manifest(snapshot)
        return manifest is not None and manifest.revision != REVISION and manifest.version == VERSION
    return False


def _is_ours(name: str) -> bool:
    return name in (LOCK, WORK) or bool(SNAPSHOT.fullmatch(name))


def _retire_snapshots(folder: Path) -> None:
    with suppress(Damaged):  # then there is no telling which snapshot is current
        current = read_manifest(folder)
        for snapshot in snapshots(folder):
            if not (_is_of_other_revision(snapshot) or (current and snapshot.name == current.snapshot)):
                _retire(snapshot)


def _retire(snapshot: Path) -> None:
    with suppress(OSError, StoreError), without_readers(snapshot) as free:
        if not free:
            return
        manifest = read_manifest(snapshot)
        for name in (*manifest.files, READERS, MANIFEST) if manifest else ():
            (snapshot / name).unlink(missing_ok=True)
    for path in (*sorted(snapshot.rglob("*"), reverse=True), snapshot):
        with suppress(OSError):  # a file of the user's stays, with its folders
            path.rmdir()
