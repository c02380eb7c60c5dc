import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_files import column, empty_folder, prepared, refusal, save  # noqa: F401
from support import BERT, tokenizer

import plait
from plait import Source

ROWS = [
    {"body": "Owls hunt.", "hits": [{"title": "Owl"}, {"title": "Night"}], "weight": 0},
    {"body": "Bats listen.", "hits": [{"title": "Bat"}], "weight": 1},
]


@pytest.fixture(params=["list", "jsonl", "parquet", "dataset"])
def given(request):
    """Turns rows into each kind of source."""

    def make(rows):
        if request.param == "jsonl":
            return save("a.jsonl", "\n".join(map(json.dumps, rows)))
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
            return "a.parquet"
        return rows if request.param == "list" else pytest.importorskip("datasets").Dataset.from_list(rows)

    return make


def test_columns_and_paths_get_new_names_and_leave_nothing_behind(given):
    source = Source(given(ROWS), rename={"text": "body", "title": "hits.0.title"}, drop=["weight"])
    assert column(source) == ["Owls hunt.", "Bats listen."]
    assert column(source, "title") == ["Owl", "Bat"]
    for gone in ("body", "hits", "weight"):
        assert f"'{gone}': it is missing" in refusal(source, gone)


def test_a_name_that_no_record_has_is_refused_even_where_bad_records_are_skipped(given):
    for options, words in [
        ({"rename": {"text": "bodi"}}, "The nearest is 'body'"),
        ({"rename": {"body": "text"}}, "new name: old path"),
        ({"rename": {"text": "body", "title": "hits.0.titel"}}, "'hits.0.titel', which no record has"),
        ({"rename": {"text": "body"}, "drop": ["wieght"]}, "The nearest is 'weight'"),
    ]:
        with pytest.raises(plait.Error, match=words):
            prepared(Source(given(ROWS), **options), on_error="skip")


def test_a_name_that_is_taken_is_refused_unless_its_column_makes_room(given):
    rows = given([{"text": "old", "clean": "new"}])
    with pytest.raises(plait.RecordError, match=r"drop=\['text'\]"):
        prepared(Source(rows, rename={"text": "clean"}), on_error="skip")
    assert column(Source(rows, rename={"text": "clean"}, drop=["text"])) == ["new"]
    assert column(Source(rows, rename={"text": "clean", "clean": "text"}), "clean") == ["old"]


def test_records_may_have_either_name_and_a_dropped_column_may_come_late():
    rows = [{"text": "a"}] * 5 + [{"body": "b", "weight": 2}]
    path = save("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert column(Source(path, rename={"text": "body"}, drop=["weight"]), part_records=2) == list("aaaaab")


def test_map_comes_first(given):
    source = Source(
        given(ROWS), map=lambda row: row if row["weight"] else None, rename={"text": "body"}, drop=["weight"]
    )
    assert column(source) == ["Bats listen."]


def test_the_cache_follows_the_names(given):
    rows = given([{"a": "first", "b": "second"}])
    assert column(Source(rows, rename={"text": "a"})) == ["first"]
    assert column(Source(rows, rename={"text": "b"})) == ["second"]


def test_a_tables_header_is_found_by_the_old_names():
    path = save("a.csv", "Review Body,Text,a.b\nfine,old,dotted\n")
    assert column(Source(path, rename={"text": "Review Body"}, drop=["Text"])) == ["fine"]
    assert column(Source(path, rename={"text": "a.b"}, drop=["Text"])) == ["dotted"]


def test_the_names_of_classes_go_where_their_numbers_go():
    datasets = pytest.importorskip("datasets")
    columns = {"text": ["a"], "gold": [1], "label": [0], "user": [7], "user_name": ["Ann"]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("gold", datasets.ClassLabel(names=["no", "yes"]))
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["stale"]))
    dataset.to_parquet("a.parquet")
    for rows, function in [(dataset, None), ("a.parquet", None), ("a.parquet", dict)]:
        source = Source(rows, map=function, rename={"y": "gold"}, drop=["label", "user"])
        assert column(source, "y_name") == ["yes"]
        assert column(source, "user_name") == ["Ann"]
        assert "it is missing" in refusal(source, "label_name")


def test_lists_of_class_labels_keep_their_names():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "ids": [[1, -1, 0], [0]]})
    dataset = dataset.cast_column("ids", datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER"])))
    dataset.to_parquet("a.parquet")
    for source in (dataset, "a.parquet"):
        assert column(source, "ids_name") == [["B-PER", None, "O"], ["O"]]


def test_squads_questions_are_renamed_once_they_stand_alone():
    question = {"question": "Who?", "gold": [{"text": "Owls", "answer_start": 0}]}
    article = {"paragraphs": [{"context": "Owls hunt.", "qas": [question, question]}]}
    for given in ([article], save("a.json", json.dumps({"data": [article]}))):
        source = Source(given, rename={"answers": "gold"})
        assert len(plait.prepare(source, plait.recipes.extraction(tokenizer(BERT)))) == 2


@pytest.mark.parametrize("options", [{"rename": ["a"]}, {"rename": {"a": 1}}, {"drop": "label"}])
def test_options_of_the_wrong_type_are_refused(options):
    with pytest.raises(plait.SpecError, match="must"):
        Source("a.jsonl", **options)
