"""Data that a model would misread is refused, and the model is saved with what it needs to be served."""

import numpy as np
import pytest
import transformers

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

from support import BERT, GPT2, SMOL, tokenizer
from tiny import arguments, language_data, language_model, sequences
from tiny_models import tiny

import plait
from plait import recipes
from plait.integrations import Trainer

TEXTS = [{"text": f"Owl {number} hunts" + " again" * number} for number in range(4)]
MOODS = [{"text": "A delight.", "mood": "good"}, {"text": "Dull, and far too long.", "mood": "bad"}]


def bert(kind=transformers.BertForSequenceClassification, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return kind(transformers.BertConfig(**sizes, **options))


def gpt2(kind=transformers.GPT2LMHeadModel, **options):
    torch.manual_seed(0)
    return kind(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, initializer_range=0.5, **options))


def moods(records=MOODS, name=BERT, **options):
    return plait.prepare(records, recipes.text(tokenizer(name), label="mood", **options))


def one_step(folder, model, data, **options):
    return Trainer(model, arguments(folder, max_steps=1), train_dataset=data, **options).train().training_loss


def own_loss(model, batch):
    return model(**batch.main).loss


class TestPacks:
    @pytest.mark.parametrize("loss_fn", [None, own_loss])
    def test_a_model_that_reads_across_sequences_is_refused(self, tmp_path, loss_fn):
        packed = language_data(tmp_path, 4, layout="packed")
        with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
            one_step(tmp_path, tiny("bloom"), plait.mix({"a": packed}), loss_fn=loss_fn)
        with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
            Trainer(tiny("bloom"), arguments(tmp_path), loss_fn=loss_fn).evaluate(packed)

    def test_a_loss_that_leaves_out_the_packs_keys_is_refused(self, tmp_path):
        def forgetful(model, batch):
            return model(batch["input_ids"], labels=batch["labels"]).loss

        with pytest.raises(plait.Error, match="all the keys of the packed stream"):
            one_step(tmp_path, language_model(), language_data(tmp_path, 4, layout="packed"), loss_fn=forgetful)

    def test_a_head_that_takes_a_row_for_one_record_is_refused(self, tmp_path):
        with pytest.raises(plait.Error, match="a pack would be one record"):
            one_step(tmp_path, bert(), moods(layout="packed"))

    @pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
    def test_virtual_tokens_cannot_stand_before_each_sequence(self, tmp_path, config):
        model = peft.get_peft_model(
            plait.compact(language_model()), config(task_type="CAUSAL_LM", num_virtual_tokens=2)
        )
        packed = language_data(tmp_path, 4, layout="packed")
        with pytest.raises(plait.Error, match="virtual tokens"):
            one_step(tmp_path, model, packed)
        with pytest.raises(plait.Error, match="virtual tokens"):
            plait.ops.label_log_probs(model, packed[0].main)
        assert one_step(tmp_path, model, language_data(tmp_path, 3)) > 0

    def test_the_trial_changes_no_draw_of_dropout(self, tmp_path):
        data = language_data(tmp_path, 4, layout="packed")
        trainer = Trainer(language_model(0.5), arguments(tmp_path, max_steps=1), train_dataset=data)
        start = {name: value.clone() for name, value in trainer.model.state_dict().items()}
        with_trial = trainer.train().training_loss
        again = Trainer(trainer.model, arguments(tmp_path, max_steps=1), train_dataset=data)
        again.model.load_state_dict(start)
        assert again.train().training_loss == with_trial


class TestClasses:
    @pytest.mark.parametrize(
        ("config", "words"),
        [({"id2label": {0: "good", 1: "bad"}}, "numbers its classes as"), ({"num_labels": 3}, "has 3 labels")],
    )
    def test_a_head_with_other_classes_is_refused(self, tmp_path, config, words):
        with pytest.raises(plait.Error, match=words):
            Trainer(bert(**config), arguments(tmp_path), train_dataset=moods())
        with pytest.raises(plait.Error, match=words):
            Trainer(bert(**config), arguments(tmp_path)).evaluate(moods())

    def test_classes_in_the_heads_order_are_the_cure(self, tmp_path):
        trainer = Trainer(bert(id2label={0: "GOOD", 1: "BAD"}), arguments(tmp_path))
        assert trainer.predict(moods(classes=["good", "bad"])).label_ids.tolist() == [0, 1]

    @pytest.mark.parametrize(("labels", "dtype"), [([1, 2], "int64"), ([0.5, 1.0], "float32")])
    def test_labels_that_the_heads_loss_would_misread_are_refused(self, tmp_path, labels, dtype):
        data = moods([{"text": "Fine.", "mood": label} for label in labels], label_dtype=dtype)
        with pytest.raises(plait.Error, match="The model's loss is for"):
            one_step(tmp_path, bert(), data)


class TestTheDefaultLoss:
    def test_it_does_not_pass_over_a_weight(self, tmp_path):
        data = language_data(tmp_path, 4).with_values({"weight": [0.0, 1.0, 1.0, 1.0]})
        with pytest.raises(plait.Error, match="would pass over the batch's 'weight'"):
            one_step(tmp_path, language_model(), data)

    def test_it_does_not_learn_an_answer_that_may_be_bad(self, tmp_path):
        records = [{"prompt": "Owls hunt", "completion": " at noon.", "label": False}]
        data = plait.prepare(records, recipes.preference(tokenizer(GPT2), paired=False))
        with pytest.raises(plait.Error, match="would pass over the batch's 'label'"):
            one_step(tmp_path, gpt2(), data)

    def test_a_masked_model_does_not_learn_to_copy(self, tmp_path):
        data = plait.prepare(TEXTS, recipes.pretraining(tokenizer(BERT), max_length=32))
        with pytest.raises(plait.Error, match="learn to copy"):
            one_step(tmp_path, bert(transformers.BertForMaskedLM), data)

    def test_a_causal_model_does_not_learn_masked_labels(self, tmp_path):
        data = plait.prepare([{"text": "owls hunt at night " * 20}], recipes.masked_lm(tokenizer(BERT)))
        with pytest.raises(plait.Error, match="not the input's own tokens"):
            one_step(tmp_path, gpt2(), data)


class TestTokenizers:
    def test_one_that_is_not_the_processing_class_is_refused(self, tmp_path):
        data = plait.prepare(TEXTS, recipes.pretraining(tokenizer(SMOL), max_length=32))
        with pytest.raises(plait.Error, match="another tokenizer than the Trainer's"):
            Trainer(gpt2(), arguments(tmp_path), train_dataset=data, processing_class=tokenizer(GPT2))

    def test_one_that_is_not_in_the_models_folder_is_refused(self, tmp_path):
        gpt2().save_pretrained(tmp_path)
        tokenizer(GPT2).save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        own, other = (plait.prepare(TEXTS, recipes.pretraining(tokenizer(n), max_length=32)) for n in (GPT2, SMOL))
        assert one_step(tmp_path, model, own) > 0
        with pytest.raises(plait.Error, match="another tokenizer than that of"):
            one_step(tmp_path, model, other)

    def test_all_datasets_of_a_run_must_have_one(self, tmp_path):
        with pytest.raises(plait.Error, match="another tokenizer than the training set"):
            Trainer(bert(), arguments(tmp_path), train_dataset=moods(), eval_dataset=moods(name=GPT2))
        with pytest.raises(plait.Error, match="another tokenizer than the training set"):
            Trainer(bert(), arguments(tmp_path), train_dataset=plait.mix({"a": moods(), "b": moods(name=GPT2)}))

    def test_a_template_that_would_not_be_saved_is_refused(self, tmp_path):
        messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At night."}]
        spec = recipes.chat(tokenizer(SMOL), chat_template="Be brief. " + tokenizer(SMOL).chat_template)
        data = plait.prepare([{"messages": messages}], spec)
        with pytest.raises(plait.Error, match="chat template of its own"):
            Trainer(gpt2(), arguments(tmp_path), train_dataset=data, processing_class=tokenizer(SMOL))
        Trainer(gpt2(), arguments(tmp_path), train_dataset=data).save_model(tmp_path / "model")
        served = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
        assert served.apply_chat_template(messages)["input_ids"] == data[0]["input_ids"][0].tolist()


class TestPadding:
    def test_a_left_padded_prompt_gets_the_logits_that_it_has_alone(self, tmp_path):
        prompts = [{"prompt": record["text"]} for record in TEXTS]
        data = plait.prepare(prompts, recipes.chat(tokenizer(GPT2)).for_inference())
        alone, together = (
            Trainer(gpt2(), arguments(tmp_path, per_device_eval_batch_size=size)).predict(data).predictions
            for size in (1, 4)
        )
        np.testing.assert_allclose(together, alone, atol=1e-4)

    def test_a_loss_that_leaves_out_the_positions_is_refused(self, tmp_path):
        def forgetful(model, batch):
            return model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss

        data = plait.prepare(TEXTS, recipes.pretraining(tokenizer(GPT2), max_length=32, padding_side="left"))
        with pytest.raises(plait.Error, match="change with the padding on its left"):
            one_step(tmp_path, gpt2(), data, loss_fn=forgetful)

    def test_a_causal_classifier_that_would_read_padding_is_refused(self, tmp_path):
        kind, data = transformers.GPT2ForSequenceClassification, moods(name=GPT2)
        with pytest.raises(plait.Error, match=r"pad_token_id = 50256"):
            one_step(tmp_path, gpt2(kind, pad_token_id=0), data)
        assert one_step(tmp_path, gpt2(kind, pad_token_id=50256), data) > 0


class TestSaving:
    def test_a_pipeline_serves_the_saved_classifier_as_it_was_trained(self, tmp_path):
        data = moods()
        trainer = Trainer(bert(initializer_range=0.5), arguments(tmp_path, max_steps=1), train_dataset=data)
        trainer.train()
        trainer.save_model(tmp_path / "model")
        served = transformers.pipeline("text-classification", str(tmp_path / "model"), top_k=None, device="cpu")
        found = served([record["text"] for record in MOODS], function_to_apply="none")
        for scores, logits in zip(found, trainer.predict(data).predictions, strict=True):
            expected = dict(zip(("bad", "good"), logits.tolist(), strict=True))
            assert {each["label"]: each["score"] for each in scores} == pytest.approx(expected, abs=1e-4)
        assert plait.Spec.from_pretrained(tmp_path / "model") == data.spec

    def test_each_checkpoint_of_a_mix_has_its_specs(self, tmp_path):
        packed = plait.Spec({"text": plait.Tokens("ids", aligned={"labels": "ids"}, layout="packed")}, main="text")
        datasets = {"a": language_data(tmp_path, 3), "b": plait.prepare(sequences(3), packed)}
        args = arguments(tmp_path, max_steps=1, save_strategy="steps", save_steps=1)
        Trainer(language_model(), args, train_dataset=plait.mix(datasets)).train()
        for name, data in datasets.items():
            assert plait.Spec.from_pretrained(tmp_path / "checkpoint-1" / "specs" / name) == data.spec


@pytest.mark.parametrize("per_label", [False, True])
def test_a_value_at_the_labels_needs_a_loss_that_reads_it(per_label, tmp_path):
    records = [{"prompt_ids": [1], "completion_ids": [2, 3], "gain": -1.0}] * 2
    data = plait.prepare(records, plait.recipes.rollouts(values=[] if per_label else ["gain"], keep=["gain"]))
    if per_label:
        data = data.with_values({"gain": [[0.5, 0.5]] * 2}, per="label")
    with pytest.raises(plait.Error, match="would pass over the batch's 'gain'"):
        Trainer(language_model(), arguments(tmp_path, max_steps=1), train_dataset=data).train()
