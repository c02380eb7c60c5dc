"""Run each trainer on two ranks, and save what each rank saw: FOLDER. One launch serves all, as it takes seconds."""

import sys
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from lengths import prepared
from lightning_module import QUIET, LanguageModule
from tiny import arguments, encoder, end_job, language_data, language_model, nested_loss, weights
from transformers import TrainerCallback

import plait
from plait.integrations import Trainer

folder = Path(sys.argv[1])
found = {}
accelerator = Accelerator(cpu=True)
five, many = language_data(folder, 5), language_data(folder, 60)

# Five records, one at a time on two ranks, leave one rank a filler. Predicting first must not cost training its DDP.
args = arguments(folder, per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=3)
args.num_train_epochs = 1
trainer = Trainer(language_model(), args, train_dataset=five)
found["predicted"] = trainer.predict(five)._asdict()
trainer.train()
found["one step"] = weights(trainer.model)

# The Trainer cannot know that someone else has prepared this model for evaluation.
try:
    Trainer(accelerator.prepare_model(language_model(), evaluation_mode=True), args, train_dataset=five).train()
except plait.Error as error:
    found["without DDP"] = str(error)

trainer = Trainer(encoder(), args, train_dataset=prepared(folder, 5), loss_fn=nested_loss)
trainer.train()
found["nested"] = weights(trainer.model)


class StopAtFirstCheckpoint(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop = True


def noting_loss(model, batch):
    found.setdefault("before the stop", []).extend(batch.info.records.tolist())
    return model(**batch).loss


args = arguments(folder / "stopped", num_train_epochs=2, save_strategy="steps", save_steps=2)
options = {"loader_options": {"max_tokens": 40}, "callbacks": [StopAtFirstCheckpoint()]}
Trainer(language_model(), args, train_dataset=many, loss_fn=noting_loss, **options).train()

accelerator = Accelerator(cpu=True)
model = language_model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for batch in plait.Loader(five, batch_size=3):
    batch = batch.to(accelerator.device)
    targets = (batch["labels"][:, 1:] != -100).sum()
    accelerator.backward(
        model(**batch, num_items_in_batch=accelerator.reduce(targets, "sum")).loss * accelerator.num_processes
    )
    optimizer.step()
    optimizer.zero_grad()
found["accelerate"] = weights(model)

module = LanguageModule(many)
run = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": False}
lightning.Trainer(devices=2, strategy="ddp", **run, **QUIET).fit(module)
found["lightning"] = module.seen
torch.save(found, folder / f"{accelerator.process_index}.pt")
end_job()
