import random
from itertools import combinations

import numpy as np
import pytest
from lengths import SPECS, cost, flat, loader, members, numbers, prepared, records

import plait
from plait import Group, Packed, Spec, Take, Tokens


def with_lengths(folder, layout="padded", **lengths):
    rows = [
        {name: [1] * length for name, length in zip(lengths, each, strict=True)}
        for each in zip(*lengths.values(), strict=True)
    ]
    return plait.prepare(rows, Spec({name: Tokens(name, layout=layout) for name in lengths}), out=folder / "store")


def natural(count, median, spread, most, seed):
    """Lengths with a long tail, as texts have."""
    rng = random.Random(seed)
    return [min(int(rng.lognormvariate(0, spread) * median) + 2, most) for _ in range(count)]


def recurring(first, second):
    return len({frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}) / len(first)


@pytest.mark.parametrize("kind", SPECS)
def test_no_batch_is_over_the_budget_and_every_record_comes_once(tmp_path, kind):
    data, rng = prepared(tmp_path, 150, kind), random.Random(0)
    for _ in range(12):
        budget = rng.choice([140, 200, 333, 1000, 10**6])
        switches = {name: rng.random() < 0.7 for name in ("shuffle", "group_by_length", "largest_first")}
        batching = loader(data, max_tokens=budget, seed=rng.randrange(100), **switches)
        for _ in range(2):
            steps, batches = len(batching), list(batching)
            assert len(batches) == steps
            assert max(map(cost, batches)) <= budget
            assert sorted(flat(batches)) == list(range(150))


def test_in_the_sources_order_each_batch_takes_as_many_records_as_fit(tmp_path):
    lengths = natural(40, 10, 0.6, 50, seed=0)
    expected = [[]]
    for number in range(40):
        grown = [*expected[-1], number]
        if len(grown) * max(lengths[each] for each in grown) <= 100:
            expected[-1] = grown
        else:
            expected.append([number])
    data = with_lengths(tmp_path, a=lengths)
    assert numbers(loader(data, max_tokens=100, shuffle=False, group_by_length=False)) == expected


def test_two_independent_streams_get_little_padding_full_batches_and_new_company(tmp_path):
    lengths = {"a": natural(20_000, 30, 0.5, 128, seed=1), "b": natural(20_000, 60, 0.5, 256, seed=2)}
    batching = loader(with_lengths(tmp_path, **lengths), max_tokens=4096)
    batches = list(batching)
    computed = sum(map(cost, batches))
    assert 1 - sum(map(sum, lengths.values())) / computed < 0.05
    assert computed / len(batches) > 0.95 * 4096
    assert recurring(numbers(batches), numbers(batching)) < 0.1


def test_records_whose_lengths_never_tie_still_change_company(tmp_path):
    batching = loader(with_lengths(tmp_path, a=range(300, 1300)), max_tokens=8192)
    assert recurring(numbers(batching), numbers(batching)) < 0.1


@pytest.mark.parametrize(("median", "spread", "budget"), [(60, 0.8, 512), (100, 0.2, 512), (20, 0.5, 512)])
def test_packed_batches_are_full_and_mix_long_records_with_short(tmp_path, median, spread, budget):
    lengths = natural(4000, median, spread, budget, seed=3)
    batching = loader(with_lengths(tmp_path, "packed", a=lengths), max_tokens=budget)
    first, second = numbers(batching), numbers(batching)
    assert sum(lengths) / len(first) >= 0.98 * budget
    assert recurring(first, second) < 0.1
    middle = np.median(lengths)
    mixed = [min(lengths[n] for n in batch) <= middle <= max(lengths[n] for n in batch) for batch in first]
    assert np.mean(mixed) > 0.6


def test_fixed_shapes_are_the_same_in_every_batch(tmp_path):
    batches = loader(prepared(tmp_path, 200, "fixed shapes"), max_tokens=500)
    assert {(batch["a"]["input_ids"].shape, batch["a"]["cu_seq_lens_q"].shape) for batch in batches} == {
        ((1, 96), (7,))
    }


def test_records_that_cost_nothing_are_delivered(tmp_path):
    for layout in ("padded", "packed"):
        rows = [{"members": []}] * 30 + [{"members": [{"ids": [1] * 9}]}] * 30
        data = plait.prepare(rows, Spec({"g": members(2, layout=layout)}), out=tmp_path / layout)
        assert sorted(flat(loader(data, max_tokens=9))) == list(range(60))


def test_a_record_over_the_budget_is_named_before_training(tmp_path):
    rows = [{"a": [1]}, {"b": "skipped"}, {"a": [1] * 30}]
    data = plait.prepare(rows, SPECS["one stream"](), out=tmp_path / "store", on_error="skip")
    with pytest.raises(plait.SpecError, match=r"Record 2 .* 30 tokens.*max_tokens=20"):
        loader(data, max_tokens=20)


def test_a_record_that_only_a_later_epoch_puts_over_the_budget_is_named_before_training(tmp_path):
    spec = Spec({"g": Group([Take("members", 1, pick="rotate")], {"text": Tokens("ids")})})
    rows = [{"members": [{"ids": [1] * length} for length in (3, 3, 3, 50, 3, 3)]}]
    with pytest.raises(plait.SpecError, match=r"Record 0 .* 50 tokens"):
        loader(plait.prepare(rows, spec, out=tmp_path / "store"), max_tokens=20)


@pytest.mark.parametrize(("most_rows", "size", "words"), [(None, 3, "70 tokens, over width=64"), (1, 2, "max_rows=1")])
def test_a_batch_size_that_could_overflow_a_fixed_shape_is_refused(tmp_path, most_rows, size, words):
    spec = Spec({"a": Tokens("a", layout=Packed(max_rows=most_rows), width=64)})
    data = plait.prepare([{"a": [1] * n} for n in (30, 5, 5, 30, 10, 5)], spec, out=tmp_path / "store")
    with pytest.raises(plait.SpecError, match=words):
        loader(data, batch_size=size)
    assert len(list(loader(data, batch_size=size - 1))) == 6 // (size - 1)


def test_a_fixed_shape_is_checked_against_the_real_batches_when_the_order_is_fixed(tmp_path):
    spec = Spec({"a": Tokens("a", layout="packed", width=64)})
    data = plait.prepare([{"a": [1] * n} for n in (30, 5, 5, 30, 10, 5)], spec, out=tmp_path / "store")
    assert numbers(loader(data, batch_size=3, shuffle=False)) == [[0, 1, 2], [3, 4, 5]]


def test_grouping_by_length_keeps_the_batch_size_and_gives_ranks_like_costs(tmp_path):
    data = with_lengths(tmp_path, a=natural(4003, 40, 0.7, 400, seed=4))
    plain, grouped = (list(loader(data, batch_size=8, group_by_length=each)) for each in (False, True))
    assert sorted(map(len, numbers(grouped))) == [3] + [8] * 500
    assert sum(map(cost, grouped)) < 0.5 * sum(map(cost, plain))
    steps = np.array([cost(batch) for batch in grouped[:500]]).reshape(-1, 4)
    assert steps.mean() > 0.85 * steps.max(axis=1).mean()


def test_drop_last_drops_other_records_in_each_epoch_even_when_grouping(tmp_path):
    batching = loader(with_lengths(tmp_path, a=range(1, 20)), batch_size=4, group_by_length=True, drop_last=True)
    epochs = [flat(batching) for _ in range(6)]
    assert {len(epoch) for epoch in epochs} == {16}
    assert set().union(*epochs) == set(range(19))


def test_the_largest_batch_can_come_first(tmp_path):
    data = prepared(tmp_path, 100)
    usual, reordered = (list(loader(data, batch_size=4, largest_first=each)) for each in (False, True))
    assert cost(reordered[0]) == max(map(cost, usual)) > cost(usual[0])
    assert sorted(numbers(reordered)) == sorted(numbers(usual))


def test_records_that_share_a_query_get_a_batch_each_and_len_counts_them(tmp_path):
    rows = [{"a": [7] if number < 6 else [number + 10]} for number in range(8)]
    data = plait.prepare(rows, SPECS["one stream"](), out=tmp_path / "store")
    batching = loader(data, batch_size=4, distinct=True)
    steps, batches = len(batching), numbers(batching)
    assert steps == len(batches) == 6
    assert sorted(number for batch in batches for number in batch) == list(range(8))
    assert all(sum(number < 6 for number in batch) == 1 for batch in batches)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("size", [{"batch_size": 8}, {"batch_size": 8, "group_by_length": True}, {"max_tokens": 400}])
def test_records_that_share_a_query_or_a_positive_never_meet(tmp_path, size, layout):
    rng, texts = random.Random(0), [row["a"] for row in records(2500)]
    rows = [
        {"a": rng.choice(texts[:500]), "members": [{"ids": ids} for ids in rng.sample(texts[500:], 2)]}
        for _ in range(2000)
    ]
    spec = Spec({"a": Tokens("a", layout=layout), "g": members(1, layout=layout)})
    data = plait.prepare(rows, spec, out=tmp_path / "store")
    keys = [{row["a"][0], *(member["ids"][0] for member in row["members"])} for row in rows]

    def clashes(batches):
        return sum(bool(keys[one] & keys[other]) for batch in numbers(batches) for one, other in combinations(batch, 2))

    usual, apart = list(loader(data, **size)), list(loader(data, distinct=True, **size))
    assert clashes(usual) > 0 == clashes(apart)
    assert sorted(flat(apart)) == list(range(2000))
    assert len(apart) <= 1.25 * len(usual)
    assert max(map(cost, apart)) <= size.get("max_tokens", np.inf)
    by_query = numbers(loader(data, distinct="a", **size))
    assert all(len({rows[number]["a"][0] for number in batch}) == len(batch) for batch in by_query)


def test_plans_never_change_between_releases_or_machines(tmp_path):
    """A saved state is a position in these plans. To change them, raise the state's version."""
    data, packed = prepared(tmp_path, 12, "two streams"), prepared(tmp_path, 12, "packed")
    assert numbers(loader(data, batch_size=5, seed=1)) == [[2, 0, 6, 3, 9], [8, 11, 7, 4, 10], [5, 1]]
    assert numbers(loader(data, max_tokens=150, seed=1)) == [[11, 10], [8], [5, 2, 3, 6], [0, 7, 4, 1, 9]]
    assert numbers(loader(packed, max_tokens=48, seed=1)) == [[2, 11, 4, 9], [1], [0, 7], [3, 5, 10, 8, 6]]
