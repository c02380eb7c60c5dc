import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from lengths import cost, loader, on_ranks
from mixes import SIZES, WEIGHTS, contents, datasets, tokens_by_dataset, tokens_by_row, visits
from support import plain

import plait

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:Noted")

WAYS = [
    {"batch_size": 8},
    {"batch_size": 8, "group_by_length": True},
    {"batch_size": 8, "shuffle": False},
    {"max_tokens": 600},
    {"max_tokens": 600, "group_by_length": False, "largest_first": True},
]
TOTAL = sum(SIZES.values())


@pytest.fixture(scope="module")
def data():
    return datasets()


def counts(batches):
    return Counter(name for name, _ in visits(batches))


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("by", ["records", "tokens"])
def test_without_weights_every_record_comes_once_with_the_members_that_it_has_alone(data, way, separate, by):
    mixed = loader(plait.mix(data, separate=separate, by=by), seed=3, **way)
    alone = {name: loader(each, batch_size=50, seed=3) for name, each in data.items()}
    for _ in range(2):
        expected = []
        for name, batches in alone.items():
            for batch in batches:
                batch.info.datasets = [name] * len(batch.info.records)
                expected += contents([batch])
        assert sorted(contents(mixed)) == sorted(expected)


def test_info_leads_to_each_rows_own_record(data):
    for batch in loader(plait.mix(data, weights=WEIGHTS), batch_size=16):
        firsts = [10_000 * list(data).index(name) + record for name, record in visits([batch])]
        assert batch["a"]["input_ids"][:, 0].tolist() == firsts
    assert next(iter(loader(data["tiny"], batch_size=1))).info.datasets is None


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_weights_by_records_are_exact_and_each_dataset_is_gone_through_evenly(data, way, separate):
    batches, seen = loader(plait.mix(data, weights=WEIGHTS, separate=separate), **way), Counter()
    for _ in range(5):
        steps, epoch = len(batches), list(batches)
        assert len(epoch) == steps
        assert counts(epoch) == {"large": 126, "long": 251, "tiny": 126}
        assert all(cost(batch) <= way.get("max_tokens", np.inf) for batch in epoch)
        seen.update(now := Counter(visits(epoch)))
        for tally in (now, seen):
            for name, each in data.items():
                times = [tally[name, number] for number in range(len(each) + 1) if number != 2]
                assert max(times) - min(times) <= 1
    assert len(seen) == TOTAL


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("size", [None, 9_000])
def test_weights_by_tokens_are_exact_to_within_a_record_for_the_members_drawn(data, separate, size):
    batches = loader(plait.mix(data, weights=WEIGHTS, by="tokens", size=size, separate=separate), max_tokens=600)
    size = size or sum(int(each.lengths(stream).sum()) for each in data.values() for stream in ("a", "g.text"))
    for _ in range(4):
        epoch = list(batches)
        longest = max(max(tokens_by_row(batch)) for batch in epoch)
        for name, tokens in tokens_by_dataset(epoch).items():
            assert abs(tokens - size * WEIGHTS[name] / 4) <= longest


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("way", WAYS[:4])
@pytest.mark.parametrize("by", ["records", "tokens"])
def test_the_proportions_hold_throughout_an_epoch(data, way, separate, by):
    size = 4_000 if by == "records" else 300_000
    epoch = list(loader(plait.mix(data, weights=WEIGHTS, by=by, size=size, separate=separate), **way))
    amounts = [(counts if by == "records" else tokens_by_dataset)([batch]) for batch in epoch]
    sums = np.cumsum([[each[name] for name in WEIGHTS] for each in amounts], axis=0)
    drift = np.abs(sums - sums.sum(1, keepdims=True) * np.array(list(WEIGHTS.values())) / 4).max()
    is_sorted = not separate and (way.get("group_by_length") or "max_tokens" in way)
    assert drift <= (6 if is_sorted else 1.5) * max(each.total() for each in amounts)  # at random it is 10 to 20


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("way", [WAYS[0], WAYS[1], WAYS[3]])
def test_a_record_that_repeats_has_fresh_members_and_seldom_meets_its_copy(data, way, separate):
    mixed = plait.mix(data, weights={"large": 1, "long": 5, "tiny": 0}, size=600, separate=separate)
    epoch = list(loader(mixed, **way))
    assert sum(len(rows) - len(set(rows)) for rows in (visits([batch]) for batch in epoch)) <= 6  # of 600
    draws = [row for row in contents(epoch) if row[0] == "long"]
    assert len(set(draws)) > 0.85 * len(draws) > 4 * SIZES["long"]


def test_rotation_moves_on_with_each_repeat():
    spec = plait.Spec({"g": plait.Group(plait.Take("m", 1, pick="rotate"), {"text": plait.Tokens("ids")})})
    one = plait.prepare([{"m": [{"ids": [number]} for number in range(6)]}], spec)
    batches = loader(plait.mix({"one": one}, size=3), batch_size=3)
    assert [sorted(plain(batch["g"]["text"]["input_ids"][:, 0])) for _ in range(2) for batch in batches] == [
        [0, 1, 2],
        [3, 4, 5],
    ]


@pytest.mark.parametrize("temperature", [1, 2, 0.5, float("inf")])
def test_temperature_follows_the_sizes(data, temperature):
    mixed = plait.mix(data, temperature=temperature, size=5_000)
    powers = {name: size ** (1 / temperature) for name, size in SIZES.items()}
    found = counts(loader(mixed, batch_size=100))
    assert found.total() == len(mixed) == 5_000
    assert all(abs(found[name] - 5_000 * power / sum(powers.values())) < 1 for name, power in powers.items())


@pytest.mark.parametrize("separate", [False, True])
def test_a_list_of_weights_goes_by_epoch_and_its_last_holds(data, separate):
    weights = [
        {"large": 1, "long": 0, "tiny": 0},
        {"large": 0, "long": 1, "tiny": 1},
        {"large": 1, "long": 1, "tiny": 0},
    ]
    batches = loader(plait.mix(data, weights=weights, size=200, separate=separate), max_tokens=600)
    epochs = [list(batches) for _ in range(4)]
    assert list(map(counts, epochs)) == [{"large": 200}, {"long": 100, "tiny": 100}, *[{"large": 100, "long": 100}] * 2]
    assert len({visit for epoch in epochs for visit in visits(epoch) if visit[0] == "large"}) == 400
    batches.set_epoch(2)
    assert contents(batches) == contents(epochs[2])


def test_a_part_of_a_sorted_file_is_a_fair_sample(data):
    records = [record for _, record in visits(loader(plait.mix({"large": data["large"]}, size=40), batch_size=8))]
    assert np.histogram(records, 4, (0, 401))[0].min() >= 8


def test_datasets_of_one_spec_share_packs():
    epoch = list(loader(plait.mix(datasets("packed"), weights=WEIGHTS, by="tokens"), max_tokens=256))
    assert np.mean([len(set(batch.info.datasets)) > 1 for batch in epoch]) > 0.9
    assert np.mean([(batch["seq_idx"] >= 0).sum() for batch in epoch]) > 0.95 * 256


def test_unlike_specs_get_batches_of_their_own_with_sizes_by_name(data):
    unlike = {"pairs": datasets("two streams")["long"], "groups": data["large"]}
    assert plait.mix(unlike).separate
    for batch in loader(plait.mix(unlike), batch_size={"pairs": 9, "groups": 20}):
        assert batch.info.datasets == (["groups"] * 20 if "g" in batch else ["pairs"] * 9)
    with pytest.raises(plait.SpecError, match="'pairs' and 'groups' have unlike specs: the fields"):
        plait.mix(unlike, separate=False)
    for batch in loader(plait.mix(unlike), batch_size=4, distinct="b"):
        assert "g" in batch or len(set(map(tuple, plain(batch["b"]["input_ids"])))) == len(batch.info.records)


@pytest.mark.parametrize("way", [{"batch_size": 7}, {"max_tokens": 600}, {"batch_size": 7, "drop_last": True}])
@pytest.mark.parametrize("world_size", [2, 5])
def test_all_ranks_have_one_dataset_at_each_step(data, way, world_size):
    mixed = plait.mix(data | {"one": data["tiny"].select([0])}, separate=True)
    if way.get("drop_last"):
        with pytest.raises(plait.SpecError, match=r"drop_last would drop all of \['tiny', 'one'\]"):
            on_ranks(mixed, world_size, **way)
        mixed = plait.mix({name: own for name, own in data.items() if name != "tiny"}, separate=True)
    ranks = on_ranks(mixed, world_size, **way)
    count, steps = len(ranks[0]), list(zip(*ranks, strict=True))
    assert len(steps) == count
    assert all(len({name for batch in step for name in batch.info.datasets}) == 1 for step in steps)
    everything = visits(batch for step in steps for batch in step)
    assert len(everything) == len(set(everything))
    assert way.get("drop_last") or len(everything) == TOTAL + 1


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("way", [{"batch_size": 8}, {"max_tokens": 600}])
def test_distinct_keeps_a_record_from_its_own_copies(data, separate, way):
    epoch = list(loader(plait.mix(data, weights=WEIGHTS, separate=separate), distinct="a", **way))
    assert all(len(set(rows)) == len(rows) for rows in (visits([batch]) for batch in epoch))
    assert counts(epoch) == {"large": 126, "long": 251, "tiny": 126}


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("way", [{"batch_size": 8}, {"max_tokens": 600}])
@pytest.mark.parametrize("by", ["records", "tokens"])
def test_a_run_resumes_on_any_world_size_with_the_remaining_records_and_their_members(data, separate, way, by):
    def ranks(world_size, state=None):
        found = on_ranks(plait.mix(data, weights=WEIGHTS, by=by, separate=separate), world_size, **way)
        for each in found:
            each.load_state_dict(json.loads(json.dumps(state))) if state else each.set_epoch(2)
        return found

    whole = list(zip(*ranks(3), strict=True))
    for stop in (1, len(whole) // 2, len(whole) - 1, len(whole)):
        first = ranks(3)
        before = [batch for each in first for batch in islice(each, stop)]
        state = first[0].state_dict()
        assert state == first[2].state_dict()
        assert plain(list(ranks(3, state)[1])) == plain([step[1] for step in whole[stop:]])
        second = ranks(2, state)
        before += [batch for each in second for batch in islice(each, 3)]
        rest = ranks(5, second[0].state_dict()) if second[0].epoch == 2 else []
        assert sorted(contents([*before, *(batch for each in rest for batch in each)])) == sorted(
            contents(batch for step in whole for batch in step)
        )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: plait.mix(data), "other weights"),
        (lambda data: plait.mix(data, weights=WEIGHTS, separate=True), r"separate=False \(now True\)"),
        (lambda data: plait.mix(data | {"long": data["tiny"]}, weights=WEIGHTS), r"other data in \['long'\]"),
        (lambda data: plait.mix({"large": data["large"]}), "the datasets"),
        (lambda data: data["large"], r"a mix \(now one dataset\)"),
    ],
)
def test_the_state_of_another_mix_is_refused(data, change, words):
    state = loader(plait.mix(data, weights=WEIGHTS), batch_size=8).state_dict()
    with pytest.raises(plait.Error, match=words):
        loader(change(data), batch_size=8).load_state_dict(state)


def test_other_settings_and_a_datasets_state_are_refused(data):
    batches = loader(plait.mix(data), batch_size=8)
    with pytest.raises(plait.Error, match=r"batch_size=4 \(now 8\)"):
        batches.load_state_dict(loader(plait.mix(data), batch_size=4).state_dict())
    with pytest.raises(plait.Error, match=r"one dataset \(now a mix\)"):
        batches.load_state_dict(loader(data["tiny"], batch_size=8).state_dict())


@pytest.mark.parametrize("separate", [False, True])
def test_workers_and_pickling_change_nothing(data, separate):
    mixed = plait.mix(data | {"one": data["tiny"].select([0])}, temperature=2, separate=separate)
    options = {"batch_size": 8, "rank": 1, "world_size": 2}
    expected = list(loader(mixed, **options))
    found = list(loader(pickle.loads(pickle.dumps(mixed)), num_workers=2, prefetch=2, **options))
    assert plain(found) == plain(expected)
    assert [repr(batch.info) for batch in found] == [repr(batch.info) for batch in expected]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": {"large": 1, "long": 1}}, r"lacks \['tiny'\]"),
        ({"weights": WEIGHTS | {"tinny": 1}}, "nearest is 'tiny'"),
        ({"weights": WEIGHTS | {"tiny": -1}}, "at least 0"),
        ({"weights": WEIGHTS | {"tiny": float("nan")}}, "at least 0"),
        ({"weights": dict.fromkeys(WEIGHTS, 0)}, "All weights"),
        ({"weights": [1, 2, 1]}, "must map"),
        ({"weights": WEIGHTS, "temperature": 2}, "Leave one out"),
        ({"temperature": 0}, "above 0"),
        ({"by": "token"}, "nearest is 'tokens'"),
        ({"size": 0}, "size must be"),
    ],
)
def test_a_mistake_in_a_mix_is_named(data, options, words):
    with pytest.raises(plait.SpecError, match=words):
        plait.mix(data, **options)


def test_what_a_mix_cannot_do_is_said(data):
    with pytest.raises(plait.SpecError, match=r"\['tiny'\] rounds to no records"):
        plait.mix(data, weights=WEIGHTS | {"tiny": 1e-6})
    with pytest.raises(plait.SpecError, match="separate=True"):
        loader(plait.mix(data), batch_size=dict.fromkeys(data, 2))
    with pytest.raises(plait.SpecError, match="In the dataset 'long': Record"):
        loader(plait.mix(data), max_tokens=70)
    with pytest.raises(plait.Error, match="Run each of its datasets"):
        plait.collect(loader(plait.mix(data), batch_size=2), lambda batch: batch.info.records)
    with pytest.raises(plait.SpecError, match="not a mix"):
        plait.mix({"inner": plait.mix(data)})


def test_inspect_shows_each_datasets_share_and_repeats(data):
    mixed = plait.mix(
        {"<b>": data["large"], "tiny": data["tiny"]}, weights=[{"<b>": 1, "tiny": 0}, {"<b>": 1, "tiny": 1}], size=52
    )
    report, batches = plait.inspect(mixed), loader(mixed, batch_size=8)
    batches.set_epoch(1)
    tokens = tokens_by_dataset(batches)
    assert report.to_dict()["epochs"][1]["datasets"] == [
        {"name": "<b>", "records": 26, "tokens": tokens["<b>"], "times": 26 / 400},
        {"name": "tiny", "records": 26, "tokens": tokens["tiny"], "times": 2},
    ]
    assert "From epoch 1 on" in repr(report)
    assert "2 times" in repr(report)
    assert "<td>&lt;b&gt;</td>" in report.to_html()
