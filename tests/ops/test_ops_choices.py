import math

import pytest

torch = pytest.importorskip("torch")

from support import BART, GPT2, T5, tokenizer
from tiny_models import assert_same, loss_and_gradients, tiny

import plait
from plait import ops

ANSWERS = ["no", "very bad", "very good", "very good indeed", "not at all", "not quite so"]
TEXTS = ["owls hunt at night while rivers freeze", "boats", "seven quiet boats drift"]
SETUPS = {
    "causal": ("gpt2", GPT2, {"decoder": "causal"}),
    "causal, padded left": ("gpt2", GPT2, {"decoder": "causal", "padding_side": "left"}),
    "causal, packed": ("gpt2", GPT2, {"decoder": "causal", "layout": "packed"}),
    "causal, packed in rows": ("gpt2", GPT2, {"decoder": "causal", "layout": plait.Packed(rows=2), "width": 32}),
    "t5": ("t5", T5, {"decoder": "none"}),
    "bart, fed its source": ("bart", BART, {"decoder": "prev_output"}),
}
NAMES = [pytest.param(name, marks=[pytest.mark.newest] * ("packed" in name)) for name in SETUPS]


def set_up(name, answers=ANSWERS):
    kind, vocabulary, options = SETUPS[name]
    spec = plait.recipes.constrained(
        tokenizer(vocabulary), prompt="Review: {text} Verdict:", answers=answers, **options
    )
    return tiny(kind, len(tokenizer(vocabulary))), spec


def labelled(labels):
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


def dense_log_prob(model, spec, text, label):
    """One record alone, with a mask over the whole vocabulary made from the answers' tokens."""
    batch = spec.collate([{"text": text, "label": label}])
    answers = [[token for token in ids if token != -100] for ids in batch["choices"]["ids"].tolist()]
    logits, answer = model(**batch.main).logits[0], answers[label]
    places = (batch["labels"][0] != -100).nonzero()[:, 0] - int("decoder_input_ids" not in batch)
    total = 0
    for depth, place in enumerate(places):
        mask = torch.full_like(logits[place], -math.inf)
        mask[[other[depth] for other in answers if other[:depth] == answer[:depth]]] = 0
        total += (logits[place] + mask).log_softmax(0)[answer[depth]]
    return total


@pytest.mark.parametrize("name", NAMES)
def test_the_sparse_loss_and_its_gradients_equal_a_dense_masks(name):
    model, spec = set_up(name)
    batch = spec.collate(labelled([3, 0, 5]))
    actual = ops.answer_log_probs(model(**batch.main).logits, batch["choices"]).mean()
    expected = sum(dense_log_prob(model, spec, **record) for record in labelled([3, 0, 5])) / 3
    assert_same(loss_and_gradients(model, actual), loss_and_gradients(model, expected))


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_needs_logits_at_the_answers_places_alone(name):
    model, spec = set_up(name)
    batch, counts = spec.collate(labelled([3, 0, 5])), []
    expected = loss_and_gradients(model, sum(dense_log_prob(model, spec, **record) for record in labelled([3, 0, 5])))
    model.get_output_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2]))
    actual = ops.label_log_probs(plait.compact(model), batch.main, choices=batch["choices"])
    assert_same(loss_and_gradients(model, actual.sum()), expected)
    assert not actual[batch["labels"] == -100].any()
    counts.clear()  # the first call also tries the model out on the stream's layout
    ops.label_log_probs(model, batch.main, choices=batch["choices"])
    assert counts == [(1, len(batch["choices"]["row"]))]


def test_allowed_ids_share_all_the_probability_at_each_place_however_large_the_logits():
    batch = set_up("causal")[1].collate(labelled([3, 0, 5]))
    logits = (torch.randn(*batch["input_ids"].shape, len(tokenizer(GPT2))) - 500).bfloat16()
    log_probs = ops.allowed_log_probs(logits, batch["choices"]).split(batch["choices"]["allowed_sizes"].tolist())
    assert [place.exp().sum().item() for place in log_probs] == pytest.approx([1] * len(log_probs), abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_every_choice_scores_as_it_would_as_the_right_answer(name):
    model, spec = set_up(name)
    with torch.no_grad():
        expected = torch.tensor([[dense_log_prob(model, spec, text, k) for k in range(len(ANSWERS))] for text in TEXTS])
        for batch in spec.collate(labelled([3, 0, 5])), spec.for_inference().collate([{"text": t} for t in TEXTS]):
            assert_same(ops.choice_scores(model, batch.main, batch["choices"]), expected)


@pytest.mark.parametrize("name", ["causal", "t5"])
def test_choice_scores_have_the_gradients_of_the_loss(name):
    model, spec = set_up(name)
    batch = spec.collate(labelled([3, 0, 5]))
    actual = ops.choice_scores(model, batch.main, batch["choices"])[[0, 1, 2], [3, 0, 5]].mean()
    expected = ops.answer_log_probs(model(**batch.main).logits, batch["choices"]).mean()
    assert_same(loss_and_gradients(model, actual), loss_and_gradients(model, expected))


@pytest.mark.parametrize(("answers", "passes"), [(["no", "yes of course", "maybe so"], 1), (ANSWERS, 2)])
def test_only_forks_cost_passes_and_the_encoder_runs_once(answers, passes):
    model, spec = set_up("t5", answers)
    batch, calls = spec.collate(labelled([0, 1, 2])), []
    for stack in ("encoder", "decoder"):
        getattr(model, stack).register_forward_hook(lambda *_, stack=stack: calls.append(stack))
    ops.choice_scores(model, batch.main, batch["choices"])
    assert calls == ["encoder", *["decoder"] * passes]


def test_an_unlabelled_record_adds_nothing_to_the_loss():
    model, spec = set_up("causal")
    batch = spec.for_inference().collate([{"text": "owls"}, {"text": "boats", "label": 0}])
    unlabelled, known = ops.answer_log_probs(model(**batch.main).logits, batch["choices"]).tolist()
    assert unlabelled == 0 > known


@pytest.mark.parametrize("beams", [1, 3, 8])
@pytest.mark.parametrize(("name", "vocabulary"), [("causal", GPT2), ("t5", T5)])
def test_generation_gives_a_whole_choice(name, vocabulary, beams):
    model, spec = set_up(name)
    batch, end = spec.for_inference().collate([{"text": text} for text in TEXTS]), tokenizer(vocabulary).eos_token_id
    ids = model.generate(
        input_ids=batch["input_ids"],
        attention_mask=batch["attention_mask"],
        prefix_allowed_tokens_fn=ops.prefix_allowed_tokens_fn(batch["choices"], eos_token_id=end),
        num_beams=beams,
        max_new_tokens=8,
        pad_token_id=end,
    )
    start = batch["input_ids"].shape[1] if name == "causal" else 1
    texts = tokenizer(vocabulary).batch_decode(ids[:, start:], skip_special_tokens=True)
    assert {text.strip() for text in texts} <= set(ANSWERS)
