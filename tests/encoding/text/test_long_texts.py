"""A text that is shortened first, or tokenized in sections, gives the tokenizer's own results."""

import json
import random
from functools import cache

import pytest
import tokenizers
import transformers
from support import BERT, GPT2, ROBERTA, SMOL, T5, WORDS, XLMR, peak_megabytes, tokenizer, unpadded, write_jsonl

import plait
from plait import Slot, Spec, Text

SCRIPTS = {
    "Chinese": ["猫头鹰", "在夜间", "捕食", "，", "河水", "结冰", "的", "。", "、", "！"],
    "Chinese without marks": ["猫头鹰", "在夜间", "捕食", "河水", "结冰"],
    "numbers": ["12", ".5", " 37", " 4096", ",", "000", "\n", "|", "½"],
    "code": ["a", "b_c", ".", "(", ")", ";", "\n", "\t", "  ", "://", "}", '"', "'s", "?!"],
    "odd": [
        *(f" {word}" for word in WORDS),
        *["e\u0301", "\u1112\u1161\u11ab", "\u0958", "ﾀﾞ", "ﬁ", "Σ", "🦉", "\u200b", "\u00ad", "ที่", "है", "।", "[MASK"],
        *[".", ",", " ", "  ", "\n", "]", "。", "harbour lights"],
    ],
}
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KINDS = [BERT, GPT2, T5, XLMR, SMOL, "Llama 2", "Gemma", "Llama 3"]


def text_in(rng, script, parts):
    return "".join(rng.choices(SCRIPTS[script], k=parts))


@cache
def tokenizer_of(kind):
    """Load a tokenizer, or train one with its family's pipeline on text that makes tokens reach across punctuation."""
    if "/" in kind:
        return tokenizer(kind)
    normalizers, splitters = tokenizers.normalizers, tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    if kind == "Llama 3":
        backend.normalizer = normalizers.NFC()
        steps = [splitters.Split(tokenizers.Regex(LLAMA_3), "isolated"), splitters.ByteLevel(False, use_regex=False)]
        backend.pre_tokenizer = splitters.Sequence(steps)
    else:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * (kind == "Llama 2") + [normalizers.Replace(" ", "▁")]
        )
    rng = random.Random(0)
    texts = [text_in(rng, script, 3) for script in SCRIPTS for _ in range(60)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.add_tokens(["b_c", "harbour lights"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def ids_of(tok, texts):
    return tok(texts, add_special_tokens=False, verbose=False)["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", ["end", "start", "middle"])
def test_a_long_text_in_any_script_is_cut_as_if_it_had_been_tokenized_whole(kind, cut):
    tok, rng = tokenizer_of(kind), random.Random(1)
    texts = ["owls" + text_in(rng, script, rng.randint(30, 400)) for script in SCRIPTS for _ in range(30)]
    texts = [text for text in texts if "[MASK]" not in text]
    head = {"end": 9, "start": 0, "middle": 5}[cut]
    expected = [ids[:head] + ids[len(ids) - 9 + head :] if len(ids) > 9 else ids for ids in ids_of(tok, texts)]
    spec = Spec({"x": Text("{t}", tok, max_length=9, special_tokens=False, slots={"t": Slot(cut=cut)})})
    assert unpadded(spec.collate([{"t": text} for text in texts], return_tensors="np")) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_of_two_long_texts_the_one_with_more_tokens_gets_the_odd_one(kind):
    tok, rng = tokenizer_of(kind), random.Random(2)
    firsts, seconds = ([text_in(rng, rng.choice([*SCRIPTS][:4]), 200) for _ in range(60)] for _ in range(2))
    firsts, seconds = [*firsts, *firsts, *firsts], [*seconds, *firsts, *(text[:-2] for text in firsts)]
    expected = [
        first[: 4 + (len(first) > len(second))] + second[: 5 - (len(first) > len(second))]
        for first, second in zip(ids_of(tok, firsts), ids_of(tok, seconds), strict=True)
        if min(len(first), len(second)) > 4
    ]
    records = [{"a": a, "b": b} for a, b in zip(firsts, seconds, strict=True) if min(map(len, ids_of(tok, [a, b]))) > 4]
    spec = Spec({"x": Text("{a}", tok, pair="{b}", max_length=9, special_tokens=False)})
    assert unpadded(spec.collate(records, return_tensors="np")) == expected


def test_the_name_of_a_control_token_counts_as_text_where_it_is_left_out():
    tok = tokenizer(GPT2)
    record = {"a": "one " * 50 + "a <|endoftext|> " * 20, "b": "two " * 140}
    batch = Spec({"x": Text("{a}", tok, pair="{b}", max_length=3)}).collate([record], return_tensors="np")
    assert tok.decode(batch["input_ids"][0]) == "one onetwo"


@pytest.mark.parametrize("kind", [*KINDS, ROBERTA])
def test_a_very_long_text_has_the_tokenizers_own_ids_and_offsets(kind, monkeypatch):
    tok, rng = tokenizer_of(kind), random.Random(3)
    texts = [text_in(rng, script, 1500).replace("[MASK]", "") for script in SCRIPTS]
    records = [{"t": "short"}, *({"t": text} for text in texts)]
    specs = [
        Spec({"x": Text("{t}", tok, max_length=10**6, special_tokens=False, offsets=each)}) for each in (False, True)
    ]
    at_once = specs[1].collate(records, return_tensors="np")
    monkeypatch.setattr("plait._encoding.text.backend._LONG_TEXT", 100)
    monkeypatch.setattr("plait._encoding.text.backend._SECTION", 20)
    plain, with_offsets = (spec.collate(records, return_tensors="np") for spec in specs)
    assert unpadded(plain) == unpadded(with_offsets) == ids_of(tok, ["short", *texts])
    for key in ("offsets", "word_ids"):
        assert unpadded(with_offsets, key) == unpadded(at_once, key)


@pytest.mark.parametrize(
    ("kind", "script"), [(BERT, "Chinese without marks"), (GPT2, "numbers"), (XLMR, "Chinese"), ("Llama 2", "odd")]
)
def test_megabytes_of_text_that_are_cut_cost_little_memory(kind, script, tmp_path):
    text = text_in(random.Random(4), script, 5000).replace("[MASK]", "")
    spec = plait.recipes.text(tokenizer_of(kind), pair="{other}", max_length=512)
    small, large = (
        peak_megabytes(write_jsonl(tmp_path / f"{times}.jsonl", [{"text": text * times, "other": text}]), spec)
        for times in (1, 300)
    )
    assert large - small < 150  # the larger file has up to 23 MB, and tokenizing all of it takes over a gigabyte


def test_a_long_document_in_windows_takes_a_few_dozen_bytes_a_token(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "猫头鹰在夜间捕食，河水结冰。" * 60_000}))
    assert peak_megabytes(tmp_path / "a.jsonl", plait.recipes.pretraining(tokenizer(GPT2), max_length=1024)) < 350
