"""Nothing is tokenized twice, and what is reused is what a fresh build would give."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from lengths import loader
from pinned import RECIPES, TOKENIZER, recipe
from stores import contents, retrieval_job, save
from support import plain

import plait
from plait import Group, Spec, Take, Text, recipes


class Counting(ThreadPoolExecutor):
    """`prepare` sends it one task for each part that it encodes."""

    parts = 0

    def submit(self, *arguments):
        self.parts += 1
        return super().submit(*arguments)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return retrieval_job(tmp_path / "job")


def prepared(job, spec=None, source="train.jsonl", corpus=None, **options):
    """The dataset, and how many inputs were encoded for it."""
    tables = {"corpus": job / "corpus.jsonl" if corpus is None else corpus}
    with Counting(1) as executor:
        data = plait.prepare(job / source, spec or retrieval(), tables=tables, executor=executor, **options)
    return data, executor.parts


def retrieval(**options):
    return recipes.retrieval(TOKENIZER, **options)


def epoch(data):
    return [plain([batch, batch.info.ids]) for batch in loader(data, batch_size=2)]


def afresh(job, monkeypatch, *arguments, **options):
    monkeypatch.setenv("PLAIT_CACHE", str(job / "another cache"))
    return prepared(job, *arguments, out=job / "afresh", **options)[0]


@pytest.mark.parametrize("outs", [(None, None), ("a", "a"), ("a", "b"), (None, "b"), ("a", None)])
def test_another_draw_or_layout_encodes_nothing_and_gives_a_fresh_builds_bytes(job, outs, monkeypatch):
    spec = retrieval(group_size=4, pick="rotate", negative_ranks=(1, 5), known_positives=True, layout="packed")
    assert prepared(job, out=outs[0] and job / outs[0])[1] == 2
    data, parts = prepared(job, spec, out=outs[1] and job / outs[1])
    assert parts == 0
    assert plait.load(data.path, verify=True).spec == spec
    found = {name: content for name, content in contents(data.path).items() if name != "source.txt"}
    assert found == contents(afresh(job, monkeypatch, spec).path)


@pytest.mark.parametrize("change", ["source", "query", "inference"])
def test_a_table_is_encoded_once_for_all_that_use_it(job, change, monkeypatch):
    prepared(job, out=job / "first")
    lines = (job / "train.jsonl").read_text().splitlines()
    source = save(job / "other.jsonl", lines[:9]).name if change == "source" else "train.jsonl"
    spec = {"query": retrieval(query_max_length=5), "inference": retrieval().for_inference()}.get(change)
    data, parts = prepared(job, spec, source, out=job / "second")
    assert parts == 1
    shutil.rmtree(job / "first")
    assert contents(data.path) == contents(afresh(job, monkeypatch, spec, source).path)


def test_a_tables_bad_rows_are_listed_again_and_stop_a_run_that_raises(job):
    save(job / "corpus.jsonl", [*(job / "corpus.jsonl").read_text().splitlines(), {"id": "x"}])
    for limit in (32, 5):
        with pytest.warns(UserWarning, match="1 of the tables' rows"):
            data, _ = prepared(job, retrieval(query_max_length=limit), on_error="skip")
        assert [record.number for record in data.summary.skipped_records()] == [None]
    with pytest.raises(plait.RecordError, match="line 51"):
        prepared(job, retrieval(group_size=2))


@pytest.mark.parametrize("harm", ["changed", "deleted"])
def test_a_harmed_store_is_not_taken_from(job, harm, monkeypatch):
    first = prepared(job, out=job / "first")[0].path
    column = max(first.rglob("*.npy"), key=lambda path: path.stat().st_size)
    if harm == "changed":
        column.write_bytes(column.read_bytes()[:-1] + b"\xff")
    else:
        shutil.rmtree(first)
    data, parts = prepared(job, retrieval(group_size=2))
    assert parts == 2
    assert epoch(data) == epoch(afresh(job, monkeypatch, retrieval(group_size=2)))


LAYOUTS = [{"padding_side": "left"}, {"pad_to_multiple_of": 8}, {"layout": "packed"}, {"width": 2048}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=json.dumps)
@pytest.mark.parametrize("name", RECIPES)
def test_with_spec_gives_what_collate_gives_or_asks_for_new_tokens(name, layout):
    _, rows = RECIPES[name]
    data = plait.load(plait.prepare(rows, recipe(name)).path)
    try:
        spec = recipe(name, **layout)
        view = data.with_spec(spec)
    except plait.SpecError as error:
        refusal = str(error)
        if name == "extraction":
            assert "padded on the right" in refusal
        else:
            assert "max_length" in refusal if "width" in layout else "layout" in layout and "packed" in refusal
        return
    [batch] = loader(view, batch_size=9, shuffle=False)
    assert plain(batch) == plain(spec.collate(rows, epoch=0, return_tensors="np"))


@pytest.mark.parametrize(
    ("take", "other", "option"),
    [
        (Take("m", 1, short="error"), Take("m", 2, short="error"), "count"),
        (Take("m", 1, short="error"), Take("m", 1, short="error", ranks=(1, 2)), "count"),
        (Take("m", 1), Take("m", 1, short="error"), "count|short"),
        (Take("m", 1, sort="n", sort_first=False), Take("m", 2, sort="n", sort_first=False), "count"),
        (Take("m", 1, sort="n"), Take("m", 1, sort="-n"), "sort"),
    ],
)
def test_a_draw_that_decides_what_is_stored_needs_new_tokens(take, other, option):
    one, two = (Spec({"g": Group(each, {"text": Text("{text}", TOKENIZER)})}) for each in (take, other))
    data = plait.prepare([{"m": [{"text": "a", "n": 2}, {"text": "b", "n": 1}]}], one)
    with pytest.raises(plait.SpecError, match=rf"needs new tokens: g\.takes\.0\.({option}) is"):
        data.with_spec(two)


def test_a_state_passes_between_with_spec_and_prepare(job):
    running = loader(prepared(job)[0].with_spec(retrieval(group_size=2)), max_tokens=200)
    rest = iter(running)
    next(rest)
    resumed = loader(prepared(job, retrieval(group_size=2))[0], max_tokens=200)
    resumed.load_state_dict(running.state_dict())
    assert plain(list(resumed)) == plain(list(rest))


@pytest.mark.parametrize("form", ["store", "folder", "shuffled", "joined"])
def test_a_corpus_has_the_training_ids_and_serves_as_the_table(job, form):
    rows = [json.loads(line) for line in (job / "corpus.jsonl").read_text().splitlines()]
    del rows[3]["title"]
    rows[7] |= {"title": rows[8]["title"], "contents": rows[8]["contents"]}
    spec, expected = retrieval(passage_max_length=9), save(job / "corpus.jsonl", rows)
    corpus = plait.prepare(expected, spec.only("passages.text"))
    if form == "joined":
        corpus = plait.concat([plait.prepare(some, corpus.spec) for some in (rows[:20], rows[20:])])
    assert corpus.ids == [row["id"] for row in rows]
    table = corpus.select(range(49, -1, -1)) if form == "shuffled" else corpus.path if form == "folder" else corpus
    data, parts = prepared(job, spec, corpus=table)
    assert parts == 1
    assert epoch(data) == epoch(prepared(job, spec)[0])
    for batch in loader(data, batch_size=1):
        text = batch["passages"]["text"]
        for id, ids, mask in zip(batch.info.ids["passages"], text["input_ids"], text["attention_mask"], strict=True):
            assert corpus[corpus.ids.index(id)]["input_ids"][0].tolist() == ids[mask == 1].tolist()


def test_a_dataset_that_is_not_the_table_is_refused(job):
    def corpus(spec):
        return plait.prepare(job / "corpus.jsonl", spec)

    right = corpus(retrieval().only("passages.text"))
    for table, message in [
        (corpus(retrieval(passage_max_length=9).only("passages.text")), "max_length is 144 in one and 9"),
        (corpus(recipes.text(TOKENIZER, template="{contents}")), r"spec\.only\('passages\.text'\)"),
        (plait.concat([right, right]), "record 50: has the same id"),
        (right.select([0]), "no usable row with the id"),
    ]:
        with pytest.raises(plait.Error, match=message):
            prepared(job, corpus=table)


def test_one_stream_reads_the_same_records_and_can_be_saved(tmp_path):
    spec, rows = retrieval(query_template="query: {query}"), [{"question": "when do owls hunt", "pos": "At night."}]
    spec.only("query").save_pretrained(tmp_path)
    alone = Spec.from_pretrained(tmp_path).collate([{"question": rows[0]["question"]}], return_tensors="np")
    assert plain(alone) == plain(spec.collate(rows, epoch=0, return_tensors="np")["query"])
    with pytest.raises(plait.SpecError, match=r"nearest is 'passages\.text'"):
        spec.only("passage.text")
    with pytest.raises(plait.SpecError, match="shares its cut"):
        recipes.preference(TOKENIZER).only("pair.text")


def test_a_stream_that_reads_its_record_too_makes_no_corpus(job):
    spec = Spec({"g": Group(Take("m", table="corpus"), {"text": Text("{query}", TOKENIZER, pair="{contents}")})})
    with pytest.raises(plait.RecordError, match="field 'query'"):
        plait.prepare(job / "corpus.jsonl", spec.only("g.text"))


def test_aligned_columns_in_another_order_need_new_tokens():
    one, other = (Spec({"text": plait.Tokens("a", aligned={key: key for key in keys})}) for keys in ("bc", "cb"))
    with pytest.raises(plait.SpecError, match="another order"):
        plait.prepare([{"a": [1], "b": [2], "c": [3]}], one).with_spec(other)
