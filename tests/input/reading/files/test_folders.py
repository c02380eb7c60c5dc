"""A folder or a glob gives all of one split's records, or is refused."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest
from reading_files import column, empty_folder, prepared, refusal, save  # noqa: F401
from support import BERT, tokenizer

import plait


def folder_of(*names, root="data"):
    """Each file has one record, whose text is the file's name."""
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        save(f"{root}/{name}", json.dumps({"text": name}) + "\n")
    return root


def refused(source):
    return refusal(source, kind=plait.Error)


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl"),
        ("train-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"),
        ("owls_training.jsonl", "owls_eval.jsonl"),
        ("TrainSet.jsonl", "DevSet.jsonl"),
        ("train2017.jsonl", "val2017.jsonl"),
        ("eng.train.jsonl", "eng.testb.jsonl"),
        ("owls.jsonl", "owls-held-out.jsonl"),
        ("dev.jsonl", "test.jsonl"),
        ("eval_owls_train.jsonl", "eval_owls_test.jsonl"),
        ("split=train/0.jsonl", "split=test/0.jsonl"),
    ],
)
def test_splits_are_one_set_only_if_they_are_named_one_by_one(names):
    folder = folder_of(*names)
    for source in (folder, f"{folder}/**/*.jsonl"):
        message = refused(source)
        assert "different splits" in message
        assert all(name in message for name in names)
    assert column([f"{folder}/{name}" for name in names]) == list(names)
    assert column(save("all.txt", "".join(f"{folder}/{name}\n" for name in names))) == list(names)


def test_splits_in_subfolders_are_kept_apart():
    folder_of("en/train/0.jsonl", "en/test/0.jsonl", "fr/train/0.jsonl")
    assert "different splits" in refused("data/*/*/*.jsonl")
    assert "Name a subfolder such as data/en/train" in refused("data/en")
    assert column("data/*/train/*") == ["en/train/0.jsonl", "fr/train/0.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        ("contest.jsonl", "devices.jsonl", "latest.jsonl", "values.jsonl"),
        ("extra.jsonl", "train.jsonl"),
        ("test-0.jsonl", "test-1.jsonl"),
        ("unit_test_extra.jsonl", "unit_test_train.jsonl"),
    ],
)
def test_files_of_one_split_are_read_whatever_the_folder_is_called(names):
    assert column(folder_of(*names, root="test/dev")) == list(names)


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize("other", ["part-1.jsonl.lz4", "part-1.jsonl.2", "part-1.txt", "part-1", "more.xlsx", "a.zip"])
def test_a_file_that_may_hold_records_is_not_left_out(other, pattern):
    message = refused(folder_of("part-0.jsonl", other) + pattern)
    assert f"data/{other}" in message
    assert "data/*.jsonl" in message
    assert column("data/*.jsonl") == ["part-0.jsonl"]


def test_what_comes_with_data_is_left_out():
    others = ("README.md", "LICENSE", "_SUCCESS", "a.jsonl.sha256", "load.py", "about.txt", "images/1.png")
    folder_of("a.jsonl", "test/b.jsonl", "model/config.json", *others)
    assert column("data") == column("data/*") == ["a.jsonl"]


def test_a_store_inside_the_folder_is_no_input():
    prepared(folder_of("a.json"), out="data/store")
    assert column("data") == column("data/**/*.json") == ["a.json"]


def test_plain_text_may_hold_records_for_a_recipe_that_reads_it():
    spec = plait.recipes.masked_lm(tokenizer(BERT))
    folder_of("a.jsonl")
    save("data/README.md", "About owls.\n")
    save("data/book.txt", "Owls hunt.\nBats listen.\n")
    with pytest.raises(plait.Error, match=r"also holds data/book\.txt"):
        plait.prepare("data", spec)
    Path("data/a.jsonl").unlink()
    assert len(plait.prepare("data/*", spec)) == 2


@pytest.mark.parametrize("below", ["more/b.jsonl", "2024/05/b.jsonl", "year=2024/b.jsonl"])
def test_data_both_in_a_folder_and_below_it_needs_a_glob(below):
    folder_of("0.jsonl", below)
    assert f"data/{below}" in refused("data")
    assert column("data/*.jsonl") == ["0.jsonl"]
    assert column("data/**/*.jsonl") == ["0.jsonl", below]


def test_a_subfolder_beside_partitions_is_not_left_out():
    assert "data/late/b.jsonl" in refused(folder_of("day=1/a.jsonl", "late/b.jsonl"))


def test_a_folder_with_a_files_ending_gives_its_parts():
    folder_of("a.json", "b.json/part-0.json", "b.json/_SUCCESS")
    assert column("data") == column("data/*.json") == ["a.json", "b.json/part-0.json"]


def test_partitions_are_columns_however_their_files_are_named():
    folder_of("lang=en/0.jsonl", "lang=fr/0.jsonl")
    listing = save("files.txt", "data/lang=en/0.jsonl\ndata/lang=fr/0.jsonl\n")
    for source in (listing, "data/lang=*", ["data/lang=en", "data/lang=fr"]):
        assert column(source, "lang") == ["en", "fr"]


def test_a_glob_follows_links_and_reads_a_folder_once():
    folder_of("a/1.jsonl")
    Path("data/b").symlink_to(Path(folder_of("2.jsonl", root="elsewhere")).absolute())
    Path("data/latest").symlink_to("a")
    assert column("data/**/*.jsonl") == column("./data/*/./*.jsonl") == ["a/1.jsonl", "2.jsonl"]
    Path("data/a/up").symlink_to("..")
    assert "link to a folder above it" in refused("data/**/*.jsonl")


@pytest.mark.parametrize("name", ["b.jsonl", "unmounted"])
def test_a_broken_link_is_named(name):
    Path(folder_of("a.jsonl"), name).symlink_to("nowhere")
    assert f"data/{name}" in refused("data")


def test_a_working_folder_with_brackets_is_no_pattern(monkeypatch):
    monkeypatch.chdir(folder_of("a.jsonl", root="run[1]"))
    assert column("*.jsonl") == ["a.jsonl"]


def test_a_file_and_its_compressed_copy_are_not_both_read():
    folder_of("a.jsonl")
    save("data/a.jsonl.gz", gzip.compress(Path("data/a.jsonl").read_bytes()))
    assert "may come twice" in refused("data")


def test_a_delta_table_is_refused():
    assert "Delta table" in refused(folder_of("part-0.json", "_delta_log/0.json"))


def zstandard(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def test_zstandard_is_read_under_both_endings_and_through_all_its_frames():
    folder_of("0.jsonl")
    save("data/1.jsonl.zst", zstandard('{"text": "a"}\n') + zstandard('{"text": "b"}\n'))
    save("data/2.csv.ZSTD", zstandard("text\nc\n"))
    assert column("data") == ["0.jsonl", "a", "b", "c"]


def test_a_damaged_zstandard_file_is_refused():
    whole = zstandard("".join(f'{{"text": "{number}"}}\n' for number in range(50_000)))
    assert "cannot be read as zstandard" in refusal(save("a.jsonl.zst", whole[: len(whole) // 2]))
    assert "cannot be read as zstandard" in refusal(save("b.jsonl.zst", '{"text": "a"}\n'))
    assert "Add .zst" in refusal(save("c.jsonl", whole))
