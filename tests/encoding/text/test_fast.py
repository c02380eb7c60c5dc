"""`fast=True` gives the store that `tokenizers` gives, whichever texts the faster libraries take."""

import itertools
import json
import random
import string
import sys
import warnings

import pytest
import tokenizers
import transformers
from stores import contents
from support import BART, BERT, GPT2, ROBERTA, SMOL, T5, WORDS, XLMR, sentence, tokenizer

import plait
from plait import recipes
from plait._encoding.text.split_points import FAMILY_PATTERNS

gigatoken = pytest.importorskip("gigatoken")
tokie = pytest.importorskip("tokie")

pytestmark = pytest.mark.filterwarnings("error:fast=True", "ignore:Skipped")

ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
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
RARE += [*"ſ½٣\u0295\u088f\U00040000\ufdd0", "\u1112\u1161", "<|endoftext|>", "<|im_end|>", " <mask>", "[SEP]", "</s>"]


def odd_texts(seed, count=400):
    rng = random.Random(seed)
    texts = [" ", "\n", " \n ", "-" * 256, "x " + "-" * 300]
    for _ in range(count):
        pool = rng.sample(COMMON, 4) + rng.sample(WORDS, 2) + [" "] * 2 + rng.sample(RARE, rng.choice([0, 0, 1]))
        texts.append("".join(rng.choices(pool, k=rng.choice([1, 2, 5, 30]))))
    for pool in ([*WORDS, " ", " ", " ", "  ", "\n", "£"], ["a", "字", "é"], ["a", "  ", "."]):
        texts.append("".join(rng.choices(pool, k=9000)))
    return texts


@pytest.fixture
def sent(monkeypatch, tmp_path):
    """Collect the texts that reach the real tokie or the real gigatoken, without a final sentinel."""
    texts, encode_batch, encode = [], tokie.Tokenizer.encode_batch_flat, gigatoken.Tokenizer.encode

    def watched_tokie(self, batch, **options):
        texts.extend(batch)
        return encode_batch(self, batch, **options)

    def watched_gigatoken(self, data):
        texts.append(data.decode().removesuffix("\ufdd0"))
        return encode(self, data)

    monkeypatch.setattr(tokie.Tokenizer, "encode_batch_flat", watched_tokie)
    monkeypatch.setattr(gigatoken.Tokenizer, "encode", watched_gigatoken)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return texts


def assert_same_store(records, spec, folder, **options):
    for fast in (True, False):
        plait.prepare(records, spec, out=folder / str(fast), fast=fast, on_error="skip", **options)
    assert contents(folder / "True") == contents(folder / "False")


def documents(texts):
    return [{"text": text} for text in texts]


def assert_fast_is_exact(texts, used, folder, **options):
    spec = plait.Spec({"text": plait.Text("{text}", used, max_length=50_000, escape=False)})
    assert_same_store(documents(texts), spec, folder, **options)


def ordinary_texts(seed):
    rng = random.Random(seed)
    return [f"{sentence(rng)} (£{number}m).\n\n“{sentence(rng, 1, 40)}”" for number in range(50)]


@pytest.mark.parametrize("name", [BERT, GPT2, T5, ROBERTA, XLMR, BART, SMOL])
def test_fast_gives_the_same_ids_on_odd_text_and_takes_ordinary_text(name, sent, tmp_path):
    ordinary, long = ordinary_texts(name), "An article " + sentence(random.Random(name), 3000, 3000)
    assert_fast_is_exact([*odd_texts(name), *ordinary, long], tokenizer(name), tmp_path)
    assert set(ordinary) <= set(sent)
    assert long in "".join(sent)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        *((recipes.pretraining, name) for name in (GPT2, SMOL, T5)),
        *((recipes.masked_lm, name) for name in (BERT, ROBERTA, XLMR)),
    ],
)
def test_windows_and_masks_are_the_same(recipe, name, sent, tmp_path):
    ordinary, spec = ordinary_texts(name), recipe(tokenizer(name), max_length=24, overlap=3)
    assert_same_store(documents(odd_texts(name, 200) + ordinary), spec, tmp_path)
    assert set(ordinary) <= set(sent)


def test_a_very_long_document_has_the_same_windows(sent, tmp_path):
    long = " ".join(ordinary_texts(0)) * 20
    assert len(long) > 1 << 17
    spec = recipes.pretraining(tokenizer(GPT2), max_length=1024)
    assert_same_store(documents([long, "owls", long + "\u088f"]), spec, tmp_path)
    assert long in sent


def odd_chats(seed, count):
    rng, texts = random.Random(seed), odd_texts(seed, 200)[:-3] + ordinary_texts(seed)
    roles = ["user", "assistant"] * 3
    return [
        {"messages": [{"role": role, "content": rng.choice(texts)} for role in roles[: rng.choice([2, 4, 6])]]}
        for _ in range(count)
    ]


PLAIN_CHAT = {"messages": [{"role": "user", "content": "Who hunts?"}, {"role": "assistant", "content": "Owls, £3."}]}


@pytest.mark.parametrize(
    "options", [{}, {"max_length": 80, "cut_answer": True}, {"turns": "split", "escape": False}], ids=str
)
def test_chats_are_the_same(options, sent, tmp_path):
    assert_same_store([*odd_chats(str(options), 150), PLAIN_CHAT], recipes.chat(tokenizer(SMOL), **options), tmp_path)
    assert any(text.endswith("Owls, £3.<|im_end|>\n") for text in sent)


def test_answers_are_found_under_a_tokenizer_that_trims_offsets_and_strips_before_its_mask(sent, tmp_path):
    slots = {"a": plait.Slot(supervise=True, cut="end")}
    spec = plait.Spec({"x": plait.Text("Q: {q} {a}", tokenizer(ROBERTA), slots=slots, max_length=64, escape=False)})
    records = [{"q": q, "a": a} for q, a in itertools.pairwise(odd_texts(ROBERTA))]
    assert_same_store([*records, {"q": "Who?", "a": "Owls"}], spec, tmp_path)
    assert "Q: Who? Owls" in sent


def byte_level(vocabulary, merges, splitting="GPT-2", **options):
    """Make a tokenizer that splits as a family of models does."""
    steps, numbers = tokenizers.pre_tokenizers, {token: number for number, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, **options))
    first = [steps.Digits(individual_digits=True)] if splitting == "digits" else []
    if splitting in FAMILY_PATTERNS:
        first = [steps.Split(tokenizers.Regex(FAMILY_PATTERNS[splitting]), "isolated")]
    last = steps.ByteLevel(add_prefix_space=False, use_regex=splitting not in FAMILY_PATTERNS)
    backend.pre_tokenizer = steps.Sequence([*first, last])
    if splitting == "Qwen":
        backend.normalizer = tokenizers.normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


@pytest.mark.parametrize("splitting", ["GPT-2", "digits", *FAMILY_PATTERNS])
def test_each_way_to_split_gives_the_same_tokens_and_labels(splitting, sent, tmp_path):
    """Most pairs of bytes merge here, so that a wrong split shows, and tokens end in the middle of characters."""
    texts = odd_texts(splitting)[:-3] + ordinary_texts(splitting)
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    pairs = sorted({pair for text in texts for pair in itertools.pairwise(spell(text)[0][0])})
    random.Random(0).shuffle(pairs)
    used = byte_level(ALPHABET + list(map("".join, pairs)), pairs, splitting, ignore_merges=splitting == "Llama 3")
    slots = {"a": plait.Slot(supervise=True, cut="end")}
    spec = plait.Spec({"x": plait.Text("Q: {q}{a}", used, slots=slots, max_length=64, add_eos=True)})
    records = [{"q": q, "a": a} for q, a in itertools.pairwise(texts)]
    assert_same_store([*records, {"q": "Who hunts?", "a": " 12 owls"}], spec, tmp_path)
    assert "Q: Who hunts? 12 owls" in sent


@pytest.mark.parametrize("seed", range(12))
def test_made_up_vocabularies_and_added_tokens_give_the_same_ids(seed, sent, tmp_path):
    """These have merges in any order, tokens that no merge makes or no bytes spell, and a byte too few."""
    rng, tokens, merges = random.Random(seed), list("abĠ1"), []
    for _ in range(30):
        pair = rng.choice(tokens), rng.choice(tokens)
        if len("".join(pair)) < 7:
            tokens.append("".join(pair))
            merges.append(pair)
    vocabulary = list(dict.fromkeys([*(byte for byte in ALPHABET if byte != "c"), *tokens, " a", " "]))
    splitting = rng.choice(["GPT-2", "digits", *FAMILY_PATTERNS])
    used = byte_level(vocabulary, rng.sample(merges, len(merges) - 3), splitting, ignore_merges=seed % 2 == 0)
    added = rng.sample(["<x>", "<x>a", "a<", "x>", "  ", "\n", "1a", "é"], 4)
    for text in added:
        options = {option: rng.random() < 0.15 for option in ("lstrip", "rstrip", "single_word")}
        used.add_tokens([tokenizers.AddedToken(text, normalized=rng.random() < 0.5, **options)])
    pieces = [*"aaabbb   1\nc", "<x>", "e\u0301", *added]
    texts = ["".join(rng.choices(pieces, k=rng.choice([2, 5, 20]))) for _ in range(200)]
    assert_same_store(documents([*texts, "abba"]), recipes.pretraining(used, max_length=8), tmp_path)
    assert "abba" in sent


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
def test_add_prefix_space_turns_fast_off_and_says_so_once(name, sent, tmp_path):
    used = changed(name, lambda definition: definition["pre_tokenizer"].update(add_prefix_space=True))
    with pytest.warns(UserWarning, match="fast=True is off for one tokenizer") as caught:
        assert_fast_is_exact(odd_texts(name, 60), used, tmp_path, part_records=16)
    assert len([each for each in caught if "fast=True" in str(each.message)]) == 1
    assert not sent


def with_an_answer(used):
    return plait.Spec({"x": plait.Text("Q: {text} A: {text2}", used, slots={"text2": plait.Slot(supervise=True)})})


@pytest.mark.parametrize(
    ("make_spec", "said"),
    [
        (lambda used: recipes.masked_lm(used, whole_word=True, max_length=64), "whole-word masks"),
        (with_an_answer, "traced"),
    ],
)
def test_a_stream_that_fast_cannot_serve_says_so_once(make_spec, said, tmp_path):
    used = changed(BERT, lambda definition: None)
    used.add_special_tokens({"mask_token": "[MASK]"})
    used.add_tokens([f"<{said}>"])  # a tokenizer of its own, for which nothing has been said yet
    records = [{"text": text, "text2": "owls"} for text in ordinary_texts(0)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_store(records, make_spec(used), tmp_path, part_records=16)
    [message] = [str(each.message) for each in caught if "fast=True" in str(each.message)]
    assert said in message


def test_it_is_said_if_nearly_all_texts_are_left_to_tokenizers(tmp_path):
    texts = [f"{number} \u088f" + " owls" * 2000 for number in range(60)]
    spec = recipes.pretraining(byte_level([*ALPHABET, "ls"], [("l", "s")]), max_length=4096)
    with pytest.warns(UserWarning, match="fast=True is off for most texts"):
        plait.prepare(documents(texts), spec, out=tmp_path / "store", fast=True)


@pytest.mark.parametrize(("word", "is_probed"), [("Owls", True), ("Bats", False)])
def test_the_probes_or_else_the_sample_catch_a_library_that_goes_wrong(word, is_probed, sent, monkeypatch, tmp_path):
    encode = gigatoken.Tokenizer.encode
    monkeypatch.setattr(gigatoken.Tokenizer, "encode", lambda self, data: encode(self, data)[word in data.decode() :])
    with pytest.warns(UserWarning, match=f"gigatoken gives other ids for '{word}"):
        assert_fast_is_exact([f"{word}!"], byte_level([*ALPHABET, word], []), tmp_path)
    assert (f"{word}!" in sent) != is_probed


def test_without_the_library_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    with pytest.raises(plait.Error, match=r"gigatoken package.*extra `fast`"):
        assert_fast_is_exact(["owls"], byte_level([*ALPHABET, "ow"], [("o", "w")]), tmp_path)
