"""How many of a batch's tokens a model must compute, and how many need logits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from plait._core.arrays import Arrays
from plait._core.padding import padded_width
from plait._core.ragged import Array, Ragged, ranges
from plait._core.trie import Sharing, TokenTrie
from plait._data.dataset import RecordSet
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings
from plait._report.model import Work
from plait._report.scopes import beside, drawn, name_of
from plait._report.wording import percent

_MOST_BATCHES, _MOST_CELLS = 200, 20_000_000
_LITTLE = 0.1  # of the tokens, which is not worth a change


def measure_work(data: RecordSet, rows: Array, batches: Ragged) -> list[Work]:
    """Each stream's figures, summed over the first batches."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for batch in range(min(len(batches), _MOST_BATCHES)):
        for scope in drawn(data, rows[batches[batch]]):
            for node in scope.streams:
                for name, counts in _counts(node, data.arrays, scope.stored_rows(node)):
                    totals[name].update(counts)
        if sum(counts["cells"] for counts in totals.values()) > _MOST_CELLS:
            break
    return [
        Work(name, counts["cells"], counts["tokens"], counts["distinct"], counts.get("labelled"))
        for name, counts in totals.items()
        if counts["tokens"]
    ]


def advise(work: Sequence[Work], *, packed: bool) -> list[str]:
    advice = []
    cells, distinct = sum(each.cells for each in work), sum(each.distinct for each in work)
    if distinct < (1 - _LITTLE) * cells:
        advice.append(f"Use plait.compact(model): it computes {percent(distinct, cells)} of these tokens.")
    elif packed:
        advice.append(
            "Use plait.compact(model): it keeps packed records apart, and computes no attention between them."
        )
    for each in work:
        if each.labelled and each.labelled < (1 - _LITTLE) * each.cells:
            share = percent(each.labelled, each.cells)
            advice.append(f"Use ops.label_log_probs for {each.name}: it computes {share} of the logits.")
    return advice


def _counts(node: StreamNode, arrays: Arrays, stored: Array) -> Iterator[tuple[str, dict[str, int]]]:
    starts, lengths = node.spans(arrays, stored)
    counts = _of_rows(arrays[node.names.ids], starts, lengths, node.layout, node.sharing)
    if is_label := node.label_finder(arrays):
        counts["labelled"] = int(is_label(ranges(starts + node.shift, lengths)).sum())
    yield name_of(node), counts
    if context := node.context:
        _, starts, lengths, _ = context.split(arrays, stored)
        ids = arrays[context.names.ids]
        yield beside(node, "chunks.text"), _of_rows(ids, starts, lengths, context.layout, "rows")


def _of_rows(ids: Array, starts: Array, lengths: Array, layout: LayoutSettings, sharing: Sharing) -> dict[str, int]:
    rows = lengths.sum(keepdims=True) if layout.packed else lengths
    trie = TokenTrie.of(Ragged.from_lengths(ids.take(ranges(starts, lengths)), lengths), sharing)
    cells = len(rows) * (layout.width or padded_width(rows, layout.multiple))
    return {"cells": cells, "tokens": int(lengths.sum()), "distinct": len(trie)}
