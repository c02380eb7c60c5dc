"""Every positive that a dataset knows for a query, so that a loss takes none of them for a negative."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, Ragged, owners, ranges


class KnownPositives:
    """Two columns that belong to a dataset and not to its store: pairs of a query's key and a positive's, sorted.

    They hold only the queries that several records have, since each worker makes them for itself.
    """

    def __init__(self, group: str) -> None:
        self._queries, self._positives = f"{group}.known.queries", f"{group}.known.positives"

    def index(self, queries: Array, positives_of: Callable[[Array], Ragged]) -> dict[str, Array]:
        """From each record's query. `positives_of` takes some places in `queries`."""
        ordered = np.sort(queries)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        # np.isin would sort both together, and leave each worker with several times the memory.
        shared = (repeated.searchsorted(queries) < repeated.searchsorted(queries, "right")).nonzero()[0]
        positives = positives_of(shared)
        pairs = _distinct_pairs(queries[shared].repeat(positives.lengths), positives.values)
        return dict(zip((self._queries, self._positives), pairs, strict=True))

    def lay_out(self, columns: Arrays, queries: Array, own: Ragged) -> dict[str, Array]:
        """`own` has each record's own positives."""
        starts = columns[self._queries].searchsorted(queries)
        sizes = columns[self._queries].searchsorted(queries, "right") - starts
        records, keys = _distinct_pairs(
            np.concatenate([owners(own.lengths), owners(sizes)]),
            np.concatenate([own.values, columns[self._positives].take(ranges(starts, sizes))]),
        )
        return {"key": keys.view(np.int64), "sizes": np.bincount(records, minlength=len(queries))}


def _distinct_pairs(firsts: Array, seconds: Array) -> tuple[Array, Array]:
    """Sorted, and each once."""
    order = np.lexsort((seconds, firsts))
    firsts, seconds = firsts[order], seconds[order]
    is_new = np.ones(len(order), np.bool_)
    is_new[1:] = (firsts[1:] != firsts[:-1]) | (seconds[1:] != seconds[:-1])
    return firsts[is_new], seconds[is_new]
