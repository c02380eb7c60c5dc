"""Saved states are places in these plans, so planner 1 must make them for ever. The hashes are the first release's.

Only plans of this size reach the planner's pools, lanes and waves. They are made from lengths alone, with no store.
"""

import json
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import xxhash
from pinned import FIXTURES

from plait._core.footprint import Footprint
from plait._core.ragged import Ragged
from plait._core.randomness import draw_below, hash_with
from plait._loading.planner import Settings, deal, plan_epoch, shared_keys

COUNT = 300_000
SIZES = {"records": {"batch_size": 48}, "tokens": {"max_tokens": 8192}}
OPTIONS = {
    "shuffled": {},
    "in order": {"shuffle": False},
    "grouped": {"group_by_length": True},
    "grouped in order": {"group_by_length": True, "shuffle": False},
    "grouped, dropping, largest first": {"group_by_length": True, "drop_last": True, "largest_first": True},
    "distinct": {},
    "grouped and distinct": {"group_by_length": True},
}
OTHER_STREAMS = ["one", "rounded and fixed", "packed", "two packed", "packed and padded", "capped"]
MODES = [
    *product(["two"], SIZES, OPTIONS),
    *product(OTHER_STREAMS, ["tokens"], ["shuffled", "grouped"]),
    ("one", "records", "grouped"),
    ("packed", "tokens", "grouped and distinct"),
]


def numbers(key, most):
    return (1 + draw_below(hash_with(np.arange(COUNT), key), most)).astype(np.int32)


@cache
def streams():
    lengths, members, longest = numbers(1, numbers(2, 900)), numbers(3, 4), numbers(4, 200)
    text = Footprint(np.ones(COUNT, np.int32), lengths, lengths)
    group = Footprint(members, longest, longest + (members - 1) * numbers(5, longest))
    packed = replace(text, packed=True)
    return {
        "one": {"a": text},
        "two": {"a": text, "g/a": group},
        "rounded and fixed": {"a": replace(text, multiple=8), "g/a": replace(group, width=200)},
        "packed": {"a": packed},
        "two packed": {"a": packed, "g/a": replace(group, packed=True)},
        "packed and padded": {"a": packed, "g/a": group},
        "capped": {"a": replace(packed, width=4096, max_rows=24)},
    }


def plan_hash(kind, size, option):
    settings = Settings(seed=7, **SIZES[size], **OPTIONS[option])
    shared = shared_keys(Ragged(numbers(6, COUNT // 2), np.arange(COUNT + 1))) if "distinct" in option else None
    plan, digest = plan_epoch(COUNT, streams()[kind], settings, 2, shared), xxhash.xxh3_64()
    share = deal(plan, COUNT // 3, 4, 7, drop_last=settings.drop_last)
    for values in (plan.values, plan.offsets, share.batches.values, share.batches.offsets, share.delivered):
        digest.update(np.ascontiguousarray(values, "<i8").data)
    return digest.hexdigest()


@pytest.mark.parametrize("mode", MODES, ids="; ".join)
def test_a_large_plan_is_the_one_that_saved_states_count_on(mode):
    assert plan_hash(*mode) == json.loads((FIXTURES / "plans.json").read_text())["; ".join(mode)]
