"""The LightningModule that the manual shows, which also notes the records that it trains on."""

import lightning
import torch
from tiny import language_model

import plait

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class LanguageModule(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.model = language_model()
        self.data = data
        self.seen = []

    def train_dataloader(self):
        loader = plait.Loader(self.data, max_tokens=40, group_by_length=False)
        loader.set_epoch(self.current_epoch)
        return loader

    def on_train_epoch_end(self):
        self.trainer.train_dataloader.set_epoch(self.current_epoch + 1)

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["input_ids"][:, 0].tolist()))
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
