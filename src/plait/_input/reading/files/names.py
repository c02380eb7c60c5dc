"""What a file's path says of its format, its compression and its partition."""

from __future__ import annotations

import re
from typing import TypeAlias
from urllib.parse import unquote

FORMATS = {
    **dict.fromkeys(["json", "jsonl", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "delimited"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["conll", "conllu"], "conll"),
}
TOKEN_SUFFIXES = ("bin", "npy")

# fsspec's `infer_compression` depends on what is installed, and would read only the first file of a ZIP archive.
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstandard", "zstd": "zstandard"}

Partition: TypeAlias = tuple[tuple[str, str | None], ...]
"""The columns and values that Hive writes into folders' names, as in `train/lang=en/part-0.parquet`."""

_FOLDER = re.compile(r"(\w[\w .%-]*)=([^=]*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(name.rpartition(".")[2].lower())


def suffix_of(name: str) -> str:
    """Return the ending that names the format: `a/Train.JSONL.gz` gives `jsonl`."""
    _, *endings = name.rpartition("/")[2].lower().split(".")
    if endings and endings[-1] in _COMPRESSIONS:
        endings.pop()
    return endings[-1] if endings else ""


def is_partition(folder_name: str) -> bool:
    return bool(_FOLDER.fullmatch(folder_name))


def partition_of(path: str, root: str) -> Partition:
    """Return the columns in a path's folders, with their values as text: `lang=en/a.csv` gives (("lang", "en"),).

    Only folders below `root` count, so that moving the data changes nothing.
    """
    folders = path.removeprefix(root).split("/")[:-1]
    found = (match for match in map(_FOLDER.fullmatch, folders) if match)
    return tuple((unquote(match[1]), None if match[2] == _NULL else unquote(match[2])) for match in found)
