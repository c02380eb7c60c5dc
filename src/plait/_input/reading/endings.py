"""What the end of a file's name says of its format and its compression."""

from __future__ import annotations

FORMATS = {
    **dict.fromkeys(["json", "jsonl", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "delimited"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["conll", "conllu"], "conll"),
}

_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstandard", "zstd": "zstandard"}


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(name.rpartition(".")[2].lower())


def suffix_of(name: str) -> str:
    """`a/Train.JSONL.gz` gives `jsonl`."""
    _, *endings = name.rpartition("/")[2].lower().split(".")
    if endings and endings[-1] in _COMPRESSIONS:
        endings.pop()
    return endings[-1] if endings else ""
