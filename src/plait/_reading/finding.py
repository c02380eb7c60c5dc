"""From paths, folders, globs, URLs and lists of paths to the files that they mean, in order."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plait._core.errors import Error, RecordError, nearest, show
from plait._core.notes import Note
from plait._core.strings import common_start
from plait._reading.files import File, suffix_of
from plait._reading.partitions import is_partition, partition_of
from plait._reading.source import PathLike, Source

FORMATS = {
    **dict.fromkeys(["json", "jsonl", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "delimited"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
}

# A worker may be unable to reach these, or to seek in them, so the driver reads a copy.
_COPIED_PROTOCOLS = {"http", "https", "memory", "tar", "zip"}
_HIDDEN = re.compile(r"(^|/)(\.|~\$|_temporary/|_spark_metadata/)")
_DEEPEST = 20
_PARTITIONS_LEFT_OUT = Note(
    "a folder has data files of its own, so its partitions were left out", "Pass a glob such as FOLDER/**/*.parquet"
)


def find_files(paths: Iterable[PathLike], source: Source, scratch: Path) -> list[File]:
    matches = [_matches(path) for path in paths]
    roots = [root for root, _ in matches]
    root = common_start([f"{root.rstrip('/')}/" for root in roots]).rpartition("/")[0]
    files = (replace(file, partition=partition_of(file.path, root)) for _, files in matches for file in files)
    found = [file for match in files for file in _listed_or_itself(match, source)]
    return [file if file.shared else _copied(file, scratch / str(number)) for number, file in enumerate(found)]


def _matches(given: object) -> tuple[str, list[File]]:
    """The folder that the path leads to before it branches, and its files."""
    if not isinstance(given, str | os.PathLike):
        raise Error(f"A list of paths cannot also hold {show(given)}. Pass either paths or records.")
    url = os.fspath(given)
    system, path = _locate(url)
    if system.isfile(path) and not path.endswith("/"):
        return posixpath.dirname(path), [_file(_display(url), path, system)]
    if system.isdir(path):
        return path, _in_folder(_display(url).rstrip("/"), system, path)
    root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    if glob.has_magic(url) and (files := _globbed(url, system, path, root)):
        return root, files
    raise _missing(url, system, path)


def _in_folder(name: str, system: Any, folder: str) -> list[File]:
    """Not its subfolders, which are often the other splits, unless it has only partitions."""
    entries = system.ls(folder, detail=True)
    subfolders = [entry["name"].rstrip("/") for entry in entries if _is_folder(entry, system)]
    partitions = [path for path in subfolders if is_partition(posixpath.basename(path))]
    own = _visible_files(entries, folder)
    _refuse_saved_datasets(own, system)
    own = [path for path in own if suffix_of(path) in FORMATS]
    paths = own or _visible_files(_all_below(partitions, system), folder)
    names = {path: name + path.removeprefix(folder.rstrip("/")) for path in paths if suffix_of(path) in FORMATS}
    if not names:
        raise Error(
            f"The folder {name} holds no JSON, CSV, TSV or Parquet file. "
            f"To read its subfolders too, pass a glob such as {name}/**/*.jsonl."
        )
    first, *others = (_file(own_name, path, system) for path, own_name in names.items())
    return [replace(first, notes=(_PARTITIONS_LEFT_OUT,)) if own and partitions else first, *others]


def _is_folder(entry: dict[str, Any], system: Any) -> bool:
    return entry["type"] == "directory" or bool(entry.get("islink") and system.isdir(entry["name"]))


def _all_below(folders: Iterable[str], system: Any, depth: int = 1) -> Iterator[dict[str, Any]]:
    for folder in folders:
        if depth > _DEEPEST:
            raise Error(f"The folder {folder} lies over {_DEEPEST} folders deep. Remove any link to a folder above it.")
        for entry in system.ls(folder, detail=True):
            yield from _all_below([entry["name"]], system, depth + 1) if _is_folder(entry, system) else [entry]


def _refuse_saved_datasets(paths: Iterable[str], system: Any) -> None:
    """What `save_to_disk` writes as JSON describes the data, which is in Arrow files."""
    for folder, base in map(posixpath.split, paths):
        if base == "dataset_dict.json":
            splits = sorted(posixpath.basename(path) for path in system.ls(folder, detail=False) if system.isdir(path))
            split = splits[0] if splits and "train" not in splits else "train"
            raise Error(
                f"The folder {folder} holds a saved Hugging Face DatasetDict. "
                f"Pass one of its splits, as in datasets.load_from_disk({folder!r})[{split!r}]."
            )
        if base == "state.json" and system.exists(f"{folder}/dataset_info.json"):
            raise Error(
                f"The folder {folder} holds a saved Hugging Face dataset. Pass datasets.load_from_disk({folder!r})."
            )


def _globbed(url: str, system: Any, pattern: str, root: str) -> list[File]:
    paths = _visible_files(system.glob(pattern, detail=True).values(), root)
    _refuse_saved_datasets(paths, system)
    paths = [path for path in paths if suffix_of(path) in FORMATS] or paths
    return [_file(_name_of_match(url, path, system), path, system) for path in paths]


def _locate(url: str) -> tuple[Any, str]:
    import fsspec

    if not url:
        raise Error("The path is empty. Name a file, a folder, a glob or a URL.")
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", url):  # the other surrogates stand for bytes
        raise Error(f"No path has a character like that in {show(url)}. Name a file, a folder, a glob or a URL.")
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
    link = next(link for link in url.split("::") if "://" in link)  # a cache in a chain has no path of its own
    inner = re.sub(r"//[^/@]*@", "//", link)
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


def _listed_or_itself(file: File, source: Source) -> Iterator[File]:
    """A text file whose first line is the name of a data file stands for the files that it lists."""
    if file.suffix not in ("txt", "list", "lst", "") or not _is_listing(file, source):
        yield file
        return
    with file.open() as stored, file.as_text(stored, source.encoding) as lines:
        yield from (_listed(line.strip(), file, number) for number, line in enumerate(lines, 1) if line.strip())


def _is_listing(file: File, source: Source) -> bool:
    """With `columns`, the lines may well be texts, and a text may end on a file's name."""
    first = next(iter(file.head(source.encoding).lstrip().splitlines()), "").strip()
    if "\t" in first or suffix_of(first) not in FORMATS:
        return False
    if source.columns is not None and " " in first:
        try:
            _listed(first, file, 1)
        except (RecordError, OSError):
            return False
    return True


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
    return replace(file, path=str(copy), system=None)
