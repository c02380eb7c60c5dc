"""Which files of a folder or a glob are read. A file that may hold records is never left out silently."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from plait._core.errors import Error
from plait._input.reading.files.locations import Location, all_below, in_natural_order, visible_children
from plait._input.reading.files.names import (
    FORMATS,
    TOKEN_SUFFIXES,
    compression_of,
    is_partition,
    partition_of,
    suffix_of,
)
from plait._input.reading.files.splits import is_held_out, refuse_mixed_splits

_PROSE = re.compile("txt|md|rst|html?|tex")
_NO_RECORDS = re.compile(
    r"md5|sha\d*|\w*sum|crc|sig|asc|idx|index|lock|dvc|meta|metadata|bak|orig|old|.*~"  # about another file
    r"|py|pyc|ipynb|sh|r|js|ya?ml|toml|cfg|ini|log|pdf|bib|cff|docx?"  # code, settings and papers
    r"|png|jpe?g|gif|webp|svg|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|mov|webm"  # media
    r"|np[yz]|bin|pt|safetensors|model|faiss"  # arrays and models
)
_BOILERPLATE = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation|changelog|authors|contributing|requirements|makefile|\w*sums)\b"
    r"|_(success|started_|committed_|metadata|common_metadata)|thumbs\.db",
    re.IGNORECASE,
)


def chosen_files(
    name: str, root: Location, matches: Iterable[Location], *, is_glob: bool, reads_text: bool, reads_tokens: bool
) -> list[Location]:
    """Return the data files among a folder's entries or a glob's `matches`, which lie below `root`, in natural order.

    `name` is the folder or the glob, for messages. If the spec `reads_text`, a plain text file may hold records.
    """
    matches = list(matches)
    _refuse_other_layouts(matches)
    files, unopened = _files_and_folders(matches)
    chosen = [file for file in files if _is_data(file)]
    if reads_tokens and not chosen:
        chosen = [file for file in files if suffix_of(file.base) in TOKEN_SUFFIXES]
    if is_glob and not chosen:
        chosen = _without_boilerplate(files)
    if not chosen:
        _refuse_without_data(name, files, unopened)
    refuse_mixed_splits(name, [file.name.removeprefix(root.name).lstrip("/") for file in chosen])
    _refuse_unread_files(name, chosen, files, reads_text=reads_text)
    _refuse_unread_folders(name, chosen, unopened)
    _refuse_compressed_copies(name, chosen)
    return list(_without_repeated_folders(chosen, root))


def _is_data(location: Location) -> bool:
    return suffix_of(location.base) in FORMATS


def _is_boilerplate(file: Location) -> bool:
    """Tell whether this is a README, a licence, a list of checksums, or a marker such as Spark's `_SUCCESS`."""
    suffix = suffix_of(file.base)
    return bool(_BOILERPLATE.match(file.base) and (suffix in ("", "db") or _PROSE.fullmatch(suffix)))


def _without_boilerplate(files: list[Location]) -> list[Location]:
    """Leave out boilerplate, unless it is like the other files: a README.md counts among .md files, not among .txt."""
    suffixes = {suffix_of(file.base) for file in files if not _is_boilerplate(file)} - {""}
    return [file for file in files if not _is_boilerplate(file) or suffix_of(file.base) in suffixes] or files


def _files_and_folders(matches: Sequence[Location]) -> tuple[list[Location], list[Location]]:
    """Return the files, and the folders that were not opened.

    Spark writes one table as a folder such as `a.parquet`, or as partitions. Only such folders are opened.
    """
    files = {location.path: location for location in matches if not location.is_folder}
    has_own_data = any(map(_is_data, files.values()))
    unopened = []
    for folder in (location for location in matches if location.is_folder):
        if _is_data(folder) or (is_partition(folder.base) and not has_own_data):
            below = list(all_below(folder))
            _refuse_other_layouts(below)
            files |= {location.path: location for location in below if not location.is_folder}
        else:
            unopened.append(folder)
    return in_natural_order(files.values()), in_natural_order(unopened)


def _refuse_other_layouts(locations: Sequence[Location]) -> None:
    """Refuse a saved Hugging Face dataset or a Delta table, whose files would be misread.

    The JSON files of `save_to_disk` only describe the data, and a Delta table keeps the files that it has deleted.
    """
    for location in locations:
        if location.base == "dataset_dict.json":
            folder = location.parent()
            splits = sorted(child.base for child in visible_children(folder) if child.is_folder)
            split = splits[0] if splits and "train" not in splits else "train"
            raise Error(
                f"The folder {_name(folder)} holds a saved Hugging Face DatasetDict. "
                f"Pass one of its splits, as in datasets.load_from_disk({_name(folder)!r})[{split!r}]."
            )
        if location.base == "state.json" and location.parent().child("dataset_info.json").kind():
            name = _name(location.parent())
            raise Error(
                f"The folder {name} holds a saved Hugging Face dataset. Pass datasets.load_from_disk({name!r})."
            )
        if location.base == "_delta_log":
            raise Error(
                f"The folder {_name(location.parent())} holds a Delta table, whose files may have deleted rows. "
                "Pass the list of its current files, or export it as Parquet."
            )


def _name(folder: Location) -> str:
    return folder.name.rstrip("/") or "."


def _refuse_without_data(name: str, files: Sequence[Location], folders: Sequence[Location]) -> None:
    if not files and not folders:
        raise Error(f"{name} holds no file with records. Check the path.")
    cures = []
    if other := next((file for file in files if not _is_boilerplate(file)), None):
        cures.append(f"To read files such as {other.base}, pass a glob such as {_glob_for(other)}.")
    if folders:
        folder = next((folder for folder in folders if not is_held_out(folder.base)), folders[0])
        cures.append(
            f"Name a subfolder such as {folder.name}, or pass a glob such as {_name(folder.parent())}/**/*.jsonl."
        )
    raise Error(" ".join([f"{name} holds no JSON, CSV, TSV, Parquet or CoNLL file of its own.", *cures]))


def _refuse_unread_files(name: str, chosen: Sequence[Location], files: Sequence[Location], *, reads_text: bool) -> None:
    """Refuse a file that is not among the `chosen` ones, but may hold records."""
    paths = {file.path for file in chosen}
    stems = {_stem(file) for file in chosen}
    for file in files:
        suffix = suffix_of(file.base)
        if file.path in paths or _is_boilerplate(file) or _NO_RECORDS.fullmatch(suffix):
            continue
        is_shard = suffix == "txt" and _stem(file) in stems
        if reads_text or is_shard or not _PROSE.fullmatch(suffix):
            raise Error(
                f"{name} also holds {file.name}, which may have records, but its ending names no format that plait "
                f"reads from a folder. Convert or rename it, or pass a list of the paths. To leave it out, pass a glob "
                f"such as {_glob_for(chosen[0])}."
            )


def _refuse_unread_folders(name: str, chosen: Sequence[Location], folders: Sequence[Location]) -> None:
    """Refuse a subfolder with more data files, unless it is named after a held-out split."""
    paths = {file.path for file in chosen}
    # A stray .json file is more often a program's settings than records.
    data_suffixes = {suffix_of(file.base) for file in chosen} | (FORMATS.keys() - {"json"})
    for folder in folders:
        if is_held_out(folder.base):
            continue
        unread = (location for location in all_below(folder) if not location.is_folder and location.path not in paths)
        if file := next((location for location in unread if suffix_of(location.base) in data_suffixes), None):
            kind = "partition" if is_partition(folder.base) else "subfolder"
            raise Error(
                f"{name} holds data files such as {chosen[0].name}, and more in a {kind}, such as {file.name}. "
                f"Say which to read with a glob: {_glob_for(chosen[0])} leaves the {kind} out, and "
                f"{_name(folder.parent())}/**/*{_endings(file)} goes into it."
            )


def _refuse_compressed_copies(name: str, chosen: Sequence[Location]) -> None:
    plain = {file.path: file for file in chosen}
    for file in chosen:
        if compression_of(file.base) and (copy := plain.get(file.path.rpartition(".")[0])):
            raise Error(
                f"{name} holds both {copy.name} and {file.name}, so the same records may come twice. "
                f"Pass a glob such as {_glob_for(copy)}, or a list of the paths if they differ."
            )


def _without_repeated_folders(files: Sequence[Location], root: Location) -> Iterator[Location]:
    """Leave out the files of a folder that was read already under another name, as through a link `latest`."""
    first_names: dict[object, str] = {}
    is_first: dict[str, bool] = {}
    for file in files:
        folder = file.path.rpartition("/")[0]
        if folder not in is_first:
            real = folder if file.system else os.path.realpath(folder)
            is_first[folder] = first_names.setdefault((real, partition_of(file.path, root.path)), folder) == folder
        if is_first[folder]:
            yield file


def _stem(file: Location) -> str:
    """Return what the names of one set's shards have in common: `part-07.txt` gives `part-`."""
    return re.sub(r"[0-9]+", "", file.base.partition(".")[0])


def _endings(file: Location) -> str:
    """Return the endings of the format and the compression, such as `.jsonl.gz`."""
    count = 2 if compression_of(file.base) else 1
    return "".join(f".{ending}" for ending in file.base.split(".")[1:][-count:])


def _glob_for(file: Location) -> str:
    return f"{file.parent().name}*{_endings(file)}"
