"""From paths, folders, globs, URLs and lists of paths to the files that they mean, in order."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait._core.errors import Error, RecordError, nearest, show
from plait._reading.files import File, suffix_of
from plait._reading.source import PathLike

FORMATS = {
    **dict.fromkeys(["json", "jsonl", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "delimited"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
}

# A worker may be unable to reach these, or to seek in them, so the driver reads a copy.
_COPIED_PROTOCOLS = {"http", "https", "memory", "tar", "zip"}
_HIDDEN = re.compile(r"(^|/)(\.|~\$)")


def find_files(paths: Iterable[PathLike], encoding: str | None, scratch: Path) -> list[File]:
    found = [file for path in paths for match in _matches(path) for file in _listed_or_itself(match, encoding)]
    return [file if file.shared else _copied(file, scratch / str(number)) for number, file in enumerate(found)]


def _matches(given: object) -> list[File]:
    if not isinstance(given, str | os.PathLike):
        raise Error(f"A list of paths cannot also hold {show(given)}. Pass either paths or records.")
    url = os.fspath(given)
    system, path = _locate(url)
    if system.isfile(path) and not path.endswith("/"):
        return [_file(_display(url), path, system)]
    if system.isdir(path):
        return _in_folder(_display(url).rstrip("/"), system, path)
    if glob.has_magic(url) and (files := _globbed(url, system, path)):
        return files
    raise _missing(url, system, path)


def _in_folder(name: str, system: Any, folder: str) -> list[File]:
    """Not its subfolders, which are often the other splits."""
    paths = {posixpath.basename(path): path for path in _visible_files(system.ls(folder, detail=True), folder)}
    if {"state.json", "dataset_info.json"} <= paths.keys():
        raise Error(f"The folder {name} holds a saved Hugging Face dataset. Pass datasets.load_from_disk({name!r}).")
    if files := [_file(f"{name}/{base}", path, system) for base, path in paths.items() if suffix_of(base) in FORMATS]:
        return files
    raise Error(
        f"The folder {name} holds no JSON, CSV, TSV or Parquet file. "
        f"To read its subfolders too, pass a glob such as {name}/**/*.jsonl."
    )


def _globbed(url: str, system: Any, pattern: str) -> list[File]:
    fixed = re.split(r"[*?[]", pattern)[0]
    paths = _visible_files(system.glob(pattern, detail=True).values(), fixed.rpartition("/")[0])
    paths = [path for path in paths if suffix_of(path) in FORMATS] or paths
    return [_file(_name_of_match(url, path, system), path, system) for path in paths]


def _locate(url: str) -> tuple[Any, str]:
    import fsspec

    if not url:
        raise Error("The path is empty. Name a file, a folder, a glob or a URL.")
    if "://" not in url:
        return fsspec.filesystem("file"), Path(url).expanduser().absolute().as_posix()
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise Error(f"{_display(url)} cannot be opened: {error}") from error


def _protocols(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


def _file(name: str, path: str, system: Any) -> File:
    protocols = _protocols(system)
    return File(name, path, None if "file" in protocols else system, shared=not protocols & _COPIED_PROTOCOLS)


def _display(url: str) -> str:
    """A name fit for messages and stores: a URL loses its password and its query, which may hold a token."""
    if "://" not in url:
        return url
    inner = re.sub(r"//[^/@]*@", "//", url.partition("::")[0])
    return inner.partition("?")[0] if inner.startswith("http") else inner


def _name_of_match(pattern: str, path: str, system: Any) -> str:
    if "://" in pattern:
        return _display(system.unstrip_protocol(path))
    return path if Path(pattern).expanduser().is_absolute() else os.path.relpath(path)


def _visible_files(entries: Iterable[dict[str, Any]], folder: str) -> list[str]:
    """In natural order, without what is hidden below `folder` or is an office program's lock file."""
    paths = (entry["name"] for entry in entries if entry["type"] != "directory")
    return sorted((path for path in paths if not _HIDDEN.search(path, len(folder.rstrip("/")))), key=_natural)


def _natural(path: str) -> tuple[str, str]:
    """Sorts `2.json` before `10.json`, and breaks the tie between `01` and `1`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path


def _missing(url: str, system: Any, path: str) -> Error:
    name = _display(url)
    if system.exists(path):
        return Error(f"{name} is not a regular file, so it cannot be read twice. Save its content to a file.")
    if glob.has_magic(name):
        return Error(f"No file matches {name}. Check the pattern and the working folder.")
    close = None
    with suppress(OSError, ValueError):
        siblings = system.ls(posixpath.dirname(path), detail=False)
        close = nearest(posixpath.basename(path), [posixpath.basename(other.rstrip("/")) for other in siblings])
    cure = f"The nearest is {posixpath.join(posixpath.dirname(name), close)}" if close else "Check the path"
    return Error(f"There is no file or folder {name}. {cure}.")


def _listed_or_itself(file: File, encoding: str | None) -> Iterator[File]:
    """A text file whose first line is the name of a data file stands for the files that it lists."""
    if file.suffix not in ("txt", "list", "lst", "") or not _is_path(file.head(encoding).lstrip().splitlines()[:1]):
        yield file
        return
    with file.open() as stored, file.as_text(stored, encoding) as lines:
        yield from (_listed(line.strip(), file, number) for number, line in enumerate(lines, 1) if line.strip())


def _is_path(lines: list[str]) -> bool:
    return any("\t" not in line and suffix_of(line.strip()) in FORMATS for line in lines)


def _listed(name: str, listing: File, number: int) -> File:
    """Relative to the list, or else to the working folder, and always on the list's own file system."""
    beside = posixpath.join(posixpath.dirname(listing.path), name)
    if listing.system.isfile(beside) if listing.system else Path(beside).is_file():
        return File(posixpath.join(posixpath.dirname(listing.name), name), beside, listing.system, listing.shared)
    if not listing.system and Path(name).is_file():
        return File(name, str(Path(name).absolute()))
    cure = "List paths that are absolute, or relative to this list or to the working folder"
    raise RecordError(str(listing.line(number)), None, f"there is no file {name!r}", cure)


def _copied(file: File, copy: Path) -> File:
    file.system.get_file(file.path, str(copy))
    return File(file.name, str(copy), shared=False)
