"""A user's own field works in the Trainer, and the other integrations refuse it."""

import re
import runpy
from pathlib import Path

import pytest
import transformers

torch = pytest.importorskip("torch")
pytest.importorskip("sentence_transformers")

from lengths import loader
from own_fields import Frames, Jittered, Reversed
from support import GPT2, SMOL, T5, tokenizer
from tiny import arguments, language_model, sequences, t5, weights

import plait
from plait.integrations import Trainer, to_datasets
from plait.integrations.sentence_transformers import Records

TEXTS = [{"text": f"Owl {number} hunts" + " by the river at night" * (1 + 3 * (number % 4))} for number in range(7)]


@pytest.fixture(scope="module")
def span_corruption(tmp_path_factory):
    """A function that prepares the texts for the manual's field."""
    page = (Path(__file__).parents[2] / "docs" / "fields.md").read_text(encoding="utf-8")
    script = tmp_path_factory.mktemp("manual") / "corruption.py"
    script.write_text(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0], encoding="utf-8")
    field = runpy.run_path(str(script))["SpanCorruption"]
    text = plait.Text("{text}", tokenizer(T5), special_tokens=False)
    return lambda **options: plait.prepare(TEXTS, plait.Spec({"text": field(text, 32099, 1, **options)}))


def test_its_batches_are_weighted_by_their_targets(tmp_path, span_corruption):
    data, model = span_corruption(), t5(dropout_rate=0.0)
    [whole] = loader(data, batch_size=7, seed=42, return_tensors="pt")
    loss = model(**whole.main).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=1)
    trainer = Trainer(t5(dropout_rate=0.0), args, train_dataset=data)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(weights(trainer.model), weights(model))


def test_a_resumed_run_ends_with_the_same_weights(tmp_path, span_corruption):
    def train(checkpoint=None, **options):
        args = arguments(tmp_path, num_train_epochs=2, gradient_accumulation_steps=2, **options)
        trainer = Trainer(t5(), args, train_dataset=span_corruption(), loader_options={"max_tokens": 80})
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    whole = train(save_strategy="steps", save_steps=1)
    assert whole.state.global_step >= 4
    for step in (1, whole.state.global_step - 1):
        assert torch.equal(weights(train(str(tmp_path / f"checkpoint-{step}")).model), weights(whole.model))
    assert plait.Spec.from_pretrained(tmp_path / "checkpoint-1") == whole.train_dataset.spec
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint-1")("owls") == tokenizer(T5)("owls")


def test_it_is_evaluated_predicted_and_generated_from(tmp_path, span_corruption):
    data, model = span_corruption(), t5().eval()
    [whole] = loader(data, batch_size=7, shuffle=False, seed=42, return_tensors="pt")
    expected = model(**whole.main)
    trainer = Trainer(model, arguments(tmp_path, per_device_eval_batch_size=2))
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    logits, labels, _ = trainer.predict(data)
    assert labels.tolist() == whole["labels"].tolist()
    torch.testing.assert_close(torch.as_tensor(logits)[labels != -100], expected.logits[labels != -100])

    args = transformers.Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, report_to=[], use_cpu=True)
    generated = model.generate(whole["input_ids"], attention_mask=whole["attention_mask"], max_new_tokens=3)
    assert Trainer(model, args).predict(data, max_new_tokens=3).predictions.tolist() == generated.tolist()


def test_a_mix_of_unlike_fields_saves_the_tokenizer_that_they_read(tmp_path, span_corruption):
    mixed = plait.mix({"light": span_corruption(), "heavy": span_corruption(noise=0.4)})
    trainer = Trainer(t5(), arguments(tmp_path, num_train_epochs=1), train_dataset=mixed)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    assert (tmp_path / "model" / "tokenizer.json").is_file()


def test_the_stream_that_it_reads_must_have_the_models_tokenizer_and_template(tmp_path, span_corruption):
    with pytest.raises(plait.Error, match="another tokenizer than the Trainer's"):
        Trainer(t5(), arguments(tmp_path), train_dataset=span_corruption(), processing_class=tokenizer(GPT2))
    chat = plait.Chat("messages", tokenizer(SMOL), chat_template="Be brief. " + tokenizer(SMOL).chat_template)
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At night."}]
    data = plait.prepare([{"messages": messages}], plait.Spec({"chat": Reversed(chat)}))
    with pytest.raises(plait.Error, match="chat template of its own"):
        Trainer(t5(), arguments(tmp_path), train_dataset=data, processing_class=tokenizer(SMOL))


def beside_a_stream(field):
    rows = [row | {"frames": [[0.0, 1.0]] * len(row["ids"]), "n": 3} for row in sequences(4)]
    spec = plait.Spec({"text": plait.Tokens("ids", aligned={"labels": "ids"}), "own": field}, main="text")
    return plait.prepare(rows, spec)


def test_the_default_loss_does_not_pass_over_its_dict(tmp_path):
    data, args = beside_a_stream(Frames()), arguments(tmp_path, max_steps=1)
    with pytest.raises(plait.Error, match="would pass over the batch's 'own'"):
        Trainer(language_model(), args, train_dataset=data).train()
    Trainer(language_model(), args, train_dataset=data, loss_fn=lambda model, batch: model(**batch.main).loss).train()


def test_a_main_field_without_ids_trains_a_model_that_names_its_keys(tmp_path):
    class Summing(torch.nn.Linear):
        def forward(self, values, mask):
            logits = super().forward(values.sum(1))
            return {"loss": logits.square().mean(), "logits": logits}

    data = plait.prepare([{"frames": [[1.0, 2.0]] * count} for count in (3, 1, 2)], plait.Spec({"own": Frames()}))
    trainer = Trainer(Summing(2, 1), arguments(tmp_path, per_device_train_batch_size=2), train_dataset=data)
    trainer.train()
    expected = trainer.model(**data.spec.collate([{"frames": [[1.0, 2.0]] * count} for count in (3, 1, 2)]))
    torch.testing.assert_close(torch.as_tensor(trainer.predict(data).predictions), expected["logits"])


@pytest.mark.parametrize("convert", [to_datasets, Records])
def test_the_other_integrations_refuse_it_by_name(span_corruption, convert):
    for name, data in {"text": span_corruption(), "own": plait.mix({"a": beside_a_stream(Jittered("n"))})}.items():
        with pytest.raises(plait.SpecError, match=f"'{name}', a field of your own"):
            convert(data)
