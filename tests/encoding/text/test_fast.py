"""`fast=True` gives the ids of `tokenizers`, whichever texts tokie takes."""

import json
import random
import string
import sys
import warnings

import pytest
import tokenizers
import transformers
from support import BART, BERT, GPT2, ROBERTA, SMOL, T5, WORDS, XLMR, sentence, tokenizer, unpadded

import plait

tokie = pytest.importorskip("tokie")

COMMON = [
    *string.punctuation,
    *"\n\r éÉñß£€“’—Σςяшع字のガ한Ａ①ﬁ😀İǆ",
    "  ",
    "'s",
    "'LL",
    "000",
    "\r\n",
    "Café",
    "MYWORD",
]
RARE = [*"\t\x00\x04\x0b\x7f\x85\xa0\xad\u0301\u200b\u200d\u2028\u2581\u3000\ufeff\ufffdⒶ\u0378कि", "a" * 101]


def odd_texts(seed, count=400):
    rng = random.Random(seed)
    texts = [" ", "\n", " \n ", "-" * 256, "x " + "-" * 300]
    for _ in range(count):
        pool = rng.sample(COMMON, 4) + rng.sample(WORDS, 2) + [" "] * 2 + rng.sample(RARE, rng.choice([0, 0, 1]))
        texts.append("".join(rng.choices(pool, k=rng.choice([1, 2, 5, 30]))))
    for pool in ([*WORDS, " ", " ", " ", "  ", "\n", "£"], ["a", "字", "é"], ["a", "  ", "."]):
        texts.append("".join(rng.choices(pool, k=9000)))
    return texts


def ids_of(texts, used, **options):
    spec = plait.Spec({"text": plait.Text("{text}", used, max_length=50_000)})
    data = plait.prepare([{"text": text} for text in texts], spec, **options)
    loader = plait.Loader(data, batch_size=8, shuffle=False, return_tensors="np")
    return [row for batch in loader for row in unpadded(batch.get("text", batch))]


@pytest.fixture
def sent(monkeypatch, tmp_path):
    """Collect the texts that reach the real tokie."""
    texts, real = [], tokie.Tokenizer.encode_batch_flat

    def watched(self, batch, **options):
        texts.extend(batch)
        return real(self, batch, **options)

    monkeypatch.setattr(tokie.Tokenizer, "encode_batch_flat", watched)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return texts


def assert_fast_is_exact(texts, used, tmp_path):
    fast = ids_of(texts, used, fast=True, out=tmp_path / "fast")
    assert fast == ids_of(texts, used, out=tmp_path / "exact")


@pytest.mark.parametrize("name", [BERT, GPT2, T5, ROBERTA, XLMR, BART, SMOL])
def test_fast_gives_the_same_ids_on_odd_text_and_uses_tokie_on_ordinary_text(name, sent, tmp_path):
    rng = random.Random(name)
    ordinary = [f"{sentence(rng)} (£{number}m).\n\n“{sentence(rng)}”" for number in range(50)]
    long = "An article " + sentence(rng, 3000, 3000)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fast=True")
        assert_fast_is_exact([*odd_texts(name), *ordinary, long], tokenizer(name), tmp_path)
    assert set(ordinary) <= set(sent)
    assert long in "".join(sent)


def changed(name, change):
    definition = json.loads(tokenizer(name).backend_tokenizer.to_str())
    change(definition)
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=tokenizer(name).unk_token)


@pytest.mark.parametrize(
    "options",
    [
        {"strip_accents": False},
        {"lowercase": False},
        {"lowercase": False, "strip_accents": True},
        {"handle_chinese_chars": False},
    ],
    ids=str,
)
def test_changed_options_of_bert_give_the_same_ids(options, sent, tmp_path):
    used = changed(BERT, lambda definition: definition["normalizer"].update(options))
    assert_fast_is_exact([*odd_texts(str(options)), "Plain ASCII"], used, tmp_path)
    assert "Plain ASCII" in sent


@pytest.mark.parametrize("name", [BERT, GPT2, T5])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens_give_the_same_ids(name, normalized, sent, tmp_path):
    used = changed(name, lambda definition: None)
    added = {"myword": {}, "café": {"lstrip": True}, "at night": {"rstrip": True}, "owls": {"single_word": True}}
    used.add_tokens([tokenizers.AddedToken(text, normalized=normalized, **rest) for text, rest in added.items()])
    texts = [
        "a CAFE",
        "a café b",
        "ＭＹＷＯＲＤ",
        "ｍｙｗｏｒｄ",
        "at\nnight x",
        "at night x",
        "fowls",
        "rivers freeze",
    ]
    assert_fast_is_exact(odd_texts(name) + texts, used, tmp_path)
    assert "rivers freeze" in sent


def test_tokens_that_no_merge_makes_give_the_same_ids(sent, tmp_path):
    def lose_a_merge(definition):
        merges = definition["model"]["merges"]
        merges[:] = [merge for merge in merges if "".join(merge).replace(" ", "") != "Ġrivers"]

    assert_fast_is_exact(["owls hunt"] + [f"{n} rivers" for n in range(9)], changed(GPT2, lose_a_merge), tmp_path)
    assert "owls hunt" in sent


@pytest.mark.parametrize("name", [GPT2, ROBERTA])
def test_add_prefix_space_turns_tokie_off_and_says_so_once(name, sent, tmp_path):
    used = changed(name, lambda definition: definition["pre_tokenizer"].update(add_prefix_space=True))
    texts = odd_texts(name, 60)
    with pytest.warns(UserWarning, match="fast=True is off") as caught:
        fast = ids_of(texts, used, fast=True, part_records=16, out=tmp_path / "fast")
    assert len(caught) == 1
    assert not sent
    assert fast == ids_of(texts, used)


def small_bpe(vocabulary, merges):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    numbers = {token: number for number, token in enumerate(alphabet + vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(("a", "b", "c", "is_probed"), [("q", "z", "j", True), ("7", "5", "3", False)])
def test_the_probe_or_else_the_sample_catches_a_token_that_its_merge_never_reaches(a, b, c, is_probed, sent, tmp_path):
    used = small_bpe([a + b, b + c, a + b + c], [(a, b), (b, c), (a, b + c)])
    with pytest.warns(UserWarning, match=f"other ids for '{a + b + c}"):
        assert_fast_is_exact([a + b + c + "!"], used, tmp_path)
    assert (a + b + c + "!" in sent) != is_probed


def test_without_tokie_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokie", None)
    with pytest.raises(plait.Error, match="extra `fast`"):
        ids_of(["owls"], small_bpe(["ow"], [("o", "w")]), fast=True)
