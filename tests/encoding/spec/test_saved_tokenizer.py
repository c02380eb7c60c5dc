"""A folder with a model and its spec loads elsewhere with the right tokenizer."""

import pytest
import transformers
from support import BART, BERT, GPT2, ROBERTA, SMOL, T5, XLMR, tokenizer

import plait
from plait import Spec, Text, recipes

TEXT = "Owls  hunt at night, 1984 ferries sail. Sûr 🦉"


def ids_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids


@pytest.mark.parametrize("name", [BERT, GPT2, T5, ROBERTA, XLMR, BART, SMOL])
def test_transformers_finds_the_specs_tokenizer_beside_a_models_config(name, tmp_path):
    own, spec = tokenizer(name), recipes.text(tokenizer(name))
    transformers.AutoConfig.from_pretrained(name).save_pretrained(tmp_path)
    spec.save_pretrained(tmp_path)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [loaded(TEXT), loaded(TEXT, "Yes.")] == [own(TEXT), own(TEXT, "Yes.")]
    assert loaded.decode(own(TEXT).input_ids, skip_special_tokens=True) == own.decode(
        own(TEXT).input_ids, skip_special_tokens=True
    )
    for setting in ("pad_token_id", "eos_token_id", "model_max_length", "chat_template"):
        assert getattr(loaded, setting) == getattr(own, setting)


def test_a_folders_own_tokenizer_stays_and_one_that_a_spec_wrote_follows_the_next(tmp_path):
    tokenizer(GPT2).save_pretrained(tmp_path / "own")
    recipes.text(tokenizer(GPT2)).save_pretrained(tmp_path / "written")
    for folder in ("own", "written"):
        recipes.text(tokenizer(BERT)).save_pretrained(tmp_path / folder)
    assert ids_in(tmp_path / "own") == tokenizer(GPT2)(TEXT).input_ids
    assert ids_in(tmp_path / "written") == tokenizer(BERT)(TEXT).input_ids


def test_a_spec_with_two_tokenizers_chooses_neither(tmp_path):
    Spec({"a": Text("{a}", tokenizer(BERT)), "b": Text("{b}", tokenizer(GPT2))}).save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["spec.json", "tokenizers"]


@pytest.mark.newest
@pytest.mark.parametrize("name", [BERT, GPT2, T5])
def test_the_tokenizer_that_transformers_makes_up_for_a_bare_model_is_refused(name, tmp_path):
    transformers.AutoConfig.from_pretrained(name).save_pretrained(tmp_path)
    with pytest.raises(plait.SpecError, match="knows no word"):
        recipes.text(str(tmp_path))
