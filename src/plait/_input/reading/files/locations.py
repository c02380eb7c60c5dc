"""Listing folders and matching globs on any file system. Unlike fsspec, this follows links and hides no error."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from plait._core.errors import Error, show
from plait._input.reading.files.remote import display_name, is_http, with_retries

_HIDDEN = re.compile(r"\.|~\$|(_temporary|_spark_metadata|lost\+found)$")
_STORE_DATA = re.compile(r"data-[0-9a-f]{32}")
_DEEPEST = 20
_VERSION_KEYS = ("ETag", "generation", "etag", "mtime")


class Location(NamedTuple):
    """A file or a folder, which need not exist. It has a `size` and a `version` if a remote listing gave them."""

    name: str  # for messages
    path: str
    system: Any = None  # an fsspec file system, or None for the local one
    is_folder: bool = False
    size: int | None = None
    version: str = ""

    @property
    def base(self) -> str:
        """The name without its folders."""
        return self.name.rpartition("/")[2]

    def child(self, base: str, *, is_folder: bool = False) -> Location:
        return Location(_joined(self.name, base), _joined(self.path, base), self.system, is_folder)

    def parent(self) -> Location:
        path = self.path.partition("?")[0] if is_http(self.path) else self.path
        return Location(_folder_of(self.name), _folder_of(path), self.system, True)

    def kind(self) -> Literal["file", "directory", "other"] | None:
        """Return what is at this location, or None if nothing is."""
        if is_http(self.path):  # a missing file shows in its download, with the server's own reason
            return "directory" if self.path.partition("?")[0].endswith("/") else "file"
        if self.system:
            return with_retries(self.name, self._remote_kind)
        if not os.path.exists(self.path):  # noqa: PTH110
            return None
        if Path(self.path).is_file():
            return "file"
        return "directory" if Path(self.path).is_dir() else "other"

    def children(self) -> list[Location]:
        """List the folder's entries, hidden ones too. A store that plait wrote counts as empty."""
        found = with_retries(self.name, self._remote_listing) if self.system else self._local_listing()
        if "manifest.json" in found and any(map(_STORE_DATA.fullmatch, found)):
            return []
        return list(found.values())

    @property
    def _remote_path(self) -> str:
        """The path as fsspec wants it: a web server's folders end in a slash, and other folders do not."""
        return self.path if is_http(self.path) or self.path == "/" else self.path.rstrip("/")

    def _remote_kind(self) -> Any:
        try:
            kind = self.system.info(self._remote_path)["type"]
        except FileNotFoundError:
            return None
        if kind == "link":
            return "directory" if self.system.isdir(self._remote_path) else "file"
        return kind

    def _remote_listing(self) -> dict[str, Location]:
        found = {}
        for entry in self.system.ls(self._remote_path, detail=True):
            path = entry["name"].rstrip("/")
            is_itself = path == self.path.rstrip("/") or (is_http(path) and "?" in path)  # as a "sort by name" link
            if not is_itself:
                is_link = entry["type"] == "link" or entry.get("islink")
                is_folder = self.system.isdir(path) if is_link else entry["type"] == "directory"
                child = self.child(base := path.rpartition("/")[2], is_folder=is_folder)
                found[base] = child if is_link else child._replace(size=entry.get("size"), version=version_in(entry))
        return found

    def _local_listing(self) -> dict[str, Location]:
        try:
            with os.scandir(self.path) as entries:
                return {entry.name: self.child(entry.name, is_folder=entry.is_dir()) for entry in entries}
        except OSError as error:
            cure = "Remove the link that leads to itself" if error.errno == errno.ELOOP else "Check who may read it"
            raise Error(f"The folder {self.name or '.'} cannot be listed: {error.strerror}. {cure}.") from error


def locate(url: str) -> Location:
    """Return the location of a local path or an fsspec URL."""
    if not url:
        raise Error("The path is empty. Name a file, a folder, a glob or a URL.")
    name = display_name(url)
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", url):  # Python uses the other surrogates for raw bytes
        raise Error(f"No path has a character like that in {show(name)}. Name a file, a folder, a glob or a URL.")
    if "://" not in url:
        return Location(name, Path(url).expanduser().absolute().as_posix())
    import fsspec

    try:
        for protocol in re.findall(r"(?:^|::)([^:/]*)(?=://|::)", url):
            fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise Error(f"{name} cannot be opened: {error}") from error
    system, path = with_retries(name, lambda: fsspec.core.url_to_fs(url))
    if "file" in protocols_of(system):
        return Location(name, path)
    system.invalidate_cache()  # fsspec shares each file system, with its listings, for the life of the process
    return Location(name, path, system)


def protocols_of(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


def version_in(details: Mapping[str, Any]) -> str:
    """Return what changes with a file's content among fsspec's details of it, or "" if its file system has nothing."""
    return next((str(details[key]).strip('"') for key in _VERSION_KEYS if details.get(key)), "")


def visible_children(folder: Location) -> list[Location]:
    """List a folder's entries, but for hidden files, unfinished output and office programs' lock files."""
    return [child for child in folder.children() if not _HIDDEN.match(child.base)]


def all_below(folder: Location, depth: int = 1) -> Iterator[Location]:
    """Yield every visible file and folder below this folder, at any depth."""
    if depth > _DEEPEST:
        raise Error(
            f"The folder {folder.name} lies over {_DEEPEST} folders deep. Remove any link to a folder above it."
        )
    for child in visible_children(folder):
        yield child
        if child.is_folder:
            yield from all_below(child, depth + 1)


def matching(folder: Location, pattern: Sequence[str]) -> Iterator[Location]:
    """Yield what matches a glob, given as its segments between slashes. `**` stands for any number of folders."""
    segment, *rest = pattern
    if segment == "**":
        found = [folder, *all_below(folder)] if rest else list(all_below(folder))
    else:
        children = folder.children() if _HIDDEN.match(segment) else visible_children(folder)
        found = [child for child in children if child.base == segment or fnmatchcase(child.base, segment)]
    for location in found:
        if not rest:
            yield location
        elif location.is_folder:
            yield from matching(location, rest)


def in_natural_order(locations: Iterable[Location]) -> list[Location]:
    """Sort by path, with numbers by their value: `2.json` comes before `10.json`, and `01` before `1`."""
    return sorted(
        locations, key=lambda location: (re.sub(r"[0-9]+", lambda n: n[0].zfill(20), location.path), location.path)
    )


def _joined(folder: str, base: str) -> str:
    return f"{folder}{base}" if not folder or folder.endswith("/") else f"{folder}/{base}"


def _folder_of(path: str) -> str:
    """Return the folder of a path with its closing slash, so that the root is "/" and the working folder ""."""
    return "".join(path.rstrip("/").rpartition("/")[:2])
