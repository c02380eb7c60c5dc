"""One rank's pass over a streaming dataset, held to the same data prepared whole."""

import copy
import gc
import multiprocessing
import os
import pickle
import random
import threading
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
from shards import DATASET, PACKED, SHARD, SPEC, all_ids, flat, ids_of, loader_of, streamed, write_shards
from support import BERT, plain, sentence, unpadded, write_jsonl

import plait

SIZES = [900, 40, 0, 1500]
LEARNT = plait.Spec({**SPEC.fields, "text": plait.Tokens("ids", aligned={"labels": "ids"})}, main="text")


@pytest.fixture
def folder(tmp_path):
    write_shards(tmp_path / "shards", SIZES, suffixes=[".jsonl", ".jsonl.gz"])
    return tmp_path / "shards"


def test_each_epoch_has_every_record_in_an_order_of_its_own(folder):
    loader = loader_of(streamed(folder), batch_size=7)
    first, second = ids_of(loader), ids_of(loader)
    assert loader.epoch == 2
    assert sorted(flat(first)) == sorted(flat(second)) == all_ids(SIZES)
    assert [len(ids) for ids in first] == [7] * (2440 // 7) + [2440 % 7]
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    other = loader_of(streamed(folder), batch_size=7)
    other.set_epoch(1)
    assert ids_of(other) == second
    assert ids_of(loader_of(streamed(folder), batch_size=7, seed=1)) != first


def test_without_shuffling_records_come_in_the_sources_order(folder):
    assert flat(ids_of(loader_of(streamed(folder), batch_size=7, shuffle=False))) == all_ids(SIZES)


def test_drop_last_drops_one_short_batch(folder):
    batches = ids_of(loader_of(streamed(folder), batch_size=7, drop_last=True))
    assert {len(ids) for ids in batches} == {7}
    assert len(set(flat(batches))) == 2440 - 2440 % 7


@pytest.mark.parametrize("spec", [SPEC, PACKED])
def test_a_budget_is_kept_and_used_almost_as_well_as_by_a_whole_plan(folder, spec):
    batches = list(loader_of(streamed(folder, spec), max_tokens=200))
    assert max(batch["input_ids"].size for batch in batches) <= 200
    assert len(batches) <= 1.03 * len(loader_of(plait.prepare(folder, spec), max_tokens=200))


def test_packs_in_rows_have_one_shape(folder):
    text = plait.Tokens("ids", layout=plait.Packed(rows=3), width=64)
    spec = plait.Spec({"text": text, "id": plait.Value("id", "int64")}, main="text")
    batches = list(loader_of(streamed(folder, spec), max_tokens=192))
    assert {batch["input_ids"].shape for batch in batches} == {(3, 64)}
    assert sorted(flat(ids_of(batches))) == all_ids(SIZES)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_a_batch_mixes_many_shards_from_the_first_step_to_the_last(tmp_path, suffix):
    write_shards(tmp_path, [300] * 40, suffixes=[suffix])
    batches = ids_of(loader_of(streamed(tmp_path), batch_size=32))
    topics = [len({each // SHARD for each in ids}) for ids in batches]
    assert np.mean(topics) > 17  # a perfect shuffle gives 22
    assert min(topics[:20]) > 12


def test_a_batch_mixes_the_parts_of_one_sorted_file(tmp_path):
    write_shards(tmp_path, [9000])
    batches = ids_of(loader_of(streamed(tmp_path), batch_size=32))
    assert np.mean([len({each // 900 for each in ids}) for ids in batches]) > 9  # of 10


def test_a_batch_says_where_its_records_are(folder):
    numbers = {}
    for batch in loader_of(streamed(folder), batch_size=50):
        for origin, each in zip(pickle.loads(pickle.dumps(batch)).info.origins, batch["id"].tolist(), strict=True):
            assert f"part-{each // SHARD:03}" in origin.file
            assert origin.number == each % SHARD + 1
        numbers.update(zip(batch["id"].tolist(), batch.info.records.tolist(), strict=True))
    assert len(set(numbers.values())) == len(numbers)
    again = next(iter(loader_of(streamed(folder), max_tokens=500, seed=5)))
    assert again.info.records.tolist() == [numbers[each] for each in again["id"].tolist()]


def texts(tmp_path, count=300):
    rng = random.Random(0)
    return write_jsonl(tmp_path / "a.jsonl", [{"text": sentence(rng, 5, 60)} for _ in range(count)])


def test_windows_and_masks_are_those_of_the_store_in_each_epoch(tmp_path):
    path, spec = texts(tmp_path), plait.recipes.masked_lm(BERT, max_length=16)
    loaders = [loader_of(data, max_tokens=256) for data in (streamed(path, spec), plait.prepare(path, spec))]
    epochs = [
        [
            sorted(flat(zip(unpadded(each), unpadded(each, "labels"), strict=True) for each in loader))
            for loader in loaders
        ]
        for _ in range(2)
    ]
    assert all(streaming == whole for streaming, whole in epochs)
    assert epochs[0] != epochs[1]


def test_groups_draw_as_in_the_store_and_distinct_keeps_queries_apart(tmp_path):
    records = [
        {"query": f"why {n % 150}", "pos": [f"so {n}"], "neg": [f"no {n} {k}" for k in range(6)]} for n in range(600)
    ]
    path, spec = write_jsonl(tmp_path / "a.jsonl", records), plait.recipes.retrieval(BERT, group_size=3)
    batches = list(loader_of(streamed(path, spec), batch_size=8, distinct=True))
    assert all(len(set(map(tuple, unpadded(each["query"])))) == len(each.info.records) for each in batches)

    def members(batches):
        return sorted(flat(each["passages"]["key"].reshape(-1, 3).tolist() for each in batches))

    assert members(batches) == members(loader_of(plait.prepare(path, spec), batch_size=8))


def test_distinct_tokens_keep_a_family_together(tmp_path):
    records = [
        {"ids": [task] * 50 + [n], "id": n, "task": task} for task in range(400) for n in range(4 * task, 4 * task + 4)
    ]
    spec = plait.Spec(dict(LEARNT.fields), main="text", keep="task")
    data = streamed(write_jsonl(tmp_path / "a.jsonl", records), spec, slice_bytes=20_000)
    batches = list(loader_of(data, max_tokens=120, count="distinct", together="task"))
    assert sorted(flat(ids_of(batches))) == list(range(1600))
    for batch in batches:
        assert len({tuple(row[:n]) for row in unpadded(batch) for n in range(1, len(row) + 1)}) <= 120
    assert len(batches) <= 205


def test_skipped_records_are_counted_and_listed_as_in_the_store(tmp_path):
    records = [{"id": n, "ids": [1, 2] if n % 50 else "none"} for n in range(1000)]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    loader = loader_of(streamed(path, on_error="skip"), batch_size=8)
    with pytest.warns(UserWarning, match="Skipped") as warned:
        next(iter(loader)), list(loader), list(loader)
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="Skipped"):
        whole = plait.prepare(path, SPEC, on_error="skip")
    assert loader.summary == whole.summary == loader_of(whole, batch_size=8).summary
    listed = [sorted(each.message for each in data.summary.skipped_records()) for data in (loader, whole)]
    assert listed[0] == listed[1]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("weighted", [False, True])
def test_data_without_a_usable_record_is_an_error(tmp_path, folder, weighted):
    data = streamed(write_jsonl(tmp_path / "bad.jsonl", [{"id": 1, "ids": "none"}] * 300), on_error="skip")
    if weighted:
        data = plait.mix({"bad": data, "good": streamed(folder)}, weights={"bad": 1, "good": 1})
    with pytest.raises(plait.RecordError, match=r"bad\.jsonl: has no usable record"):
        list(loader_of(data, batch_size=8))


def test_records_of_several_splits_are_refused(tmp_path):
    records = [{"id": n, "ids": [1], "split": "train" if n < 900 else "test"} for n in range(1000)]
    with pytest.raises(plait.RecordError, match="different splits"):
        next(iter(loader_of(streamed(write_jsonl(tmp_path / "a.jsonl", records), LEARNT), batch_size=8)))


def test_a_record_over_the_budget_is_named_by_its_line(tmp_path):
    records = [{"id": n, "ids": [1] * (99 if n == 321 else 5)} for n in range(500)]
    with pytest.raises(plait.SpecError, match=r"a\.jsonl, line 322 can take 99 tokens.*over max_tokens=50"):
        list(loader_of(streamed(write_jsonl(tmp_path / "a.jsonl", records)), max_tokens=50))


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "start_method": "spawn"}, {"prefetch": 3}])
def test_workers_change_no_batch_and_stop_with_the_loop(folder, options):
    gc.collect()
    threads = threading.active_count()
    loader = loader_of(streamed(folder), max_tokens=100, **options)
    batches = [*islice(loader, 5)]
    assert threading.active_count() <= threads
    assert not [child for child in multiprocessing.active_children() if child.name == "plait-worker"]
    assert plain([*batches, *loader]) == plain(list(loader_of(streamed(folder), max_tokens=100)))


def test_a_look_at_one_batch_uses_none_up(folder):
    loader = loader_of(streamed(folder), batch_size=4)
    assert ids_of([next(iter(loader))]) == ids_of(loader)[:1]


def test_an_interrupted_loop_reads_nothing_again(folder):
    seen = []
    source = plait.Source(folder, map=lambda record: seen.append(record["id"]) or record)
    loader = loader_of(plait.prepare(source, SPEC, streaming=True, slice_bytes=2000), batch_size=4)
    batches = flat(ids_of(islice(loader, 50)) for _ in range(2440 // 200)) + ids_of(loader)
    assert sorted(flat(batches)) == all_ids(SIZES)
    assert set(Counter(seen).values()) == {1}


def test_the_first_batch_comes_before_most_is_read(tmp_path):
    write_shards(tmp_path, [5000] * 4)
    seen = []
    source = plait.Source(tmp_path, map=lambda record: seen.append(1) or record)
    next(iter(loader_of(plait.prepare(source, SPEC, streaming=True, slice_bytes=1000), batch_size=1)))
    assert len(seen) < 1200


def test_a_copy_of_a_loader_goes_on_from_where_it_was(folder):
    loader = loader_of(streamed(folder), batch_size=4)
    first = ids_of(islice(loader, 10))
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert sorted(flat(first + ids_of(other))) == all_ids(SIZES)


def test_what_needs_all_the_data_is_refused_with_a_cure(folder, monkeypatch):
    data = streamed(folder)
    loader = loader_of(data, batch_size=4)
    for call, words in [
        (lambda: len(data), "Leave out streaming=True"),
        (lambda: len(loader), "Count the steps"),
        (lambda: data.split(0.1), "files of their own"),
        (lambda: data[0], "Use a Loader"),
        (lambda: data.summary, "loader.summary"),
        (lambda: plait.concat([data, data]), "without streaming=True"),
        (lambda: plait.collect(loader, lambda batch: batch["id"]), "without streaming=True"),
        (lambda: loader_of(data, batch_size=4, largest_first=True), "largest_first"),
        (lambda: loader_of(data, batch_size=4, rank=1, world_size=2), "torch.distributed has not started"),
    ]:
        with pytest.raises(plait.Error, match=words):
            call()


def test_inspect_reads_a_sample(tmp_path):
    write_shards(tmp_path / "a", [2000] * 3)
    data = streamed(tmp_path / "a")
    report = plait.inspect(data)
    assert 200 < report.to_dict()["kept"] < 1000
    assert "A sample of" in report.to_text()
    mixed = plait.inspect(plait.mix({"one": data, "two": data}))
    assert "A sample of two" in mixed.to_text()
    assert "A sample of two" in mixed.to_html()


@dataclass(frozen=True)
class Builder(plait.Field):
    """Says which process has built a batch, and with which key."""

    def reads(self):
        return ["ids"]

    def encode(self, records):
        return {"ids": list(map(np.array, records["ids"]))}

    def lay_out(self, stored, keys):
        return {"ids": stored["ids"].pad(0), "keys": keys.view(np.int64), "process": np.full(len(keys), os.getpid())}


def test_workers_build_the_batches_of_a_users_field(folder, tmp_path):
    spec = plait.Spec({"own": Builder(), "id": SPEC.fields["id"]}, keep="ids")
    store = plait.prepare(folder, spec, out=tmp_path / "store").with_values({"weight": np.arange(sum(SIZES))})
    for data in (streamed(folder, spec), plait.load(store.save(tmp_path / "saved").path, streaming=True)):
        here, there = (list(loader_of(data, batch_size=32, num_workers=count)) for count in (0, 2))
        processes = [{batch["own"].pop("process")[0] for batch in batches} for batches in (here, there)]
        assert processes[0] == {os.getpid()}
        assert os.getpid() not in processes[1]
        assert plain(here) == plain(there)
        for name in ("raw", "origins"):
            assert [getattr(batch.info, name) for batch in here] == [getattr(batch.info, name) for batch in there]


def test_compressed_and_plain_shards_of_any_size_keep_their_shares_through_an_epoch(tmp_path):
    write_shards(tmp_path / "small", [150] * 40, suffixes=[".jsonl.gz"])
    write_shards(tmp_path / "large", [6000], first=DATASET, suffixes=[".jsonl.gz"])
    write_shards(tmp_path / "plain", [6000], first=2 * DATASET)
    ids = np.array(flat(ids_of(loader_of(streamed(sorted(tmp_path.iterdir())), batch_size=8))))
    shares = [np.bincount(part // DATASET) / len(part) for part in np.array_split(ids, 4)]
    assert np.abs(np.array(shares) - 1 / 3).max() < 0.1


def test_one_long_file_that_cannot_be_entered_gets_a_warning(tmp_path):
    write_shards(tmp_path, [3000], suffixes=[".jsonl.gz"])
    with pytest.warns(UserWarning, match="nearly in its own order") as warned:
        loader_of(streamed(tmp_path), batch_size=8)
    assert warned[0].filename.endswith("shards.py")


def test_for_steps_goes_on_from_loop_to_loop_and_from_epoch_to_epoch(folder):
    loader = loader_of(streamed(folder), batch_size=100, shuffle=False)
    steps = loader_of(streamed(folder), batch_size=100, shuffle=False).for_steps(15)
    assert len(steps) == 15
    assert ids_of(steps) + ids_of(islice(steps, 1)) + ids_of(steps) == (ids_of(loader) + ids_of(loader))[:31]
