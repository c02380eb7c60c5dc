"""A saved state on a mix is a place in these plans, so they stay as they are."""

import json
from itertools import product

import pytest
from lengths import loader
from mixes import WEIGHTS, contents, datasets
from pinned import FIXTURES

import plait
from plait._core.hashing import fingerprint

WAYS = {
    "shuffled": {"batch_size": 8},
    "in order": {"batch_size": 8, "shuffle": False},
    "grouped": {"batch_size": 8, "group_by_length": True},
    "budget": {"max_tokens": 600, "distinct": "a"},
}
MODES = list(product(WAYS, ["records", "tokens"], ["shared", "separate"]))


def mix_loader(data, way, by, batches):
    mixed = plait.mix(data, weights=WEIGHTS, by=by, separate=batches == "separate")
    return loader(mixed, seed=7, rank=1, world_size=2, **WAYS[way])


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:Noted")
def test_saved_states_resume_with_the_batches_that_they_had_left():
    data, pinned = datasets(), json.loads((FIXTURES / "mix_states.json").read_text())
    for mode in MODES:
        state, remaining = pinned["; ".join(mode)]
        batches = mix_loader(data, *mode)
        # The data's fingerprints follow the revision of the encoding, and this is about the plan.
        batches.load_state_dict(state | {"mix": state["mix"] | {"data": batches.state_dict()["mix"]["data"]}})
        assert fingerprint([contents([batch]) for batch in batches]) == remaining, mode
