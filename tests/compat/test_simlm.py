import copy
import random

import numpy as np
import pytest
from support import BERT, plain, sentence, tokenizer

import plait
from plait.compat.simlm import BiencoderCollator


def feature(rng, passages=3):
    tok = tokenizer(BERT)
    query = tok(sentence(rng))
    documents = tok([sentence(rng, 1, 3) for _ in range(passages)], [sentence(rng) for _ in range(passages)])
    return {
        **{f"q_{key}": value for key, value in query.items()},
        **{f"d_{key}": value for key, value in documents.items()},
        "kd_labels": [rng.randint(-20, 20) / 4 for _ in range(passages)],
    }


def slow_collate(tok, features, **options):
    keys = [key[2:] for key in features[0] if key.startswith("q_")]
    queries = tok.pad({key: [one[f"q_{key}"] for one in features] for key in keys}, **options)
    passages = tok.pad({key: [row for one in features for row in one[f"d_{key}"]] for key in keys}, **options)
    return {
        **{f"q_{key}": rows for key, rows in queries.items()},
        **{f"d_{key}": rows for key, rows in passages.items()},
        "labels": [0] * len(features),
        "kd_labels": [one["kd_labels"] for one in features],
    }


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_batch_equals_the_tokenizers_own_padding(side):
    rng, tok = random.Random(0), copy.deepcopy(tokenizer(BERT))
    tok.padding_side = side
    for _ in range(60):
        passages = rng.randint(1, 4)
        features = [feature(rng, passages) for _ in range(rng.randint(1, 4))]
        features[0]["q_attention_mask"][0] = rng.randint(0, 1)
        options = rng.choice([{"padding": True}, {"padding": False}, {"padding": "max_length", "max_length": 70}])
        options = {**options, "pad_to_multiple_of": rng.choice([None, 8])}
        before = copy.deepcopy(features)
        batch = BiencoderCollator(tok, return_tensors=None, **options)(features)
        assert features == before
        assert dict(batch) == slow_collate(tok, features, **options)


def test_numpy_output_holds_only_arrays():
    batch = BiencoderCollator(tokenizer(BERT), return_tensors="np")([feature(random.Random(0))])
    assert {type(value) for value in batch.values()} == {np.ndarray}
    assert (batch["d_input_ids"].dtype, batch["kd_labels"].dtype) == (np.int64, np.float32)


def test_rows_may_be_arrays_and_other_keys_pass_through():
    rng, collator = random.Random(0), BiencoderCollator(tokenizer(BERT), return_tensors="np")
    features = [feature(rng, 1) | {"q_id": number} for number in range(3)]
    as_arrays = [{key: np.array(value) for key, value in one.items()} for one in features]
    assert plain(dict(collator(as_arrays))) == plain(dict(collator(features)))
    assert collator(features)["q_id"].tolist() == [0, 1, 2]


def test_groups_of_one_and_three_are_refused_rather_than_regrouped():
    rng = random.Random(0)
    with pytest.raises(plait.Error, match=r"same number of passages.*1 to 3"):
        BiencoderCollator(tokenizer(BERT))([feature(rng, 1), feature(rng, 3)])


@pytest.mark.parametrize(
    ("row", "change", "options", "message"),
    [
        (0, {"kd_labels": None}, {}, "Feature 0 of the batch has no 'kd_labels'"),
        (1, {"kd_labels": None}, {}, "Feature 1 of the batch has no 'kd_labels'"),
        (1, {"kd_labels": [1.0]}, {}, "Row 1 of the batch has 1 kd_labels but 3 passages"),
        (1, {"q_attention_mask": [1]}, {}, "Row 1 of the batch has 1 q_attention_mask"),
        (1, {"q_input_ids": [1.5]}, {}, "q_input_ids must be a list of whole numbers"),
        (0, {}, {"max_length": 4}, "but max_length is 4"),
        (0, {}, {"padding": False}, "differ in length"),
        (0, {}, {"padding": "longets"}, "nearest is 'longest'"),
    ],
)
def test_what_cannot_make_a_batch_is_named(row, change, options, message):
    rng = random.Random(0)
    features = [feature(rng), feature(rng)]
    features[row] |= change
    with pytest.raises(plait.Error, match=message):
        BiencoderCollator(tokenizer(BERT), return_tensors="np", **options)(features)
