"""A release of transformers that changes what the Trainer leans on gives an error. Patches stand in for such a one."""

import pytest
import transformers

torch = pytest.importorskip("torch")
pytest.importorskip("peft")

from tiny import arguments, language_data, language_model

import plait
from plait.integrations import Trainer


@pytest.mark.parametrize("fault", ["another signature", "no division", "its own epochs", "a fixed length"])
def test_a_transformers_whose_hooks_do_something_else_is_refused(tmp_path, monkeypatch, fault):
    base = transformers.Trainer
    step, run_epoch, loop = base.training_step, base._run_epoch, base._inner_training_loop

    def undivided(self, *args):
        self.current_gradient_accumulation_steps = 1
        return step(self, *args)

    def with_its_own_epochs(self, resume_from_checkpoint=None, **options):
        self._run_epoch = run_epoch.__get__(self)
        return loop(self, resume_from_checkpoint=resume_from_checkpoint, **options)

    def of_fixed_length(self, epoch, steps_in_epoch, num_update_steps_per_epoch, **options):
        return run_epoch(self, epoch=epoch, steps_in_epoch=2, num_update_steps_per_epoch=1, **options)

    patches = {
        "another signature": ("_run_epoch", lambda self, epoch: None),
        "no division": ("training_step", undivided),
        "its own epochs": ("_inner_training_loop", with_its_own_epochs),
        "a fixed length": ("_run_epoch", of_fixed_length),
    }
    monkeypatch.setattr(base, *patches[fault])
    args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    with pytest.raises(plait.Error, match="cannot run on transformers"):
        Trainer(language_model(), args, train_dataset=language_data(tmp_path, 12)).train()


@pytest.mark.parametrize(
    ("owner", "name"), [("Trainer", "_track_num_input_tokens"), ("Seq2SeqTrainingArguments", "generation_num_beams")]
)
def test_a_name_that_is_gone_is_missed_at_the_start(tmp_path, monkeypatch, owner, name):
    monkeypatch.delattr(getattr(transformers, owner), name)
    with pytest.raises(plait.Error, match=f"has no .*{name}"):
        Trainer(language_model(), arguments(tmp_path))


def test_an_attribute_that_is_gone_is_missed_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_loss_shifts_labels", property(fset=lambda *_: None), raising=False)
    with pytest.raises(plait.Error, match="has no _loss_shifts_labels"):
        Trainer(language_model(), arguments(tmp_path))


def test_a_checkpoint_that_would_lack_the_loaders_state_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.trainer, "PREFIX_CHECKPOINT_DIR", "step")
    args = arguments(tmp_path, max_steps=1, save_strategy="steps", save_steps=1)
    with pytest.raises(plait.Error, match="did not save its checkpoint in"):
        Trainer(language_model(), args, train_dataset=language_data(tmp_path, 3)).train()
