"""Each argument of transformers' Trainer that touches data or the loss works, or says that it does not."""

import numpy as np
import pytest
import transformers

torch = pytest.importorskip("torch")
pytest.importorskip("peft")

import peft
from lengths import loader, prepared
from mixes import visits
from support import GPT2, T5
from tiny import (
    after_one_step,
    arguments,
    encoder,
    language_data,
    language_model,
    language_spec,
    nested_loss,
    sequences,
    t5,
    weights,
)

import plait
from plait.integrations import Trainer

PAIRS = [
    {"source": "owls " * (1 + number % 4), "target": "hunt at night"[: 4 + 3 * (number % 4)]} for number in range(5)
]


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, initializer_range=0.5, tie_word_embeddings=False)
    return transformers.GPT2LMHeadModel(config).eval()


def generating(folder, **options):
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "per_device_eval_batch_size": 3}
    return transformers.Seq2SeqTrainingArguments(str(folder), predict_with_generate=True, **quiet, **options)


def test_a_mix_trains_resumes_and_logs_a_figure_for_each_dataset(tmp_path):
    data = {"short": language_data(tmp_path, 5), "packed": language_data(tmp_path, 20, layout="packed")}
    mixed, seen = plait.mix(data, weights={"short": 1, "packed": 1}, by="tokens"), []

    def loss_fn(model, batch):
        if model.training:
            seen.extend(visits([batch]))
        loss = model(**batch).loss
        return {"loss": loss, f"loss_{batch.info.datasets[0]}": loss}

    def run(**resume):
        args = arguments(tmp_path, num_train_epochs=2, save_strategy="steps", save_steps=4, logging_strategy="epoch")
        options = {"loader_options": {"max_tokens": {"short": 40, "packed": 30}}, "loss_fn": loss_fn}
        trainer = Trainer(language_model(), args, train_dataset=mixed, eval_dataset=mixed.datasets, **options)
        trainer.train(**resume)
        return trainer

    whole, batches = run(), loader(mixed, max_tokens={"short": 40, "packed": 30}, seed=42)
    assert seen == visits(batches) + visits(batches)
    assert {"loss_short", "loss_packed"} < whole.state.log_history[0].keys()
    assert torch.equal(weights(run(resume_from_checkpoint=str(tmp_path / "checkpoint-4")).model), weights(whole.model))
    with pytest.raises(plait.Error, match="Evaluate on its datasets"):
        whole.evaluate(mixed)


def test_each_of_several_evaluation_sets_gets_its_metrics_and_figures(tmp_path):
    sets = {"few": language_data(tmp_path, 3), "many": language_data(tmp_path, 11)}

    def loss_fn(model, batch):
        loss = model(**batch).loss
        return {"loss": loss, "double": 2 * loss.item()}

    trainer = Trainer(
        language_model(), arguments(tmp_path, per_device_eval_batch_size=2), eval_dataset=sets, loss_fn=loss_fn
    )
    metrics = trainer.evaluate()
    for name, count in {"few": 3, "many": 11}.items():
        loss = language_model()(**language_spec().collate(sequences(count))).loss.item()
        assert (metrics[f"eval_{name}_loss"], metrics[f"eval_{name}_double"]) == pytest.approx((loss, 2 * loss))


@pytest.mark.parametrize("result", [{"margin": 1.0}, 1.0, {"loss": torch.ones(()), "rows": torch.ones(2)}])
def test_a_loss_function_that_returns_something_else_is_told(tmp_path, result):
    with pytest.raises(plait.Error, match="loss_fn"):
        Trainer(language_model(), arguments(tmp_path), loss_fn=lambda *_: result).evaluate(language_data(tmp_path, 3))


@pytest.mark.parametrize("moment", ["on_step_begin", "on_substep_end", "on_optimizer_step"])
def test_a_checkpoint_that_a_signal_asks_for_within_an_update_loses_nothing(tmp_path, moment):
    def signal(self, args, state, control, **_):
        if state.global_step == 2:
            next(
                each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
            ).jit_manager._enable_checkpoint()

    def new(folder, *callbacks):
        args = arguments(
            tmp_path / folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, enable_jit_checkpoint=True
        )
        return Trainer(language_model(0.3), args, train_dataset=language_data(tmp_path, 15), callbacks=list(callbacks))

    trainer = new("stopped", type("Signal", (transformers.TrainerCallback,), {moment: signal})())
    assert trainer.train().global_step < 4
    resumed = new("stopped")
    resumed.train(resume_from_checkpoint=True)
    whole = new("whole")
    whole.train()
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("divides", [True, False])
def test_compute_loss_func_may_give_a_mean_or_divide_by_the_count(tmp_path, divides):
    def loss(output, labels, num_items_in_batch):
        logits, targets = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        if divides:
            return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch
        return torch.nn.functional.cross_entropy(logits, targets)

    args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=1)
    trainer = Trainer(language_model(), args, train_dataset=language_data(tmp_path, 5), compute_loss_func=loss)
    trainer.train()
    torch.testing.assert_close(weights(trainer.model), after_one_step(sequences(5)))


@pytest.mark.parametrize("kind", ["plain", "shifted", "a subclass", "t5"])
def test_label_smoothing_reads_each_label_from_the_right_position(tmp_path, kind):
    text = plait.Text("{source}", GPT2, supervise=True, shift=kind == "shifted")
    spec = plait.recipes.seq2seq(T5) if kind == "t5" else plait.Spec({"text": text}, main="text")
    rows = PAIRS if kind == "t5" else [{"source": row["source"]} for row in PAIRS]
    model = t5().eval() if kind == "t5" else gpt2()
    if kind == "a subclass":
        model.__class__ = type("Mine", (type(model),), {})
    batch = spec.collate(rows)
    labels = batch.get("labels", batch.get("shift_labels"))
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).logits
    if kind in ("plain", "a subclass"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)
    trainer = Trainer(model, arguments(tmp_path, label_smoothing_factor=0.2, per_device_eval_batch_size=2))
    assert trainer.evaluate(plait.prepare(rows, spec))["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_peft_hides_no_input_that_the_model_names(tmp_path):
    class Weighted(transformers.GPT2LMHeadModel):
        def forward(self, input_ids=None, weight=None, **rest):
            seen.append(weight.tolist())
            return super().forward(input_ids=input_ids, **rest)

    seen, data = [], language_data(tmp_path, 2).with_values({"weight": [3, 4]})
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    Trainer(peft.get_peft_model(Weighted(language_model().config), lora), arguments(tmp_path)).evaluate(data)
    assert seen == [[3, 4]]


def test_an_encoder_decoder_generates_what_it_does_for_each_record_alone(tmp_path):
    spec, model = plait.recipes.seq2seq(T5), t5().eval()
    trainer = Trainer(
        model, generating(tmp_path, generation_max_length=6), compute_metrics=lambda pair: {"rows": len(pair[0])}
    )
    found = trainer.predict(plait.prepare(PAIRS, spec), num_beams=2)
    for row, ids, labels in zip(PAIRS, found.predictions, found.label_ids, strict=True):
        batch = spec.collate([row])
        assert ids.tolist() == model.generate(batch["input_ids"], max_length=6, num_beams=2)[0].tolist()
        assert labels[labels != -100].tolist() == batch["labels"][0].tolist()
    assert found.metrics["test_rows"] == 5
    assert found.metrics["test_loss"] == pytest.approx(model(**spec.collate(PAIRS)).loss.item(), rel=1e-5)


@pytest.mark.parametrize("inference", [False, True])
def test_a_causal_model_generates_from_the_prompt_without_its_answer(tmp_path, inference):
    text = plait.Text("{source}:{target}", GPT2, slots={"target": plait.Slot(supervise=True)})
    spec, model = plait.Spec({"text": text}, main="text"), gpt2()
    data = plait.prepare(PAIRS, spec.for_inference() if inference else spec)
    found = Trainer(model, generating(tmp_path)).predict(data, max_new_tokens=4)
    for number, row in enumerate(PAIRS):
        prompt, labels = spec.for_inference().collate([row])["input_ids"], spec.collate([row])["labels"]
        assert found.predictions[number].tolist() == model.generate(prompt, max_new_tokens=4)[0, -4:].tolist()
        if not inference:
            assert [id for id in found.label_ids[number].tolist() if id >= 0] == labels[labels >= 0].tolist()
    with pytest.raises(plait.Error, match="needs predict_with_generate"):
        Trainer(model, arguments(tmp_path)).predict(data, max_new_tokens=4)


def test_label_names_choose_what_the_metrics_get(tmp_path):
    data = language_data(tmp_path, 3).with_values({"weight": [3, 4, 5]})
    labels, numbers = (
        Trainer(language_model(), arguments(tmp_path, label_names=["labels", "weight"])).predict(data).label_ids
    )
    assert (labels[:, 0].tolist(), numbers.tolist()) == ([0, 1, 2], [3, 4, 5])


def test_the_tokens_seen_are_those_of_all_streams_without_padding(tmp_path):
    options = {"include_num_input_tokens_seen": "non_padding", "num_train_epochs": 1}
    packed, nested = language_data(tmp_path, 9, layout="packed", pad_to_multiple_of=16), prepared(tmp_path, 9)
    trainer = Trainer(language_model(), arguments(tmp_path, **options), train_dataset=packed)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == packed.lengths("text").sum()
    args = arguments(tmp_path, data_seed=0, **options)
    trainer = Trainer(encoder(), args, train_dataset=nested, loss_fn=nested_loss)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == np.sum([nested.lengths("a"), nested.lengths("g.text")])


@pytest.mark.parametrize(
    ("name", "options", "keywords"),
    [
        ("data_collator", {}, {"data_collator": list}),
        ("compute_loss_func", {}, {"compute_loss_func": max, "loss_fn": max}),
        ("label_smoothing_factor", {"label_smoothing_factor": 0.1}, {"loss_fn": max}),
        ("eval_do_concat_batches", {"eval_do_concat_batches": False}, {}),
    ],
)
def test_an_argument_that_asks_for_another_result_is_refused(tmp_path, name, options, keywords):
    with pytest.raises(plait.Error, match=f"^{name}.* would have no effect"):
        Trainer(language_model(), arguments(tmp_path, **options), **keywords)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("auto_find_batch_size", {"loader_options": {"max_tokens": 9}}), ("dataloader_persistent_workers", {})],
)
def test_an_argument_that_would_save_nothing_gets_a_warning(tmp_path, name, keywords):
    with pytest.warns(UserWarning, match=f"{name} saves no"):
        Trainer(language_model(), arguments(tmp_path, **{name: True}), **keywords)


def classifier(labels=3):
    config = encoder().config
    config.num_labels = labels
    return transformers.BertForSequenceClassification(config)


def labelled(rows, dtype="int64", **options):
    fields = {"text": plait.Tokens("ids", **options), "labels": plait.Value("y", dtype, optional=True)}
    return plait.prepare(rows, plait.Spec(fields, main="text"))


def test_the_default_loss_leaves_out_records_without_a_label(tmp_path):
    rows = [row | {"y": 1 if number < 3 else None} for number, row in enumerate(sequences(8))]
    trainer = Trainer(classifier(), arguments(tmp_path, per_device_eval_batch_size=2))
    assert trainer.evaluate(labelled(rows))["eval_loss"] == pytest.approx(
        trainer.evaluate(labelled(rows[:3]))["eval_loss"]
    )
    assert trainer.predict(labelled(rows)).label_ids.tolist() == [1] * 3 + [-100] * 5
    with pytest.raises(plait.Error, match="Some records have no labels"):
        Trainer(classifier(1), arguments(tmp_path), train_dataset=labelled(rows, "float32")).train()


def test_an_evaluation_set_of_a_run_on_a_mix_has_its_name(tmp_path):
    def loss_fn(model, batch):
        names.extend(batch.info.datasets)
        return model(**batch).loss

    mixed, names = plait.mix({"a": language_data(tmp_path, 2), "b": language_data(tmp_path, 3)}), []
    trainer = Trainer(
        language_model(), arguments(tmp_path), train_dataset=mixed, eval_dataset=mixed.datasets, loss_fn=loss_fn
    )
    trainer.evaluate()
    trainer.evaluate({"c": language_data(tmp_path, 1)})
    assert "".join(names) == "aabbbc"
