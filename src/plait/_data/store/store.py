"""Opening a store. The cost depends only on the number of arrays, never on their size."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from plait._core.errors import StoreError, nearest, show
from plait._core.ragged import Array
from plait._data.store.files import checksum_of
from plait._data.store.leases import lease
from plait._data.store.manifest import MANIFEST, Damaged, Manifest, damaged, read_manifest

WORK = ".plait-work"
_SMALL = 10**9  # bytes


class Store:
    """One snapshot of the store in `folder`, with its arrays mapped read-only. The folder may be the snapshot's own."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest, self.snapshot = folder, manifest, _snapshot_in(folder, manifest)
        lease(self.snapshot, self)
        for name, checksum in manifest.files.items():
            if not (self.snapshot / name).is_file():
                raise self._damaged(name, "is missing")
            if (size := (self.snapshot / name).stat().st_size) != checksum.size:
                raise self._damaged(name, f"has {size:,} bytes, not {checksum.size:,}")
        self.arrays = {array: self._array(name) for array, name in manifest.columns.items()}

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.folder, self.manifest)

    @property
    def is_small(self) -> bool:
        """Whether it is quick enough to `verify` all of it whenever a user opens it."""
        return sum(checksum.size for checksum in self.manifest.files.values()) <= _SMALL

    def mapped(self, name: str) -> Array:
        """Map a file's bytes. They stay readable after the file is deleted."""
        return (
            np.memmap(self.snapshot / name, np.uint8, "r") if self.manifest.files[name].size else np.zeros(0, np.uint8)
        )

    def verify(self, under: str = "") -> None:
        """Read every file whose path starts with `under`, and compare it with its checksum."""
        for name, checksum in self.manifest.files.items():
            if name.startswith(under) and checksum_of(self.snapshot / name) != checksum:
                raise self._damaged(name, "does not match its checksum")

    def _array(self, name: str) -> Array:
        try:
            array = np.lib.format.open_memmap(self.snapshot / name, mode="r")
        except OSError:
            raise
        except Exception as error:  # NumPy's parser of headers lets several kinds through
            raise self._damaged(name, "has a broken header") from error
        if array.offset + array.nbytes != self.manifest.files[name].size:
            raise self._damaged(name, "has a broken header")
        return np.asarray(array)  # the memmap subclass slows every indexing

    def _damaged(self, name: str, problem: str) -> Damaged:
        return damaged(self.folder, f"{self.snapshot.name}/{name} {problem}")


def open_store(folder: Path) -> Store:
    while manifest := read_manifest(folder):
        try:
            return Store(folder, manifest)
        except Damaged:
            if read_manifest(folder) == manifest:  # or else a rebuild came between the manifest and the lease
                raise
    raise StoreError(f"There is no store in {folder}: {why_no_store(folder)}.")


def _snapshot_in(folder: Path, manifest: Manifest) -> Path:
    return folder if folder.name == manifest.snapshot else folder / manifest.snapshot


def why_no_store(folder: Path) -> str:
    if (folder / WORK).exists():
        return "it is being prepared, or that was stopped. Run prepare again, which goes on from where it was"
    if folder.is_dir():
        return f"it has no {MANIFEST} of plait's. Give the folder that prepare wrote"
    if folder.exists():
        return "it is a file. Prepare it first, and give the folder that prepare wrote"
    close = nearest(folder.name, (entry.name for entry in folder.parent.glob("*") if entry.is_dir()))
    return "no such folder. " + (f"The nearest is {show(close)}" if close else "Check the path, or prepare it first")


def _reopen(folder: Path, manifest: Manifest) -> Store:
    """Open the snapshot that was pickled, even if a newer one has replaced it, and never any other."""
    if not _snapshot_in(folder, manifest).is_dir():
        raise replaced(folder)
    return Store(folder, manifest)


def replaced(folder: Path | str) -> StoreError:
    return StoreError(
        f"The store that this dataset read from {folder} was rebuilt, moved or deleted since. "
        "Load it again, and make a new loader."
    )
