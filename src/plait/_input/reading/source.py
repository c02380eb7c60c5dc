"""What is asked of the readers: by the user (`Source`), by the spec (`Wanted`), and by both (`ReadRequest`)."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from plait._core.errors import SpecError, show
from plait._input.reading.slices import CHUNK_BYTES
from plait._input.token_documents import Vocabulary

FileLayout = Literal["lines", "conll", "squad"]

PathLike: TypeAlias = str | os.PathLike[str]
Input: TypeAlias = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]

_NUMBERED = re.compile(r"(.*?)[ _]?\d+")
_SENTENCE_ID = re.compile(r"(sent|sentence|doc|document)[ _-]?(id|idx|index|no|nr|num|number|#)?", re.IGNORECASE)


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
        rename: From each new name to the column, or the dotted path, that has its value. The old column is removed.
        drop: Columns to leave out. Like `rename`, it acts on what `map` returns.
        may_read: Folders and starts of URLs, such as "https://example.org/photos", in which records may name images.
            By default a record in a file may name only files in the source's folder, and no record may name a URL.
    """

    path: Input
    _: KW_ONLY
    columns: Sequence[str] | None = None
    encoding: str | None = None
    quoting: bool | None = None
    map: Callable[[dict[str, Any]], Mapping[str, Any] | Iterable[Mapping[str, Any]] | None] | None = None
    rename: Mapping[str, str] | None = None
    drop: Sequence[str] | None = None
    may_read: Sequence[PathLike] | None = None

    def __post_init__(self) -> None:
        _check_input(self.path)
        if self.columns is not None and not _are_unique_names(self.columns):
            raise SpecError(f"columns must be a list of unique names, one for each cell, not {show(self.columns)}.")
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
        if self.drop not in (None, [], ()) and not _are_unique_names(self.drop):
            raise SpecError(f"drop must be a list of unique columns, as in ['label'], not {show(self.drop)}.")
        if self.may_read is not None and not _are_places(self.may_read):
            raise SpecError(
                "may_read must be a list of folders and of http or https URLs, as in ['/data/coco', 'https://a.org'], "
                f"not {show(self.may_read)}."
            )


SourceLike: TypeAlias = Source | Input | Sequence[Source | PathLike]


@dataclass(frozen=True)
class Wanted:
    """The top-level columns that a spec may read. Readers may give None for the values of all other columns.

    Attributes:
        names: The columns. "negative_1" stands for every numbered negative, and likewise for other names.
        watches: Tells whether an unread column looks as if it matters. Readers then say whether it has a value.
        as_text: The columns that a template reads. They stay text even where Arrow says that they hold JSON.
        as_given: The columns that are only kept for the user. They stay as Arrow gives them.
        has_chats: Whether the spec renders chats, in which the nulls that Arrow adds to objects would show.
        layout: A file layout that only some recipes read, and that a file's name and start do not give away.
        words, tags: For the layout "conll", the column with the words and the column with their tags.
        vocabulary: The tokenizer's, if the spec takes files of token ids.
        has_images: Whether the spec reads images, which records may hold as objects or name as files.
        as_arrays: The columns in which readers may give NumPy arrays for lists of numbers.
        constants: The spec's own texts that may name an image's file, as a record's do.
    """

    names: frozenset[str]
    watches: Callable[[str], bool]
    as_text: frozenset[str]
    as_given: frozenset[str]
    has_chats: bool
    layout: FileLayout | None = None
    words: str = ""
    tags: str = ""
    vocabulary: Vocabulary | None = None
    has_images: bool = False
    as_arrays: frozenset[str] = frozenset()
    constants: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        if name in self.names:
            return True
        numbered = _NUMBERED.fullmatch(str(name))
        if numbered is None:
            return False
        return not self.names.isdisjoint([f"{numbered[1].lower()}_1", f"{str(name).rstrip('0123456789')}1"])


@dataclass(frozen=True)
class ReadRequest:
    """What the reader of each format is asked for.

    Attributes:
        by_spec: The wanted columns under the spec's names, which they have after `rename`.
        most_records: The most records in one slice.
        most_bytes: The most bytes in one piece, unless it is a single record.
    """

    source: Source
    by_spec: Wanted
    most_records: int
    most_bytes: int = CHUNK_BYTES

    @property
    def wanted(self) -> Wanted | None:
        """The columns to read. None with `map`, which may read any column."""
        return self.in_source if self.source.map is None else None

    @cached_property
    def in_source(self) -> Wanted:
        """The wanted columns under the source's names, which they have before `rename` and `drop`."""
        wanted, rename = self.by_spec, self.source.rename or {}
        return replace(
            wanted,
            names=wanted.names.union(self._renamed, self.source.drop or ()),
            as_text=frozenset(rename.get(name, name) for name in wanted.as_text),
            as_given=frozenset(rename.get(name, name) for name in wanted.as_given),
            as_arrays=frozenset(rename.get(name, name) for name in wanted.as_arrays),
            words=rename.get(wanted.words, wanted.words),
            tags=rename.get(wanted.tags, wanted.tags),
        )

    def watches(self, column: str) -> bool:
        """Tell whether an unread column matters enough that the reader must say if it has a value."""
        return not self.wants(column) and not self._drops(column) and self.by_spec.watches(column)

    def wants(self, column: str) -> bool:
        """Tell whether the source's column of this name must be read."""
        if self.wanted is None or column in self._renamed:
            return True
        joins_words = self.by_spec.layout == "conll" and is_sentence_id(column)
        return (column in self.by_spec or joins_words) and not self._drops(column)

    @cached_property
    def _renamed(self) -> frozenset[str]:
        """The source's columns and paths that `rename` reads."""
        paths = (self.source.rename or {}).values()
        return frozenset(column for path in paths for column in (path, path.partition(".")[0]))

    def _drops(self, column: str) -> bool:
        return column in (self.source.drop or ())


def is_sentence_id(column: object) -> bool:
    """Tell whether a column of this name says which sentence a word belongs to, as `sent_id` and `Sentence #` do."""
    return bool(_SENTENCE_ID.fullmatch(str(column)))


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


def _are_unique_names(names: object) -> bool:
    return (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) for name in names)
        and 0 < len(names) == len(set(names))
    )


def _are_places(places: object) -> bool:
    if not isinstance(places, list | tuple) or not all(isinstance(each, str | os.PathLike) and each for each in places):
        return False
    return all(str(each).startswith(("http://", "https://")) for each in places if "://" in str(each))


def _maps_names(names: object) -> bool:
    return isinstance(names, Mapping) and all(isinstance(name, str) and name for pair in names.items() for name in pair)


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, TypeError):
        return False
    return True
