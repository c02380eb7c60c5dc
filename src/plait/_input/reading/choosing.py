"""Which files of a folder or a glob are read. None that may hold records is left out without the user's word."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from plait._core.errors import Error
from plait._input.reading.endings import FORMATS, compression_of, suffix_of
from plait._input.reading.folders import Place, all_below, in_natural_order, visible_children
from plait._input.reading.partitions import is_partition, partition_of
from plait._input.reading.splits import is_held_out, refuse_mixed_splits

_PROSE = re.compile("txt|md|rst|html?|tex")
_NO_RECORDS = re.compile(
    r"md5|sha\d*|\w*sum|crc|sig|asc|idx|index|lock|dvc|meta|metadata|bak|orig|old|.*~"  # about another file
    r"|py|pyc|ipynb|sh|r|js|ya?ml|toml|cfg|ini|log|pdf|bib|cff|docx?"  # code, settings and papers
    r"|png|jpe?g|gif|webp|svg|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|mov|webm"  # media
    r"|np[yz]|bin|pt|safetensors|model|faiss"  # arrays and models
)
_PAPERWORK = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation|changelog|authors|contributing|requirements|makefile|\w*sums)\b"
    r"|_(success|started_|committed_|metadata|common_metadata)|thumbs\.db",
    re.IGNORECASE,
)


def chosen_files(name: str, root: Place, matches: Iterable[Place], *, is_glob: bool, reads_text: bool) -> list[Place]:
    """The data files among a folder's children or a glob's `matches`, which lie below `root`, in natural order.

    If the spec `reads_text`, a plain text file may hold records.
    """
    matches = list(matches)
    _refuse_other_layouts(matches)
    files, unopened = _files_and_folders(matches)
    chosen = [file for file in files if _is_data(file)] or (_without_paperwork(files) if is_glob else [])
    if not chosen:
        _refuse_without_data(name, files, unopened)
    refuse_mixed_splits(name, [file.name.removeprefix(root.name).lstrip("/") for file in chosen])
    _refuse_unread_files(name, chosen, files, reads_text=reads_text)
    _refuse_unread_folders(name, chosen, unopened)
    _refuse_compressed_copies(name, chosen)
    return list(_once_each(chosen, root))


def _is_data(place: Place) -> bool:
    return suffix_of(place.base) in FORMATS


def _is_paperwork(file: Place) -> bool:
    suffix = suffix_of(file.base)
    return bool(_PAPERWORK.match(file.base) and (suffix in ("", "db") or _PROSE.fullmatch(suffix)))


def _without_paperwork(files: list[Place]) -> list[Place]:
    """A README.md is no document among .txt files, but it is one among other .md files."""
    suffixes = {suffix_of(file.base) for file in files if not _is_paperwork(file)} - {""}
    return [file for file in files if not _is_paperwork(file) or suffix_of(file.base) in suffixes] or files


def _files_and_folders(matches: Sequence[Place]) -> tuple[list[Place], list[Place]]:
    """Spark writes a table as a folder such as `a.parquet`, or as partitions. Other folders stay unopened."""
    files = {place.path: place for place in matches if not place.is_folder}
    has_own_data, unopened = any(map(_is_data, files.values())), []
    for folder in (place for place in matches if place.is_folder):
        if _is_data(folder) or (is_partition(folder.base) and not has_own_data):
            below = list(all_below(folder))
            _refuse_other_layouts(below)
            files |= {place.path: place for place in below if not place.is_folder}
        else:
            unopened.append(folder)
    return in_natural_order(files.values()), in_natural_order(unopened)


def _refuse_other_layouts(places: Sequence[Place]) -> None:
    """What `save_to_disk` writes as JSON only describes the data, and a Delta table keeps the files that it deleted."""
    for place in places:
        if place.base == "dataset_dict.json":
            folder = place.parent()
            splits = sorted(child.base for child in visible_children(folder) if child.is_folder)
            split = splits[0] if splits and "train" not in splits else "train"
            raise Error(
                f"The folder {_name(folder)} holds a saved Hugging Face DatasetDict. "
                f"Pass one of its splits, as in datasets.load_from_disk({_name(folder)!r})[{split!r}]."
            )
        if place.base == "state.json" and place.parent().child("dataset_info.json").kind():
            name = _name(place.parent())
            raise Error(
                f"The folder {name} holds a saved Hugging Face dataset. Pass datasets.load_from_disk({name!r})."
            )
        if place.base == "_delta_log":
            raise Error(
                f"The folder {_name(place.parent())} holds a Delta table, whose files may have deleted rows. "
                "Pass the list of its current files, or export it as Parquet."
            )


def _name(folder: Place) -> str:
    return folder.name.rstrip("/") or "."


def _refuse_without_data(name: str, files: Sequence[Place], folders: Sequence[Place]) -> None:
    if not files and not folders:
        raise Error(f"{name} holds no file with records. Check the path.")
    cures = []
    if other := next((file for file in files if not _is_paperwork(file)), None):
        cures.append(f"To read files such as {other.base}, pass a glob such as {_glob_for(other)}.")
    if folders:
        folder = next((folder for folder in folders if not is_held_out(folder.base)), folders[0])
        cures.append(
            f"Name a subfolder such as {folder.name}, or pass a glob such as {_name(folder.parent())}/**/*.jsonl."
        )
    raise Error(" ".join([f"{name} holds no JSON, CSV, TSV, Parquet or CoNLL file of its own.", *cures]))


def _refuse_unread_files(name: str, chosen: Sequence[Place], files: Sequence[Place], *, reads_text: bool) -> None:
    paths, stems = {file.path for file in chosen}, {_stem(file) for file in chosen}
    for file in files:
        suffix = suffix_of(file.base)
        if file.path in paths or _is_paperwork(file) or _NO_RECORDS.fullmatch(suffix):
            continue
        is_shard = suffix == "txt" and _stem(file) in stems
        if reads_text or is_shard or not _PROSE.fullmatch(suffix):
            raise Error(
                f"{name} also holds {file.name}, which may have records, but its ending names no format that plait "
                f"reads from a folder. Convert or rename it, or pass a list of the paths. To leave it out, pass a glob "
                f"such as {_glob_for(chosen[0])}."
            )


def _refuse_unread_folders(name: str, chosen: Sequence[Place], folders: Sequence[Place]) -> None:
    """A subfolder with the name of a held-out split is another set."""
    paths, suffixes = {file.path for file in chosen}, {suffix_of(file.base) for file in chosen}
    for folder in folders:
        if is_held_out(folder.base):
            continue
        # A stray .json file is more often a program's settings than records.
        alike = suffixes | (FORMATS.keys() - {"json"})
        unread = (place for place in all_below(folder) if not place.is_folder and place.path not in paths)
        if file := next((place for place in unread if suffix_of(place.base) in alike), None):
            kind = "partition" if is_partition(folder.base) else "subfolder"
            raise Error(
                f"{name} holds data files such as {chosen[0].name}, and more in a {kind}, such as {file.name}. "
                f"Say which to read with a glob: {_glob_for(chosen[0])} leaves the {kind} out, and "
                f"{_name(folder.parent())}/**/*{_endings(file)} goes into it."
            )


def _refuse_compressed_copies(name: str, chosen: Sequence[Place]) -> None:
    plain = {file.path: file for file in chosen}
    for file in chosen:
        if compression_of(file.base) and (copy := plain.get(file.path.rpartition(".")[0])):
            raise Error(
                f"{name} holds both {copy.name} and {file.name}, so the same records may come twice. "
                f"Pass a glob such as {_glob_for(copy)}, or a list of the paths if they differ."
            )


def _once_each(files: Sequence[Place], root: Place) -> Iterator[Place]:
    """A link such as `latest` may lead to a folder that was read already."""
    first_names: dict[object, str] = {}
    is_first: dict[str, bool] = {}
    for file in files:
        folder = file.path.rpartition("/")[0]
        if folder not in is_first:
            real = folder if file.system else os.path.realpath(folder)
            is_first[folder] = first_names.setdefault((real, partition_of(file.path, root.path)), folder) == folder
        if is_first[folder]:
            yield file


def _stem(file: Place) -> str:
    """What the shards of one set have in common."""
    return re.sub(r"[0-9]+", "", file.base.partition(".")[0])


def _endings(file: Place) -> str:
    count = 2 if compression_of(file.base) else 1
    return "".join(f".{ending}" for ending in file.base.split(".")[1:][-count:])


def _glob_for(file: Place) -> str:
    return f"{file.parent().name}*{_endings(file)}"
