"""What is held out is nowhere in the rest."""

import random
from collections import Counter

import pytest
from lengths import SPECS, records
from support import BERT

import plait
from plait import Spec, Tokens, Value, recipes

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

PINNED_SPLIT = [0, 1, 5, 14, 20, 25, 30, 35, 44]


def prepared(rows, spec):
    return plait.prepare(rows, spec, on_error="skip", part_records=16)


def on_each_side(data, things, fraction=0.25, **options):
    return [{things[origin] for origin in side.origins} for side in data.split(fraction, **options)]


@pytest.mark.parametrize("by", [None, False])
def test_a_split_is_exact_and_stays_what_it_was_under_its_seed(by):
    data = prepared([{} if n % 7 == 3 else row for n, row in enumerate(records(50))], SPECS["drawn members"]())
    rest, part = data.split(0.2, seed=5, by=by)
    assert sorted([*rest.origins, *part.origins]) == [number for number in range(50) if number % 7 != 3]
    assert part.origins.tolist() == PINNED_SPLIT
    assert len(part) == round(0.2 * len(data))
    assert part.origins.tolist() != data.split(0.2, seed=6, by=by)[1].origins.tolist()
    assert set(part.origins) < set(data.split(0.4, seed=5, by=by)[1].origins)


@pytest.mark.parametrize("seed", range(5))
def test_records_with_the_same_tokens_stay_on_one_side_whatever_their_label_part_or_store(seed):
    rng, spec = random.Random(seed), recipes.text(BERT, label="label")
    numbers = [rng.randrange(40) for _ in range(120)]
    rows = [{"text": rng.choice(["owl {}", "OWL  {}"]).format(n), "label": rng.randrange(2)} for n in numbers]
    data = plait.concat([prepared(rows[:70], spec), prepared(rows[70:], spec)])
    rest, part = on_each_side(data, numbers, seed=seed)
    assert not rest & part
    assert abs(sum(n in part for n in numbers) - 30) <= max(Counter(numbers).values()) / 2
    assert set.intersection(*on_each_side(data, numbers, seed=seed, by=False))


@pytest.mark.parametrize("recipe", [recipes.retrieval, recipes.reranking])
def test_the_records_of_one_query_stay_on_one_side(recipe):
    numbers = [n % 15 for n in range(60)]
    rows = [{"query": f"ferry {n % 15}", "pos": [f"at {n}"], "neg": [f"not {n}"]} for n in range(60)]
    rest, part = on_each_side(prepared(rows, recipe(BERT)), numbers)
    assert (len(part), rest & part) == (4, set())


def test_records_of_values_alone_go_by_those():
    numbers = [n % 10 for n in range(40)]
    rest, part = on_each_side(prepared([{"x": n} for n in numbers], Spec({"x": Value("x", "int64")})), numbers, 0.3)
    assert (len(part), rest & part) == (3, set())


@pytest.mark.parametrize("by", ["a", "topic", "label"])
def test_records_that_are_equal_in_something_stay_on_one_side(by):
    rng = random.Random(0)
    topics = [rng.randrange(60) for _ in range(300)]
    rows = [{"a": [topic], "topic": rng.choice([topic, str(topic)]), "label": topic} for topic in topics]
    data = prepared(rows, Spec({"a": Tokens("a"), "label": Value("label", "int64")}, keep="topic"))
    rest, part = on_each_side(data, topics, by=by)
    assert not rest & part
    assert abs(sum(topic in part for topic in topics) - 75) <= max(Counter(topics).values()) / 2


def test_a_record_that_was_selected_twice_stays_on_one_side():
    rest, part = prepared(records(8), SPECS["one stream"]()).select([*range(8)] * 5).split(0.25)
    assert (len(part), set(rest.origins) & set(part.origins)) == (10, set())


def test_a_split_that_cannot_be_made_says_why():
    data = prepared([{"a": [1], "b": [number]} for number in range(5)], SPECS["two streams"]())
    for fraction, by, message in [(1, None, "between 0 and 1"), (0.5, "a", "the same 'a'"), (0.5, "c", "keep=")]:
        with pytest.raises(plait.Error, match=message):
            data.split(fraction, by=by)
    with pytest.raises(plait.Error, match=r"the same tokens.*by=False"):
        prepared([{"a": [1]}] * 4, SPECS["one stream"]()).split(0.5)
