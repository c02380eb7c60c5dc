"""`plait.adapters` in specs of one's own."""

import pytest
from pinned import TOKENIZER, recipe

import plait
from plait import adapters


@pytest.mark.parametrize(
    ("adapter", "name", "options"),
    [
        (adapters.retrieval(), "retrieval", {}),
        (adapters.reranking(), "reranking", {}),
        (adapters.ranking(), "ranking", {"score": "score"}),
        (adapters.chat(), "chat", {}),
        (adapters.context(), "context", {}),
        (adapters.context(apart=True), "context", {"apart": True}),
        (adapters.preference(), "preference", {}),
        (adapters.preference(paired=False), "unpaired", {}),
        (adapters.multiple_choice(), "options", {"choices": "choices", "prompt": ["prompt"]}),
        (adapters.labels({True: "yes"}), "labels", {"answers": {"1": "yes", "yes": "yes"}, "lower": []}),
        (adapters.documents(), "documents", {}),
        (adapters.tagging(), "tagging", {"words": "tokens", "tags": "tags"}),
        (adapters.extraction(), "extraction", {}),
        (adapters.rollouts(values=("advantage",)), "rollouts", {"values": ["advantage"]}),
    ],
)
def test_an_adapter_is_saved_under_its_lasting_name_and_options(adapter, name, options, tmp_path):
    plait.Spec({"ids": plait.Tokens()}, adapter=adapter).save_pretrained(tmp_path)
    loaded = plait.Spec.from_pretrained(tmp_path).adapter
    assert (loaded.name, loaded.options) == (name, options)


def test_a_field_of_ones_own_reads_an_adapters_column():
    spec = plait.Spec({"text": plait.Text("{query}", TOKENIZER)}, adapter=adapters.retrieval())
    own = spec.collate([{"anchor": "when", "positive": "at night"}], return_tensors="np")
    expected = recipe("text").collate([{"text": "when"}], return_tensors="np")
    assert own["input_ids"].tolist() == expected["input_ids"].tolist()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("labels", {"answers": ["no", "yes"]}, "answers must map labels"),
        ("labels", {"answers": {0: "no"}, "lower": "text"}, "lower must be a list"),
        ("multiple_choice", {"prompt_columns": "question"}, "prompt_columns must be a list"),
        ("tagging", {"words": 1}, "words cannot be 1"),
    ],
)
def test_an_option_of_the_wrong_type_is_refused(name, options, message):
    with pytest.raises(plait.SpecError, match=message):
        getattr(adapters, name)(**options)
