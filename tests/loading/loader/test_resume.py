import json
import random
from itertools import islice

import pytest
from lengths import SPECS, flat, loader, on_ranks, prepared, records
from support import plain, unpadded

import plait

SIZES = [
    {"batch_size": 1},
    {"batch_size": 3},
    {"max_tokens": 250},
    {"batch_size": 4, "distinct": True, "group_by_length": True, "largest_first": True},
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("data"), 19)


def run(data, world_size, state, steps=None, **options):
    """The batches of some steps on all ranks, in turn, and then the state that they share, through JSON."""
    ranks = on_ranks(data, world_size, **options)
    for rank in ranks:
        rank.load_state_dict(state)
        rank.set_epoch(state["epoch"])
    batches = [batch for step in zip(*(islice(rank, steps) for rank in ranks), strict=True) for batch in step]
    (saved,) = {json.dumps(rank.state_dict()) for rank in ranks}
    return batches, json.loads(saved)


def second_epoch(data, **options):
    batching = loader(data, **options)
    batching.set_epoch(1)
    return batching.state_dict()


def drawn(batches):
    """Each record in order of delivery, with the tokens of its members."""
    return [
        (
            number,
            [ids for ids, owner in zip(unpadded(batch["g"]["text"]), batch["g"]["owner"], strict=True) if owner == row],
        )
        for batch in batches
        if not batch.info.filler
        for row, number in enumerate(batch.info.records.tolist())
    ]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("world_size", [1, 2, 3, 6])
def test_a_stop_at_any_step_resumes_exactly_on_any_world_size(data, size, world_size):
    start = second_epoch(data, **size)
    whole, _ = run(data, world_size, start, **size)
    for steps in range(len(whole) // world_size + 1):
        before, state = run(data, world_size, start, steps, **size)
        same, _ = run(data, world_size, state, **size)
        assert [plain(batch) for batch in before + same] == [plain(batch) for batch in whole]
        for other in (1, 4, 5):
            after, end = run(data, other, state, **size)
            assert drawn(before + after) == drawn(whole)
            assert (end["epoch"], end["delivered"]) == (2, 0)


@pytest.mark.parametrize("size", SIZES)
def test_the_world_size_may_change_at_every_step(data, size):
    rng, start = random.Random(0), second_epoch(data, **size)
    whole, _ = run(data, 1, start, **size)
    for _ in range(10):
        state, delivered = start, []
        while state["epoch"] == 1:
            batches, state = run(data, rng.randint(1, 7), state, 1, **size)
            delivered += batches
        assert drawn(delivered) == drawn(whole)


def test_with_drop_last_a_resumed_epoch_has_only_full_batches_and_no_repeats(data):
    size = {"batch_size": 2, "drop_last": True}
    before, state = run(data, 2, second_epoch(data, **size), 1, **size)
    after, _ = run(data, 3, state, **size)
    assert len(set(flat(before + after))) == 2 * len(before + after) == 16


def test_the_state_counts_what_was_delivered_not_what_was_made_ahead(data):
    start = second_epoch(data, batch_size=2)
    before, state = run(data, 1, start, 3, batch_size=2, prefetch=4, num_workers=2)
    after, _ = run(data, 2, state, batch_size=2, num_workers=1)
    assert drawn(before + after) == drawn(run(data, 1, start, batch_size=2)[0])


def test_len_is_the_whole_epoch_and_another_epoch_starts_afresh(data):
    _, state = run(data, 1, second_epoch(data, batch_size=2), 4, batch_size=2)
    batching = loader(data, batch_size=2)
    batching.load_state_dict(state)
    assert (len(batching), batching.epoch, batching.state_dict()) == (10, 1, state)
    batching.set_epoch(2)
    assert len(flat(batching)) == 19


def test_the_state_is_small_and_holds_for_a_copy_of_the_store(data, tmp_path):
    _, state = run(data, 1, second_epoch(data, batch_size=2), 4, batch_size=2)
    assert len(json.dumps(state)) < 400
    assert len(flat(run(prepared(tmp_path, 19), 1, state, batch_size=2)[0])) == 11


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, r"seed=0 \(now 1\)"),
        ({"batch_size": 3}, r"batch_size=2 \(now 3\)"),
        ({"batch_size": None, "max_tokens": 300}, "max_tokens=None"),
        ({"shuffle": False}, "shuffle"),
        ({"drop_last": True}, "drop_last"),
        ({"group_by_length": True}, "group_by_length"),
        ({"largest_first": True}, "largest_first"),
        ({"distinct": ["a"]}, "distinct"),
    ],
)
def test_other_settings_are_refused_by_name(data, change, words):
    with pytest.raises(plait.Error, match=words):
        loader(data, **{"batch_size": 2, **change}).load_state_dict(second_epoch(data, batch_size=2))


def test_other_data_and_another_spec_are_refused_by_name(data, tmp_path):
    state = second_epoch(data, batch_size=2)
    with pytest.raises(plait.Error, match="saved with other data, so"):
        loader(prepared(tmp_path, 19, seed=1), batch_size=2).load_state_dict(state)
    other = plait.prepare(records(19), SPECS["packed and padded"](), out=tmp_path / "other")
    with pytest.raises(plait.Error, match="another spec"):
        loader(other, batch_size=2).load_state_dict(state)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda state: {"loader": state}, "not a loader's state"),
        (lambda state: {**state, "version": 2}, "version 2"),
        (lambda state: {**state, "delivered": 20}, "20 records of 19"),
        (lambda state: {**state, "epoch": "1"}, "epoch must be"),
        (lambda state: {"version": 1, "epoch": 0}, "lacks"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(data, damage, words):
    with pytest.raises(plait.Error, match=words):
        loader(data, batch_size=2).load_state_dict(damage(second_epoch(data, batch_size=2)))
