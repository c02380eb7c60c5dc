"""Ranges of ranks, members' ids and known positives."""

import random

import pytest
from lengths import cost, loader
from pinned import TOKENIZER

import plait
from plait import Group, Spec, Take, Tokens, recipes


@pytest.mark.parametrize("short", ["keep", "repeat"])
@pytest.mark.parametrize("pick", ["first", "rotate", "random"])
@pytest.mark.parametrize("ranks", [(2, 6), (3, None)])
def test_a_range_of_ranks_is_drawn_from_as_if_it_were_the_whole_list(ranks, pick, short):
    rng = random.Random(0)
    lists = [[{"ids": [9] * rng.randint(1, 30), "n": rng.random()} for _ in range(size % 10)] for size in range(40)]
    take = Take("m", 3, pick=pick, short=short, sort="-n", ranks=ranks)
    spec = Spec({"a": Tokens("a"), "g": Group(take, {"text": Tokens("ids", layout="packed")})})
    batches = loader(plait.prepare([{"a": [1], "m": members} for members in lists], spec), max_tokens=100)
    seen = [set() for _ in lists]
    for batch in (batch for _ in range(25) for batch in batches):
        assert cost(batch) <= 100
        for owner, place in zip(batch["g"]["owner"], batch.info.members["g"], strict=True):
            seen[batch.info.records[owner]].add(place)
    for members, places in zip(lists, seen, strict=True):
        within = sorted(range(len(members)), key=lambda place: -members[place]["n"])[slice(*ranks)]
        assert places == set(within[:3] if pick == "first" else within)


def test_ranks_that_cannot_hold_are_refused():
    for options in ({"ranks": 5}, {"ranks": (5, 5)}, {"ranks": (-1, 2)}, {"ranks": (0, 2), "short": "error"}):
        with pytest.raises(plait.SpecError, match="ranks"):
            Take("m", 3, **options)
    spec = recipes.retrieval(TOKENIZER, group_size=3, negative_ranks=(2, 9), short="error")
    with pytest.raises(plait.RecordError, match="it has 3 of the 4 members needed"):
        spec.collate([{"query": "a", "pos": "b", "neg": list("cde")}], epoch=0, return_tensors="np")


def test_members_keep_the_ids_that_their_files_give_them():
    spec = recipes.retrieval(TOKENIZER, pick="first")
    inline = [{"query": "a", "pos": [{"docid": 7, "text": "b"}], "neg": ["c", {"id": "é", "text": "d"}]}]
    by_id, corpus = [{"query": "a", "pos": [2], "neg": ["1"]}], [{"_id": 1, "text": "b"}, {"_id": "2", "text": "c"}]
    for rows, tables, expected in [(inline, None, ["7", None, "é"]), (by_id, {"corpus": corpus}, ["2", "1"])]:
        [batch] = loader(plait.prepare(rows * 3, spec, tables=tables, part_records=2), batch_size=3, num_workers=1)
        assert batch.info.ids == spec.collate(rows * 3, tables=tables, return_tensors="np").info.ids
        assert batch.info.ids == {"passages": expected * 3}


@pytest.mark.parametrize("seed", range(3))
def test_no_known_positive_of_a_query_is_left_among_its_negatives(seed):
    pytest.importorskip("torch")
    rng, passages = random.Random(seed), [f"passage {number}" for number in range(15)]
    rows = [
        {"query": f"query {rng.randrange(12)}", "pos": rng.sample(passages, 2), "neg": rng.sample(passages, 3)}
        for _ in range(30)
    ]
    data = plait.prepare(rows, recipes.retrieval(TOKENIZER, group_size=3)).select(range(24))
    for batch in plait.Loader(data, batch_size=4):
        group, own = batch["passages"], [rows[number] for number in batch.info.records]
        members = zip(group["owner"], group["role"], batch.info.members["passages"], strict=True)
        texts = [own[owner]["neg" if role else "pos"][place] for owner, role, place in members]
        columns, masked = plait.ops.in_batch_targets(group)
        for row, column, mask in zip(own, columns, masked, strict=True):
            known = {text for other in rows[:24] if other["query"] == row["query"] for text in other["pos"]}
            assert mask.tolist() == [text in known and place != column for place, text in enumerate(texts)]
