"""Places on any file system, and what lies below them. Unlike fsspec's walks, these follow links and hide no error."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from plait._core.errors import Error, show
from plait._input.reading.remote import display_name, is_http, request

_HIDDEN = re.compile(r"\.|~\$|(_temporary|_spark_metadata|lost\+found)$")
_STORE_DATA = re.compile(r"data-[0-9a-f]{32}")
_DEEPEST = 20


class Place(NamedTuple):
    """A file or a folder."""

    name: str  # for messages
    path: str
    system: Any = None  # an fsspec file system, or None for the local one
    is_folder: bool = False

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    def child(self, base: str, *, is_folder: bool = False) -> Place:
        return Place(_joined(self.name, base), _joined(self.path, base), self.system, is_folder)

    def parent(self) -> Place:
        path = self.path.partition("?")[0] if is_http(self.path) else self.path
        return Place(_folder_of(self.name), _folder_of(path), self.system, True)

    def kind(self) -> Literal["file", "directory", "other"] | None:
        """None if nothing is there."""
        if is_http(self.path):  # only its download can tell, with the server's own reason
            return "directory" if self.path.partition("?")[0].endswith("/") else "file"
        if self.system:
            return request(self.name, self._remote_kind)
        if not os.path.exists(self.path):  # noqa: PTH110
            return None
        return "file" if Path(self.path).is_file() else "directory" if Path(self.path).is_dir() else "other"

    def children(self) -> list[Place]:
        """Hidden ones too. A store of plait's own shows none."""
        found = request(self.name, self._remote_listing) if self.system else self._local_listing()
        if "manifest.json" in found and any(map(_STORE_DATA.fullmatch, found)):
            return []
        return [self.child(base, is_folder=is_folder) for base, is_folder in found.items()]

    @property
    def _remote_path(self) -> str:
        """A web server's folders end in a slash, and those of other file systems do not."""
        return self.path if is_http(self.path) or self.path == "/" else self.path.rstrip("/")

    def _remote_kind(self) -> Any:
        try:
            kind = self.system.info(self._remote_path)["type"]
        except FileNotFoundError:
            return None
        if kind == "link":
            return "directory" if self.system.isdir(self._remote_path) else "file"
        return kind

    def _remote_listing(self) -> dict[str, bool]:
        found = {}
        for entry in self.system.ls(self._remote_path, detail=True):
            path = entry["name"].rstrip("/")
            is_itself = path == self.path.rstrip("/") or (is_http(path) and "?" in path)  # such as "sort by name"
            if not is_itself:
                is_link = entry["type"] == "link" or entry.get("islink")
                found[path.rpartition("/")[2]] = self.system.isdir(path) if is_link else entry["type"] == "directory"
        return found

    def _local_listing(self) -> dict[str, bool]:
        try:
            with os.scandir(self.path) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        except OSError as error:
            cure = "Remove the link that leads to itself" if error.errno == errno.ELOOP else "Check who may read it"
            raise Error(f"The folder {self.name or '.'} cannot be listed: {error.strerror}. {cure}.") from error


def locate(url: str) -> Place:
    if not url:
        raise Error("The path is empty. Name a file, a folder, a glob or a URL.")
    name = display_name(url)
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", url):  # the other surrogates stand for bytes
        raise Error(f"No path has a character like that in {show(name)}. Name a file, a folder, a glob or a URL.")
    if "://" not in url:
        return Place(name, Path(url).expanduser().absolute().as_posix())
    import fsspec

    try:
        for protocol in re.findall(r"(?:^|::)([^:/]*)(?=://|::)", url):
            fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise Error(f"{name} cannot be opened: {error}") from error
    system, path = request(name, lambda: fsspec.core.url_to_fs(url))
    if "file" in protocols_of(system):
        return Place(name, path)
    system.invalidate_cache()  # fsspec shares each file system, with its listings, for the life of the process
    return Place(name, path, system)


def protocols_of(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


def visible_children(folder: Place) -> list[Place]:
    """Without what is hidden, unfinished, or an office program's lock file."""
    return [child for child in folder.children() if not _HIDDEN.match(child.base)]


def all_below(folder: Place, depth: int = 1) -> Iterator[Place]:
    if depth > _DEEPEST:
        raise Error(
            f"The folder {folder.name} lies over {_DEEPEST} folders deep. Remove any link to a folder above it."
        )
    for child in visible_children(folder):
        yield child
        if child.is_folder:
            yield from all_below(child, depth + 1)


def matching(folder: Place, pattern: Sequence[str]) -> Iterator[Place]:
    """The places that match a glob, given as its parts between slashes. `**` stands for any number of folders."""
    part, *rest = pattern
    if part == "**":
        found = [folder, *all_below(folder)] if rest else list(all_below(folder))
    else:
        children = folder.children() if _HIDDEN.match(part) else visible_children(folder)
        found = [child for child in children if child.base == part or fnmatchcase(child.base, part)]
    for place in found:
        if not rest:
            yield place
        elif place.is_folder:
            yield from matching(place, rest)


def in_natural_order(places: Iterable[Place]) -> list[Place]:
    """`2.json` comes before `10.json`, and `01` before `1`."""
    return sorted(places, key=lambda place: (re.sub(r"[0-9]+", lambda n: n[0].zfill(20), place.path), place.path))


def _joined(folder: str, base: str) -> str:
    return f"{folder}{base}" if not folder or folder.endswith("/") else f"{folder}/{base}"


def _folder_of(path: str) -> str:
    """With its closing slash, which tells the root from the working folder."""
    return "".join(path.rstrip("/").rpartition("/")[:2])
