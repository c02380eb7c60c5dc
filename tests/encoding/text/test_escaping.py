"""A control token's name in a record's own text is escaped, refused, or taken as that token."""

import copy

import pytest
from pinned import RECIPES, recipe
from support import BERT, GPT2, ROBERTA, SMOL, tokenizer, unpadded

import plait
from plait import Slot, Spec, Text, recipes

TEMPLATED = ["[CLS] owls hunt", "owls hunt [SEP] ", "owls [SEP] hunt [SEP] at [SEP] night"]


def one_text(tok, **options):
    return Spec({"text": Text("{text}", tok, **options)})


def ids_of(spec, **record):
    return unpadded(spec.collate([record], epoch=0, return_tensors="np"))


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("text", TEMPLATED)
def test_a_text_that_was_written_for_the_tokenizer_is_a_bad_record(text):
    records, spec = [{"text": "Owls hunt."}, {"text": text}], one_text(BERT)
    with pytest.raises(plait.RecordError, match=r"record 1, field 'text'.*templated.*escape=False.*escape='always'"):
        plait.prepare(records, spec)
    assert plait.prepare(records, spec, on_error="skip").summary.reasons == {"templated text": 1}


@pytest.mark.parametrize(("text", "escape"), [("owls [SEP] hunt", True), *((text, "always") for text in TEMPLATED)])
def test_a_stray_name_is_spelt_out_and_so_is_any_under_always(text, escape):
    expected = tokenizer(BERT)(text, split_special_tokens=True).input_ids
    assert ids_of(one_text(BERT, escape=escape), text=text) == [expected]


def test_a_pair_of_added_tags_is_refused_unless_it_is_meant():
    tok, text = copy.deepcopy(tokenizer(BERT)), "the <bird> owl </bird> hunts"
    tok.add_special_tokens({"additional_special_tokens": ["<bird>", "</bird>"]})
    with pytest.raises(plait.RecordError, match="'<bird>', '</bird>'"):
        ids_of(one_text(tok), text=text)
    assert ids_of(one_text(tok, escape=False), text=text) == [tok(text).input_ids]


def test_struck_out_html_is_no_pair_of_control_tokens():
    text = "it costs <s>five</s> four"
    assert ids_of(one_text(ROBERTA), text=text) == [tokenizer(ROBERTA)(text, split_special_tokens=True).input_ids]


def test_an_unescaped_texts_own_start_and_end_stand_once_and_survive_a_cut():
    for limit in (None, 4):
        expected = tokenizer(BERT)("owls hunt at night", truncation=bool(limit), max_length=limit).input_ids
        spec = one_text(BERT, escape=False, max_length=limit)
        assert ids_of(spec, text="[CLS] owls hunt at night [SEP]") == [expected]


def test_a_templated_document_keeps_its_control_tokens_and_ends_once():
    text = "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\nAt night.<|im_end|>"
    spec = recipes.pretraining(SMOL, max_length=64, escape=False)
    assert ids_of(spec, text=text) == [tokenizer(SMOL)(text).input_ids]


def test_a_slots_own_escape_comes_before_the_streams():
    spec = Spec({"x": Text("{a} {b}", GPT2, escape=False, slots={"a": Slot(escape="always")})})
    [ids] = ids_of(spec, a="<|endoftext|>", b="<|endoftext|>")
    assert ids.index(tokenizer(GPT2).eos_token_id) == len(ids) - 1


def test_a_mask_is_that_token_only_in_inference():
    spec, tok, text = recipes.masked_lm(BERT, rate=1e-9), tokenizer(BERT), "[MASK] hunt at [MASK]."
    assert ids_of(spec.for_inference(), text=text) == [tok(text).input_ids]
    assert tok.mask_token_id not in ids_of(spec, text="Owls [MASK] at night.")[0]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("retrieval", "query"),
        ("retrieval", "pos"),
        ("reranking", "query"),
        ("ranking", "article"),
        ("ranking", "reference"),
        ("multiple_choice", "prompt"),
        ("pretraining", "text"),
        ("extraction", "question"),
    ],
)
def test_a_recipe_hands_escape_on_to_its_streams(name, column):
    records = [RECIPES[name][1][0] | {column: "[CLS] a"}]
    with pytest.raises(plait.RecordError, match="templated"):
        plait.prepare(records, recipe(name, tok=BERT))
    assert len(plait.prepare(records, recipe(name, tok=BERT, escape=False))) == 1


@pytest.mark.parametrize("name", ["masked_lm", "tagging"])
def test_the_other_recipes_with_windows_take_escape_too(name):
    records = [RECIPES[name][1][0] | {"text": "[CLS] owls", "tokens": ["[CLS]", "owls", "hunt", "mice"]}]
    with pytest.raises(plait.RecordError, match="templated"):
        plait.prepare(records, recipe(name, tok=BERT))
    assert len(plait.prepare(records, recipe(name, tok=BERT, escape="always"))) == 1
