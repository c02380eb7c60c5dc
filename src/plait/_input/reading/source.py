"""What the user says about the input."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from plait._core.errors import SpecError, show
from plait._input.reading.tag_columns import is_sentence_id
from plait._input.reading.wanted import Wanted

PathLike: TypeAlias = str | os.PathLike[str]
Input: TypeAlias = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Source:
    """Records, and how to read them.

        Source("cola_dev.tsv", columns=["source", "label", "mark", "sentence"])
        Source("nq/*.jsonl.gz", rename={"query": "question", "pos": "ctxs.0.text"})
        Source("rated.jsonl", map=lambda record: record if record["label"] else None, drop=["label"])

    Args:
        path: A file, folder, glob or fsspec URL, or a list of those; a `datasets.Dataset`; or any iterable of dicts.
        columns: Names for the cells of a CSV or TSV file that has no header.
        encoding: The encoding of text files, if it is not UTF-8.
        quoting: Whether double quotes enclose cells (True) or are text (False). By default they enclose cells
            in a CSV file, and in a TSV file only if all of it parses strictly that way.
        map: Turns each record into None, a dict, or a list or generator of dicts. It runs once, in this process.
        rename: From each new name to the column, or the dotted path, that has its value. That column goes.
        drop: Columns to leave out. Like `rename`, it acts on what `map` returns.
    """

    path: Input
    _: KW_ONLY
    columns: Sequence[str] | None = None
    encoding: str | None = None
    quoting: bool | None = None
    map: Callable[[dict[str, Any]], Mapping[str, Any] | Iterable[Mapping[str, Any]] | None] | None = None
    rename: Mapping[str, str] | None = None
    drop: Sequence[str] | None = None

    def __post_init__(self) -> None:
        _check_input(self.path)
        if self.columns is not None and not _are_distinct_names(self.columns):
            raise SpecError(f"columns must be a list of distinct names, one a cell, not {show(self.columns)}.")
        if self.encoding is not None and not _is_text_encoding(self.encoding):
            raise SpecError(f"encoding cannot be {show(self.encoding)}. Name one such as 'cp1252' or 'utf-16'.")
        if not isinstance(self.quoting, bool | None):
            raise SpecError(
                f"quoting must be True (quotes enclose cells), False (quotes are text) or None, "
                f"not {show(self.quoting)}."
            )
        if self.map is not None and not callable(self.map):
            raise SpecError(f"map must be a function from a record to 0, 1 or many records, not {show(self.map)}.")
        if self.rename is not None and not _maps_names(self.rename):
            raise SpecError(
                f"rename must map new names to old ones, as in {{'query': 'question'}}, not {show(self.rename)}."
            )
        if self.drop not in (None, [], ()) and not _are_distinct_names(self.drop):
            raise SpecError(f"drop must be a list of distinct columns, as in ['label'], not {show(self.drop)}.")


SourceLike: TypeAlias = Source | Input | Sequence[Source | PathLike]


@dataclass(frozen=True)
class Request:
    """What the reader of each format is asked for."""

    source: Source
    by_spec: Wanted
    most_records: int  # in one slice

    @property
    def wanted(self) -> Wanted | None:
        """None under `map`, which may read any column."""
        return self.in_source if self.source.map is None else None

    @cached_property
    def in_source(self) -> Wanted:
        """What the spec wants, by the names that the columns have before `rename` and `drop`."""
        wanted, rename = self.by_spec, self.source.rename or {}
        return replace(
            wanted,
            names=wanted.names.union(self._renamed, self.source.drop or ()),
            as_text=frozenset(rename.get(name, name) for name in wanted.as_text),
            as_given=frozenset(rename.get(name, name) for name in wanted.as_given),
            words=rename.get(wanted.words, wanted.words),
            tags=rename.get(wanted.tags, wanted.tags),
        )

    def watches(self, column: str) -> bool:
        return not self.wants(column) and not self._drops(column) and self.by_spec.watches(column)

    def wants(self, column: str) -> bool:
        if self.wanted is None or column in self._renamed:
            return True
        joins_words = self.by_spec.layout == "conll" and is_sentence_id(column)
        return (column in self.by_spec or joins_words) and not self._drops(column)

    @cached_property
    def _renamed(self) -> frozenset[str]:
        paths = (self.source.rename or {}).values()
        return frozenset(column for path in paths for column in (path, path.partition(".")[0]))

    def _drops(self, column: str) -> bool:
        return column in (self.source.drop or ())


def _check_input(given: object) -> None:
    if isinstance(given, Mapping):
        raise SpecError(
            f"A source cannot be a {type(given).__name__} (its keys are {show(list(given))}). "
            "Pass one of its splits, or a list with one dict a record."
        )
    if isinstance(given, list | tuple) and any(isinstance(each, Source) for each in given[:1]):
        raise SpecError("A Source cannot hold other Sources. Give each its own options, and pass the list itself.")
    if type(given).__name__ == "DataFrame":
        raise SpecError("A source cannot be a DataFrame. Pass its rows as dicts, as in frame.to_dict('records').")
    if isinstance(given, bytes) or not isinstance(given, os.PathLike | Iterable):
        raise SpecError(f"A source must be a path, a list of paths or an iterable of dicts, not {show(given)}.")


def _are_distinct_names(names: object) -> bool:
    return (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) for name in names)
        and 0 < len(names) == len(set(names))
    )


def _maps_names(names: object) -> bool:
    return isinstance(names, Mapping) and all(isinstance(name, str) and name for pair in names.items() for name in pair)


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, TypeError):
        return False
    return True
