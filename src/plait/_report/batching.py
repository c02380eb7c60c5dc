"""What batches waste on padding, shared tokens and unneeded logits, and the advice that follows from that."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from plait._core.buckets import call_cost, cheapest_widths
from plait._core.padding import padded_width
from plait._core.ragged import Array, Ragged, ranges
from plait._core.trie import Sharing, TokenTrie
from plait._data.dataset import RecordSet
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings
from plait._encoding.spec.compiled import CompiledSpec
from plait._loading.planner import Footprints, Settings, batch_costs, plan_epoch, record_costs
from plait._report.contents import Batching, Work
from plait._report.scopes import Scope, batch_scopes, name_of, name_of_chunks
from plait._report.sharing import saving_by_distinct_tokens
from plait._report.views import batch_shape, streams_of
from plait._report.wording import Reword, percent

_LITTLE = 0.1  # of the tokens: a smaller saving is not worth a change
_WORTH_A_WORD = 0.01  # of the tokens
_MOST_BATCHES, _MOST_CELLS = 200, 20_000_000  # that are measured one by one
_WHEN_SHARED = (
    "It shares only while dropout is off: in evaluation, or in a model that has none, like most language models. "
    "Encoders usually train with dropout."
)


def typical_batches(data: RecordSet, rows: Array, batch_size: int) -> Ragged:
    """Return shuffled batches of `batch_size`, or full ones where a pack of fixed width might not hold so many."""
    streams = data.footprints(rows, epoch=0, seed=0)
    batches = plan_epoch(len(rows), {}, Settings(batch_size=batch_size), 0)
    if not (len(rows) and any(stream.packed and stream.width for stream in streams.values())):
        return batches
    budget = _like_budget(batch_costs(streams, batches), streams)
    return plan_epoch(len(rows), streams, Settings(max_tokens=budget, group_by_length=True), 0)


def compare_ways(
    data: RecordSet, rows: Array, batch_size: int, compactable: Collection[str], reword: Reword
) -> tuple[list[Batching], str]:
    """Return the padding that each way of batching leaves, by the loader's own planner, and which way to take.

    `compactable` names the streams whose padding `compact` and `ops.apply` can skip.
    """
    streams = data.footprints(rows, epoch=0, seed=0)
    tokens = _count_tokens(streams, np.arange(len(rows)))
    if not tokens:
        return [], ""

    def padding(settings: Settings, streams: Footprints = streams) -> float:
        return 1 - tokens / int(batch_costs(streams, plan_epoch(len(rows), streams, settings, 0)).sum())

    by_size, size_setting = Settings(batch_size=batch_size), f"batch_size={batch_size}"
    shuffled = plan_epoch(len(rows), streams, by_size, 0)
    budget = _like_budget(batch_costs(streams, shuffled), data.footprints(rows, epoch=None, seed=0))
    by_tokens, budget_setting = Settings(max_tokens=budget, group_by_length=True), f"max_tokens={budget}"
    packs = [stream for stream in streams.values() if stream.packed]

    ways = {}
    if not any(pack.width or pack.max_rows for pack in packs):  # or a fixed number of records might not fit a pack
        ways["shuffled"] = size_setting, padding(by_size)
        by_length = Settings(batch_size=batch_size, group_by_length=True)
        ways["grouped by length"] = f"{size_setting}, group_by_length=True", padding(by_length)
    ways["token budget"] = budget_setting, padding(by_tokens)
    if compactable and not packs:
        in_buckets = _padding_in_buckets(data, rows, streams, shuffled, compactable)
        ways["in buckets"] = f"{size_setting}, then ops.apply(fn, stream)", in_buckets
    if not packs and (packable := _packable(data.compiled)):
        packed = {node.path: replace(streams[node.path], packed=True, width=None) for node in packable.values()}
        layout = reword('layout="packed"')
        where = f"for {', '.join(packable)}" if data.compiled.custom_nodes else "in the spec"
        ways["packed"] = f"{budget_setting}, and {layout} {where}", padding(by_tokens, {**streams, **packed})

    shares = {way: share for way, (_, share) in ways.items()}
    best, advice = _choose(shares, contrastive=any(group.varies or group.table for group in data.compiled.groups))
    if saving := saving_by_distinct_tokens(data, rows, budget):
        ways["distinct tokens"] = f"{saving.setting}, with plait.compact", 0.0
        best, advice = "distinct tokens", saving.advice
    return [Batching(way, setting, share, way == best) for way, (setting, share) in ways.items()], advice


def _packable(compiled: CompiledSpec) -> Mapping[str, StreamNode]:
    """Return the streams that could be packed. A user's own field lays itself out, so it is never among them."""
    if compiled.inference:  # generation needs a row for each prompt
        return {}
    if compiled.is_for_encoder_decoder:  # its cross-attention would mix the records of a pack
        return {}
    return compiled.all_streams


def _choose(padding: dict[str, float], *, contrastive: bool) -> tuple[str, str]:
    """Return the best way, and why. It is never packing, which suits only some models and can be slower."""
    if "shuffled" not in padding:
        return "token budget", "Use max_tokens, which fills each packed row as far as it goes."
    if padding["shuffled"] <= _LITTLE:
        return "shuffled", "Use a plain batch_size: there is little padding to save."
    best = "token budget"
    if "in buckets" in padding and (contrastive or padding[best] > max(padding["in buckets"], _LITTLE)):
        best = "in buckets"
    if padding[best] >= padding["shuffled"]:
        other = "running in buckets" if best == "in buckets" else "a token budget"
        return "shuffled", f"Use a plain batch_size: {other} would save no more padding."
    saved = (
        f"computes {percent(1 - (1 - padding['shuffled']) / (1 - padding[best]))} fewer tokens than shuffled batches"
    )
    if best == "token budget":
        return best, f"Use max_tokens: it {saved}, and bounds the memory of a step."
    kept = "the batches and their in-batch negatives" if contrastive else "the batches"
    return best, f"Keep {kept}: a model that runs in buckets {saved}."


def _like_budget(costs: Array, worst: Footprints) -> int:
    """Return the power of two nearest to the batches' mean cost, raised until any one record fits in any epoch."""
    largest_record = int(record_costs(worst).max())
    return 2 ** max(round(math.log2(max(costs.mean(), 1))), math.ceil(math.log2(largest_record)))


def _padding_in_buckets(
    data: RecordSet, rows: Array, streams: Footprints, batches: Ragged, compactable: Collection[str]
) -> float:
    """Return the share of padding that is left if each batch runs in a few buckets of rows of similar length."""
    batches = batches.between(0, min(len(batches), _MOST_BATCHES))
    cells = 0
    for batch in batches:
        for scope in batch_scopes(data, rows[batch]):
            by_name = {stream.name: stream.lengths for stream in streams_of(scope)} | scope.custom_lengths()
            for name, lengths in by_name.items():
                if name in compactable:
                    widths = np.array(cheapest_widths(lengths, call_cost("cpu")), np.int64)
                    cells += int(widths[widths.searchsorted(lengths)].sum())
                else:
                    cells += len(lengths) * padded_width(lengths, None)
    return 1 - _count_tokens(streams, batches.flat) / cells if cells else 0.0


def _count_tokens(streams: Footprints, rows: Array) -> int:
    return sum(int(stream.tokens[rows].sum(dtype=np.int64)) for stream in streams.values())


def measure_work(data: RecordSet, rows: Array, batches: Ragged) -> list[Work]:
    """Count each stream's cells, tokens, distinct tokens and labels in the first batches."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for batch in batches.between(0, min(len(batches), _MOST_BATCHES)):
        for scope in batch_scopes(data, rows[batch]):
            for name, counts in _work_in(scope):
                totals[name].update(counts)
        if sum(counts["cells"] for counts in totals.values()) > _MOST_CELLS:
            break
    return [
        Work(name, counts["cells"], counts["tokens"], counts["distinct"], counts.get("labelled"))
        for name, counts in totals.items()
        if counts["tokens"]
    ]


def _work_in(scope: Scope) -> Iterator[tuple[str, dict[str, int]]]:
    for node in scope.streams:
        arrays, stored = scope.as_drawn(node)
        starts, lengths = node.starts_and_lengths(arrays, stored)
        counts = _work_of_rows(node.sequences(arrays, stored).ids, starts, lengths, node.layout, node.sharing)
        if is_label := node.label_finder(arrays):
            counts["labelled"] = int(is_label(ranges(starts + node.shift, lengths)).sum())
        yield name_of(node), counts
        if context := node.context:
            _, starts, lengths, _ = context.split(arrays, stored)
            chunk_ids = arrays[context.names.ids]
            yield name_of_chunks(node), _work_of_rows(chunk_ids, starts, lengths, context.layout, "rows")
    for name, lengths in scope.custom_lengths().items():
        tokens = int(lengths.sum())  # only the field's code knows its ids, so none count as shared
        yield name, {"cells": len(lengths) * padded_width(lengths, None), "tokens": tokens, "distinct": tokens}


def _work_of_rows(
    ids: Array, starts: Array, lengths: Array, layout: LayoutSettings, sharing: Sharing
) -> dict[str, int]:
    trie = TokenTrie.of(Ragged.from_lengths(ids.take(ranges(starts, lengths)), lengths), sharing)
    return {"cells": math.prod(batch_shape(lengths, layout)), "tokens": int(lengths.sum()), "distinct": len(trie)}


def advise_on_work(work: Sequence[Work], compactable: Collection[str], *, packed: bool) -> list[str]:
    """Advise `compact` and `label_log_probs` where they pay. Skipping padding always works, and sharing may not."""
    cells = max(sum(each.cells for each in work), 1)
    padding = sum(each.cells - each.tokens for each in work if each.name in compactable) / cells
    shared = sum(each.tokens - each.distinct for each in work) / cells

    advice = []
    if padding > _LITTLE:
        advice.append(f"Use plait.compact(model): it skips padding, which saves {percent(padding)} of these tokens.")
    elif packed:
        advice.append(
            "Use plait.compact(model): it keeps packed records apart, and computes no attention between them."
        )
    if advice and shared >= _WORTH_A_WORD:
        advice.append(f"Computing shared tokens once saves another {percent(shared)}. {_WHEN_SHARED}")
    elif not advice and padding + shared > _LITTLE:
        advice.append(
            f"Without dropout, use plait.compact(model): computing shared tokens once saves {percent(shared)} of "
            f"these tokens, and skipping padding {percent(padding)}. {_WHEN_SHARED}"
        )
    for each in work:
        if each.labelled and each.labelled < (1 - _LITTLE) * each.cells:
            share = percent(each.labelled, each.cells)
            advice.append(f"Use ops.label_log_probs for {each.name}: it computes {share} of the logits.")
    return advice
