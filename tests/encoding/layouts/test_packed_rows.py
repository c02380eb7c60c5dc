"""`Packed(rows=)` gives batches of one shape, whose rows are full and hold whole sequences."""

import random
import re

import numpy as np
import pytest

import plait
from plait import Group, Loader, Packed, Spec, SpecError, Take, Tokens

ROWS, WIDTH = 4, 32


def documents(count, seed=0, longest=WIDTH):
    rng = random.Random(seed)
    lengths = [rng.choice([rng.randint(1, 6), rng.randint(1, longest)]) for _ in range(count)]
    return [{"ids": [rng.randrange(5, 100) for _ in range(length)], "topic": rng.randrange(40)} for length in lengths]


def stream(layout=None, **options):
    layout = layout or Packed(rows=ROWS)
    return Tokens("ids", aligned={"labels": "ids"}, pad_id=1, layout=layout, **{"width": WIDTH} | options)


def spec_of(layout=None, **options):
    return Spec({"lm": stream(layout, **options)}, main="lm")


def check(pack, sequences, *, filler=False):
    """Compare a pack with its sequences, one cell at a time."""
    assert {pack[key].shape for key in ("input_ids", "labels", "position_ids", "seq_idx")} == {(ROWS, WIDTH)}
    assert pack["seq_idx"].max() == len(sequences) - 1
    for number, ids in enumerate(sequences):
        rows, columns = (pack["seq_idx"] == number).nonzero()
        assert len(set(rows)) == 1
        assert columns.tolist() == list(range(columns[0], columns[0] + len(ids)))
        assert pack["input_ids"][rows, columns].tolist() == ids
        assert pack["position_ids"][rows, columns].tolist() == list(range(len(ids)))
        assert pack["labels"][rows, columns].tolist() == ([-100] * len(ids) if filler else [-100, *ids[1:]])
    assert (pack["labels"][pack["seq_idx"] < 0] == -100).all()
    cells = pack["seq_idx"].ravel().tolist()
    starts = [cell for cell, number in enumerate(cells) if cell % WIDTH == 0 or number != cells[cell - 1]]
    assert sorted(set(pack["cu_seq_lens_q"].tolist())) == [*starts, ROWS * WIDTH]


def test_collate_fills_rows_in_order():
    records = [{"ids": [7] * length} for length in (3, 2, 4, 1, 3)]
    batch = spec_of(Packed(rows=3), width=5).collate(records, return_tensors="np")
    assert batch["seq_idx"].tolist() == [[0, 0, 0, 1, 1], [2, 2, 2, 2, 3], [4, 4, 4, -1, -1]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0], [0, 1, 2, 0, 1]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5, 9, 10, 13, 15]
    with pytest.raises(SpecError, match="do not fit 2 packed rows of width=5"):
        spec_of(Packed(rows=2), width=5).collate(records, return_tensors="np")


def test_as_many_sequences_as_rows_get_a_row_each():
    batch = spec_of(Packed(rows=2), width=4).collate([{"ids": [7]}, {"ids": [8, 9]}], return_tensors="np")
    assert batch["input_ids"].tolist() == [[7, 1, 1, 1], [8, 9, 1, 1]]


@pytest.mark.parametrize("world_size", [1, 3, 7])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"group_by_length": False}, {"distinct": ["topic"]}])
@pytest.mark.parametrize("max_rows", [None, 9])
def test_every_record_comes_once_in_batches_of_one_shape(world_size, options, max_rows):
    records = documents(300)
    spec = Spec({"lm": stream(Packed(rows=ROWS, max_rows=max_rows)), "topic": plait.Value("topic", "int64")}, main="lm")
    data, seen, sizes = plait.prepare(records, spec), [], set()
    for rank in range(world_size):
        ranks = {"rank": rank, "world_size": world_size}
        for batch in Loader(data, max_tokens=ROWS * WIDTH, return_tensors="np", **ranks, **options):
            check(batch, [records[number]["ids"] for number in batch.info.records])
            seen += batch.info.records.tolist()
            sizes.add(len(batch["cu_seq_lens_q"]))
    assert sorted(seen) == list(range(len(records)))
    assert (len(sizes) == 1) == bool(max_rows)


def test_rows_are_full_and_batches_mix_long_and_short_records():
    records = documents(3000)
    batches = list(Loader(plait.prepare(records, spec_of()), max_tokens=ROWS * WIDTH, return_tensors="np"))
    assert sum(len(record["ids"]) for record in records) > 0.99 * len(batches) * ROWS * WIDTH
    only_whole_rows = [batch for batch in batches if len(batch.info.records) == ROWS]
    assert len(only_whole_rows) < len(batches) / 100


def test_a_filler_has_the_same_shape():
    records = documents(1)
    [batch] = Loader(plait.prepare(records, spec_of()), max_tokens=128, rank=1, world_size=2, return_tensors="np")
    check(batch, [records[0]["ids"]], filler=True)


def test_a_mix_fills_its_rows():
    parts = {name: documents(400, seed) for seed, name in enumerate("ab")}
    mixed = plait.mix({name: plait.prepare(records, spec_of()) for name, records in parts.items()})
    batches = list(Loader(mixed, max_tokens=ROWS * WIDTH, return_tensors="np"))
    assert np.mean([batch["seq_idx"] >= 0 for batch in batches]) > 0.98


def test_beside_a_padded_stream_the_budget_holds():
    records = documents(200)
    spec = Spec({"lm": stream(), "other": Tokens("ids")}, main="lm")
    options = {"max_tokens": 300, "return_tensors": "np"}
    loaded = list(Loader(plait.prepare(records, spec), **options))
    for batches in (loaded, plait.micro_batches(records, spec, count="padded", **options)):
        for batch in batches:
            check(batch, [records[number]["ids"] for number in batch.info.records])
            assert ROWS * WIDTH + batch["other"]["input_ids"].size <= 300
        assert sorted(number for batch in batches for number in batch.info.records) == list(range(200))


def test_micro_batches_are_full():
    records, options = documents(500), {"max_tokens": ROWS * WIDTH, "count": "padded", "return_tensors": "np"}
    batches = [
        each
        for rank in range(3)
        for each in plait.micro_batches(records, spec_of(), rank=rank, world_size=3, **options)
    ]
    for batch in batches:
        check(batch, [records[number]["ids"] for number in batch.info.records])
    assert sorted(number for batch in batches for number in batch.info.records) == list(range(500))
    assert np.mean([batch["seq_idx"] >= 0 for batch in batches]) > 0.93


def test_members_of_a_group_are_packed():
    members = documents(300, longest=10)
    records = [{"members": members[start : start + 3]} for start in range(0, 300, 3)]
    data = plait.prepare(records, Spec({"g": Group(Take("members"), fields={"lm": stream()})}))
    for batch in Loader(data, max_tokens=ROWS * WIDTH, return_tensors="np"):
        check(batch["g"]["lm"], [each["ids"] for number in batch.info.records for each in records[number]["members"]])


def test_values_for_each_label_lie_at_their_labels():
    data = plait.prepare(documents(60), spec_of())
    loader = Loader(data, max_tokens=ROWS * WIDTH, return_tensors="np")
    outputs = plait.collect(loader, lambda batch: batch["labels"] * 0.5, per="label")
    with_values = data.with_values({"half": outputs}, per="label")
    for batch in Loader(with_values, max_tokens=ROWS * WIDTH, seed=1, return_tensors="np"):
        assert (batch["half"] == batch["labels"].clip(min=0) * 0.5).all()


def test_positions_point_at_their_tokens():
    records = [record | {"at": [len(record["ids"]) - 1]} for record in documents(60)]
    spec = Spec({"lm": stream(), "at": plait.Positions("at", stream="lm")}, main="lm")
    for batch in Loader(plait.prepare(records, spec), max_tokens=ROWS * WIDTH, return_tensors="np"):
        found = batch["input_ids"][batch["at"]["row"], batch["at"]["col"]]
        assert found.tolist() == [records[number]["ids"][-1] for number in batch.info.records]


def test_the_width_is_max_length_by_default_and_a_saved_spec_keeps_the_rows(tmp_path):
    spec_of(width=None, max_length=30, pad_to_multiple_of=8).save_pretrained(tmp_path)
    assert Spec.from_pretrained(tmp_path).collate([{"ids": [5]}], return_tensors="np")["input_ids"].shape == (ROWS, 32)
    with pytest.raises(SpecError, match="Pass width= or max_length="):
        spec_of(width=None)


def test_a_loader_refuses_what_could_overflow():
    data = plait.prepare(documents(100), spec_of())
    assert len(list(Loader(data, batch_size=ROWS, return_tensors="np"))) == 25
    with pytest.raises(SpecError, match="Pass max_tokens=128"):
        Loader(data, batch_size=ROWS + 1)
    with pytest.raises(SpecError, match="Raise max_tokens to 128"):
        Loader(data, max_tokens=127)


def test_inspect_shows_a_batch_that_fits():
    text = plait.inspect(documents(200), spec_of()).to_text()
    assert re.search(rf"{ROWS} . {WIDTH}, [\d.<]+% padding", text)
    assert not re.search(r"-\d+%", text)


def test_a_record_whose_members_outgrow_a_row_is_refused_but_can_be_inspected():
    records = [{"members": [{"ids": [5] * 30}] * 5}] * 3
    data = plait.prepare(records, Spec({"g": Group(Take("members"), fields={"lm": stream()})}))
    assert "3 records" in plait.inspect(records, data.spec).to_text()
    with pytest.raises(SpecError, match="150 tokens, which alone is over width=32"):
        Loader(data, max_tokens=ROWS * WIDTH)
