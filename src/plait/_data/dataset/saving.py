"""`Dataset.save`: any view, with its values, as a store of its own."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from plait._core.errors import StoreError, show
from plait._core.folders import NO_ROOM
from plait._core.hashing import fingerprint
from plait._data.dataset import saved, subsets
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.running import progress
from plait._data.dataset.stored import LISTING, ROWS, SPEC
from plait._data.dataset.summary import Summary, listing_of
from plait._data.store.files import npy
from plait._data.store.folder import StagedSnapshot, claim, locked
from plait._data.store.joining import StreamedArray
from plait._data.store.manifest import SAVED_VERSION, Damaged, Manifest, read_manifest
from plait._data.store.store import Store, open_store
from plait._encoding.spec import saving

_CHOOSE = "Choose a new or an empty folder"


def save(records: RecordSet, path: str | os.PathLike[str], *, overwrite: bool) -> Store:
    """Write the store, unless it is there already, and open it."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise StoreError(
            f"path must be a folder on this machine or a mounted one, not {show(path)}: stores are mapped."
        )
    folder = Path(path).expanduser().absolute()
    try:
        claim(folder, "path")
        _saved_before(folder)  # to refuse before all is read for the key
        with progress("Reading the dataset"):
            summary = records.summary()
            about, listing = _about(records, summary), listing_of(summary.skipped_records())
            key = _key(about, _arrays(records) | {LISTING: StreamedArray.of(listing)})
        with ExitStack() as stack:
            with progress(f"Waiting for another process that writes {folder}"):
                stack.enter_context(locked(folder, wait=-1))
            before = _saved_before(folder)
            if before and before.key != key:
                _require_replaceable(records, folder, overwrite)
            if not (before and before.key == key and _is_whole(folder, before)):
                with StagedSnapshot(folder) as staged, progress("Writing the store"):
                    saving.save(records.spec._compiled.declaration._asdict(), staged.staging / SPEC)
                    staged.publish(key, about, _arrays(records), {LISTING: [listing.data]}, SAVED_VERSION)
            return open_store(folder)
    except OSError as error:
        if error.errno not in (*NO_ROOM, errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise
        cure = (
            "Free some space, or choose another disk"
            if error.errno in NO_ROOM
            else "Choose a folder that you may write"
        )
        raise StoreError(f"Cannot save in {folder}: {os.strerror(error.errno).lower()}. {cure}.") from error


def _saved_before(folder: Path) -> Manifest | None:
    """Return the manifest of a dataset that was saved in the folder. Refuse whatever `prepare` has put there."""
    manifest = read_manifest(folder)
    if manifest and folder.resolve().name == manifest.snapshot:
        raise StoreError(f"{folder} is a part of another store. {_CHOOSE}.")
    if manifest and manifest.version != SAVED_VERSION:
        raise StoreError(f"{folder} holds a store that prepare wrote, which save never replaces. {_CHOOSE}.")
    if any(StagedSnapshot(folder).parts.glob("*")):
        raise StoreError(f"{folder} holds a store that is being prepared, or was until that stopped. {_CHOOSE}.")
    return manifest


def _require_replaceable(records: RecordSet, folder: Path, overwrite: bool) -> None:
    if any(store.snapshot.resolve().parent == folder.resolve() for store in records.stores):
        raise StoreError(f"This dataset reads from {folder}, so it cannot replace what is there. {_CHOOSE}.")
    if not overwrite:
        raise StoreError(f"{folder} holds another saved dataset. {_CHOOSE}, or pass overwrite=True.")


def _is_whole(folder: Path, manifest: Manifest) -> bool:
    with suppress(Damaged):
        Store(folder, manifest).verify()
        return True
    return False


def _about(records: RecordSet, summary: Summary) -> dict[str, Any]:
    """Return what `Stored` and the migrations read. With the view's fingerprints, its loaders' states resume."""
    first = records.stores[0].manifest.about
    return {
        "revision": min(store.manifest.revision for store in records.stores),
        "date": records.date,
        "choices": records.compiled.choice_tokens,
        "noted": list(summary._all_notes),
        "summary": {name: getattr(summary, name) for name in ("kept", "cut", "skipped", "dropped", "reasons")},
        **({"own_fields": {"code": first["own_fields"]["code"]}} if "own_fields" in first else {}),
        "fingerprints": records.fingerprints,
        "input": records.input_fingerprint,
        "saved": saved.about_view(records),
    }


def _arrays(records: RecordSet) -> dict[str, StreamedArray]:
    arrays = subsets.arrays_of(records.compiled, records.arrays, records.locate(np.arange(records.count)))
    return arrays | {ROWS: StreamedArray.of(records.usable)} | saved.arrays_of_view(records)


def _key(about: dict[str, Any], arrays: dict[str, StreamedArray]) -> str:
    """Hash all that would be written. The fingerprints would not do, since they cover only the values' names."""
    digest = xxhash.xxh3_128()
    for array in arrays.values():
        for block in npy(array):
            digest.update(block)
    return fingerprint(SAVED_VERSION, about, list(arrays), digest.hexdigest())
