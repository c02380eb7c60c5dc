"""What the engine knows of an adapter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from plait._input.reading.source import FileLayout
from plait._input.records import Adapted, Record
from plait._input.unread import Needed


class BuiltIn(NamedTuple):
    """An adapter's function, and what it may read.

    Attributes:
        columns: All that it may read. A name that ends in "_1" stands for every number.
        common_names: Those of them that files often use for something else, and that may well stay unread.
        needed: For an adapter that chooses among a record's columns: those that it must not pass over.
        hints: For a column that is known and left unread, how to use it.
        layout: Files that it reads besides tables and JSON.
        named_columns: From its options to more columns that it may read.
        split_by: A text among its own columns. Records that are equal in it stay on one side of a split.
    """

    record: Callable[..., Adapted]
    columns: tuple[str, ...]
    common_names: tuple[str, ...] = ()
    needed: Needed | None = None
    hints: Mapping[str, str] = {}
    table_row: Callable[[Any], Record] = dict
    differs_in_inference: bool = False
    layout: FileLayout | None = None
    named_columns: Callable[..., tuple[str, ...]] | None = None
    split_by: str | None = None
