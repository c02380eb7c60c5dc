"""One record as several rows: windows against the tokenizer's own overflow, and rows through the whole engine."""

import pickle
import random
from collections import Counter

import numpy as np
import pytest
from support import BERT, GPT2, ROBERTA, SMOL, T5, WORDS, XLMR, plain, sentence, tokenizer, unpadded

import plait
from plait import Group, Positions, Slot, Spec, Take, Text, Value


def collate(spec, records):
    return spec.collate(records, epoch=0, return_tensors="np")


def windowed(name=BERT, template="{text}", *, overlap=0, **options):
    return Text(template, name, slots={"text": Slot(cut="window", overlap=overlap)}, **options)


def documents(count, seed=0, most=60):
    rng = random.Random(seed)
    return [{"text": f"{number} {sentence(rng, 1, most)}", "number": number} for number in range(count)]


def rows_of(batches):
    return [
        row for batch in batches for row in zip(batch.info.records.tolist(), batch.info.windows.tolist(), strict=True)
    ]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR, T5, GPT2])
def test_windows_are_the_tokenizers_own_overflow(name):
    rng = random.Random(name)
    for _ in range(4):
        limit, overlap = rng.randint(32, 48), rng.randint(0, 8)
        records = [{"q": sentence(rng, 1, 4), "text": sentence(rng, 1, 90)} for _ in range(12)]
        slots = {"text": Slot(cut="window", overlap=overlap)}
        batch = collate(Spec({"x": Text("{q}", name, pair="{text}", max_length=limit, slots=slots)}), records)
        columns = ([record[column] for record in records] for column in ("q", "text"))
        overflow = {"truncation": "only_second", "stride": overlap, "return_overflowing_tokens": True}
        expected = tokenizer(name)(*columns, max_length=limit, **overflow)
        assert {key: unpadded(batch, key) for key in batch} == {key: expected[key] for key in batch}
        assert batch.info.records.tolist() == expected["overflow_to_sample_mapping"]


@pytest.mark.parametrize("name", [GPT2, SMOL, BERT])
@pytest.mark.parametrize("options", [{}, {"layout": "packed"}, {"shift": True}, {"padding_side": "left"}])
@pytest.mark.parametrize("overlap", [0, 3])
def test_every_token_after_the_first_is_a_target_once(name, options, overlap):
    stream = windowed(
        name, "Title: {number}\n{text}", overlap=overlap, max_length=20, supervise=True, add_eos=True, **options
    )
    whole = Spec({"x": Text("Title: {number}\n{text}", name, add_eos=True)})
    for record in documents(8):
        batch = collate(Spec({"x": stream}), [record])
        labels = batch["shift_labels"] if options.get("shift") else batch["labels"][:, 1:]
        assert labels[labels != -100].tolist() == unpadded(collate(whole, [record]))[0][1:]
        assert max(np.diff(batch["cu_seq_lens_q"]) if "seq_idx" in batch else batch["attention_mask"].sum(1)) <= 20


def test_a_supervised_window_has_overlap_and_one_more_token_before_its_first_target():
    text = {"text": " ".join("abcdefghij")}
    batch = collate(Spec({"x": windowed(GPT2, overlap=2, max_length=6, supervise=True)}), [text])
    a, b, c, d, e, f, g, h, i, j = tokenizer(GPT2)(text["text"]).input_ids
    assert unpadded(batch) == [[a, b, c, d, e, f], [d, e, f, g, h, i], [g, h, i, j]]
    assert unpadded(batch, "labels") == [[a, b, c, d, e, f], [-100] * 3 + [g, h, i], [-100] * 3 + [j]]


def test_an_answer_and_the_other_fields_are_repeated_with_each_window():
    slots = {"text": Slot(cut="window"), "answer": Slot(choices=["yes", "no"])}
    fields = {
        "x": Text("{text}\nOwls? {answer}", GPT2, max_length=12, slots=slots),
        "number": Value("number", "int64"),
        "notes": Group(Take("notes"), {"text": Text("{text}", GPT2)}),
    }
    records = [
        {"text": " ".join(["night"] * count), "answer": "no", "number": count, "notes": ["a", "b"]} for count in (16, 2)
    ]
    spec = Spec(fields, main="x", keep=["number"])
    for batch in (collate(spec, records), collate(spec.for_inference(), records)):
        assert rows_of([batch]) == [(0, 0), (0, 1), (0, 2), (1, 0)]
        assert batch["number"].tolist() == batch.info.raw["number"] == [16, 16, 16, 2]
        assert batch["notes"]["sizes"].tolist() == [2] * 4
        assert batch["choices"]["gold"].tolist() == [1] * 4
    assert unpadded(collate(spec.for_inference(), records)) == [row[:-1] for row in unpadded(collate(spec, records))]


@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"layout": "packed"}])
def test_positions_follow_into_every_window_that_holds_them(options):
    words = [word for word in WORDS if word.isalpha() and word != "unbelievably"]
    starts = [len(" ".join(words[:number])) + bool(number) for number in range(len(words))]
    record = {
        "text": " ".join(words),
        "spans": [[start, start + len(word)] for start, word in zip(starts, words, strict=True)],
    }
    batch = collate(
        Spec({"x": windowed(overlap=4, max_length=8, **options), "at": Positions("spans", "x")}, main="x"), [record]
    )
    at = batch["at"]
    assert tokenizer(BERT).convert_ids_to_tokens(batch["input_ids"][at["row"], at["col"]]) == [
        words[n] for n in at["index"]
    ]
    assert at["sizes"].tolist() == [6, 6, 6, 6, 6, 5]


def test_a_span_that_no_window_holds_is_refused():
    record = {"text": "owls hunt at night while rivers freeze", "span": [5, 31]}
    with pytest.raises(plait.RecordError, match=r"no window holds all of place 0\. Raise overlap"):
        collate(Spec({"x": windowed(max_length=5), "at": Positions("span", "x")}), [record])


def test_another_slot_is_cut_only_if_the_window_could_not_move_on():
    def spec(question=None, **options):
        slots = {"text": Slot(cut="window", overlap=4), "q": question or Slot()}
        return Spec({"x": Text("{q}", BERT, pair="{text}", max_length=23, slots=slots, **options)})

    short, long = ({"q": "why " * count, "text": "owl " * 40} for count in (15, 16))
    data = plait.prepare([short, long], spec())
    assert (data.summary.kept, data.summary.cut) == (1, 1)
    assert [(len(data[n]["input_ids"]), int((data[n]["token_type_ids"][0] == 0).sum()) - 2) for n in (0, 1)] == [
        (36, 15),
        (6, 9),
    ]
    with pytest.raises(plait.RecordError, match=r"field 'q'.*no room to move on"):
        collate(spec(Slot(cut="never")), [long])
    with pytest.warns(UserWarning, match="Skipped 1 of 2"):
        assert plait.prepare([short, long], spec(too_long="skip")).summary.reasons == {"too long": 1}


@pytest.fixture(scope="module")
def data():
    records = documents(30)
    records[4], records[20] = {"text": None}, records[2]
    spec = Spec({"x": windowed(overlap=2, max_length=16), "number": Value("number", "int64")}, main="x")
    with pytest.warns(UserWarning, match="Skipped 1"):
        return plait.prepare(records, spec, on_error="skip", part_records=7)


def tokens_by_row(data):
    numbers = np.flatnonzero(data.lengths("x")).tolist()
    return {(number, window): row for number in numbers for window, row in enumerate(unpadded(data[number]))}


def test_a_store_holds_the_rows_that_collate_gives(data):
    records = documents(30)
    for number in (0, 7, 29):
        assert plain(data[number]) == plain(collate(data.spec, [records[number]]))
        assert data.lengths("x")[number] == data[number]["attention_mask"].sum()
    assert (len(data), data.summary.kept, data.summary.cut) == (29, 29, 0)
    assert plain(data[20]) == plain(data[2])


@pytest.mark.parametrize("size", [{"batch_size": 5}, {"max_tokens": 50}, {"batch_size": 3, "distinct": True}])
def test_ranks_share_out_the_rows_and_resume_on_another_number_of_them(data, size):
    def loaders(world_size):
        return [
            plait.Loader(data, **size, rank=n, world_size=world_size, return_tensors="np") for n in range(world_size)
        ]

    before = loaders(2)
    batches = [batch for loader in before for _, batch in zip(range(3), loader, strict=False)]
    for loader in loaders(3):
        loader.load_state_dict(before[0].state_dict())
        batches += [batch for batch in loader if not batch.info.filler]
    found = list(zip(rows_of(batches), (row for batch in batches for row in unpadded(batch)), strict=True))
    assert sorted(found) == sorted(tokens_by_row(data).items())
    assert all(batch["input_ids"].size <= size.get("max_tokens", 80) for batch in batches)
    assert rows_of([pickle.loads(pickle.dumps(batches[0]))]) == rows_of(batches[:1])


def test_views_and_mixes_keep_a_records_rows(data):
    rest, part = data.split(0.3, by="x")
    assert (2 in part.origins) == (20 in part.origins)
    other = plait.prepare(documents(3, seed=1), data.spec)
    joined = plait.concat([part, other, rest.with_spec(data.spec)]).with_values({"place": np.arange(32)})
    sources = [*((data, n) for n in part.origins), *((other, n) for n in range(3)), *((data, n) for n in rest.origins)]
    for place, (source, number) in enumerate(sources):
        assert unpadded(joined[place]) == unpadded(source[number])
        assert set(joined[place]["place"].tolist()) == {place}

    batches = list(plait.Loader(plait.mix({"a": data, "b": other}), batch_size=4, return_tensors="np"))
    names = [name for batch in batches for name in batch.info.datasets]
    expected = [(name, row) for name, each in {"a": data, "b": other}.items() for row in tokens_by_row(each)]
    assert Counter(zip(names, rows_of(batches), strict=True)) == Counter(expected)


def test_collect_gives_each_record_its_rows_in_order(data):
    def outputs(batch):
        return {
            "ids": np.where(batch["attention_mask"], batch["input_ids"], -100),
            "windows": batch.info.windows.tolist(),
        }

    found = plait.collect(plait.Loader(data, max_tokens=40, return_tensors="np"), outputs)
    assert found[4] is None
    rows = {
        (number, window): ids[ids != -100].tolist()
        for number, own in enumerate(found)
        for window, ids in (zip(own["windows"], own["ids"], strict=True) if own else ())
    }
    assert list(rows.items()) == list(tokens_by_row(data).items())


def test_inspect_shows_the_rows(data):
    report = plait.inspect(data, records=[max(range(30), key=data.lengths("x").__getitem__)])
    assert "rows of a record" in str(report)
    assert "row 1" in str(report)


def test_two_streams_with_windows_must_agree():
    with pytest.raises(plait.RecordError, match="gives 2 rows in 'a' and 1 in 'b'"):
        collate(Spec({"a": windowed(max_length=5), "b": windowed(max_length=9)}), [{"text": "a b c d"}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda: {"x": Text("{text}", BERT, slots={"text": Slot(overlap=2)})}, "needs cut='window'"),
        (lambda: {"x": windowed(overlap=8, max_length=10)}, "no room to move on"),
        (lambda: {"x": windowed(template="{text} {text}")}, "once in its template"),
        (lambda: {"g": Group(Take("m"), {"x": windowed()})}, "is in a group"),
        (lambda: {"x": windowed(), "y": Text("{@x}", BERT)}, "cannot borrow"),
        (lambda: {"x": plait.Chat("m", SMOL, slots={"user": Slot(cut="window")})}, "no windows"),
    ],
)
def test_windows_that_cannot_work_are_refused(fields, message):
    with pytest.raises(plait.SpecError, match=message):
        Spec(fields())
