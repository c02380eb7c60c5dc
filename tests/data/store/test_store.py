import copy
import json
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from stores import batches, contents, prepare_job, retrieval_job, save, stamps, text_spec, texts
from support import GPT2, tokenizer, unpadded

import plait
from plait._data.store.joining import join


@pytest.fixture
def store(tmp_path):
    return plait.prepare(texts(40), text_spec(), out=tmp_path / "store").path


def largest_column(store):
    return max(store.rglob("*.npy"), key=lambda path: path.stat().st_size)


def first_ids(data):
    return unpadded(next(iter(plait.Loader(data, batch_size=1, shuffle=False, return_tensors="np"))))[0]


def test_the_same_content_is_found_in_the_cache_under_any_name_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    data = plait.prepare(save(tmp_path / "a.jsonl", texts(9)), text_spec())
    assert data.path.parent == tmp_path / "cache"
    (data.path / ".plait-lock").unlink()  # root writes in spite of modes, so taking the lock must leave a trace
    for path in (tmp_path / "cache", *stamps(tmp_path / "cache")):
        path.chmod(0o555)
    before = stamps(tmp_path / "cache")
    again = plait.prepare(save(tmp_path / "b.jsonl", texts(9)), text_spec())
    assert again.path == data.path
    assert stamps(tmp_path / "cache") == before


@pytest.mark.parametrize("out", [None, "out"])
def test_a_changed_file_tokenizer_spec_or_map_is_never_served_from_the_old_store(tmp_path, out):
    own, out = copy.deepcopy(tokenizer(GPT2)), out and tmp_path / out
    path = save(tmp_path / "in.jsonl", [{"text": "owls hunt"}])

    def ids(source=path, **options):
        return first_ids(plait.prepare(source, plait.recipes.text(own, **options), out=out))

    assert ids() == own.encode("owls hunt")
    times = path.stat()
    save(path, [{"text": "bats hunt"}])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert ids() == own.encode("bats hunt")
    own.add_tokens(["bats hunt"])
    assert ids() == [len(own) - 1]
    assert ids(template="{text}!") == own.encode("bats hunt!")
    for word in ("rivers", "boats"):
        assert ids(plait.Source(path, map=lambda row: {"text": word})) == own.encode(word)  # noqa: B023


def test_a_changed_table_is_rebuilt(tmp_path):
    job = retrieval_job(tmp_path / "job")
    before = batches(prepare_job(job, tmp_path / "out"))
    (job / "corpus.jsonl").write_text((job / "corpus.jsonl").read_text().replace("owls", "bats"))
    assert batches(prepare_job(job, tmp_path / "out")) == batches(prepare_job(job, tmp_path / "clean")) != before
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_a_store_with_skips_does_not_hide_them_from_a_run_that_raises(tmp_path):
    records = [*texts(3), {}]
    with pytest.warns(UserWarning, match="Skipped 1"):
        plait.prepare(records, text_spec(), out=tmp_path, on_error="skip")
    with pytest.raises(plait.RecordError):
        plait.prepare(records, text_spec(), out=tmp_path)
    assert len(plait.load(tmp_path)) == 3


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "0.npy"])
def test_a_folder_that_holds_anything_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(plait.StoreError, match=f"is not a store, and holds '{name}'"):
        plait.prepare(texts(3), text_spec(), out=tmp_path)
    with pytest.raises(plait.StoreError, match="is a file"):
        plait.prepare(texts(3), text_spec(), out=tmp_path / name)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_rebuild_keeps_the_files_that_the_user_added(store):
    edition = largest_column(store).parent
    added = [store / "notes.txt", edition / "99.npy", edition / "spec" / "notes.txt"]
    for path in added:
        path.write_text("mine")
    for count in (5, 6):
        assert len(plait.prepare(texts(count), text_spec(), out=store)) == count
    assert [path.read_text() for path in added] == ["mine"] * 3
    assert len(contents(edition)) == 2


def test_a_store_can_be_moved_and_needs_nothing_outside_itself(tmp_path):
    job = retrieval_job(tmp_path / "job")
    expected = batches(prepare_job(job, tmp_path / "out"))
    shutil.rmtree(job)
    assert batches(plait.load((tmp_path / "out").rename(tmp_path / "moved"), verify=True)) == expected


def test_columns_are_plain_npy_files(store):
    manifest = json.loads((store / "manifest.json").read_text())
    rows = np.load(store / f"data-{manifest['key']}" / manifest["columns"]["/record.rows"], allow_pickle=False)
    assert rows.tolist() == list(range(40))


DAMAGE = {
    "a missing column": lambda store: largest_column(store).unlink(),
    "a short column": lambda store: os.truncate(largest_column(store), 200),
    "a broken header": lambda store: overwrite(largest_column(store), 10, b"(((("),
    "a changed tokenizer": lambda store: overwrite(next(store.rglob("tokenizers/*")), 900, b"~"),
    "a short manifest": lambda store: os.truncate(store / "manifest.json", 90),
    "a changed manifest": lambda store: edit_manifest(store, columns={}),
}


def overwrite(path, position, content):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(content)


def edit_manifest(store, **changes):
    path = store / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error_from_load_and_is_mended_by_prepare(store, damage):
    sound = contents(store)
    DAMAGE[damage](store)
    with pytest.raises(plait.StoreError, match=r"is damaged.*prepare it again"):
        plait.load(store)
    plait.prepare(texts(40), text_spec(), out=store)
    assert contents(store) == sound


def test_one_changed_byte_is_found_by_load_and_mended_by_prepare(store):
    sound = contents(store)
    overwrite(largest_column(store), 200, b"\xff")
    assert len(plait.load(store, verify=False)) == 40
    with pytest.raises(plait.StoreError, match=r"\.npy does not match its checksum"):
        plait.load(store)
    plait.prepare(texts(40), text_spec(), out=store)
    assert contents(store) == sound


def test_a_newer_format_is_neither_read_nor_overwritten(store):
    edit_manifest(store, version=3)
    before = contents(store)
    with pytest.raises(plait.StoreError, match=r"format version 3.*Upgrade plait"):
        plait.load(store)
    with pytest.raises(plait.StoreError, match="format version 3"):
        plait.prepare(texts(3), text_spec(), out=store)
    assert contents(store) == before


def test_load_says_why_there_is_no_store(store):
    for path, why in [
        (store.with_name("stroe"), "The nearest is 'store'"),
        (store.parent, "no manifest.json"),
        (store / "manifest.json", "it is a file"),
    ]:
        with pytest.raises(plait.StoreError, match=why):
            plait.load(path)


def test_a_dataset_outlives_a_rebuild_even_in_a_worker_that_starts_after_it(store):
    data = plait.load(store)
    expected, running = batches(data), iter(plait.Loader(data, batch_size=8, return_tensors="np"))
    next(running)
    assert len(plait.prepare(texts(7, seed=1), text_spec(max_length=4), out=store)) == 7
    assert [batch["input_ids"].tolist() for batch in running] == [batch["input_ids"] for batch in expected[1:]]
    assert batches(data, num_workers=1, start_method="spawn") == expected
    assert len(plait.load(store)) == 7


def test_an_old_edition_goes_once_nobody_reads_it_and_is_never_mistaken_for_the_new(store, tmp_path):
    data = plait.load(store)
    spec, pickled = data.spec, pickle.dumps(data)
    plait.prepare(texts(40, seed=1), text_spec(), out=store)
    del data
    clean = plait.prepare(texts(40, seed=1), text_spec(), out=tmp_path / "clean").path
    assert contents(store) != contents(clean)
    plait.prepare(texts(40, seed=1), text_spec(), out=store)
    assert contents(store) == contents(clean)
    with pytest.raises(plait.StoreError, match="was rebuilt"):
        pickle.loads(pickled)
    assert len(spec.collate(texts(2), return_tensors="np")["input_ids"]) == 2


def test_opening_and_pickling_take_no_more_memory_for_a_larger_store():
    def cost(count):
        with pytest.warns(UserWarning, match="Skipped"):
            path = plait.prepare([{"text": "owls"}, {}] * count, text_spec(), on_error="skip").path
        tracemalloc.start()
        pickle.dumps(plait.load(path))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert cost(5000) < cost(1) + 20_000


def test_a_column_of_more_than_two_gigabytes_is_joined_in_small_blocks_with_exact_offsets():
    size = 2**30 + 8
    piece = {"text.ids": np.broadcast_to(np.uint8(7), size), "text.offsets": np.array([0, 8, size])}
    joined = join([piece] * 3, piece)
    offsets = np.frombuffer(b"".join(joined["text.offsets"].bytes()), np.int64)
    assert offsets.tolist() == [0, 8, size, size + 8, 2 * size, 2 * size + 8, 3 * size]
    blocks = [len(block) for block in joined["text.ids"].bytes()]
    assert (sum(blocks),) == joined["text.ids"].shape == (3 * size,)
    assert max(blocks) <= 2**24


def test_rows_that_lie_past_two_billion_tokens_are_read_exactly(store, tmp_path):
    data, far, expected = plait.load(store), 2**31 + 5, batches(plait.load(store))
    columns = data._records.arrays
    ids = columns["text.ids"]
    sparse = np.memmap(tmp_path / "sparse", ids.dtype, "w+", shape=far + len(ids))
    sparse[far:] = ids
    columns |= {"text.ids": sparse, "text.ids.offsets": columns["text.ids.offsets"] + far}
    assert batches(data) == expected
