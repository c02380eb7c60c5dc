"""How much padding each way of batching leaves, by the loader's own planner, and which way to take."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from plait._core.buckets import call_cost, cheapest_widths
from plait._core.ragged import Array, Ragged
from plait._data.dataset import RecordSet
from plait._loading.planner import Footprints, Settings, batch_costs, plan_epoch, record_costs
from plait._report.model import Batching
from plait._report.scopes import drawn
from plait._report.views import streams_of
from plait._report.wording import percent

_LITTLE = 0.1  # padding that is not worth a change
_APPLIED_BATCHES = 200


def compare_ways(data: RecordSet, rows: Array, batch_size: int) -> tuple[list[Batching], str]:
    """The ways, and a sentence or two of advice."""
    streams = data.footprints(rows, epoch=0, seed=0)
    tokens = _tokens(streams, np.arange(len(rows)))
    if not tokens:
        return [], ""

    def padding(batches: Ragged, streams: Footprints = streams) -> float:
        return 1 - tokens / int(batch_costs(streams, batches).sum())

    def plan(settings: Settings, streams: Footprints = streams) -> Ragged:
        return plan_epoch(len(rows), streams, settings, 0)

    shuffled, sized = plan(Settings(batch_size=batch_size)), f"batch_size={batch_size}"
    budget = _budget(data.footprints(rows, epoch=None, seed=0), batch_costs(streams, shuffled))
    by_tokens, budgeted = Settings(max_tokens=budget, group_by_length=True), f"max_tokens={budget}"
    ways = {}
    if not any(stream.packed and (stream.width or stream.max_rows) for stream in streams.values()):
        grouped = plan(Settings(batch_size=batch_size, group_by_length=True))
        ways["shuffled"] = sized, padding(shuffled)
        ways["grouped by length"] = f"{sized}, group_by_length=True", padding(grouped)
    ways["token budget"] = budgeted, padding(plan(by_tokens))
    if not any(stream.packed for stream in streams.values()):
        ways["in parts"] = f"{sized}, then plait.compact or ops.apply", _applied(data, rows, streams, shuffled)
        if not data.compiled.inference:  # generation needs a row for each prompt
            packed = {
                path: replace(stream, packed=not path.endswith("/chunks"), width=None)
                for path, stream in streams.items()
            }
            ways["packed"] = f'{budgeted}, and layout="packed" in the spec', padding(plan(by_tokens, packed), packed)

    shares = {way: share for way, (_, share) in ways.items()}
    best, advice = _choose(shares, contrastive=any(group.varies or group.table for group in data.compiled.groups))
    return [Batching(way, setting, share, way == best) for way, (setting, share) in ways.items()], advice


def _choose(shares: dict[str, float], *, contrastive: bool) -> tuple[str, str]:
    """Packing is never the advice: it suits only some models, and without flash attention it can be slower."""
    if "shuffled" not in shares:
        return "token budget", "Use max_tokens, which fills each packed row as far as it goes."
    if shares["shuffled"] <= _LITTLE:
        return "shuffled", "Use a plain batch_size: there is little padding to save."
    by_tokens, in_parts = shares["token budget"], shares.get("in parts", 1)
    best = (
        "in parts" if "in parts" in shares and (contrastive or by_tokens > max(in_parts, _LITTLE)) else "token budget"
    )
    if shares[best] >= shares["shuffled"]:
        return "shuffled", "Use a plain batch_size: running in parts would save no more padding."
    saved = f"computes {percent(1 - (1 - shares['shuffled']) / (1 - shares[best]))} fewer tokens than shuffled batches"
    if best == "token budget":
        return best, f"Use max_tokens: it {saved}, and bounds the memory of a step."
    return best, f"Keep the batches{' and their in-batch negatives' * contrastive}: a model that runs in parts {saved}."


def _budget(worst: Footprints, costs: Array) -> int:
    """The power of two nearest to what a shuffled batch takes, raised until any one record fits."""
    alone = int(record_costs(worst).max())
    return 2 ** max(round(math.log2(max(costs.mean(), 1))), math.ceil(math.log2(alone)))


def _applied(data: RecordSet, rows: Array, streams: Footprints, batches: Ragged) -> float:
    batches, cells = batches.between(0, min(len(batches), _APPLIED_BATCHES)), 0
    for batch in range(len(batches)):
        for scope in drawn(data, rows[batches[batch]]):
            for stream in streams_of(scope):
                widths = np.array(cheapest_widths(stream.lengths, call_cost("cpu")), np.int64)
                cells += int(widths[widths.searchsorted(stream.lengths)].sum())
    return 1 - _tokens(streams, batches.flat) / cells if cells else 0.0


def _tokens(streams: Footprints, rows: Array) -> int:
    return sum(int(stream.tokens[rows].sum(dtype=np.int64)) for stream in streams.values())
