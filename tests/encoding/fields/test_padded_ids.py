"""Ids that a tokenizer has padded already, and cuts of the user's own labels."""

import numpy as np
import pytest
from support import plain

import plait
from plait import Positions, Spec, Tokens


def collate(spec, records):
    return spec.collate(records, return_tensors="np")


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", [list, np.array])
def test_padded_ids_give_the_batch_of_their_real_tokens(kind, limit):
    spec = Spec({"x": Tokens(aligned={"labels": "labels"}, max_length=limit), "at": Positions("at", "x")}, main="x")
    bare, padded = [], []
    for before, ids, after in [(0, [5, 0, 7], 2), (3, [8, 9, 4, 2], 0), (0, [6, 3], 0), (1, [4, 4], 1)]:
        bare.append({"input_ids": ids, "labels": ids, "at": [1]})
        columns = {"input_ids": ids, "labels": ids, "attention_mask": [1] * len(ids)}
        padded.append({name: kind([0] * before + own + [0] * after) for name, own in columns.items()})
        padded[-1]["at"] = [before + 1]
    assert plain(collate(spec, padded)) == plain(collate(spec, bare))


def test_a_named_column_has_a_mask_of_that_name():
    record = {"query_input_ids": [5, 0], "query_attention_mask": [1, 0], "attention_mask": [1, 1]}
    spec = Spec({"x": Tokens("query_input_ids")}, keep=["attention_mask"])
    assert collate(spec, [record])["input_ids"].tolist() == [[5]]


@pytest.mark.parametrize("mask", [[1, 0, 1], [1, 1, 2], [1, 1]], ids=["hole", "pack", "short"])
def test_a_mask_that_is_more_than_padding_is_refused(mask):
    with pytest.raises(plait.RecordError, match="field 'attention_mask': it must mark one run of the 3 tokens"):
        collate(Spec({"x": Tokens()}), [{"input_ids": [5, 6, 7], "attention_mask": mask}])


def test_a_cut_that_takes_every_label_is_refused():
    record = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
    end, start = (Spec({"x": Tokens(aligned={"labels": "labels"}, max_length=2, cut=cut)}) for cut in ("end", "start"))
    with pytest.raises(plait.RecordError, match="the cut takes all its labels"):
        collate(end, [record])
    assert collate(start, [record])["labels"].tolist() == [[-100, 7]]
    assert collate(end.for_inference(), [record])["input_ids"].tolist() == [[5, 6]]
