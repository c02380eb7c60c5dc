import json
import random
from collections import Counter
from itertools import chain

import pytest
from support import BERT, GPT2, SMOL, plain, sentence, tokenizer
from trees import distinct, grown, rows_in

import plait


def stream(**layout):
    return plait.Tokens("ids", aligned={"labels": "ids"}, **layout)


def tasks(seed, count=12, **layout):
    """Prepare a record for each row of `count` trees, in random order. The records of a tree have one `task`."""
    rng = random.Random(seed)
    records = [
        {"ids": [100 + task, *row], "task": task} for task in range(count) for row in grown(rng, rng.randint(1, 9))
    ]
    rng.shuffle(records)
    return records, plait.prepare(records, plait.Spec({"text": stream(**layout)}, main="text", keep=["task"]))


def chats(seed, count=20):
    rng = random.Random(seed)
    roles = ("user", "assistant")
    records = [
        {
            "messages": [{"role": roles[turn % 2], "content": sentence(rng)} for turn in range(2 * rng.randint(1, 7))],
            "task": number % 5,
        }
        for number in range(count)
    ]
    return plait.prepare(records, plait.recipes.chat(tokenizer(SMOL), turns="split", keep=["task"]))


def loader(data, max_tokens, **options):
    return plait.Loader(data, max_tokens=max_tokens, count="distinct", return_tensors="np", **options)


def rows_of(batches):
    real = [batch.info for batch in batches if not batch.info.filler]
    return [
        (info.datasets[row] if info.datasets else "", int(info.records[row]), int(info.windows[row]))
        for info in real
        for row in range(len(info.records))
    ]


@pytest.mark.parametrize("seed", range(24))
def test_every_record_comes_once_within_the_budget_and_a_task_that_fits_stays_together(seed):
    rng = random.Random(seed)
    records, data = tasks(seed, **rng.choice([{}, {"layout": "packed"}, {"padding_side": "left"}]))
    budget = max(len(record["ids"]) for record in records) + rng.choice([0, 5, 40, 300])
    options = {"shuffle": rng.random() < 0.7, "group_by_length": rng.random() < 0.7, "largest_first": seed % 2}
    batches = list(loader(data, budget, together="task", **options))

    assert sorted(record for _, record, _ in rows_of(batches)) == list(range(len(records)))
    assert all(distinct(rows_in(batch)) <= budget for batch in batches)
    batches_with = Counter(task for batch in batches for task in set(batch.info.raw["task"]))
    for task, count in batches_with.items():
        fits = distinct([record["ids"] for record in records if record["task"] == task]) <= budget
        assert (count == 1) == fits


def test_long_prefixes_are_compared_to_their_last_token_in_stores_that_are_joined():
    rng = random.Random(0)
    stem = [rng.randrange(70_000) for _ in range(3000)]
    records = [{"ids": [*stem[:stop], 1, 2], "task": 0} for stop in (15, 16, 17, 48, 1007, 1008, 1009, 2999, 3000)]
    spec = plait.Spec({"text": stream()}, main="text", keep=["task"])
    data = plait.concat([plait.prepare(records[:4], spec), plait.prepare(records[4:], spec)])
    fewest = distinct([record["ids"] for record in records])
    assert [len(loader(data, budget, together="task")) for budget in (fewest, fewest - 1)] == [1, 2]


@pytest.mark.parametrize("budget", [260, 400, 2000])
@pytest.mark.parametrize("together", [None, "task"])
def test_a_split_chats_turns_stay_together_while_they_fit(budget, together):
    data = chats(0)
    whole = {}
    for batch in plait.Loader(data, batch_size=1, return_tensors="np"):
        whole.setdefault(int(batch.info.records[0]), []).extend(rows_in(batch))
    budget = max(budget, *(len(row) for rows in whole.values() for row in rows))
    batches = list(loader(data, budget, together=together))

    assert sorted(rows_of(batches)) == sorted(rows_of(plait.Loader(data, batch_size=7, return_tensors="np")))
    assert all(distinct(rows_in(batch)) <= budget for batch in batches)
    assert max(sum(map(len, rows_in(batch))) for batch in batches) > 2 * budget
    batches_with = Counter(record for batch in batches for record in set(batch.info.records.tolist()))
    assert all(batches_with[record] == 1 for record, rows in whole.items() if distinct(rows) <= budget)


def test_the_prompt_of_several_choices_counts_once():
    records = [
        {"prompt": f"{number} " + "owls hunt " * 30, "choices": ["at noon", "at night", "no"], "label": 1}
        for number in range(6)
    ]
    data = plait.prepare(records, plait.recipes.multiple_choice(tokenizer(GPT2)))
    [group] = [name for name, field in data.spec.fields.items() if isinstance(field, plait.Group)]
    [text] = data.spec.fields[group].fields
    one = distinct(rows_in(data.spec.collate(records[:1], return_tensors="np")[group][text]))
    assert [len(batch.info.records) for batch in loader(data, 2 * one)] == [2, 2, 2]
    with pytest.raises(plait.SpecError, match=f"can take {one} distinct tokens"):
        loader(data, one - 1)


def test_members_that_are_drawn_are_counted_as_each_epoch_draws_them():
    rng = random.Random(0)
    records = [{"members": [{"ids": row} for row in grown(rng, 6)]} for _ in range(40)]
    group = plait.Group(plait.Take("members", 3, pick="random"), {"text": stream()})
    batches = loader(plait.prepare(records, plait.Spec({"g": group})), 150)
    for _ in range(3):
        costs = [
            sum(
                distinct(
                    [
                        row
                        for row, owner in zip(rows_in(batch["g"]["text"]), batch["g"]["owner"], strict=True)
                        if owner == record
                    ]
                )
                for record in range(len(batch.info.records))
            )
            for batch in batches
        ]
        assert 140 < max(costs) <= 150


@pytest.mark.parametrize(
    "field",
    [
        lambda: plait.Text("{text}", tokenizer(BERT)),
        lambda: plait.Text("{text}", tokenizer(GPT2), padding_side="left", position_ids=False),
        lambda: plait.Tokens("ids", aligned={"labels": "ids", "token_type_ids": "ids"}),
    ],
)
def test_rows_that_a_model_would_not_share_count_in_full(field):
    records = [{"text": "owls " * 20 + str(number), "ids": [7] * 20 + [number], "task": 0} for number in range(9)]
    data = plait.prepare(records, plait.Spec({"x": field()}, main="x", keep=["task", "text", "ids"]))
    assert all(batch["attention_mask"].sum() <= 100 for batch in loader(data, 100, together="task"))


def test_epochs_differ_and_each_is_reproducible():
    data = chats(1)
    first, again = loader(data, 600), loader(data, 600, num_workers=1)
    epochs = [rows_of(first), rows_of(first)]
    assert epochs[0] != epochs[1]
    assert epochs == [rows_of(again), rows_of(again)]


def mixed(**options):
    return plait.mix({"one": chats(2), "other": chats(3, 7)}, **options)


SOURCES = {
    "a view": lambda: chats(2).select([9, 3, 4, 0, 11, 12, 17, 5]),
    "a mix": lambda: mixed(weights={"one": 1, "other": 3}),
    "a mix by tokens": lambda: mixed(weights={"one": 1, "other": 1}, by="tokens"),
    "separate batches": lambda: mixed(separate=True),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("together", [None, "task"])
def test_a_run_resumes_with_the_same_batches_or_on_other_ranks_with_the_remaining_rows(source, together):
    data = SOURCES[source]()

    def ranks(count):
        return [loader(data, 300, together=together, rank=rank, world_size=count) for rank in range(count)]

    whole = [list(each) for each in ranks(2)]
    assert len(whole[0]) == len(whole[1]) == len(ranks(2)[0])
    assert all(distinct(rows_in(batch)) <= 300 for batches in whole for batch in batches)
    stopped = ranks(2)[0]
    next(iter(stopped))
    state = json.loads(json.dumps(stopped.state_dict()))
    for count in (2, 3):
        resumed = ranks(count)
        for each in resumed:
            each.load_state_dict(state)
        rest = [list(each) for each in resumed]
        assert len(set(map(len, rest))) == 1
        assert Counter(rows_of(chain(*rest))) == Counter(rows_of(whole[0][1:] + whole[1][1:]))
        assert count == 3 or plain(rest) == plain([batches[1:] for batches in whole])


def test_a_mix_that_takes_part_of_a_dataset_takes_whole_records_and_comes_to_all():
    data = chats(4, 30)
    sizes = Counter(record for _, record, _ in rows_of(plait.Loader(data, batch_size=9, return_tensors="np")))
    third = -(-sizes.total() // 3)
    batches = loader(plait.mix({"chats": data}, weights={"chats": 1}, size=third), 1000)
    epochs = [Counter(record for _, record, _ in rows_of(batches)) for _ in range(3)]
    assert all(sum(count != sizes[record] for record, count in epoch.items()) <= 2 for epoch in epochs)
    assert sum(epochs, Counter()) >= sizes


def test_records_that_must_stay_apart_do():
    records, _ = tasks(0)
    data = plait.prepare(records, plait.Spec({"text": stream(), "task": plait.Value("task", "int64")}, main="text"))
    batches = list(loader(data, 200, distinct="task"))
    assert len(rows_of(batches)) == len(records)
    assert all(len(set(batch["task"])) == len(batch["task"]) and distinct(rows_in(batch)) <= 200 for batch in batches)


def test_a_state_names_the_way_of_counting():
    _, data = tasks(0)
    padded, together = plait.Loader(data, max_tokens=200), loader(data, 200, together="task")
    assert not {"count", "together"} & padded.state_dict().keys()
    with pytest.raises(plait.Error, match=r"count='padded' \(now 'distinct'\)"):
        together.load_state_dict(padded.state_dict())
    with pytest.raises(plait.Error, match=r"together='task' \(now None\)"):
        loader(data, 200).load_state_dict(together.state_dict())


@pytest.mark.parametrize(
    ("options", "layout", "message"),
    [
        ({"batch_size": 4, "count": "distinct"}, {}, "Pass max_tokens"),
        ({"max_tokens": 200, "count": "unique"}, {}, "count .*padded"),
        ({"max_tokens": 200, "together": "task"}, {}, 'Pass count="distinct"'),
        ({"max_tokens": 200, "count": "distinct", "together": "tasks"}, {}, "together must name .* 'task'"),
        ({"max_tokens": 200, "count": "distinct", "together": "task", "distinct": True}, {}, "Leave one out"),
        ({"max_tokens": 200, "count": "distinct"}, {"layout": "packed", "width": 200}, "has a width"),
        ({"max_tokens": 5, "count": "distinct"}, {}, "alone is over max_tokens=5"),
    ],
)
def test_what_cannot_be_kept_to_is_refused(options, layout, message):
    with pytest.raises(plait.SpecError, match=message):
        plait.Loader(tasks(0, **layout)[1], **options)


def test_inspect_recommends_it_where_rows_share_and_its_setting_works():
    rng = random.Random(0)
    prompts = [[rng.randrange(999) for _ in range(50)] for _ in range(20)]
    records = [{"ids": [*prompts[n % 20], n], "task": n % 20, "source": "a", "number": n} for n in range(120)]
    spec = plait.Spec({"text": stream()}, main="text", keep=["source", "number", "task"])
    assert "count=\"distinct\", together='task'" in " ".join(str(plait.inspect(plait.prepare(records, spec))).split())
    assert 'count="distinct"' not in str(plait.inspect(plait.prepare(records[:20], spec)))
    assert "shared among the rows of a record" in " ".join(str(plait.inspect(chats(0))).split())
