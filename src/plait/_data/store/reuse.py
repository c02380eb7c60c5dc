"""Finding a store that holds tokens which a new one needs.

A store lists the keys of what it holds. For each, the cache has a small file that names the store's folder, wherever
that is. Those are only hints: a store is checked whole before anything is taken from it.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plait._core.errors import StoreError
from plait._core.hashing import fingerprint
from plait._data.store.cache import hints_folder
from plait._data.store.manifest import read_manifest
from plait._data.store.store import Store


def offer(folder: Path, keys: Iterable[str]) -> None:
    with suppress(OSError):  # the cache may be read-only
        hints_folder().mkdir(parents=True, exist_ok=True)
        for key in keys:
            (hints_folder() / f"{key}-{fingerprint(str(folder))}").write_bytes(bytes(folder))


def find_store(key: str, folder: Path, *, other_than: str) -> Store | None:
    """A sound store that holds `key`, first in `folder`. One with the key `other_than` is about to be made afresh."""
    for hint in [None, *sorted(hints_folder().glob(f"{key}-*"))]:
        with suppress(OSError, StoreError, ValueError):
            place = folder if hint is None else Path(hint.read_bytes().decode(errors="surrogateescape"))
            manifest = read_manifest(place)
            if manifest is None or key not in manifest.about.get("holds", ()):
                if hint is not None:
                    hint.unlink()
            elif manifest.key != other_than:
                store = Store(place, manifest)
                store.verify()
                return store
    return None
