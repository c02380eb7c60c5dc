"""What `prepare` asks of a spec."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from plait._core.hashing import fingerprint
from plait._fields.rows import Record
from plait._fields.table import StoredTable, index_table
from plait._spec import saving
from plait._spec.encoders import Encoded, Encoder, TableRowEncoder, poolable
from plait._spec.spec import Spec

__all__ = ["Encoded", "RecordEncoder", "StoredTable", "TableEncoder", "index_table"]


class RecordEncoder(Encoder):
    def __init__(self, spec: Spec, tables: Mapping[str, StoredTable], *, fast: bool = False) -> None:
        super().__init__(spec._compiled, tables, fast=fast, digests=True)


class TableEncoder(TableRowEncoder):
    def __init__(self, spec: Spec, table: str, pooled: Collection[str], *, fast: bool = False) -> None:
        super().__init__(spec._compiled, table, pooled, fast)


def spec_fingerprint(spec: Spec) -> str:
    return fingerprint(saving.as_json(spec._state))


def source_columns(spec: Spec) -> Collection[str]:
    return spec._compiled.source_columns()


def table_columns(spec: Spec) -> Collection[str]:
    return spec._compiled.table_columns()


def check_tables(spec: Spec, names: Iterable[str]) -> None:
    spec._compiled.check_tables(names)


def pooled_streams(spec: Spec, table: str, sample: Sequence[Record]) -> tuple[str, ...]:
    return poolable(spec._compiled, table, sample)
