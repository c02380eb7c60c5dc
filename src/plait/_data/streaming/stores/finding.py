"""From paths, globs and URLs to the folders of stores, in order."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from typing import Any

from plait._core.errors import StoreError, show
from plait._input.reading.files.finding import split_pattern
from plait._input.reading.files.locations import Location, in_natural_order, locate, matching
from plait._input.reading.files.remote import is_http


def find_folders(given: object) -> list[Location]:
    """Return the folders that a path or a list of paths means. Whether they hold stores shows when they are opened."""
    if isinstance(given, set | frozenset):
        raise StoreError("A set has no fixed order, so the records' numbers would have none. Pass sorted(paths).")
    paths: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not paths:
        raise StoreError("The list of stores is empty. Give at least one folder that prepare wrote.")
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise StoreError(f"load takes a store's path or URL, a glob or a list of those, not {show(path)}.")
    folders = (folder for path in paths for folder in _matches(locate(os.fspath(path))))
    return [folder._replace(name=folder.name.rstrip("/")) for folder in folders]


def _matches(location: Location) -> list[Location]:
    if not glob.has_magic(location.name) or (not is_http(location.path) and location.kind()):
        return [location]
    root, pattern = split_pattern(location)
    found = list(matching(root, pattern)) if root.kind() == "directory" else []
    # Files are passed over. A broken link stays, so that it is refused, since it may stand for a store.
    folders = [each for each in found if each.is_folder or not (each.system or each.kind())]
    if "**" in pattern:
        parents = {each.parent().path.rstrip("/") for each in folders}
        folders = [each for each in folders if each.path not in parents]
    if not folders:
        cure = "List the stores' addresses" if is_http(location.path) else "Check the pattern and the working folder"
        raise StoreError(f"No folder matches {location.name}. {cure}.")
    return in_natural_order(folders)
