import csv
import gzip

import pytest
from pinned import TOKENIZER
from stores import save

import plait

QUERIES = {"q1": "when do owls hunt", "2": "when does ice melt", "q3": "of another split"}
JUDGED = [("q1", "d1", 1), ("q1", "d2", 2), ("q1", "d3", 0), ("2", "d4", 1)]
RUN = [("q1", "d4", 0.5), ("q1", "d1", 9.0), ("q1", "d5", 3.0), ("2", "d1", -1.0)]
EXPECTED = [
    {
        "query_id": "q1",
        "query": QUERIES["q1"],
        "positives": {"id": ["d2", "d1"]},
        "negatives": {"id": ["d5", "d4", "d3"]},
        "run": {"id": ["d1", "d5", "d4"]},
    },
    {
        "query_id": "2",
        "query": QUERIES["2"],
        "positives": {"id": ["d4"]},
        "negatives": {"id": ["d1"]},
        "run": {"id": ["d1"]},
    },
]
FORMS = {
    "BEIR": ("query-id\tcorpus-id\tscore\n", "{}\t{}\t{}\n"),
    "BEIR from a spreadsheet": ("\ufeffquery-id\tcorpus-id\tscore\r\n", "{}\t{}\t{}\r\n"),
    "TREC": ("", "{} 0  {} {}\n\n"),
    "MS MARCO": ("\ufeff", "{}\t0\t{}\t{}\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_become_records_that_prepare_without_a_word(form, tmp_path, recwarn):
    header, line = FORMS[form]
    (tmp_path / "qrels").write_bytes((header + "".join(line.format(*each) for each in JUDGED)).encode())
    run = "".join(f"{query} Q0 {passage} 0 {score} bm25\n" for query, passage, score in RUN)
    (tmp_path / "run.gz").write_bytes(gzip.compress(run.encode(), mtime=0))
    queries = save(
        tmp_path / "queries.jsonl", [{"_id": id, "text": text, "metadata": {}} for id, text in QUERIES.items()]
    )
    records = plait.judged_queries(queries, tmp_path / "qrels", run=tmp_path / "run.gz")
    assert records == EXPECTED
    corpus = [{"_id": f"d{number}", "title": "", "text": f"Passage {number}.", "metadata": {}} for number in range(6)]
    data = plait.prepare(records, plait.recipes.retrieval(TOKENIZER, pick="first"), tables={"corpus": corpus})
    assert data[0].info.ids == {"passages": ["d2", "d5", "d4", "d3"]}
    assert not recwarn.list


def test_mappings_give_the_same():
    qrels = {"q1": {"d1": 1, "d2": 2, "d3": 0}, 2: ["d4"]}
    assert plait.judged_queries(QUERIES, qrels, run={"q1": ["d1", "d5", "d4"], "2": {"d1": 0.1}}) == EXPECTED
    assert plait.judged_queries(QUERIES, qrels, min_relevance=2)[0]["negatives"] == {"id": ["d1", "d3"]}
    records = plait.judged_queries(QUERIES, qrels, run={"q1": ["d1"], "q3": ["d1"]})
    assert [(record["query_id"], record["run"]["id"]) for record in records] == [("q1", ["d1"]), ("2", [])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q1 d1\n", "line 1.*it has 2 cells"),
        ("q1 0 d1 1\nq1 0 d2 yes\n", "line 2.*a number"),
        ("q1 0 d1 1\nq1 0 d1 0\n", "line 2.*judged 1"),
        ("q1 d1 1\nq1 7 up 1\n", "line 2.*it has 4 cells, and the first line 3"),
        ("q1 d177 3 0.5\n", "line 1.*its second cell is 'd177'"),
        ("corpus-id\tquery-id\tscore\nd1\tq1\t1\n", "line 1.*a number"),
        ("q1 d1 yes\nq1 d2 1\n", "line 1.*a number"),
        ("q9 0 d1 1\n", "not among the queries, such as 'q9'"),
    ],
)
def test_bad_judgments_are_named(text, message, tmp_path):
    (tmp_path / "qrels").write_text(text)
    with pytest.raises(plait.RecordError, match=message):
        plait.judged_queries(QUERIES, tmp_path / "qrels")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 Q0 d1 0.9 1 bm25\n", "line 1.*its rank is '0.9'"),
        ("2 Q0 my doc 1 0.9\n", "line 1.*its rank is 'doc'"),
        ("2 Q0 d1 1 high bm25\n", "line 1.*its score is 'high'"),
        ("2 Q0 d1 1 0.2 l2\n2 Q0 d2 2 0.7 l2\n", "scores rise with its ranks"),
        ("q3 Q0 d1 1 0.9 bm25\n", "none of the judged queries"),
        ("002 Q0 d1 1 0.9 bm25\n", "the query '002' is written '2'"),
        ("2 Q0 7.0 1 0.9 bm25\n", "the passage '7.0' is written '007'"),
    ],
)
def test_a_run_that_would_give_other_negatives_than_it_means_is_refused(text, message, tmp_path):
    (tmp_path / "run").write_text(text)
    with pytest.raises(plait.RecordError, match=message):
        plait.judged_queries(QUERIES, {"2": ["007"]}, run=tmp_path / "run")


def test_ids_are_read_as_csv_wrote_them(tmp_path):
    ids = ['"Owls"_(song)', "barn owl", 'a 7" single']
    with (tmp_path / "train.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["query-id", "corpus-id", "score"], *(["q1", id, 1] for id in ids)])
    assert plait.judged_queries(QUERIES, tmp_path / "train.tsv")[0]["positives"]["id"] == ids


def test_a_querys_own_id_comes_before_that_of_its_row():
    queries = [{"id": 1, "qid": 2, "text": "owls"}, {"id": 2, "qid": 1, "text": "ice"}]
    assert plait.judged_queries(queries, {1: ["d1"]})[0]["query"] == "ice"


@pytest.mark.parametrize(
    ("name", "content"), [("qrels.gz", gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20), ("qrels.xz", b"x" * 30)]
)
def test_a_damaged_compressed_file_is_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(plait.RecordError, match="cannot be read"):
        plait.judged_queries(QUERIES, tmp_path / name)
