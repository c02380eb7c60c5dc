import numpy as np
import pytest
import transformers

torch = pytest.importorskip("torch")
pytest.importorskip("accelerate")

from architectures import build
from lengths import flat, loader, numbers, prepared
from support import GPT2
from tiny import (
    after_one_step,
    arguments,
    encoder,
    language_data,
    language_model,
    language_spec,
    nested_loss,
    sequences,
    torchrun,
    weights,
)

import plait
from plait.integrations import Trainer

SUPPORTED = hasattr(transformers.Trainer, "get_resumed_dataloader")
needs_hooks = pytest.mark.skipif(not SUPPORTED, reason="this transformers is too old for the Trainer")
BUDGET = {"max_tokens": 40}


class Watching(Trainer):
    """Notes the records of each batch that it trains on."""

    seen = ()

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.seen = [*self.seen, inputs.info.records.tolist()]
        return super().training_step(model, inputs, num_items_in_batch)


def epochs_of(data, count, **options):
    batching = loader(data, seed=42, **options)
    return [numbers(batching) for _ in range(count)]


def alone(row):
    """The model's logits and summed loss for one record."""
    ids = torch.tensor([row["ids"]])
    output = language_model()(ids, labels=ids)
    return output.logits[0].detach().numpy(), output.loss.item() * (ids.shape[1] - 1)


def mean_loss(rows):
    return sum(alone(row)[1] for row in rows) / sum(len(row["ids"]) - 1 for row in rows)


@pytest.mark.skipif(SUPPORTED, reason="this transformers is new enough")
def test_an_old_transformers_is_refused(tmp_path):
    with pytest.raises(plait.Error, match="Upgrade transformers"):
        Trainer(language_model(), arguments(tmp_path))


@needs_hooks
class TestTraining:
    @pytest.mark.parametrize("layout", ["padded", "packed"])
    @pytest.mark.parametrize("loss_fn", [None, lambda model, batch: model(**batch).loss])
    def test_micro_batches_are_weighted_by_their_targets(self, tmp_path, layout, loss_fn):
        args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=1)
        trainer = Trainer(
            language_model(), args, train_dataset=language_data(tmp_path, 5, layout=layout), loss_fn=loss_fn
        )
        assert trainer.train().training_loss == pytest.approx(mean_loss(sequences(5)), rel=1e-5)
        torch.testing.assert_close(weights(trainer.model), after_one_step(sequences(5)))

    @pytest.mark.parametrize(
        ("kind", "options", "saves"),
        [
            ("gpt2", {}, True),
            ("mixtral", {"output_router_logits": True}, False),  # adds a term
        ],
    )
    def test_the_default_loss_computes_logits_at_the_labels_where_that_gives_the_same(
        self, tmp_path, kind, options, saves
    ):
        data, ends, shapes = language_data(tmp_path, 6), [], []
        for loss_fn in (lambda model, batch: model(**batch).loss, None):
            model = build(kind, **options)
            model.lm_head.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
            args = arguments(tmp_path, per_device_train_batch_size=6, max_steps=1)
            Trainer(model, args, train_dataset=data, loss_fn=loss_fn).train()
            ends.append(weights(model))
        torch.testing.assert_close(*ends)
        assert len(shapes[-1]) == 3
        assert shapes[-1][0] == (1 if saves else 6)

    def test_a_loss_function_that_the_user_set_on_the_model_is_used(self, tmp_path):
        def doubled_after_the_trial(logits, labels, **options):
            return stock(logits, labels, **options) * (2 if model.training else 1)

        model = build("llama")
        stock, expected = model.loss_function, model(**language_spec().collate(sequences(6))).loss.item()
        model.loss_function = doubled_after_the_trial
        trainer = Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=language_data(tmp_path, 6))
        assert trainer.train().training_loss == pytest.approx(2 * expected, rel=1e-5)

    def test_a_model_that_does_not_shift_its_labels_is_refused(self, tmp_path):
        with pytest.raises(plait.Error, match="does not shift its labels"):
            Trainer(build("bart"), arguments(tmp_path), train_dataset=language_data(tmp_path, 6)).train()

    def test_a_batch_without_targets_adds_nothing(self, tmp_path):
        rows = [*sequences(2), {"ids": [9]}]
        data = plait.prepare(rows, language_spec(), out=tmp_path / "store")
        args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=3, num_train_epochs=1)
        trainer = Trainer(language_model(), args, train_dataset=data)
        assert trainer.train().training_loss == pytest.approx(mean_loss(rows[:2]), rel=1e-5)
        torch.testing.assert_close(weights(trainer.model), after_one_step(rows[:2]))

    def test_shifted_labels_train_as_plain_ones_do(self, tmp_path):
        ends = []
        for shift in (False, True):
            spec = plait.Spec({"text": plait.Text("{text}", GPT2, supervise=True, shift=shift)}, main="text")
            data = plait.prepare([{"text": "1A"}, {"text": "A1B2C3D4E5"}], spec, out=tmp_path / f"{shift}")
            args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=1)
            trainer = Trainer(language_model(), args, train_dataset=data)
            trainer.train()
            ends.append(weights(trainer.model))
        torch.testing.assert_close(*ends)

    def test_a_loss_over_nested_batches_is_weighted_by_records(self, tmp_path):
        data, ends = prepared(tmp_path, 7), []
        for size, accumulation in [(7, 1), (3, 3)]:
            args = arguments(tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=accumulation)
            trainer = Trainer(encoder(), args, train_dataset=data, loss_fn=nested_loss)
            trainer.train()
            ends.append(weights(trainer.model))
        torch.testing.assert_close(*ends)
        assert not torch.equal(ends[0], weights(encoder()))

    @pytest.mark.parametrize("accumulation", [1, 3])
    def test_no_batch_is_lost_when_epochs_differ_in_length(self, tmp_path, accumulation):
        data = language_data(tmp_path, 60)
        epochs = epochs_of(data, 5, **BUDGET, group_by_length=False)
        assert len(epochs[0]) < max(map(len, epochs))
        args = arguments(tmp_path, num_train_epochs=5, gradient_accumulation_steps=accumulation)
        trainer = Watching(
            language_model(), args, train_dataset=data, loader_options=BUDGET | {"group_by_length": False}
        )
        trainer.train()
        assert trainer.seen == [batch for epoch in epochs for batch in epoch]
        assert (
            trainer.state.global_step
            == trainer.state.max_steps
            == sum(-(-len(each) // accumulation) for each in epochs)
        )
        assert trainer.state.epoch == 5

    @pytest.mark.parametrize(("length", "steps"), [({"max_steps": 9}, 9), ({"num_train_epochs": 1.5}, 6)])
    def test_a_run_may_end_inside_an_epoch(self, tmp_path, length, steps):
        data, args = language_data(tmp_path, 8), arguments(tmp_path, per_device_train_batch_size=2, **length)
        trainer = Watching(language_model(), args, train_dataset=data)
        trainer.train()
        assert trainer.seen == [batch for epoch in epochs_of(data, 3, batch_size=2) for batch in epoch][:steps]

    def test_a_run_resumed_from_any_checkpoint_ends_with_the_same_weights(self, tmp_path):
        data = language_data(tmp_path, 24)

        def train(checkpoint=None, **options):
            args = arguments(
                tmp_path, num_train_epochs=2, gradient_accumulation_steps=2, optim="adamw_torch", **options
            )
            trainer = Watching(language_model(dropout=0.3), args, train_dataset=data, loader_options=BUDGET)
            trainer.train(resume_from_checkpoint=checkpoint)
            return trainer

        whole = train(save_strategy="steps", save_steps=1)
        assert whole.state.global_step >= 6
        for step in range(1, whole.state.global_step + 1):
            resumed = train(str(tmp_path / f"checkpoint-{step}"))
            assert torch.equal(weights(resumed.model), weights(whole.model))
            assert (resumed.state.global_step, resumed.state.epoch) == (whole.state.global_step, 2)

    def test_resuming_on_other_data_is_refused_unless_the_position_is_ignored(self, tmp_path):
        args = arguments(tmp_path, max_steps=1, save_strategy="steps", per_device_train_batch_size=2)
        Trainer(language_model(), args, train_dataset=language_data(tmp_path, 8)).train()
        other, args.max_steps = language_data(tmp_path, 9), 2
        with pytest.raises(plait.Error, match="other data"):
            Trainer(language_model(), args, train_dataset=other).train(resume_from_checkpoint=True)
        args.ignore_data_skip = True
        trainer = Watching(language_model(), args, train_dataset=other)
        trainer.train(resume_from_checkpoint=True)
        assert trainer.seen == epochs_of(other, 1, batch_size=2)[0][:1]

    def test_what_would_go_wrong_silently_is_refused(self, tmp_path):
        with pytest.raises(plait.Error, match="include_for_metrics"):
            Trainer(language_model(), arguments(tmp_path, include_for_metrics=["inputs"]))
        with pytest.raises(plait.SpecError, match="must be a prepared dataset"):
            Trainer(language_model(), arguments(tmp_path), train_dataset=sequences(3)).train()


@needs_hooks
class TestEvaluation:
    @pytest.mark.parametrize("layout", ["padded", "packed"])
    def test_predictions_are_in_the_sources_order_and_metrics_leave_skipped_rows_out(self, tmp_path, layout):
        rows = sequences(12)
        data = plait.prepare([{}, *rows], language_spec(layout=layout), out=tmp_path / "store", on_error="skip")
        trainer = Trainer(
            language_model(),
            arguments(tmp_path),
            loader_options=BUDGET,
            compute_metrics=lambda found: {"firsts": found.label_ids[:, 1].tolist(), "rows": len(found.predictions)},
        )
        logits, labels, metrics = trainer.predict(data)
        assert np.isnan(logits[0]).all()
        for number, row in enumerate(rows, 1):
            np.testing.assert_allclose(logits[number, : len(row["ids"])], alone(row)[0], atol=1e-5)
            assert labels[number, 1 : len(row["ids"])].tolist() == row["ids"][1:]
        assert (metrics["test_rows"], metrics["test_firsts"]) == (12, [row["ids"][1] for row in rows])
        assert metrics["test_loss"] == pytest.approx(mean_loss(rows), rel=1e-5)

    def test_evaluation_during_training_takes_several_datasets_and_own_predictions(self, tmp_path):
        sets = {"few": language_data(tmp_path, 3), "more": language_data(tmp_path, 9)}
        trainer = Trainer(
            language_model(),
            arguments(tmp_path, eval_strategy="epoch", num_train_epochs=1, learning_rate=0.0),
            train_dataset=sets["few"],
            eval_dataset=sets,
            loader_options=BUDGET,
            loss_fn=lambda model, batch: model(**batch).loss,
            predict_fn=lambda model, batch: batch["input_ids"][:, 0],
            compute_metrics=lambda found: {"in_order": found.predictions.tolist() == [*range(len(found.predictions))]},
        )
        trainer.train()
        logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
        assert logged["eval_few_in_order"] is logged["eval_more_in_order"] is True
        assert logged["eval_more_loss"] == pytest.approx(mean_loss(sequences(9)), rel=1e-5)

    def test_a_classifier_trains_and_then_predicts_without_labels(self, tmp_path):
        rows = [{**row, "label": row["ids"][0] % 2} for row in sequences(7)]
        spec = plait.Spec({"text": plait.Tokens("ids"), "labels": plait.Value("label", "int64")}, main="text")
        config = transformers.BertConfig(
            vocab_size=64, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8,
            hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.5,
        )  # fmt: skip
        model = transformers.BertForSequenceClassification(config)
        before = model(**spec.collate(rows)).loss.item()
        args = arguments(tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=3, num_train_epochs=1)
        trainer = Trainer(model, args, train_dataset=plait.prepare(rows, spec, out=tmp_path / "train"))
        assert trainer.train().training_loss == pytest.approx(before, rel=1e-5)
        unlabelled = plait.Spec({"text": plait.Tokens("ids")}, main="text")
        logits, labels, metrics = trainer.predict(plait.prepare(rows, unlabelled, out=tmp_path / "test"))
        np.testing.assert_allclose(logits, model(**unlabelled.collate(rows)).logits.detach(), atol=1e-5)
        assert labels is None
        assert "test_loss" not in metrics


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("lightning")
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("trainers.py", folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@needs_hooks
class TestOnTwoRanks:
    @pytest.mark.parametrize("loop", ["one step", "accelerate"])
    def test_the_loss_is_weighted_over_ranks_and_a_filler_adds_nothing(self, ranks, loop):
        for rank in ranks:
            torch.testing.assert_close(rank[loop], after_one_step(sequences(5)))

    def test_a_model_that_accelerate_leaves_without_ddp_is_refused(self, ranks):
        for rank in ranks:
            assert "each rank would train a copy of its own" in rank["without DDP"]

    def test_a_nested_loss_gives_the_step_of_one_large_batch(self, folder, ranks):
        args = arguments(folder, per_device_train_batch_size=5, num_train_epochs=1)
        trainer = Trainer(encoder(), args, train_dataset=prepared(folder, 5), loss_fn=nested_loss)
        trainer.train()
        for rank in ranks:
            torch.testing.assert_close(rank["nested"], weights(trainer.model))

    def test_every_rank_gets_all_predictions_and_no_filler(self, ranks):
        for rank in ranks:
            assert rank["predicted"]["label_ids"][:, 1].tolist() == [row["ids"][1] for row in sequences(5)]
            assert rank["predicted"]["metrics"]["test_loss"] == pytest.approx(mean_loss(sequences(5)), rel=1e-5)

    def test_their_checkpoint_resumes_on_one_rank_with_the_remaining_records(self, folder, ranks):
        data, args = language_data(folder, 60), arguments(folder / "stopped", num_train_epochs=2)
        trainer = Watching(language_model(), args, train_dataset=data, loader_options=BUDGET)
        trainer.train(resume_from_checkpoint=True)
        first, second = epochs_of(data, 2, **BUDGET)
        assert sorted(ranks[0]["before the stop"] + ranks[1]["before the stop"]) == sorted(sum(first[:4], []))  # noqa: RUF017
        assert trainer.seen == first[4:] + second
        assert (trainer.state.global_step, trainer.state.epoch) == (trainer.state.max_steps, 2)

    def test_lightning_trains_on_every_record_once_an_epoch(self, folder, ranks):
        for number, rank in enumerate(ranks):
            batching = loader(language_data(folder, 60), rank=number, world_size=2, **BUDGET, group_by_length=False)
            for epoch in range(3):
                assert [record for at, batch in rank["lightning"] if at == epoch for record in batch] == flat(batching)
