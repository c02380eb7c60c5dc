import pytest

torch = pytest.importorskip("torch")

from architectures import as_padded, assert_equal, batch_for, build, random_rows, without_labels
from tiny_models import loss_and_gradients, tiny

import plait
from plait import ops

HEADS = [
    ("llama", "CausalLM", {}),
    ("gpt2", "CausalLM", {}),
    ("gemma2", "CausalLM", {"final_logit_softcapping": 0.5}),
    ("cohere", "CausalLM", {"logit_scale": 3.0}),
    ("bert", "MaskedLM", {}),
    ("distilbert", "MaskedLM", {}),
    ("xlm", "MaskedLM", {"emb_dim": 32}),
    ("t5", "Seq2SeqLM", {}),
    ("bart", "Seq2SeqLM", {}),
]


def from_all_logits(model, batch, shift):
    log_probs = model(**without_labels(batch)).logits.log_softmax(2).roll(shift, 1)
    return log_probs.gather(2, batch["labels"].clamp(min=0)[..., None])[..., 0] * (batch["labels"] != -100)


def with_gradients(model, values):
    weights = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    return loss_and_gradients(model, (values * weights).mean()) | {"values": values.detach()}


def head_inputs(model):
    counts = []
    model.get_output_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(("kind", "head", "options"), HEADS)
def test_the_head_runs_at_the_labels_alone_and_gives_the_same(kind, head, options, compact):
    model = build(kind, head, **options)
    # XLM takes the end of each row for its padding, and DistilBERT takes no positions on transformers 4.46.
    left = compact and kind not in ("xlm", "distilbert")
    batch = batch_for(model, left=left)
    batch["labels"][:, ::3] = -100
    positions = {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    counted = batch if model.config.is_encoder_decoder or not left else batch | positions
    expected = with_gradients(model, from_all_logits(model, counted, int(head == "CausalLM")))
    counts = head_inputs(plait.compact(model) if compact else model)
    assert_equal(with_gradients(model, ops.label_log_probs(model, batch)), expected)
    counts.clear()  # the first call also tries the model out on left padding
    ops.label_log_probs(model, batch)
    assert counts == [(batch["labels"] != -100).sum()]


@pytest.mark.newest
def test_a_pack_is_refused_for_a_model_that_reads_across_its_sequences_unless_it_is_compacted():
    records = [{"ids": row} for row in ([5, 6, 7], [8, 9, 10, 11])]
    packed, padded = (
        plait.Spec({"lm": plait.Tokens("ids", aligned={"labels": "ids"}, layout=layout)}).collate(records)
        for layout in ("packed", "padded")
    )
    with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
        ops.label_log_probs(tiny("bloom"), packed)
    expected = ops.label_log_probs(tiny("bloom"), padded).sum()
    torch.testing.assert_close(ops.label_log_probs(plait.compact(tiny("bloom")), packed).sum(), expected)


@pytest.mark.parametrize(("kind", "head"), [("gpt2", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_many_labels_take_turns_in_the_head_and_the_backbone_runs_once(kind, head):
    model, calls = build(kind, head, vocab_size=2**18, **{"n_embd" if kind == "gpt2" else "d_model": 4}), []
    batch = batch_for(model, seed=3 - (kind == "t5"), longest=70)
    labelled, counts = int((batch["labels"] != -100).sum()), head_inputs(model)
    layers = model.transformer.h if kind == "gpt2" else model.decoder.block
    layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    actual = loss_and_gradients(model, -ops.label_log_probs(model, batch).sum() / labelled)
    assert (max(counts), len(calls)) == (256, 1)
    assert labelled > 256
    assert_equal(actual, loss_and_gradients(model, model(**batch).loss), tolerance=2e-3)


def test_a_sequences_first_label_gives_zero_padded_or_packed():
    model, rows = build("llama"), random_rows()
    expected = [from_all_logits(model, as_padded([row]) | {"labels": torch.tensor([row])}, 1)[0] for row in rows]
    expected = torch.cat([values.index_fill(0, torch.tensor(0), 0) for values in expected])
    for layout in ({"padding_side": "left"}, {}, {"layout": "packed"}):
        stream = plait.Spec({"text": plait.Tokens("ids", **layout)}).collate([{"ids": row} for row in rows]).main
        real = stream.get("attention_mask", torch.ones_like(stream["input_ids"])).bool()
        actual = ops.label_log_probs(plait.compact(model), stream | {"labels": stream["input_ids"].where(real, -100)})
        torch.testing.assert_close(actual[real], expected, atol=1e-4, rtol=0)
        assert not actual[~real].any()


def test_shift_labels_are_read_from_their_own_place():
    model = build("llama")
    batch = batch_for(model)
    shifted = without_labels(batch) | {"shift_labels": batch["labels"].roll(-1, 1)}
    torch.testing.assert_close(ops.label_log_probs(model, shifted).roll(1, 1), ops.label_log_probs(model, batch))


def test_a_decoders_inputs_follow_from_its_labels():
    model = build("t5", "Seq2SeqLM")
    batch = {key: value for key, value in batch_for(model).items() if not key.startswith("decoder")}
    loss = -ops.label_log_probs(model, batch).sum() / (batch["labels"] != -100).sum()
    torch.testing.assert_close(loss, model(**batch).loss)


def test_no_labels_give_zeros_that_still_reach_every_weight():
    model = build("llama")
    batch = batch_for(model)
    found = loss_and_gradients(model, ops.label_log_probs(model, batch | {"labels": batch["labels"] * 0 - 100}).sum())
    assert len(found) == 1 + len(list(model.parameters()))
    assert not any(value.any() for value in found.values())


def test_any_function_that_gives_logits_will_do():
    model = build("llama")
    actual = ops.label_log_probs(lambda **inputs: model(**inputs).logits, batch_for(model))
    torch.testing.assert_close(actual, from_all_logits(model, batch_for(model), 1), atol=1e-4, rtol=0)


def test_a_function_with_a_masked_models_labels_must_say_that_they_line_up():
    model = build("bert", "MaskedLM")
    batch = batch_for(model)
    batch["input_ids"] = batch["input_ids"].where(batch["labels"] < 0, 4)
    with pytest.raises(plait.Error, match="shift_labels"):
        ops.label_log_probs(model.forward, batch)
    actual = ops.label_log_probs(model.forward, without_labels(batch) | {"shift_labels": batch["labels"]})
    torch.testing.assert_close(actual, from_all_logits(model, batch, 0), atol=1e-4, rtol=0)


@pytest.mark.newest
@pytest.mark.parametrize("method", ["lora", "prompt", "adaption"])
def test_peft_keeps_its_adapters_and_its_prompt(method):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    if method == "lora":
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    elif method == "adaption":
        config = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1)
    model = peft.get_peft_model(build("llama"), config).eval()
    batch = batch_for(model)
    loss = -ops.label_log_probs(model, batch).sum() / (batch["labels"] != -100).sum()
    assert_equal(loss_and_gradients(model, loss), loss_and_gradients(model, model(**batch).loss))


def test_a_stream_without_labels_or_a_model_without_a_head_is_refused():
    batch = as_padded(random_rows())
    with pytest.raises(plait.Error, match="must have labels"):
        ops.label_log_probs(build("llama"), without_labels(batch))
    with pytest.raises(plait.Error, match="no logits for each token"):
        ops.label_log_probs(build("llama", ""), batch)
