import copy
import json
import random

import numpy as np
import pytest
import transformers
from support import BERT, GPT2, plain, sentence, tokenizer

import plait
from plait.compat.coencoder import CoEncoderDualTokenizer


@pytest.fixture(scope="module")
def dual():
    text = copy.deepcopy(tokenizer(GPT2))
    text.pad_token, text.padding_side = text.eos_token, "left"
    return CoEncoderDualTokenizer(tokenizer(BERT), text)


def slow_pad(dual, pairs, **options):
    contexts = dual.context_tokenizer([context for context, _ in pairs], **options)
    texts = dual.text_tokenizer([text for _, text in pairs], **options)
    return {**{f"context_{key}": rows for key, rows in contexts.items()}, **texts}


def test_pairs_and_batched_calls_pad_as_each_tokenizer_would(dual):
    rng = random.Random(0)
    for _ in range(40):
        pairs = [(sentence(rng, 1, 20), sentence(rng)) for _ in range(rng.randint(1, 4))]
        options = rng.choice([{"padding": True}, {"padding": False}, {"padding": "max_length", "max_length": 90}])
        options = {**options, "pad_to_multiple_of": rng.choice([None, 8])}
        expected = slow_pad(dual, pairs, **options)
        assert dict(dual.pad([dual(*pair) for pair in pairs], **options)) == expected
        assert dict(dual.pad(dual(*zip(*pairs, strict=True)), **options)) == expected


def test_a_row_without_a_context_keeps_its_place(dual):
    contexts, texts = [None, "owls hunt", None], ["a", "b c", "d"]
    batch = dual.pad([dual(*pair) for pair in zip(contexts, texts, strict=True)], return_tensors="np")
    assert batch["context_attention_mask"].tolist() == [[0] * 4, [1] * 4, [0] * 4]
    assert batch["context_input_ids"][1].tolist() == tokenizer(BERT)("owls hunt")["input_ids"]
    assert plain(dict(dual.pad(dual(contexts, texts), return_tensors="np"))) == plain(dict(batch))
    assert plain(dict(dual(contexts, texts, padding=True, return_tensors="np"))) == plain(dict(batch))
    assert "context_input_ids" not in dual.pad([dual(text="a")])


def test_labels_are_padded_with_their_text_and_class_labels_are_left_alone(dual):
    features = [{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [7], "labels": [7]}]
    assert dual.pad(features)["labels"] == [[-100, 6], [-100, 7]]
    assert dual.pad([one | {"labels": 1} for one in features], return_tensors="np")["labels"].tolist() == [1, 1]
    with pytest.raises(plait.Error, match="Row 1 of the batch has 3 labels but 1 input_ids"):
        dual.pad([features[0], features[1] | {"labels": [7, 7, 7]}])


def test_each_stream_may_have_its_own_limit(dual):
    limits = {"max_length": 3, "context_kwargs": {"max_length": 6}}
    encoded = dual("owls hunt at night " * 9, "owls hunt at night", truncation=True, **limits)
    assert (len(encoded["context_input_ids"]), len(encoded["input_ids"])) == (6, 3)
    batch = dual.pad([encoded], padding="max_length", max_length=9, text_kwargs={"max_length": 4}, return_tensors="np")
    assert (batch["context_input_ids"].shape, batch["input_ids"].shape) == ((1, 9), (1, 4))


def test_pairs_encoded_as_arrays_come_back_as_arrays(dual):
    pairs = [("owls", "hunt at night"), ("rivers freeze", "boats")]
    batch = dual.pad([dual(*pair, return_tensors="np") for pair in pairs])
    assert isinstance(batch["input_ids"], np.ndarray)
    assert plain(dict(batch)) == slow_pad(dual, pairs, padding=True)


def test_what_would_misalign_a_row_or_be_ignored_is_named(dual):
    with pytest.raises(plait.Error, match="1 contexts for 2 texts"):
        dual(["a"], ["b", "c"])
    with pytest.raises(plait.Error, match="Feature 1 of the batch has no 'input_ids'"):
        dual.pad([dual("a", "b"), dual("c")])
    with pytest.raises(plait.Error, match="nearest is 'pad_to_multiple_of'"):
        dual.pad([dual("a", "b")], pad_to_multiple=8)
    with pytest.raises(plait.Error, match="nothing to encode"):
        dual()


def test_a_saved_folder_holds_two_plain_tokenizers_and_the_class_name(dual, tmp_path):
    dual.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text()) == {"tokenizer_class": "CoEncoderDualTokenizer"}
    for name, source in (("context_tokenizer", BERT), ("text_tokenizer", GPT2)):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / name)("Owls") == tokenizer(source)("Owls")
    loaded = CoEncoderDualTokenizer.from_pretrained(tmp_path)
    assert loaded("Owls", "hunt") == dual("Owls", "hunt")
    assert loaded.decode(loaded(text="Owls hunt")["input_ids"]) == "Owls hunt"
