"""What plait goes on past is counted and shown."""

import csv
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pinned import RECIPES, recipe
from support import BERT, GPT2, tokenizer, write_jsonl
from templates import all_of, quietly

import plait
from plait import recipes

RECORDS = [
    {"text": "a", "id": "x", "weight": None, "images": []},
    {"text": "b", "id": "y", "weight": 0.0, "images": []},
    {"text": None, "id": "z", "weight": 1.0, "images": ["z.png"]},
    {"text": "d", "id": "w", "weight": 2.0, "images": ["w.png"]},
]
NOTES = {"unread column 'weight'": 2, "unread column 'images'": 1}


def notes_of(source, spec=None, **options):
    return all_of(source, spec or recipes.text(tokenizer(GPT2)), on_error="skip", **options)[1]


def test_notes_count_the_usable_records_that_have_a_value_whatever_the_format(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet", row_group_size=3)
    lines = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    for source in (RECORDS, lines, tmp_path / "a.parquet", plait.Source(lines, map=dict)):
        assert notes_of(source) == notes_of(source, part_records=1) == NOTES
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert notes_of(lines, executor=executor, part_records=3) == NOTES
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "weight"], ["a", ""], ["b", "0"]])
    assert notes_of(tmp_path / "a.csv") == {"unread column 'weight'": 1}


def test_a_datasets_unread_columns_are_counted_too():
    dataset = pytest.importorskip("datasets").Dataset.from_list(RECORDS)
    assert notes_of(dataset) == notes_of(dataset.to_iterable_dataset()) == NOTES
    assert notes_of(dataset.select([0])) == {}


def test_a_note_gives_no_warning_and_is_kept_with_the_store(tmp_path):
    spec = recipes.text(tokenizer(GPT2))
    assert quietly(plait.prepare, [*RECORDS[:2], RECORDS[3]], spec, out=tmp_path)[1] == ""
    assert quietly(spec.collate, RECORDS[:2], return_tensors="np")[1] == ""
    assert plait.load(tmp_path).summary.notes == NOTES


def test_inspect_shows_a_record_for_each_note_and_lists_the_other_columns():
    report, warned = quietly(plait.inspect, RECORDS, recipes.text(tokenizer(GPT2)), batch_size=1)
    assert ([record["number"] for record in report.to_dict()["records"]], warned) == ([0, 1, 3], "")
    assert "Unread column 'images', in 1 record; see record 3" in report.to_text(width=200)
    assert "Not read: column 'id'." in report.to_text()
    assert "Not read: column &#39;id&#39;." in report.to_html()


def test_a_columns_name_stays_text():
    report = plait.inspect([{"text": "a", "<b>\x1b[31m label": 1, "<i>\x1b": 1}], recipes.text(tokenizer(GPT2)))
    assert "\x1b" not in report.to_text(color=False)
    assert "<b>\\x1b" not in report.to_html()


@pytest.mark.parametrize("column", ["label", "softLabels", "teacher_score", "loss_mask", "image_url", "Text", "texts"])
def test_a_column_that_looks_as_if_it_matters_is_noted_unless_it_is_kept(column):
    records = [{"text": "a", column: "b"}]
    assert notes_of(records) == {f"unread column {column!r}": 1}
    assert notes_of(records, recipes.text(tokenizer(GPT2), keep=[column])) == {}


@pytest.mark.parametrize("column", ["id", "text_id", "source", "url", "title", "context", "underscore", "glossary"])
def test_any_other_is_not(column):
    assert notes_of([{"text": "a", column: "b"}]) == {}


def test_a_label_does_not_matter_in_inference_nor_does_a_copy_of_a_text():
    assert notes_of([{"text": "a", "label": 1}], recipes.text(tokenizer(GPT2)).for_inference()) == {}
    assert notes_of([{"text": "a", "texts": "a"}]) == {}
    assert notes_of([{"query": "a", "question": "a", "pos": "b"}], recipes.retrieval(tokenizer(BERT))) == {}


@pytest.mark.parametrize("name", RECIPES)
def test_clean_records_give_no_warning(name):
    _, records = RECIPES[name]
    spec = recipe(name)
    assert [quietly(plait.prepare, records, each)[1] for each in (spec, spec.for_inference())] == ["", ""]


def test_records_with_columns_of_their_own_give_a_bounded_list():
    records = [{"text": "a", f"label_{number}": 1, f"note_{number}": 1} for number in range(2000)]
    data = plait.prepare(records, recipes.text(tokenizer(GPT2)))
    assert (len(data.summary.notes) <= 401, sum(data.summary.notes.values())) == (True, 2000)


def test_a_tables_unread_column_is_noted():
    tables = {"corpus": [{"id": 1, "contents": "owl", "mask": "barn"}]}
    notes = notes_of([{"query": "a", "pos": [1]}], recipes.retrieval(tokenizer(BERT)), tables=tables)
    assert notes == {"unread column 'mask', in the table 'corpus'": 1}
