"""transformers' own heads take the recipes' batches, by themselves and through the Trainer."""

import numpy as np
import pytest
import transformers

torch = pytest.importorskip("torch")
pytest.importorskip("peft")

from support import BERT, GPT2
from tiny import arguments, weights
from tiny_models import tiny

import plait
from plait import ops, recipes
from plait.integrations import Trainer, to_datasets

TEXT = "owls hunt at night while rivers freeze and seven quiet boats drift past"
TEXTS = [{"text": " ".join(TEXT.split()[start:])} for start in (0, 4, 10)]
CHOICES = [{"prompt": "owls", "choices": TEXT.split()[: n + 2], "label": n} for n in (2, 0, 1)]
JOBS = {
    "TokenClassification": (
        lambda: recipes.tagging(BERT, max_length=8, overlap=2),
        [
            {"tokens": row["text"].split(), "tags": ["BO"[len(word) % 2] for word in row["text"].split()]}
            for row in TEXTS
        ],
    ),
    "QuestionAnswering": (
        lambda: recipes.extraction(BERT, max_length=12, overlap=2, width=12),
        [{"question": "who", "context": row["text"], "answers": [[0, 4]]} for row in TEXTS],
    ),
    "MaskedLM": (lambda: recipes.masked_lm(BERT, rate=0.5, max_length=8), TEXTS),
    "SequenceClassification": (
        lambda: recipes.text(BERT, label="label"),
        [row | {"label": label} for row, label in zip(TEXTS, (["a"], ["a", "b"], []), strict=True)],
    ),
}


def head(kind):
    config = tiny("bert", 30522, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).config
    return getattr(transformers, f"BertFor{kind}")(config)


def trained(folder, model, data, rows):
    """One update from batches of two."""
    args = arguments(folder, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=rows, data_seed=0)
    trainer = Trainer(model, args, train_dataset=data)
    trainer.train()
    return trainer


def descend(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return weights(model)


@pytest.mark.parametrize("kind", JOBS)
def test_the_trainer_takes_the_step_of_one_batch_with_all_rows(tmp_path, kind):
    recipe, records = JOBS[kind]
    data, model = plait.prepare(records, recipe()), head(kind)
    batch = data.spec.collate(records, epoch=0)
    expected = descend(model, model(**batch.main).loss)
    trainer = trained(tmp_path, head(kind), data, len(batch["input_ids"]))
    torch.testing.assert_close(weights(trainer.model), expected, atol=1e-5, rtol=1e-4)
    predictions = trainer.predict(data).predictions
    assert len(predictions[0] if kind == "QuestionAnswering" else predictions) == len(batch["input_ids"])
    assert to_datasets(data).column_names == [key for key in batch if key != "attention_mask"]


def test_packed_windows_give_the_loss_of_padded_ones(tmp_path):
    losses = [
        Trainer(tiny("gpt2", 50257), arguments(tmp_path)).evaluate(
            plait.prepare(TEXTS, recipes.pretraining(GPT2, max_length=6, layout=layout))
        )["eval_loss"]
        for layout in ("packed", "padded")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_multiple_choice_head_gets_each_records_own_options(tmp_path):
    spec, model = recipes.multiple_choice(BERT), head("MultipleChoice")
    alone = [spec.collate([record]) for record in CHOICES]
    outputs = [
        model(**ops.regroup(each["options"]["text"], each["options"])[0], labels=each["label"]) for each in alone
    ]
    assert [list(each.logits.shape) for each in outputs] == [[1, 4], [1, 2], [1, 3]]

    data = plait.prepare(CHOICES, spec)
    predicted = Trainer(head("MultipleChoice"), arguments(tmp_path, per_device_eval_batch_size=2)).predict(data)
    assert predicted.label_ids.tolist() == [2, 0, 1]
    for logits, own in zip(predicted.predictions, outputs, strict=True):
        np.testing.assert_allclose(logits[logits != -np.inf], own.logits[0].detach(), atol=1e-5)
    expected = descend(model, sum(each.loss for each in outputs) / 3)
    torch.testing.assert_close(
        weights(trained(tmp_path, head("MultipleChoice"), data, 2).model), expected, atol=1e-5, rtol=1e-4
    )


def test_apply_and_compact_pass_over_offsets():
    stream = plait.Spec({"x": plait.Text("{text}", BERT, offsets=True)}, main=None).collate(TEXTS)
    model = tiny("bert", 30522)
    expected = model(**stream.main).pooler_output
    torch.testing.assert_close(
        ops.apply(lambda **part: model(**part).pooler_output, stream, parts=2), expected, atol=1e-5, rtol=1e-4
    )
    torch.testing.assert_close(plait.compact(model)(**stream).pooler_output, expected, atol=1e-5, rtol=1e-4)


def test_an_evaluation_set_must_number_its_classes_as_the_training_set_does(tmp_path):
    records = ([{"text": "a", "label": name} for name in names] for names in ("ab", "bc"))
    train, other = (plait.prepare(each, recipes.text(BERT, label="label")) for each in records)
    for data in (train, plait.mix({"one": train, "two": train})):
        with pytest.raises(plait.Error, match="training set's spec"):
            Trainer(head("SequenceClassification"), arguments(tmp_path), train_dataset=data).evaluate(other)


def test_a_model_that_cannot_take_a_group_asks_for_a_loss_fn(tmp_path):
    data = plait.prepare([{"query": "a", "pos": ["b"]}], recipes.reranking(BERT))
    with pytest.raises(plait.Error, match="loss_fn"):
        trained(tmp_path, head("SequenceClassification"), data, 1)
