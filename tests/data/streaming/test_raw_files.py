"""`prepare(streaming=True)` gives what the store of the same files holds."""

import bz2
import gzip
import json
import os
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pinned
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_files import empty_folder, save  # noqa: F401
from stores import retrieval_job, text_spec
from streamed_files import LINES, ROWS, one_by_one, origins_by_n, pass_over, stored, streamed, streaming

import plait

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]kipped")

TOKENIZER = pinned.TOKENIZER
FLAWED = [*LINES[:17], "{bad", "", *LINES[17:40], json.dumps({"text": "owl " * 500}), "[1]", '{"n": 1}', *LINES[40:]]
BODY = "\n".join(FLAWED)


def parquet(name, rows=ROWS, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), name, **options)
    return name


def some_twice(record):
    return None if record["n"] % 5 == 0 else [record, {"text": 7}] if record["n"] % 7 == 0 else record


def tagging(**options):
    return plait.recipes.tagging(TOKENIZER, **options)


@pytest.mark.parametrize("name", pinned.RECIPES)
def test_every_recipe(name):
    path = save("a.jsonl", "".join(json.dumps(record) + "\n" for record in pinned.RECIPES[name][1] * 2))
    assert streamed(path, pinned.recipe(name), slice_bytes=100) == stored(path, pinned.recipe(name))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("slice_bytes", [13, 400, None])
def test_a_range_may_end_anywhere_in_a_line(end, slice_bytes):
    path = save("a.jsonl", "\ufeff" + end.join(FLAWED))
    found = streamed(path, slice_bytes=slice_bytes, on_error="skip")
    assert found == stored(path, on_error="skip")
    assert len(found.skipped) == 3


def test_a_range_may_end_at_every_byte():
    path = save("a.jsonl", '{"text":"a","n":0}\r\n\r\n{"text":"é","n":1}\r\r{"text":"c","n":2}\n\r{"text":"d","n":3}\r')
    assert origins_by_n(path, slice_bytes=1) == {n: f"a.jsonl, line {2 * n + 1}" for n in range(4)}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_plain_text(end):
    path = save("a.txt", "\ufeff" + "".join(f"{row['text']}{end} {end}\ufeff" for row in ROWS[:20]))
    spec = plait.recipes.pretraining(TOKENIZER, max_length=16)
    assert streamed(path, spec, slice_bytes=50) == stored(path, spec)


FILES = {
    "gzip": lambda: save("a.jsonl.gz", gzip.compress(BODY.encode())),
    "bzip2": lambda: save("a.jsonl.bz2", bz2.compress(BODY.encode())),
    "utf-16": lambda: plait.Source(save("a.jsonl", BODY.encode("utf-16")), encoding="utf-16"),
    "array": lambda: save("a.json", json.dumps(ROWS, indent=1)),
    "array among lines": lambda: [save("a.json", BODY), save("b.json", json.dumps(ROWS)), save("c.json", "")],
    "lines among arrays": lambda: [save("a.json", json.dumps(ROWS)), save("b.json", BODY)],
    "csv": lambda: save("a.csv", "My title\ntext;n\n" + '"two\nlines";1\none;2;3\n' * 30),
    "tsv with a late stray quote": lambda: save("a.tsv", "text\tn\n" + '"owls"\t1\n' * 90 + '"hunt\t2\n'),
    "one row group": lambda: parquet("a.parquet"),
    "small row groups": lambda: parquet("a.parquet", row_group_size=2),
    "unlike row groups": lambda: [parquet("a.parquet", row_group_size=7), parquet("b.parquet", ROWS * 2)],
    "compressed parquet": lambda: save("a.parquet.gz", gzip.compress(Path(parquet("a.parquet")).read_bytes())),
    "map": lambda: plait.Source(save("a.jsonl", BODY), map=some_twice),
    "map on parquet": lambda: plait.Source(parquet("a.parquet", row_group_size=25), map=some_twice),
    "sources": lambda: [plait.Source(save("a.csv", "q\nowls\n"), rename={"text": "q"}), save("b.jsonl", BODY)],
    "list of files": lambda: save("files.txt", f"{save('a.jsonl', BODY)}\n{parquet('b.parquet')}\n"),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file(kind):
    source = FILES[kind]()
    assert streamed(source, on_error="skip") == stored(source, on_error="skip")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive(kind):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as zipped, tarfile.open("a.tar", "w") as tarred:
        for name in (save("a.jsonl", BODY), save("b.jsonl", BODY), parquet("c.parquet")):
            zipped.write(name)
            tarred.add(name)
    assert streamed(f"{kind}://*::a.{kind}", on_error="skip") == stored(f"{kind}://*::a.{kind}", on_error="skip")


def test_partitions():
    parquet("data/lang=en/a.parquet", row_group_size=9)
    Path("data/lang=de").mkdir()
    save("data/lang=de/a.jsonl", "\n".join(LINES))
    spec = text_spec(template="{lang} {text}")
    assert streamed("data", spec) == stored("data", spec)


WORDS = [
    (sentence, word, "OB"[len(word) % 2]) for sentence in range(15) for word in ROWS[sentence]["text"].split()[:-2]
]
WORD_LINES = "".join(json.dumps(dict(zip(["sentence_id", "word", "tag"], row, strict=True))) + "\n" for row in WORDS)


@pytest.mark.parametrize(
    "source",
    [
        lambda: save("a.conll", "".join(f"{word}\t{tag}\n" + "\n" * (word == "at") for _, word, tag in WORDS)),
        lambda: save("a.csv", "sentence_id,word,tag\n" + "".join(f"{id},{word},{tag}\n" for id, word, tag in WORDS)),
        lambda: [save("a.jsonl", '{"tokens": ["owls"], "tags": ["O"]}\n'), save("b.jsonl", WORD_LINES)],
        lambda: plait.Source(save("a.jsonl", WORD_LINES), map=lambda row: None if row["word"] == "at" else row),
    ],
)
def test_no_sentence_is_cut_in_two(source):
    source, spec = source(), tagging(classes=["O", "B"])
    assert streamed(source, spec, slice_bytes=100) == stored(source, spec)


def test_nested_questions_keep_their_line():
    asked = [{"question": "who", "answers": [{"text": text, "answer_start": 0}]} for text in ("Owls", "Boats")]
    path = save("a.jsonl", "".join(json.dumps({"context": f"Owls hunt {n}", "qas": asked}) + "\n" for n in range(9)))
    spec = plait.recipes.extraction(TOKENIZER)
    found = streamed(path, spec, slice_bytes=100, on_error="skip")
    assert found == stored(path, spec, on_error="skip")
    assert found.skipped[-1][0].startswith("a.jsonl, line 9, question 2")


def test_origins():
    assert origins_by_n(save("a.jsonl", "\n\n".join(LINES))) == {n: f"a.jsonl, line {2 * n + 1}" for n in range(60)}
    assert origins_by_n(parquet("a.parquet", row_group_size=25)) == {n: f"a.parquet, row {n}" for n in range(60)}


@pytest.mark.parametrize(
    ("name", "content", "on_error"),
    [
        ("a.jsonl", "\r\n".join([*LINES, "{bad", *LINES]).encode(), "raise"),
        ("a.jsonl", "\n".join([*LINES, '{"txet": "owls"}']).encode(), "raise"),
        ("a.txt", b"owls hunt\n" * 200 + b"caf\xe9\n", "skip"),
        ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode(), mtime=0)[:-40], "skip"),
    ],
    ids=["syntax", "column", "encoding", "cut off"],
)
def test_an_error_is_the_stores(name, content, on_error):
    spec, messages = plait.recipes.pretraining(TOKENIZER, max_length=64), []
    for read in (stored, streamed):
        with pytest.raises(plait.RecordError) as caught:
            read(save(name, content), spec, on_error=on_error)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("kind", ["gzip", "array", "small row groups", "map"])
def test_a_file_that_has_changed_is_named(kind):
    data = streaming(FILES[kind](), on_error="skip")
    [name] = data.shards
    os.utime(name, ns=(0, 10**9))
    with pytest.raises(plait.RecordError, match=f"^{name}: the file changed"):
        pass_over(data)


def test_a_file_that_has_gone_is_named():
    data = streaming(save("a.jsonl", BODY))
    Path("a.jsonl").unlink()
    with pytest.raises(plait.RecordError, match=r"^a\.jsonl: the file cannot be read"):
        pass_over(data)


def test_only_the_first_file_of_a_kind_is_looked_into():
    data = streaming([save("a.jsonl", "\n".join(LINES)), save("b.jsonl", gzip.compress(BODY.encode()))])
    with pytest.raises(plait.RecordError, match=r"b\.jsonl: this is a gzip file"):
        pass_over(data)
    with pytest.raises(plait.RecordError, match=r"b\.jsonl: this is a gzip file"):
        streaming(["b.jsonl", "a.jsonl"])


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_table(is_prepared):
    job = retrieval_job(Path("job"), queries=20)
    with (job / "train.jsonl").open("a") as file:
        print(json.dumps({"query": "own", "pos": ["d1"], "neg": [{"id": "d3", "text": "owls"}]}), file=file)
        print(json.dumps({"query": "lost", "positives": {"doc_id": ["nowhere"]}}), file=file)
    spec, table = plait.Spec.from_pretrained(job / "spec"), job / "corpus.jsonl"
    options = {"tables": {"corpus": plait.prepare(table, spec.only("passages.text")) if is_prepared else table}}
    found = streamed(job / "train.jsonl", spec, on_error="skip", **options)
    assert found == stored(job / "train.jsonl", spec, on_error="skip", **options)
    assert len(found.rows) == 21


@dataclass(frozen=True)
class Doubled(plait.Field):
    draws: bool = False

    def reads(self):
        return {"n": "n"}

    def encode(self, records):
        return {"n": np.array(records["n"]) * 2 + self.draws * np.random.default_rng().random()}

    def lay_out(self, stored, keys):
        return stored["n"]


def test_a_field_of_ones_own_is_tried_first():
    path, text = save("a.jsonl", "\n".join(LINES)), plait.Text("{text}", TOKENIZER)
    spec = plait.Spec({"text": text, "twice": Doubled()})
    assert streamed(path, spec) == stored(path, spec)
    with pytest.raises(plait.SpecError, match="two different results"):
        streaming(path, plait.Spec({"text": text, "twice": Doubled(draws=True)}))


def test_workers_run_map_unless_it_cannot_be_sent():
    source = plait.Source(save("a.jsonl", BODY), map=dict)
    assert pass_over(streaming(source, on_error="skip"), num_workers=1, start_method="spawn") == stored(
        source, on_error="skip"
    )
    with pytest.raises(plait.SpecError, match="top level of a module"):
        pass_over(streaming(plait.Source("a.jsonl", map=lambda record: record)), num_workers=1, start_method="spawn")


@pytest.mark.newest
def test_fast():
    path, spec = save("a.jsonl", "\n".join(LINES)), plait.recipes.pretraining(TOKENIZER, max_length=16)
    assert streamed(path, spec, fast=True) == stored(path, spec)


def labelled(name, labels):
    return save(name, "".join(json.dumps({"text": "owls", "label": label}) + "\n" for label in labels))


def test_classes_are_not_sought():
    path, spec = labelled("a.jsonl", ["pos", "neg"]), text_spec(label="label")
    with pytest.raises(plait.SpecError, match="List them in classes="):
        streaming(path, spec)
    plait.prepare(labelled("all.jsonl", ["mixed", "neg", "pos"]), spec)
    assert sorted(batch["labels"].item() for batch in one_by_one(streaming(path, spec))) == [1, 2]


def test_classes_that_need_no_search():
    numbers, lists = labelled("a.jsonl", [0, 2]), labelled("b.jsonl", [["a"], ["a", "b"]])
    features = {"label": {"_type": "ClassLabel", "names": ["z", "a", "unused"]}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": ["a", "b"], "label": [1, 0]}).replace_schema_metadata(about), "c.parquet")
    for path, classes in [(numbers, None), (lists, ["a", "b"]), ("c.parquet", None)]:
        data, store = (
            plait.prepare(path, text_spec(label="label", classes=classes), streaming=each) for each in (True, False)
        )
        assert data.spec.fields["labels"] == store.spec.fields["labels"]
        assert pass_over(data) == pass_over(store)


def test_records_of_several_splits_are_refused():
    path = save("a.jsonl", '{"text": "a", "label": 0, "split": "train"}\n{"text": "b", "label": 1, "split": "test"}\n')
    with pytest.raises(plait.RecordError, match="different splits"):
        streamed(path, text_spec(label="label"))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (ROWS, {}, "Python objects"),
        (plait.Source("a.jsonl", rename={"q": "txet"}), {}, "none of the first records has.*nearest is 'text'"),
        ("empty.jsonl", {}, "holds no records"),
        ("a.jsonl", {"out": "store"}, r"load\(out, streaming=True\)"),
        ("a.jsonl", {"executor": ThreadPoolExecutor()}, "num_workers"),
        ("a.jsonl", {"part_records": 5}, "slice_bytes"),
        ("a.jsonl", {"slice_bytes": 0}, "slice_bytes"),
        ("a.jsonl", {"slice_bytes": 9, "streaming": False}, "is for streaming=True"),
    ],
)
def test_refusals(source, options, words):
    save("a.jsonl", "\n".join(LINES))
    save("empty.jsonl", "")
    with pytest.raises(plait.Error, match=words):
        plait.prepare(source, text_spec(), **{"streaming": True, **options})
