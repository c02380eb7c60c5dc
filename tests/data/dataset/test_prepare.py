import json
import multiprocessing
import random
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from stores import batches, contents, prepare_job, retrieval_job, save, stamps, text_spec, texts, words
from support import GPT2, plain, tokenizer, unpadded

import plait
from plait import _sample


def in_order(data):
    return next(iter(plait.Loader(data, batch_size=len(data), shuffle=False, return_tensors="np")))


@pytest.mark.parametrize("part_records", [1, 7, 1000])
def test_the_store_holds_the_tokenizers_own_ids_however_it_is_split(tmp_path, part_records):
    records = texts(15) * 2
    spec = plait.recipes.text(tokenizer(GPT2))
    plait.prepare(save(tmp_path / "in.jsonl", records), spec, out=tmp_path / "out", part_records=part_records)
    data = plait.load(tmp_path / "out")
    assert len(data) == 30
    assert unpadded(in_order(data)) == tokenizer(GPT2)([record["text"] for record in records])["input_ids"]


@pytest.mark.parametrize("part_records", [3, 20, 1000])
def test_records_and_tables_in_many_parts_give_what_collate_gives(tmp_path, part_records):
    job = retrieval_job(tmp_path / "job", queries=30)
    data = prepare_job(job, tmp_path / "out", part_records=part_records)
    queries, corpus = (list(map(json.loads, (job / name).open())) for name in ("train.jsonl", "corpus.jsonl"))
    expected = data.spec.collate(queries, epoch=0, tables={"corpus": corpus}, return_tensors="np")
    assert plain(in_order(data)) == plain(expected)


@pytest.mark.parametrize(
    "executor",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(2, multiprocessing.get_context("fork")),
        lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    ],
    ids=["threads", "fork", "spawn"],
)
def test_every_executor_gives_the_same_bytes_and_the_same_errors(tmp_path, executor):
    job = retrieval_job(tmp_path / "job")
    prepare_job(job, tmp_path / "local")
    plait.prepare(texts(50), text_spec(), out=tmp_path / "local list", part_records=7)
    with executor() as workers:
        prepare_job(job, tmp_path / "sent", executor=workers)
        plait.prepare(texts(50), text_spec(), out=tmp_path / "sent list", part_records=7, executor=workers)
        bad = save(tmp_path / "bad.jsonl", [*texts(30), {}, *texts(9), {}])
        with pytest.raises(plait.RecordError, match=r"bad\.jsonl, line 31, field 'text'"):
            plait.prepare(bad, text_spec(), part_records=7, executor=workers)
    assert contents(tmp_path / "sent") == contents(tmp_path / "local")
    assert contents(tmp_path / "sent list") == contents(tmp_path / "local list")


def test_fast_gives_the_same_bytes(tmp_path):
    pytest.importorskip("gigatoken")
    spec = plait.recipes.text(tokenizer(GPT2))
    for fast in (False, True):
        plait.prepare(texts(500), spec, out=tmp_path / str(fast), fast=fast)
    assert contents(tmp_path / "True") == contents(tmp_path / "False")


def test_the_error_raised_is_the_first_in_the_source_though_a_later_part_fails_sooner(tmp_path):
    slow = [{"text": f"{number} " + "owls hunt " * 500} for number in range(99)]
    path = save(tmp_path / "in.jsonl", [*slow, {"text": None}, "{broken", {}])
    with pytest.raises(plait.RecordError, match=r"in\.jsonl, line 100, field 'text'"):
        plait.prepare(path, text_spec(), part_records=100)


def test_a_bad_record_comes_before_a_later_file_that_cannot_be_read(tmp_path):
    save(tmp_path / "1.jsonl", [*texts(3), {}, *texts(3)])
    (tmp_path / "2.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(plait.RecordError, match=r"1\.jsonl, line 4"):
        plait.prepare(tmp_path, text_spec(), part_records=2)


def test_skipped_records_are_counted_listed_and_warned_of_once(tmp_path):
    short, long = {"text": "owls"}, {"text": "owls hunt " * 20}
    path = save(tmp_path / "in.jsonl", [short, {}, long, "", short, "{broken", long, {"other": 1}, short])
    for _ in ("built", "cached"):
        with pytest.warns(UserWarning, match="Skipped 3 of 8 records") as caught:
            data = plait.prepare(path, text_spec(max_length=8), on_error="skip", part_records=3)
        assert [warning.filename for warning in caught] == [__file__]
    summary = plait.load(data.path).summary
    assert (summary.kept, summary.cut, summary.skipped, len(data)) == (3, 2, 3, 5)
    assert list(summary.reasons.values()) == [2, 1]
    skipped = list(summary.skipped_records())
    assert [(record.number, record.where, record.field) for record in skipped] == [
        (1, f"{path}, line 2", "text"),
        (4, f"{path}, line 6", None),
        (6, f"{path}, line 8", "text"),
    ]
    assert all(record.message.startswith(record.where) and record.reason in summary.reasons for record in skipped)
    assert in_order(data).info.records.tolist() == [0, 2, 3, 5, 7]


def test_equal_parts_list_their_own_lines(tmp_path):
    path = save(tmp_path / "in.jsonl", [{"text": "owls"}, {}] * 3)
    with pytest.warns(UserWarning, match="Skipped 3"):
        data = plait.prepare(path, text_spec(), on_error="skip", part_records=2)
    assert [record.where for record in data.summary.skipped_records()] == [f"{path}, line {n}" for n in (2, 4, 6)]


def test_nothing_is_said_when_nothing_is_skipped(capfd):
    spec = text_spec()
    with warnings.catch_warnings(action="error"):
        data = plait.prepare(texts(5, seed=1), spec, on_error="skip")
    assert list(data.summary.skipped_records()) == []
    assert str(data.summary) == "5 records: 5 kept whole, 0 cut, 0 skipped"
    assert capfd.readouterr() == ("", "")


def test_what_map_drops_is_counted(tmp_path):
    path = save(tmp_path / "in.jsonl", texts(10))
    data = plait.prepare(plait.Source(path, map=lambda row: row if row["text"][-1] < "3" else None), text_spec())
    assert (len(data), data.summary.skipped, data.summary.dropped) == (3, 0, 7)


def test_a_source_with_nothing_usable_is_an_error(tmp_path):
    empty, bad = save(tmp_path / "empty.jsonl", ["", ""]), save(tmp_path / "bad.jsonl", [{"txt": "owls"}] * 3)
    for source, message in [
        ([], "holds no records"),
        (empty, r"empty\.jsonl: holds no records"),
        (bad, r"all 3 records were skipped.*bad\.jsonl, line 1, field 'text'"),
        (plait.Source(bad, map=lambda row: None), "map returned nothing for all 3 records"),
    ]:
        with pytest.raises(plait.RecordError, match=message):
            plait.prepare(source, text_spec(), on_error="skip", out=tmp_path / "out")
    with pytest.raises(plait.StoreError, match="no store"):
        plait.load(tmp_path / "out")


def test_an_id_that_a_table_has_twice_is_an_error_that_names_both_lines(tmp_path):
    job = retrieval_job(tmp_path / "job")
    with (job / "corpus.jsonl").open("a") as corpus:
        corpus.write('{"id": "d22", "contents": "again"}\n')
    with pytest.raises(plait.RecordError, match=r"corpus\.jsonl, line 51.* same id as .*corpus\.jsonl, line 23"):
        prepare_job(job, tmp_path / "out")


def test_a_bad_row_of_a_table_is_an_error_or_is_skipped_with_the_records_that_need_it(tmp_path):
    corpus = save(tmp_path / "corpus.jsonl", [{"id": "a", "text": "owls"}, "{broken", {"id": "b", "text": None}])
    records = [{"query": "who", "positives": {"doc_id": [name]}, "negatives": {"doc_id": []}} for name in "ab"]
    spec = plait.recipes.retrieval(_sample.path("tokenizer"))
    with pytest.raises(plait.RecordError, match=r"corpus\.jsonl, line 2"):
        plait.prepare(records, spec, tables={"corpus": corpus})
    with pytest.warns(UserWarning, match="Skipped 1 of 2 records, and 2 of the tables' rows"):
        data = plait.prepare(records, spec, tables={"corpus": corpus}, on_error="skip")
    assert [record.number for record in data.summary.skipped_records()] == [1, None, None]
    assert in_order(data).info.records.tolist() == [0]


def test_a_vector_that_first_appears_in_a_later_part_is_masked_before():
    vector = plait.Value("vector", "float32", size=2, optional=True)
    spec = plait.Spec({"text": plait.Text("{text}", _sample.path("tokenizer")), "vector": vector})
    batch = in_order(plait.prepare([*texts(3), {"text": "owls", "vector": [1, 2]}], spec, part_records=2))
    assert batch["vector"].tolist() == [[0, 0]] * 3 + [[1, 2]]
    assert batch["vector_mask"].tolist() == [False] * 3 + [True]


@pytest.mark.parametrize("part_records", [100, 1000])
def test_a_list_that_is_empty_for_hundreds_of_rows_and_then_holds_text_loads(part_records):
    records = [{"query": "who", "pos": ["owls"], "neg": []}] * 300 + [{"query": "who", "pos": ["owls"], "neg": ["no"]}]
    data = plait.prepare(records, plait.recipes.retrieval(_sample.path("tokenizer")), part_records=part_records)
    assert in_order(data)["passages"]["sizes"].tolist() == [1] * 300 + [2]


def test_a_text_that_recurs_in_a_part_is_stored_once():
    rng = random.Random(0)
    passages = [f"{words(rng)} " * 20 for _ in range(2000)]

    def size(picks):
        records = [{"query": "who", "pos": [passages[pick]]} for pick in picks]
        data = plait.prepare(records, plait.recipes.retrieval(_sample.path("tokenizer")))
        return sum(path.stat().st_size for path in data.path.rglob("*.npy"))

    assert size([pick % 10 for pick in range(2000)]) < size(range(2000)) / 2


def test_a_run_after_an_error_reuses_the_parts_that_are_sound(tmp_path):
    path, out = save(tmp_path / "in.jsonl", [*texts(30), {}]), tmp_path / "out"

    def fail():
        with pytest.raises(plait.RecordError, match="line 31"):
            plait.prepare(path, text_spec(), out=out, part_records=10)
        return stamps(out, "*.part")

    first = fail()
    flipped, emptied, sound = sorted(first)
    flipped.write_bytes(b"\xff" + flipped.read_bytes()[1:])
    emptied.write_bytes(b"")
    damaged = stamps(out, "*.part")
    assert [part for part, stamp in fail().items() if stamp == damaged[part]] == [sound]

    save(path, texts(31))
    mended = plait.prepare(path, text_spec(), out=out, part_records=10)
    assert batches(mended) == batches(plait.prepare(path, text_spec()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "skp"}, "on_error cannot be 'skp'. The nearest is 'skip'"),
        ({"part_records": 0}, "part_records must be"),
        ({"executor": 4}, "client.get_executor"),
        ({"tables": "corpus.jsonl"}, "tables must map names"),
        ({"tables": {"corpus": []}}, "corpus"),
        ({"out": "s3://bucket/store"}, "out must be a folder"),
        ({"spec": plait.recipes.text}, "spec must be a plait.Spec"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(plait.Error, match=message):
        plait.prepare(texts(3), **{"spec": text_spec(), **options})
