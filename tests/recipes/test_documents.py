import gzip

import pytest
from support import BERT, GPT2, tokenizer

import plait

LINES = ['"Owls" hunt,\tat night ' * 9, "[1] text", " {not json}"]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "corpus"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\n \n"])
def test_each_line_of_a_text_file_is_a_document_and_loses_no_token(tmp_path, name, end):
    content = end.join(LINES).encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    data, tok = plait.prepare(tmp_path / name, plait.recipes.pretraining(GPT2, max_length=16)), tokenizer(GPT2)
    for number, line in enumerate(LINES):
        labels = data[number]["labels"][:, 1:]
        assert labels[labels != -100].tolist() == [*tok(line).input_ids[1:], tok.eos_token_id]
    assert (len(data), data.summary.cut) == (3, 0)


def test_json_lines_under_another_name_are_still_records(tmp_path):
    (tmp_path / "a.txt").write_text('{"text": "owls"}\n')
    data = plait.prepare(tmp_path / "a.txt", plait.recipes.masked_lm(BERT).for_inference())
    assert data[0]["input_ids"].tolist() == [tokenizer(BERT)("owls").input_ids]


def test_documents_are_padded_unless_they_are_to_be_packed():
    records = [{"text": "Owls hunt at night."}, {"text": "Ice floats."}]
    padded, packed = (
        plait.recipes.pretraining(GPT2, max_length=16, **options).collate(records, return_tensors="np")
        for options in ({}, {"layout": "packed"})
    )
    assert (len(padded["input_ids"]), len(packed["input_ids"])) == (2, 1)
    assert padded["input_ids"][padded["attention_mask"] == 1].tolist() == packed["input_ids"][0].tolist()


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("recipe", [plait.recipes.pretraining, plait.recipes.masked_lm])
def test_a_blank_document_is_counted_and_gives_no_row_to_train_on(recipe):
    records, spec = [{"text": ""}, {"text": "Owls hunt."}, {"text": " \n"}], recipe(BERT, max_length=16)
    data = plait.prepare(records, spec)
    assert (data.summary.kept, data.summary.reasons) == (1, {"blank": 2})
    assert len(spec.collate(records, epoch=0, return_tensors="np")["input_ids"]) == 3
    assert plait.prepare(records, spec.for_inference()).summary.kept == 3
