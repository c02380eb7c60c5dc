"""What a member may take from its record, and what it may not."""

import pytest
from support import BERT, tokenizer, write_jsonl

import plait
from plait import Array, Group, Slot, Spec, Take, Text, Value

FRAMES = Array("x", "int64")


def spec_of(take, **others):
    return Spec({"query": FRAMES, "group": Group(take, {"frames": FRAMES, **others})})


def frames(spec, record, **options):
    return spec.collate([record], return_tensors="np", **options)["group"]["frames"]["values"].tolist()


@pytest.mark.parametrize("streaming", [False, True])
def test_bare_members_that_nothing_reads_are_never_skipped(streaming, tmp_path):
    records = [{"x": [9], "members": []}, {"x": [9], "members": [[1], [2]]}]
    path = write_jsonl(tmp_path / "records.jsonl", records)

    def batches():
        data = plait.prepare(path, spec_of(Take("members")), on_error="skip", streaming=streaming)
        return list(plait.Loader(data, batch_size=2, return_tensors="np"))

    with pytest.raises(plait.SpecError, match=r"as 'text'.*Take\(\{'x': 'members'\}\)"):
        batches()
    assert frames(spec_of(Take({"x": "members"})), records[1]) == [[1], [2]]


def test_a_member_that_would_repeat_its_record_is_a_bad_record():
    spec = Spec({"group": Group(Take("members"), {"text": Text("{body}", tokenizer(BERT))})})
    with pytest.raises(plait.RecordError, match=r"members\[1\].*only repeat its record's 'body'"):
        spec.collate([{"body": "query", "members": [{"body": "owl"}, {"title": "bat"}]}], return_tensors="np")


def test_members_with_something_of_their_own_share_the_records_array():
    spec = spec_of(Take("members"), score=Value("score", "int64"))
    assert frames(spec, {"x": [9], "members": [{"score": 1}, {"score": 2}]}) == [[9], [9]]


def test_a_field_may_read_a_lone_member_by_its_records_column():
    spec = Spec({"group": Group(Take("context"), {"text": Text("{context}", tokenizer(BERT))})})
    ids = spec.collate([{"context": "owl"}], return_tensors="np")["group"]["text"]["input_ids"]
    assert ids.tolist() == [tokenizer(BERT)("owl")["input_ids"]]


def test_inference_may_leave_a_members_answer_unread():
    text = Text("{question} {text}", tokenizer(BERT), slots={"text": Slot(supervise=True, choices=["owl", "bat"])})
    spec = Spec({"group": Group(Take("answers"), {"text": text})}).for_inference()
    batch = spec.collate([{"question": "who", "answers": ["owl", "bat"]}], return_tensors="np")
    assert batch["group"]["sizes"].tolist() == [2]


@pytest.mark.parametrize("members", [[{"x": None, "score": 1}], [{"x": [1], "score": 1}, {"score": 2}]])
def test_an_array_that_a_member_or_row_lacks_is_not_the_records(members):
    score = Value("score", "int64")
    with pytest.raises(plait.RecordError, match=r"members\[\d\]\.x"):
        frames(spec_of(Take("members"), score=score), {"x": [9], "members": members})

    spec, rows = spec_of(Take("members", table="rows"), score=score), dict(zip("ab", members, strict=False))
    record = {"x": [9], "members": list(rows)}
    with pytest.raises(plait.RecordError, match=r"members\[\d\]\.x"):
        frames(spec, record, tables={"rows": rows})
    with pytest.raises(plait.RecordError, match=r"members\[\d\]\.x"):
        plait.prepare([record], spec, tables={"rows": [{"id": id, **row} for id, row in rows.items()]})
