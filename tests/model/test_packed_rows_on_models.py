"""Several packed rows give the loss and the gradients of one document at a time, or the model is refused."""

import random

import pytest

torch = pytest.importorskip("torch")

import tiny as training
from tiny_models import assert_same, loss_and_gradients, tiny

import plait
from plait import Packed, Spec, Tokens, ops
from plait.integrations import Trainer

pytestmark = pytest.mark.newest  # the models of transformers 4.46 take no packs

_RNG = random.Random(0)
RECORDS = [{"ids": [_RNG.randrange(5, 60) for _ in range(length)]} for length in (9, 3, 20, 2, 12, 7, 24, 5)]


def spec_of(**options):
    stream = Tokens("ids", aligned={"labels": "ids"}, pad_id=1, width=24, layout=Packed(rows=6, **options))
    return Spec({"lm": stream}, main="lm")  # the records take five rows, so one is all padding


def one_at_a_time(model):
    rows = [torch.tensor([record["ids"]]) for record in RECORDS]
    total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    return loss_and_gradients(model, total / sum(ids.numel() - 1 for ids in rows))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("options", [{}, {"mask": "causal"}, {"max_rows": 12}])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_causal_model_learns_as_from_each_document_alone(kind, options, attention):
    model, spec = tiny(kind, attn_implementation=attention), spec_of(**options)
    batch, expected = spec.collate(RECORDS), one_at_a_time(model)
    assert plait.check_packing(model, spec)
    assert_same(loss_and_gradients(model, model(**batch).loss), expected)
    loss = -ops.label_log_probs(model, batch.main).sum() / (batch["labels"] != -100).sum()
    assert_same(loss_and_gradients(model, loss), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_so_does_a_compacted_model(kind):
    model = tiny(kind)
    expected = one_at_a_time(model)
    plait.compact(model)
    assert_same(loss_and_gradients(model, model(**spec_of().collate(RECORDS)).loss), expected)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert"])
def test_an_encoder_pools_each_sequence_under_the_layout_that_the_check_names(kind):
    model = tiny(kind)
    layout = plait.check_packing(model, spec_of()).options.get("layout", Packed(rows=6))
    batch = Spec({"x": Tokens("ids", pad_id=1, width=24, layout=layout)}, main="x").collate(RECORDS)
    assert batch["input_ids"].shape == (6, 24)
    alone = [model(input_ids=torch.tensor([record["ids"]]))[0].mean(1) for record in RECORDS]
    assert_same(ops.pool(model(**batch)[0], batch.main), torch.cat(alone))


def test_scores_and_prefixes_follow_their_sequences():
    model, rows = tiny("llama"), spec_of().collate(RECORDS).main
    padded = training.language_spec().collate(RECORDS).main
    sizes = torch.arange(len(RECORDS)) % 3
    prefix = torch.randn(int(sizes.sum()), 16, generator=torch.Generator().manual_seed(0))

    def results(stream):
        inputs = ops.prepend(prefix, sizes, model.get_input_embeddings()(stream["input_ids"]), stream)
        return ops.sequence_scores(model(**stream).logits, stream), model(**inputs).loss

    assert_same(results(rows), results(padded))


def test_a_model_that_would_leak_is_refused():
    model = tiny("bloom")
    assert not plait.check_packing(model, spec_of())
    with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
        ops.label_log_probs(model, spec_of().collate(RECORDS).main)


def test_a_model_that_reads_only_the_first_rows_positions_is_refused():
    def first_row_only(_module, args, kwargs):
        if kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = kwargs["position_ids"][:1]
        return args, kwargs

    model = tiny("llama")
    model.model.register_forward_pre_hook(first_row_only, with_kwargs=True)
    assert plait.check_packing(model, training.language_spec(layout="packed"))
    assert not plait.check_packing(model, spec_of())
    with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
        ops.label_log_probs(model, spec_of().collate(RECORDS).main)


def test_the_trainer_steps_and_predicts_as_on_padded_rows(tmp_path):
    data = plait.prepare(RECORDS, spec_of())
    trainer = Trainer(
        model=training.language_model(),
        args=training.arguments(tmp_path, max_steps=1),
        train_dataset=data,
        loader_options={"max_tokens": 6 * 24},
    )
    trainer.train()
    assert_same(training.weights(trainer.model), training.after_one_step(RECORDS))
    predictions = trainer.predict(data).predictions
    for record, logits in zip(RECORDS, predictions, strict=True):
        alone = trainer.model(input_ids=torch.tensor([record["ids"]])).logits[0]
        assert_same(torch.from_numpy(logits[: len(alone)]), alone)
