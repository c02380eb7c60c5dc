"""The Trainer on data that streams."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.newest

from support import write_jsonl
from tiny import after_one_step, arguments, language_data, language_model, language_spec, sequences, weights

import plait


def streaming(folder, count=60):
    path = write_jsonl(folder / "train.jsonl", sequences(count))
    return plait.prepare(path, language_spec(), streaming=True, slice_bytes=300)


def train(data, folder, resume=None, loader_options=None, changed=False, **options):
    """Return the model's weights, and the records in the order in which it saw them."""
    model, seen = language_model(dropout=0.1), []
    model.register_forward_pre_hook(
        lambda _, args, inputs: seen.extend(inputs["input_ids"][:, 0].tolist()) if model.training else None,
        with_kwargs=True,
    )

    def loss_fn(model, batch):
        return model(**batch.main).loss

    args = arguments(folder, per_device_train_batch_size=4, gradient_accumulation_steps=2, **options)
    trainer = plait.integrations.Trainer(
        model, args, train_dataset=data, loader_options=loader_options, loss_fn=loss_fn
    )
    trainer.train(resume and str(resume), changed=changed)
    assert trainer.state.global_step == args.max_steps
    return weights(model), seen


def test_an_update_is_that_of_all_its_rows_as_one_batch(tmp_path):
    model = language_model()
    args = arguments(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=3, max_steps=1)
    plait.integrations.Trainer(model, args, train_dataset=streaming(tmp_path, 12)).train()
    torch.testing.assert_close(weights(model), after_one_step(sequences(12)))


def test_a_run_goes_through_several_passes_and_resumes_exactly(tmp_path):
    data = streaming(tmp_path)
    whole, seen = train(data, tmp_path, max_steps=20, save_strategy="steps", save_steps=5)
    assert len(seen) == 160
    assert sorted(seen[:60]) == sorted(seen[60:120]) == list(range(60))
    for step in (5, 15):  # the second is at the very end of a pass
        resumed, rest = train(data, tmp_path / "again", tmp_path / f"checkpoint-{step}", max_steps=20)
        assert rest == seen[8 * step :]
        assert torch.equal(resumed, whole)


def test_a_run_resumes_under_another_budget_only_if_told(tmp_path):
    data, budget = streaming(tmp_path), {"max_tokens": 40}
    _, seen = train(data, tmp_path, max_steps=3, save_strategy="steps", save_steps=3)
    with pytest.raises(plait.Error, match=r"train\(\) takes changed=True"):
        train(data, tmp_path, tmp_path / "checkpoint-3", budget, max_steps=20)
    _, rest = train(data, tmp_path, tmp_path / "checkpoint-3", budget, changed=True, max_steps=20)
    assert sorted((seen + rest)[:60]) == list(range(60))


def test_a_mix_trains_is_evaluated_on_whole_data_and_saves_its_spec(tmp_path):
    data = plait.mix({"a": streaming(tmp_path), "b": plait.load(language_data(tmp_path, 9).path, streaming=True)})
    args = arguments(tmp_path, max_steps=4, eval_strategy="steps", eval_steps=2)
    trainer = plait.integrations.Trainer(
        language_model(), args, train_dataset=data, eval_dataset=language_data(tmp_path, 5)
    )
    trainer.train()
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [2, 4]
    trainer.save_model(tmp_path / "model")
    assert plait.Spec.from_pretrained(tmp_path / "model") == language_spec()


def test_what_needs_a_length_is_refused(tmp_path):
    data = streaming(tmp_path)
    with pytest.raises(ValueError, match="max_steps"):  # by transformers
        plait.integrations.Trainer(language_model(), arguments(tmp_path), train_dataset=data)
    for options, words in [
        ({"max_steps": 2, "save_strategy": "epoch"}, 'Use "steps"'),
        ({"max_steps": 2, "per_device_train_batch_size": 99, "dataloader_drop_last": True}, "no batch to train on"),
    ]:
        with pytest.raises(plait.Error, match=words):
            plait.integrations.Trainer(language_model(), arguments(tmp_path, **options), train_dataset=data).train()
    with pytest.raises(plait.Error, match=r"to evaluate .* without streaming=True"):
        plait.integrations.Trainer(language_model(), arguments(tmp_path), eval_dataset=data)
