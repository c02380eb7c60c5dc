"""A slice's own copy of the table rows that its members point at, so that it refers to nothing outside itself."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from plait._core.arrays import Arrays, joined_blocks
from plait._data.dataset.subsets import table_rows_of
from plait._encoding.fields.groups.table import StoredTable
from plait._encoding.spec.compiled import CompiledSpec


def with_table_rows(compiled: CompiledSpec, arrays: Arrays, tables: Mapping[str, StoredTable]) -> Arrays:
    """Put the rows in use in front of the slice's own, as a store does with the whole table."""
    arrays = dict(arrays)
    for group in compiled.groups:
        if not (table := tables.get(group.table or "")):
            continue
        used = {}
        for path in [f"{group.path}.id", *(node.path for node in group.nodes if node.path in table.streams)]:
            refs = arrays[f"{path}.ref"] = arrays[f"{path}.ref"].copy()
            used[path], among_used = np.unique(~refs[refs < 0].astype(np.int64), return_inverse=True)
            refs[refs < 0] = ~among_used
        rows = table_rows_of(group, table.arrays, used)
        for name in {*rows, *(f"{path}.ref" for path in used)}:
            arrays[name] = np.concatenate(list(joined_blocks(name, [rows, arrays])))
    return arrays
