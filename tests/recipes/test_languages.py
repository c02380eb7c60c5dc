"""A translation's language tokens are those that the tokenizer itself would give for each record's languages."""

import pytest
import transformers
from support import unpadded

import plait
from plait import recipes

pytestmark = pytest.mark.newest

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"aeijnosuy"]


def nllb(**languages):
    return transformers.NllbTokenizer(vocab={piece: n for n, piece in enumerate(PIECES)}, merges=[], **languages)


def mbart(**languages):
    return transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in PIECES], **languages)


def rows(records, tok):
    [batch] = plait.Loader(
        plait.prepare(records, recipes.seq2seq(tok)), batch_size=9, shuffle=False, return_tensors="np"
    )
    return list(zip(unpadded(batch), [row[row != -100].tolist() for row in batch["labels"]], strict=True))


@pytest.mark.parametrize(
    ("make", "codes"), [(nllb, ("eng_Latn", "deu_Latn", "fra_Latn")), (mbart, ("en_XX", "de_DE", "fr_XX"))]
)
def test_equal_texts_get_each_records_own_languages(make, codes):
    first, second, third = codes
    named = [{}, {"tgt_lang": third}, {"src_lang": third, "tgt_lang": first}]
    usual, expected = {"src_lang": first, "tgt_lang": second}, []
    for languages in named:
        own = make(**usual | languages)("yes", text_target="oui")
        expected.append((own["input_ids"], own["labels"]))
    assert rows([{"source": "yes", "target": "oui"} | each for each in named], make(**usual)) == expected


def test_a_short_code_names_the_one_token_that_has_it():
    short, full = ([{"source": "yes", "target": "oui", "target_lang": code}] for code in ("fr", "fr_XX"))
    assert rows(short, mbart()) == rows(full, mbart())
    with pytest.raises(plait.RecordError, match="none of the tokenizer's languages"):
        rows(short, nllb())


def test_a_target_whose_language_nobody_names_is_refused_in_training(tmp_path):
    records, spec = [{"source": "yes", "target": "oui"}], recipes.seq2seq(nllb())
    spec.save_pretrained(tmp_path)
    for each in (spec, plait.Spec.from_pretrained(tmp_path), recipes.seq2seq(str(tmp_path))):
        with pytest.raises(plait.RecordError, match="names the target's language"):
            plait.prepare(records, each, on_error="skip")
    assert len(plait.prepare(records, spec.for_inference())) == 1
