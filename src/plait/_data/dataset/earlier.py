"""Finding the stores that earlier revisions built, beside those that `prepare` has built again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from plait._core.arrays import IS_USABLE, RECORD_KEYS
from plait._core.errors import StoreError
from plait._data.store.cache import SOURCE
from plait._data.store.folder import editions
from plait._data.store.manifest import Manifest, read_manifest
from plait._data.store.store import Store


def earlier_stores(store: Store) -> Iterator[tuple[Path, Manifest]]:
    """Those of an earlier revision in the store's own folder or, for one in the cache, anywhere in the cache."""
    folders: list[Path] = []
    with suppress(OSError):
        folders += editions(store.folder)
        if (store.folder / SOURCE).exists():
            folders += sorted(path.parent for path in store.folder.parent.glob(f"*/{SOURCE}"))
    for folder in folders:
        with suppress(StoreError, OSError):
            if (manifest := read_manifest(folder)) and manifest.revision < store.manifest.revision:
                yield folder, manifest


def stores_with_the_same_records(store: Store) -> Iterator[Manifest]:
    """The earlier ones whose records have the very same tokens, though their input's fingerprint may differ."""
    for folder, manifest in earlier_stores(store):
        if manifest.about["summary"] == store.manifest.about["summary"]:
            with suppress(StoreError, OSError):
                columns = Store(folder, manifest).columns
                if all(np.array_equal(columns[name], store.columns[name]) for name in (RECORD_KEYS, IS_USABLE)):
                    yield manifest
