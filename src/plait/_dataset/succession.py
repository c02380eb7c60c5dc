"""Which loader states still mean something on a store that a later revision has built again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from plait._core.errors import StoreError
from plait._core.revision import Change
from plait._store.folder import editions
from plait._store.manifest import Manifest, read_manifest


class Predecessor(TypedDict):
    """The store that revision 1 would have built from the same call: its fingerprints, and what may differ."""

    keys: list[str]  # under either `on_error`
    fingerprints: dict[str, str]
    change: Change


def is_still_needed(old: Manifest, predecessor: Predecessor) -> bool:
    """Whether there may be loader states that only the store `old` can resume."""
    return bool(predecessor["change"]) and _is_predecessor(old.about, predecessor)


def find_predecessor(folder: Path, predecessor: Predecessor) -> Path | None:
    """In the store's own folder or, in the cache, beside it."""
    return next(_predecessors([*editions(folder), *map(folder.with_name, predecessor["keys"])], predecessor), None)


def _predecessors(folders: list[Path], predecessor: Predecessor) -> Iterator[Path]:
    for folder in folders:
        with suppress(StoreError, OSError):
            if (manifest := read_manifest(folder)) and _is_predecessor(manifest.about, predecessor):
                yield folder


def _is_predecessor(about: dict[str, Any], predecessor: Predecessor) -> bool:
    return "revision" not in about and about["fingerprints"] == predecessor["fingerprints"]
