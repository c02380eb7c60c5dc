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
    },
    {"query_id": "2", "query": QUERIES["2"], "positives": {"id": ["d4"]}, "negatives": {"id": ["d1"]}},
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
    (tmp_path / "run.gz").write_bytes(gzip.compress(run.encode()))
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
    with pytest.warns(UserWarning, match="2 queries are in only one"):
        plait.judged_queries(QUERIES, qrels, run={"q1": ["d1"], "q3": ["d1"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q1 d1\n", "line 1.*it has 2 cells"),
        ("q1 0 d1 1\nq1 0 d2 yes\n", "line 2.*a number"),
        ("q1 0 d1 1\nq1 0 d1 0\n", "line 2.*judged 1"),
        ("q9 0 d1 1\n", "not among the queries, such as 'q9'"),
    ],
)
def test_bad_judgments_are_named(text, message, tmp_path):
    (tmp_path / "qrels").write_text(text)
    with pytest.raises(plait.RecordError, match=message):
        plait.judged_queries(QUERIES, tmp_path / "qrels")
