"""Every positive that a dataset knows for a query, so that a loss takes none of them for a negative."""

from __future__ import annotations

import numpy as np

from plait._core.columns import Columns
from plait._core.ragged import Array, Ragged, ranges


class KnownPositives:
    """Two columns that belong to a dataset and not to its store: pairs of a query's key and a positive's, sorted."""

    def __init__(self, group: str) -> None:
        self._queries, self._positives = f"{group}.known.queries", f"{group}.known.positives"

    def index(self, queries: Array, positives: Ragged) -> dict[str, Array]:
        """From each record's query and its positives."""
        queries = queries.repeat(positives.lengths)
        order = np.lexsort((positives.values, queries))
        queries, keys = queries[order], positives.values[order]
        is_new = np.ones(len(keys), np.bool_)
        is_new[1:] = (queries[1:] != queries[:-1]) | (keys[1:] != keys[:-1])
        return {self._queries: queries[is_new], self._positives: keys[is_new].view(np.int64)}

    def lay_out(self, columns: Columns, queries: Array) -> dict[str, Array]:
        starts = columns[self._queries].searchsorted(queries)
        sizes = columns[self._queries].searchsorted(queries, "right") - starts
        return {"key": columns[self._positives].take(ranges(starts, sizes)), "sizes": sizes}
