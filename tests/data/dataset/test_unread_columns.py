"""A column that nothing reads is refused where a target may rest on it, until the user says what it is for."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import GPT2, T5, tokenizer, write_jsonl

import plait
from plait import recipes


def documents(**options):
    return recipes.pretraining(tokenizer(GPT2), max_length=16, **options)


def marked(column, *splits):
    return [{"text": f"Owl {number}", column: split} for number, split in enumerate(splits)]


@pytest.mark.parametrize("records", [marked("split", "train_sft", "train", "test_sft"), marked("set", "Dev", "TRAIN")])
def test_records_of_several_splits_are_not_one_training_set(tmp_path, records):
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in (records, write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a.parquet"):
        with pytest.raises(plait.RecordError, match="of different splits"):
            plait.prepare(source, documents(), on_error="skip", part_records=1)


def test_each_cure_for_several_splits_works():
    records = marked("split", "train", "test", "train")
    assert len(plait.prepare(records, documents(keep=["split"]))) == 3
    assert len(plait.prepare(plait.Source(records, drop=["split"]), documents())) == 3
    training = plait.Source(records, map=lambda record: record if record["split"] == "train" else None)
    assert len(plait.prepare(training, documents())) == 2


def test_splits_that_are_class_labels_are_known_by_their_names():
    dataset = pytest.importorskip("datasets").Dataset.from_list(marked("split", "train", "test"))
    dataset = dataset.class_encode_column("split")
    with pytest.raises(plait.RecordError, match=r"of different splits.*drop=\['split'\]"):
        plait.prepare(dataset, documents())
    assert len(plait.prepare(dataset, documents(keep=["split"]))) == 2
    assert len(plait.prepare(plait.Source(dataset, drop=["split"]), documents())) == 2


def test_splits_do_not_matter_where_nothing_is_learnt_or_none_is_named():
    assert len(plait.prepare(marked("split", "train", "test"), recipes.text(tokenizer(GPT2)))) == 2
    assert len(plait.prepare(marked("subset", "news", "test", "books"), documents())) == 3


@pytest.mark.parametrize("column", ["label", "reward", "loss_weight"])
def test_a_target_that_may_be_judged_bad_is_not_learnt(column):
    records = [{"source": "owls hunt", "target": "boats sail", column: 0}]
    with pytest.raises(plait.RecordError, match=f"drop=\\['{column}'\\]"):
        plait.prepare(records, recipes.seq2seq(tokenizer(T5)))
    assert len(plait.prepare(records, recipes.seq2seq(tokenizer(T5), keep=[column]))) == 1
    assert len(plait.prepare(records, recipes.seq2seq(tokenizer(T5)).for_inference())) == 1
