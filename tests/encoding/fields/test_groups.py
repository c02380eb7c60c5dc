"""Groups, their draws, values and the user's own tokens."""

import random
from collections import Counter

import numpy as np
import pytest
from support import BERT, plain, sentence, tokenizer, unpadded

import plait
from plait import Group, Positions, Spec, Take, Text, Tokens, Value


def numbered(*takes):
    return Spec({"id": Tokens("id"), "g": Group(takes, {"n": Value("text", "int64")})})


def members(spec, records, **options):
    group = spec.collate(records, return_tensors="np", **options)["g"]
    return [part.tolist() for part in np.split(group["n"], group["sizes"].cumsum()[:-1])]


def test_ragged_groups_keep_text_score_and_key_together():
    tok = tokenizer(BERT)
    spec = plait.recipes.retrieval(tok, group_size=3, pick="first")
    records = [
        {"query": "a", "pos": ["cat"], "neg": ["dog", "owl", "ant"], "pos_scores": [9], "neg_scores": [3, None, 1]},
        {"query": "b", "pos": "dog", "neg": []},
    ]
    passages = spec.collate(records, return_tensors="np")["passages"]
    assert [tok.decode(ids[1:-1]) for ids in unpadded(passages["text"])] == ["cat", "dog", "owl", "dog"]
    assert plain({key: passages[key] for key in ("sizes", "owner", "role", "score", "score_mask")}) == {
        "sizes": [3, 1],
        "owner": [0, 0, 0, 1],
        "role": [0, 1, 1, 0],
        "score": [9, 3, 0, 0],
        "score_mask": [True, True, False, False],
    }
    assert passages["key"][1] == passages["key"][3]
    assert len(set(passages["key"].tolist())) == 3


@pytest.mark.parametrize(
    ("column", "record"),
    [
        ("m", {"m": [{"text": 1, "w": 5}, {"text": 2, "w": 6}]}),
        ("m", {"m": {"text": [1, 2], "w": [5, 6]}}),
        ({"text": "a", "w": "b.c"}, {"a": [1, 2], "b": {"c": [5, 6]}}),
        ("m", {"m": [{"text": 1}, {"text": 2, "w": 6}], "w": 5}),
    ],
)
def test_a_list_may_have_any_shape_and_a_member_sees_its_records_columns(column, record):
    spec = Spec({"g": Group(Take(column), {"n": Value("text", "int64"), "w": Value("w", "int64")})})
    group = spec.collate([record], return_tensors="np")["g"]
    assert (group["n"].tolist(), group["w"].tolist()) == ([1, 2], [5, 6])


def test_rotation_follows_simlm():
    spec = numbered(Take("pos", 1, pick="rotate"), Take("neg", 3, pick="rotate", short="repeat"))
    records = [{"id": [1], "pos": [0, 1], "neg": list(range(10, 10 + count))} for count in (2, 7)]
    for epoch in range(5):
        turn = epoch + 3
        expected = [[turn % 2, *(10 + (turn * 3 + j) % count for j in range(3))] for count in (2, 7)]
        assert members(spec, records, epoch=epoch, seed=3) == expected


def test_a_random_pick_is_uniform_without_repeats_and_fresh_each_epoch():
    spec = numbered(Take("m", 2, pick="random"))
    records = [{"id": [number], "m": [0, 1, 2, 3]} for number in range(2400)]
    first, second = members(spec, records, epoch=0), members(spec, records, epoch=1)
    counts = Counter(map(tuple, first))
    assert set(counts) == {(a, b) for a in range(4) for b in range(4) if a != b}
    assert all(150 < count < 250 for count in counts.values())
    assert 150 < sum(a == b for a, b in zip(first, second, strict=True)) < 250
    assert first != members(spec, records, epoch=0, seed=1)
    assert members(spec, records[::-1][:9], epoch=0) == first[::-1][:9]


def test_collate_refuses_to_freeze_a_draw():
    with pytest.raises(plait.SpecError, match="Pass epoch="):
        members(numbered(Take("m", 2, pick="random")), [{"id": [1], "m": [1, 2, 3]}])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sort": "-s"}, [3, 1]),
        ({"sort": "s"}, [0, 1]),
        ({"sort": "-s", "sort_first": False}, [1, 0]),
    ],
)
def test_sorting_is_stable_and_info_names_each_members_place(options, expected):
    record = {"id": [1], "m": {"text": [0, 1, 2, 3], "s": [0.1, 0.5, 0.5, 0.9]}}
    batch = numbered(Take("m", 2, **options)).collate([record], return_tensors="np")
    assert batch["g"]["n"].tolist() == batch.info.members["g"].tolist() == expected


def test_a_short_list_stays_short_repeats_or_is_an_error():
    records = [{"id": [1], "m": [4, 5]}, {"id": [1], "m": []}]
    assert members(numbered(Take("m", 3)), records) == [[4, 5], []]
    assert members(numbered(Take("m", 3, short="repeat")), records) == [[4, 5, 4], []]
    with pytest.raises(plait.RecordError, match="record 0, field 'm': it has 2 of the 3 members needed"):
        members(numbered(Take("m", 3, short="error")), records)


@pytest.mark.parametrize("seed", range(4))
def test_the_loader_equals_collate_and_a_slow_oracle(seed):
    rng, tok = random.Random(seed), tokenizer(BERT)
    texts = [f"{number} {sentence(rng, 1, 30)}" for number in range(25)]

    def passages(least, among):
        chosen = rng.choices(among, k=rng.randint(least, 6))
        return [
            {"title": rng.choice([None, "", "Owl"]), "text": texts[n], "score": rng.choice([None, n])} for n in chosen
        ]

    records = [
        {"query": f"{n} {sentence(rng)}", "positives": passages(1, range(9)), "negatives": passages(0, range(9, 25))}
        for n in range(60)
    ]
    spec = plait.recipes.retrieval(tok, group_size=4, passage_max_length=20, padding_side=["left", "right"][seed % 2])
    loader = plait.Loader(plait.prepare(records, spec, part_records=17), batch_size=7, seed=seed, return_tensors="np")
    for epoch in range(2):
        for batch in loader:
            chosen, group = [records[number] for number in batch.info.records], batch["passages"]
            assert plain(batch) == plain(spec.collate(chosen, epoch=epoch, seed=seed, return_tensors="np"))
            assert group["sizes"].tolist() == [1 + min(3, len(record["negatives"])) for record in chosen]
            for row, place in enumerate(batch.info.members["passages"]):
                passage = chosen[group["owner"][row]][["positives", "negatives"][group["role"][row]]][place]
                expected = tok(*filter(None, [passage["title"], passage["text"]]), truncation=True, max_length=20)
                assert unpadded(group["text"])[row] == expected["input_ids"]
                assert unpadded(group["text"], "token_type_ids")[row] == expected["token_type_ids"]
                assert (group["score"][row] if group["score_mask"][row] else None) == passage["score"]


CORPUS = [{"_id": "d7", "title": "Owl", "text": "hunts at night", "year": 1}, {"_id": 3, "text": "a river", "year": 2}]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (lambda tok: Text("{title}", tok, pair="{text}"), ["a river", "owl [SEP] hunts at night"]),
        (lambda tok: Text("{q}", tok, pair="{text}"), ["who [SEP] a river", "who [SEP] hunts at night"]),
    ],
)
def test_members_come_from_a_table_by_id_in_the_store_and_in_collate(field, expected):
    tok = tokenizer(BERT)
    spec = Spec({"g": Group(Take("ids", table="docs"), {"text": field(tok), "year": Value("year", "int8")})})
    records = [{"q": "who", "ids": ["3", "d7"]}]
    (batch,) = plait.Loader(plait.prepare(records, spec, tables={"docs": CORPUS}), batch_size=1, return_tensors="np")
    assert [tok.decode(ids[1:-1]) for ids in unpadded(batch["g"]["text"])] == expected
    assert batch["g"]["year"].tolist() == [2, 1]
    for table in (CORPUS, {row["_id"]: row for row in CORPUS}):
        assert plain(spec.collate(records, tables={"docs": table}, return_tensors="np")) == plain(batch)


def test_the_declared_dtype_holds_whatever_the_first_record_has():
    spec = Spec({"y": Value("y", "float32"), "v": Value("v", "int16", size=2, optional=True)})
    batch = spec.collate([{"y": 1}, {"y": 0.75, "v": [1, "2"]}, {"y": " 1e2 "}], return_tensors="np")
    assert plain(batch) == {"y": [1, 0.75, 100], "v": [[0, 0], [1, 2], [0, 0]], "v_mask": [False, True, False]}
    assert (batch["y"].dtype, batch["v"].dtype) == (np.float32, np.int16)


def test_a_whole_number_typed_as_text_keeps_every_digit():
    batch = Spec({"y": Value("y", "int64")}).collate([{"y": "-9007199254740993"}], return_tensors="np")
    assert batch["y"].tolist() == [-9007199254740993]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", 0.7),
        ("int8", 300),
        ("float32", "1,5"),
        ("float32", float("nan")),
        ("float16", 1e9),
        ("bool", 2),
        ("int64", [1]),
    ],
)
def test_a_value_that_its_dtype_cannot_hold_is_an_error(dtype, value):
    with pytest.raises(plait.RecordError, match="record 1, field 'y': it must be"):
        Spec({"y": Value("y", dtype)}).collate([{"y": 1}, {"y": value}], return_tensors="np")


def test_a_position_moves_with_left_padding():
    spec = Spec({"s": Tokens("ids", padding_side="left", width=4), "at": Positions("at", "s")})
    batch = spec.collate([{"ids": [7, 8], "at": [1]}], return_tensors="np")
    assert plain(batch["at"]) == {"row": [0], "col": [3], "sizes": [1], "index": [0]}


@pytest.mark.parametrize("seed", range(24))
def test_tokens_aligned_columns_and_positions_equal_a_slow_oracle(seed):
    rng = random.Random(seed)
    cut, side, limit = rng.choice(["end", "start", "middle"]), rng.choice(["left", "right"]), rng.randint(1, 9)
    pad, multiple = rng.choice([0, 77]), rng.choice([None, 4])
    records = []
    for _ in range(rng.randint(1, 30)):
        ids = rng.sample(range(100, 100_000), rng.randint(0, 12))
        records.append({"ids": ids, "w": [id / 2 for id in ids], "at": rng.sample(range(len(ids)), len(ids) // 2)})
    options = {"cut": cut, "padding_side": side, "max_length": limit, "pad_id": pad, "pad_to_multiple_of": multiple}
    spec = Spec({"s": Tokens("ids", aligned={"w": Value("w", "float32")}, **options), "at": Positions("at", "s")})
    for batch in plait.Loader(plait.prepare(records, spec, part_records=7), batch_size=4, return_tensors="np"):
        chosen, head = (
            [records[n] for n in batch.info.records],
            {"end": limit, "start": 0, "middle": (limit + 1) // 2}[cut],
        )
        kept = [r["ids"][:head] + r["ids"][head + max(0, len(r["ids"]) - limit) :] for r in chosen]
        width = -(-max(map(len, kept)) // (multiple or 1)) * (multiple or 1)

        def padded(rows, fill, width=width):
            return [[fill] * (width - len(r)) + r if side == "left" else r + [fill] * (width - len(r)) for r in rows]

        assert batch["s"]["input_ids"].tolist() == padded(kept, pad)
        assert batch["s"]["attention_mask"].tolist() == padded([[1] * len(ids) for ids in kept], 0)
        assert batch["s"]["w"].tolist() == padded([[id / 2 for id in ids] for ids in kept], 0)
        wanted = [r["ids"][at] for r, ids in zip(chosen, kept, strict=True) for at in r["at"] if r["ids"][at] in ids]
        assert batch["s"]["input_ids"][batch["at"]["row"], batch["at"]["col"]].tolist() == wanted


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"ids": [1, -2], "labels": [1, 2]}, "field 'ids': it must be a list of token ids"),
        ({"ids": "12", "labels": [1, 2]}, "field 'ids': it must be a list of token ids"),
        ({"ids": [1, 2], "labels": [1]}, r"field 'labels': \[1\] does not line up with the 2 tokens"),
        ({"ids": [1, 2], "labels": [1, 0.5]}, "field 'labels': each entry must be a whole number"),
        ({"ids": [1, 2], "labels": [1, 2], "at": [2]}, r"field 'at': \[2\] is not within its 2 tokens"),
    ],
)
def test_faulty_tokens_are_refused(record, message):
    spec = Spec({"s": Tokens("ids", aligned={"labels": "labels"}), "at": Positions("at", "s", optional=True)})
    with pytest.raises(plait.RecordError, match=message):
        spec.collate([record], return_tensors="np")
