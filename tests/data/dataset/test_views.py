"""A view gives the batches that its records would give as a source of their own."""

import json
import pickle
import random
import warnings

import numpy as np
import pytest
from lengths import SPECS, flat, loader, records
from pinned import RECIPES, TOKENIZER, recipe
from support import plain

import plait
from plait import Spec, Tokens, recipes

PLANS = [{"batch_size": 5}, {"max_tokens": 400}, {"batch_size": 4, "distinct": True, "group_by_length": True}]


def prepared(rows, spec=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return plait.prepare(rows, spec or SPECS["drawn members"](), on_error="skip", part_records=16)


def with_gaps(count, seed=0):
    return [{} if number % 7 == 3 else row for number, row in enumerate(records(count, seed))]


def epoch(data, **options):
    return [plain([batch, batch.info.records, batch.info.members, batch.info.raw]) for batch in loader(data, **options)]


def random_view(rng, spec, depth):
    """A dataset, its records, their origins, and the size of its sources."""
    if not depth:
        rows = with_gaps(rng.randint(20, 40), rng.randrange(3))
        return prepared(rows, spec), rows, list(range(len(rows))), len(rows)
    data, rows, origins, size = random_view(rng, spec, depth - 1)
    if rng.random() < 0.5:
        numbers = rng.choices(range(len(rows)), k=30)
        kept = [number for number in numbers if rows[number]]
        return data.select(numbers), [rows[n] for n in kept], [origins[n] for n in kept], size
    other, more, later, other_size = random_view(rng, spec, rng.randrange(depth))
    return plait.concat([data, other]), rows + more, origins + [size + origin for origin in later], size + other_size


@pytest.mark.parametrize("kind", SPECS)
@pytest.mark.parametrize("seed", range(3))
def test_stacked_views_are_their_records_prepared_afresh(kind, seed):
    view, rows, origins, _ = random_view(random.Random(f"{kind}{seed}"), SPECS[kind](), 3)
    fresh = prepared(rows, SPECS[kind]())
    for options in PLANS[1:2] if kind == "fixed shapes" else PLANS:
        assert epoch(view, **options) == epoch(fresh, **options)
    assert (view.origins.tolist(), len(view), view.summary.skipped) == (origins, len(fresh), fresh.summary.skipped)
    assert [each.number for each in view.summary.skipped_records()] == [n for n, row in enumerate(rows) if not row]
    assert view.lengths("a").tolist() == [len(row.get("a", ())) for row in rows]
    assert epoch(pickle.loads(pickle.dumps(view)), max_tokens=400) == epoch(fresh, max_tokens=400)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_is_joined_and_inspected_as_one_source_would_be(name, inference):
    _, rows = RECIPES[name]
    spec = recipe(name, keep="note")
    spec = spec.for_inference() if inference else spec
    first, second = [row | {"note": "a"} for row in rows], [row | {"note": ["b"]} for row in reversed(rows)]
    joined = plait.concat([prepared(first, spec), prepared(second, spec)]).select(range(1, 2 * len(rows)))
    fresh = prepared([*first[1:], *second], spec)
    assert epoch(joined, batch_size=3) == epoch(fresh, batch_size=3)
    found, expected = (plait.inspect(data, verify=True).to_dict() for data in (joined, fresh))
    for key in ("streams", "groups", "values", "work", "batch", "duplicates", "batching", "kept", "cut"):
        assert found[key] == expected[key]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_give_a_views_batches(start_method):
    joined = plait.concat([prepared(with_gaps(20)), prepared(with_gaps(20, 1))])
    view = joined.with_values({"weight": np.arange(40)}).split(0.3)[0]
    assert epoch(view, batch_size=4, num_workers=1, start_method=start_method) == epoch(view, batch_size=4)


def test_a_state_resumes_on_the_same_view_and_on_no_other():
    def views():
        data = prepared(with_gaps(40))
        halves = data.split(0.5)
        others = data, data.split(0.5, seed=1)[0], plait.concat(halves), plait.concat(halves[::-1])
        return *halves, *others, halves[0].with_values({"weight": np.ones(len(halves[0]))})

    for number, view in enumerate(views()):
        running = loader(view, batch_size=3)
        rest = iter(running)
        next(rest)
        state, remaining = json.loads(json.dumps(running.state_dict())), flat(rest)
        for other_number, other in enumerate(views()):
            resumed = loader(other, batch_size=3)
            if other_number == number:
                resumed.load_state_dict(state)
                assert flat(resumed) == remaining
            else:
                with pytest.raises(plait.Error, match="other data"):
                    resumed.load_state_dict(state)


def test_a_record_is_a_batch_of_one_and_a_skipped_one_says_why():
    rows = with_gaps(10)
    data = prepared(rows)
    assert plain(data[np.int64(4)]) == plain(data.spec.collate([rows[4]], epoch=0, return_tensors="np"))
    assert data[4].info.records.tolist() == [4]
    assert data.lengths("g.text")[4] == data[4]["g"]["text"]["attention_mask"].sum()
    with pytest.raises(plait.Error, match=r"Record 3 was skipped.*missing"):
        data[3]
    for number in (10, -1, True, "a", slice(2)):
        with pytest.raises(plait.Error, match="There is no record"):
            data[number]
    with pytest.raises(TypeError, match="not iterable"):
        list(data)


def test_a_mask_counts_the_skipped_records_too():
    data = prepared(with_gaps(20))
    assert data.select(np.arange(20) < 5).origins.tolist() == [0, 1, 2, 4]
    for wanted, message in [
        (np.ones(len(data), bool), "skipped ones included"),
        ([20], "no record 20"),
        ([-1], "no record -1"),
        ([0.5], "numbers, or a mask"),
        ([3], "no usable record"),
        ([], "no usable record"),
    ]:
        with pytest.raises(plait.Error, match=message):
            data.select(wanted)
    with pytest.raises(plait.Error, match="A view has no folder"):
        _ = data.select([0]).path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 4}, r"passages\.takes\.1\.count is 7 in one and 3 in the other.*with_spec"),
        ({"query_max_length": 9}, r"query\.max_length is 32 in one and 9 in the other.*Prepare"),
        ({"keep": ["query"]}, r"keep is \[\] in one"),
    ],
)
def test_joining_unlike_specs_names_the_difference(options, message):
    rows = RECIPES["retrieval"][1]
    with pytest.raises(plait.SpecError, match=message):
        plait.concat([prepared(rows, recipes.retrieval(TOKENIZER, **each)) for each in ({}, options)])


@pytest.mark.parametrize("layout", [{}, {"padding_side": "left"}, {"layout": "packed"}, {"width": 64}])
def test_many_small_stores_with_empty_rows_are_read_within_their_ends(layout):
    rng, spec = random.Random(0), Spec({"a": Tokens("a", pad_id=1, aligned={"labels": "a"}, **layout)})
    sources = [
        [{"a": [rng.randrange(99)] * rng.choice([0, 0, 1, 9])} for _ in range(size % 4 + 1)] for size in range(20)
    ]
    joined = plait.concat([prepared(rows, spec) for rows in sources])
    fresh = prepared([row for rows in sources for row in rows], spec)
    for size in (1, 7):
        assert epoch(joined, batch_size=size) == epoch(fresh, batch_size=size)
