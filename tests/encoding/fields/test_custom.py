"""A user's own field works wherever a built-in one does."""

import json
import random
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from lengths import flat, loader, on_ranks
from own_fields import Frames, Jittered, Reversed
from support import T5, plain, sentence, tokenizer, unpadded, write_jsonl

import plait
from plait import Group, Slot, Spec, Take, Text, Tokens


def records(count, seed=0):
    rng = random.Random(seed)
    return [
        {"n": 1000 * number, "frames": [[number, step] for step in range(rng.randrange(7))]} for number in range(count)
    ]


def both():
    return Spec({"n": Jittered("n"), "audio": Frames()})


def collate(spec, rows, **options):
    return plain(spec.collate(rows, return_tensors="np", **options))


def test_a_batch_holds_what_the_field_lays_out():
    rows = [{"frames": [[1, 2], [3, 4]]}, {"frames": []}, {"frames": [[5, 6]]}]
    batch = Spec({"audio": Frames()}).collate(rows, return_tensors="np")
    assert plain(batch.main) == {
        "values": [[[1, 2], [3, 4]], [[0, 0], [0, 0]], [[5, 6], [0, 0]]],
        "mask": [[1, 1], [0, 0], [1, 0]],
    }
    assert batch["values"].dtype == np.float32


@pytest.mark.parametrize("part_records", [1, 7, 1000])
def test_a_store_and_its_views_give_the_batches_of_collate(part_records):
    rows, spec = records(40), both()
    pieces = [plait.load(plait.prepare(some, spec, part_records=part_records).path) for some in (rows[:15], rows[15:])]
    chosen = list(range(39, 0, -2))
    batching = loader(plait.concat(pieces).select(chosen), max_tokens=20, seed=5)
    for epoch in range(2):
        batches = list(batching)
        assert sorted(flat(batches)) == list(range(len(chosen)))
        for batch in batches:
            assert batch["audio"]["mask"].size <= 20
            own = [rows[chosen[number]] for number in batch.info.records]
            assert plain(batch) == collate(spec, own, epoch=epoch, seed=5)


def test_a_draw_depends_on_the_record_the_field_the_seed_and_the_epoch():
    spec = Spec({"a": Jittered("n"), "b": Jittered("n"), "ids": Tokens("ids")})
    rows = [{"n": 0, "ids": [number]} for number in range(30)]  # the fields themselves store the same for each
    first, *others = (collate(spec, rows, epoch=epoch, seed=seed) for epoch, seed in [(0, 0), (1, 0), (0, 1)])
    assert len(set(first["a"])) > 25
    assert all(first["a"] != other for other in [first["b"], *(each["a"] for each in others)])
    with pytest.raises(plait.SpecError, match=r"Pass epoch=, or set varies = False"):
        spec.collate(rows, return_tensors="np")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_resume_a_mix_with_the_same_draws(start_method):
    small, large = (plait.prepare(records(count, count), both()) for count in (3, 30))
    mixed = plait.mix({"small": small, "large": large}, weights={"small": 1, "large": 1})
    whole = loader(mixed, max_tokens=24)
    batches, states = zip(*((batch, json.dumps(whole.state_dict())) for batch in whole), strict=True)
    resumed = loader(mixed, max_tokens=24, num_workers=1, start_method=start_method)
    resumed.load_state_dict(json.loads(states[1]))
    assert plain(list(resumed)) == plain(list(batches[2:]))
    draws = [n for batch in batches for n, name in zip(batch["n"], batch.info.datasets, strict=True) if name == "small"]
    assert len(set(draws)) > 12  # three records, each drawn afresh whenever it comes again


def test_it_reads_a_stream_with_its_windows_and_keeps_text_as_text():
    rows = [{"text": sentence(random.Random(seed), 1, 30) + " <extra_id_0>"} for seed in range(6)]
    text = Text("{text}", tokenizer(T5), max_length=12, slots={"text": Slot(cut="window", escape="always")})
    own, built_in = (plait.prepare(rows, Spec({"text": field}), part_records=4) for field in (Reversed(text), text))
    [batch], [expected] = (loader(data, batch_size=999, shuffle=False) for data in (own, built_in))
    assert unpadded(batch) == unpadded(expected)
    assert unpadded(batch, "labels") == [row[::-1] for row in unpadded(expected)]
    assert plain([batch.info.records, batch.info.windows]) == plain([expected.info.records, expected.info.windows])
    assert tokenizer(T5).convert_tokens_to_ids("<extra_id_0>") not in batch["input_ids"]
    assert own.lengths("text.input_ids").tolist() == built_in.lengths("text").tolist()


def test_a_cut_is_counted_and_inference_takes_the_fields_other_form():
    spec, rows = Spec({"ids": Reversed(Tokens("ids", max_length=2))}), [{"ids": [1, 2, 3]}, {"ids": [4]}]
    assert plait.prepare(rows, spec).summary.cut == 1
    assert list(spec.collate(rows, return_tensors="np").main) == ["input_ids", "attention_mask", "widths", "labels"]
    assert "labels" not in collate(spec.for_inference(), rows)


def test_in_a_group_each_member_has_its_own_draw():
    group = Group(Take("members", 2, pick="random"), {"ids": Tokens("ids"), "n": Jittered("n")})
    rows = [{"members": [{"ids": [7], "n": 1000 * (3 * row + each)} for each in range(3)]} for row in range(5)]
    spec = Spec({"g": group})
    [batch] = loader(plait.prepare(rows, spec, part_records=2), batch_size=5, shuffle=False)
    assert plain(batch) == collate(spec, rows, epoch=0)
    assert (batch["g"]["n"] // 1000).tolist() == (3 * batch["g"]["owner"] + batch.info.members["g"]).tolist()
    assert len(set((batch["g"]["n"] % 1000).tolist())) == 10


@pytest.mark.parametrize(
    ("field", "key"),
    [(Reversed(Tokens("ids")), "labels"), (Tokens("ids", aligned={"shift_labels": "ids"}), "shift_labels")],
)
def test_a_filler_has_no_targets(field, key):
    data = plait.prepare([{"ids": [5, 6]}], Spec({"ids": field}))
    [real], [filler] = on_ranks(data, 2, batch_size=1)
    assert sorted(real[key][0]) == [5, 6]
    assert filler[key].tolist() == [[-100, -100]]


def test_a_record_that_encode_refuses_is_named_or_skipped(tmp_path):
    rows = records(20)
    rows[4]["frames"], rows[5]["frames"], rows[13] = [[1, 2, 3]], [["x", 2]], {"n": 1}
    path = write_jsonl(tmp_path / "train.jsonl", rows)
    with pytest.raises(plait.RecordError, match=r"line 5, field 'frames': Frames.encode\(\) refused it: cannot resh"):
        plait.prepare(path, both())
    with pytest.warns(UserWarning, match="Skipped 3 of 20"):
        data = plait.prepare(path, both(), on_error="skip", part_records=2)
    assert data.summary.reasons == {"refused by Frames": 2, "missing column": 1}
    [batch] = loader(data, batch_size=20, shuffle=False)
    assert plain(batch) == collate(both(), [rows[number] for number in batch.info.records], epoch=0)


def test_a_column_that_may_be_lacking_is_none():
    @dataclass(frozen=True)
    class HasTitle(plait.Field):
        def reads(self):
            return ["title"]

        def may_lack(self):
            return ["title"]

        def encode(self, records):
            return {"has": [title is not None for title in records["title"]]}

        def lay_out(self, stored, keys):
            return stored["has"]

    assert collate(Spec({"has": HasTitle()}), [{"title": "a"}, {"text": "b"}], epoch=0) == {"has": [True, False]}


@dataclass(frozen=True)
class Stacked(plait.Field):
    column: str
    dtype: str = "float32"
    varies = False

    def reads(self):
        return [self.column]

    def encode(self, records):
        return {"values": np.array(records[self.column], self.dtype)}

    def lay_out(self, stored, keys):
        return stored["values"]


@pytest.mark.parametrize("inputs", [Tokens("ids"), Reversed(Tokens("ids")), Stacked("matrix"), Frames("matrix")])
@pytest.mark.parametrize("label", ["score", "scores"])
def test_a_label_does_not_make_copies_count_as_different(inputs, label):
    rows = [{"ids": [n % 10], "matrix": [[n % 10, 0]], "score": n, "scores": [n, 1]} for n in range(50)]
    fields = {"inputs": inputs, "target": Stacked(label)}
    data = plait.prepare(rows, Spec(fields))
    train, test = data.split(0.3)
    assert (len(set(train.origins % 10)), len(set(test.origins % 10))) == (7, 3)
    for batch in loader(data, batch_size=5, distinct=True):
        assert len(set(batch.info.records % 10)) == len(batch.info.records)
    keys = collate(Spec({"g": Group(Take("members"), fields)}), [{"members": rows}])["g"]["key"]
    assert keys == keys[:10] * 5
    assert len(set(keys)) == 10


def test_it_may_hold_the_query_of_a_groups_positives():
    group = Group(Take("pos", 1), {"ids": Tokens("ids")}, positives_of="query")
    spec = Spec({"query": Reversed(Tokens("query")), "g": group})
    rows = [{"query": [query], "pos": [{"ids": [pos]}]} for query, pos in [(1, 5), (1, 6), (2, 7)]]
    members = collate(spec, rows, epoch=0)["g"]
    *of_the_first, of_the_second = members["key"]
    assert members["positives"]["sizes"] == [2, 2, 1]
    assert sorted(members["positives"]["key"]) == sorted([*of_the_first * 2, of_the_second])


def test_a_draw_is_the_same_when_a_neighbour_turns_whole_numbers_into_floats():
    spec = Spec({"n": Jittered("n")})
    assert collate(spec, [{"n": 1}], epoch=0)["n"] == collate(spec, [{"n": 1}, {"n": 1.5}], epoch=0)["n"][:1]


def test_a_group_with_no_members_in_a_batch_keeps_its_entries():
    spec = Spec({"g": Group(Take("members", optional=True), {"audio": Frames()}), "n": Stacked("n")})
    data = plait.prepare([{"n": 0, "members": []}, {"n": 1, "members": [{"frames": [[1, 2]]}]}], spec)
    empty, full = (batch["g"]["audio"] for batch in loader(data, batch_size=1, shuffle=False))
    assert {key: (len(each), each.dtype) for key, each in empty.items()} == {key: (0, full[key].dtype) for key in full}


def test_a_record_of_an_odd_shape_is_named():
    rows = [{"x": [[0, 0]] * (1 if number == 80 else 2)} for number in range(100)]
    with pytest.raises(plait.RecordError, match=r"record 80.*\(1, 2\).* most records give .*\(2, 2\)"):
        plait.prepare(rows, Spec({"x": Stacked("x")}))


def test_padding_keeps_the_fill_and_the_rows_type():
    assert plait.Ragged.of([[True], []]).pad(-100).tolist() == [[1], [-100]]
    assert plait.Ragged.of([[1], []]).pad(0.5).tolist() == [[1], [0.5]]
    assert plait.Ragged.of([[True], []]).pad(0).dtype == np.bool_
    silence = Spec({"audio": Frames()}).collate([{"frames": []}], return_tensors="np")["values"]
    assert (silence.shape, silence.dtype) == ((1, 0, 2), np.float32)


def test_a_filler_has_no_unsigned_targets():
    _, [filler] = on_ranks(plait.prepare([{"x": 3}], Spec({"labels": Stacked("x", "uint8")})), 2, batch_size=1)
    assert filler["labels"].tolist() == [-100]


def faulty(**methods):
    return dataclass(frozen=True)(type("Faulty", (Jittered,), methods))("n")


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reads": lambda self: "n"}, "must return a list of columns"),
        ({"encode": lambda self, records: {"number": [1]}}, "one 'number' for each of 4 records"),
        ({"encode": lambda self, records: {"number": list("abcd")}}, "must return numbers"),
        ({"encode": lambda self, records: {"number": np.random.rand(4)}}, r"encode\(\) gave two different results"),
        ({"lay_out": lambda self, stored, keys: np.random.rand(4)}, r"lay_out\(\) gave two different results"),
        ({"lay_out": lambda self, stored, keys: [[1], [2, 3]]}, "must return a NumPy array"),
        ({"lengths": lambda self, stored: stored["number"]}, "must return a dict such as"),
        (
            {"lengths": lambda self, stored: {"x": 2}, "lay_out": lambda self, stored, keys: {"x": np.ones((4, 3))}},
            "over their budget",
        ),
        ({"lay_out": lambda self, stored, keys: np.ones((len(keys), 1 + stored["number"].max()))}, "counts as 0"),
        ({"encode": lambda self, records: {"number": np.subtract(records["number"], max(records["number"]))}}, "alone"),
        ({"__post_init__": lambda self: vars(self).update(most=self.most + 1)}, "changes an option each time"),
        ({"reads": lambda self: {"ids": Tokens("ids", padding_side="left")}}, "padding_side= would have no effect"),
    ],
)
def test_a_method_that_returns_the_wrong_thing_is_refused(methods, message):
    with pytest.raises(plait.SpecError, match=message):
        plait.prepare(records(4), Spec({"n": faulty(**methods)}))


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (
            lambda self, records: {"number": np.c_[records["number"]].repeat(1 + (64_000 in records["number"]), 1)},
            "shape",
        ),
        (lambda self, records: dict(records) | ({"b": [1]} if records["number"] == [64_000] else {}), "'b'"),
    ],
)
def test_arrays_that_differ_from_one_part_to_the_next_are_refused(encode, message):
    with pytest.raises(plait.SpecError, match=message):
        loader(plait.prepare(records(65), Spec({"n": faulty(encode=encode)}), part_records=1), batch_size=1)


def test_a_class_that_could_not_be_saved_or_would_be_ignored_is_refused():
    class Undecorated(plait.Field):
        def __init__(self, scale):
            self.scale = scale

    with pytest.raises(plait.SpecError, match="must be a dataclass"):
        Spec({"n": Undecorated(2)})
    for option in (tokenizer(T5), {1: 2}, np.int64(3)):
        with pytest.raises(plait.SpecError, match="The option most of Jittered is saved with the spec"):
            Spec({"n": Jittered("n", option)})
    with pytest.raises(plait.SpecError, match=r"lay_out\(\) would never be called"):
        type("Shouting", (Text,), {"lay_out": lambda self, stored, keys: {}})


def test_the_manuals_span_corruption_is_short_and_loses_no_token(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "fields.md").read_text(encoding="utf-8")
    code = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0]
    assert len(code.splitlines()) < 60
    (tmp_path / "corruption.py").write_text(code, encoding="utf-8")
    field = runpy.run_path(str(tmp_path / "corruption.py"))["SpanCorruption"](
        Tokens("ids"), first_sentinel=-1000, eos=1
    )
    rows = [{"ids": list(range(2, 2 + length))} for length in range(1, 200)]
    data = plait.prepare(rows, Spec({"text": field}))
    for batch in loader(data, max_tokens=600):
        assert batch["input_ids"].size + batch["labels"].size <= 600
        for number, inputs, labels in zip(batch.info.records, unpadded(batch), batch["labels"].tolist(), strict=True):
            labels = np.array(labels[: labels.index(1)])
            spans = {span[0]: span[1:].tolist() for span in np.split(labels, np.flatnonzero(labels < 0))[1:]}
            assert [each for id in inputs[:-1] for each in spans.get(id, [id])] == rows[number]["ids"]
            assert sum(map(len, spans.values())) == max(round(0.15 * (number + 1)), 1)


@dataclass(frozen=True)
class WholeNumber(plait.Field):
    varies = False

    def reads(self):
        return ["n"]

    def encode(self, records):
        return {"n": np.array([int(each) for each in records["n"]])}

    def lay_out(self, stored, keys):
        return stored["n"]


def test_a_group_of_only_a_number_of_your_own_takes_many_records_and_names_a_bad_one():
    spec = plait.Spec({"group": plait.Group(plait.Take({"n": "numbers"}), {"n": WholeNumber()})})
    data = plait.prepare([{"numbers": [number, 1]} for number in range(5000)], spec)
    [batch] = plait.Loader(data.select([4999]), batch_size=1, return_tensors="np")
    assert batch["group"]["n"].tolist() == [4999, 1]
    with pytest.raises(plait.RecordError, match="record 0"):
        plait.prepare([{"numbers": ["one"]}], spec)
