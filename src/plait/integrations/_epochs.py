"""Teach transformers' Trainer that epochs differ in length, and that a loader knows where it stopped.

Trainer reads `len(loader)` once, and finds its place again by dividing the global step by it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from plait._core.errors import Error
from plait._loading.loader import Loader
from plait.integrations._hooks import broken

_STATE_FILE = "plait_loader.json"


class _Update(NamedTuple):
    """Where the run stood before the update that is under way. `random` is kept only if a signal may stop it."""

    global_step: int
    loader: dict[str, Any]
    random: list[torch.Tensor]


class ExactEpochs(transformers.Trainer):  # type: ignore[misc]
    _loader: Loader
    _updates_before: int
    _steps_due = 0  # in this epoch
    _update: _Update | None = None
    _called: frozenset[str] = frozenset()  # the hooks that this run has passed

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader  # it has its position already

    def num_examples(self, dataloader: Loader) -> int:
        return dataloader._source.rows_in(dataloader.epoch)

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
        self._checkpoint, self._update, self._called = resume_from_checkpoint, None, frozenset(["_inner_training_loop"])
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Loader) -> tuple[int, ...]:
        if not len(dataloader):
            raise Error(
                f"{dataloader} has no batch to train on. Check the dataset's summary, and dataloader_drop_last."
            )
        self._called |= {"set_initial_training_values"}
        self._loader, self._updates_before = dataloader, 0
        if self._checkpoint:
            self._restore(Path(self._checkpoint))
        _, updates, records, _, total_batch_size, steps, _ = super().set_initial_training_values(args, dataloader)
        epochs, max_steps = self._measure_run()
        return math.ceil(epochs), updates, records, round(epochs * records), total_batch_size, steps, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._called |= {"_init_training_state"}
        super()._init_training_state(*args, **kwargs)
        return self._loader.epoch, self._progress()[0]

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        self._called |= {"_run_epoch"}
        self._loader.set_epoch(epoch)
        done, self._steps_due = self._progress()
        steps = done + self._steps_due
        kwargs.update(steps_in_epoch=steps, num_update_steps_per_epoch=self._updates(steps))
        super()._run_epoch(epoch=epoch, **kwargs)
        if self._steps_due and not (self.control.should_training_stop or self.control.should_epoch_stop):
            raise broken(f"ended an epoch with {self._steps_due} batches left")

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[Any, Any]:
        self._called |= {"get_batch_samples"}
        if self.is_in_train:
            random = _random_states(device) if self.args.enable_jit_checkpoint else []
            self._update = _Update(self.state.global_step, self._loader.state_dict(), random)
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._steps_due -= len(batches)
        return batches, count

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """A signal may ask for one within an update. Its gradients are lost, so its batches must come again."""
        update = self._update if self._update and self._update.global_step == self.state.global_step else None
        if self.args.should_save:  # first, so that no checkpoint is complete without it
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            loader = update.loader if update else self._loader.state_dict()
            saved = {"global_step": self.state.global_step, "loader": loader}
            (folder / _STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")
        now = _random_states(self.args.device)
        _set_random_states(self.args.device, update.random if update else [])
        super()._save_checkpoint(model, trial)
        _set_random_states(self.args.device, now)

    def _restore(self, checkpoint: Path) -> None:
        if not (checkpoint / _STATE_FILE).is_file():
            raise Error(
                f"{checkpoint} has no {_STATE_FILE}, so another trainer saved it and the place in the data is unknown. "
                "Resume with that trainer. A new run from its weights would repeat the records that it has seen."
            )
        saved = json.loads((checkpoint / _STATE_FILE).read_text(encoding="utf-8"))
        self._updates_before = saved["global_step"]
        if self.args.ignore_data_skip:
            self._loader.set_epoch(saved["loader"]["epoch"])
            return
        try:
            self._loader.load_state_dict(saved["loader"])
        except Error as error:
            raise Error(f"{error} In the Trainer, ignore_data_skip=True does that, with the same repeats.") from None
        if not self._progress()[1]:
            self._loader.set_epoch(self._loader.epoch + 1)

    def _progress(self) -> tuple[int, int]:
        """The epoch's steps that are done and left. On another world size the first is rounded to whole updates."""
        left = len(self._loader._source.steps(self._loader.epoch, self._loader._restored))  # noqa: SLF001
        done = max(len(self._loader) - left, 0)
        return self._updates(done) * self.args.gradient_accumulation_steps, left

    def _updates(self, steps: int) -> int:
        return -(-steps // self.args.gradient_accumulation_steps)

    def _measure_run(self) -> tuple[float, int]:
        """The run's epochs and updates, from the plan of each epoch."""
        max_steps, epochs, epoch = self.args.max_steps, self.args.num_train_epochs, self._loader.epoch
        total, (done, left) = self._updates_before, map(self._updates, self._progress())
        if total >= max_steps > 0:
            return epoch, max_steps
        while total + left < max_steps if max_steps > 0 else epoch + 1 < epochs:
            total, epoch = total + left, epoch + 1
            done, left = 0, self._updates(self._loader._source.count_steps(epoch))
        if max_steps > 0:
            return epoch + (done + max_steps - total) / (done + left), max_steps
        return epochs, total + max(math.ceil((epochs - epoch) * (done + left)) - done, 0)


def _random_states(device: torch.device) -> list[torch.Tensor]:
    """The CPU's, and that of a CUDA device."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _set_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    if states:
        torch.set_rng_state(states[0])
    if len(states) > 1:
        torch.cuda.set_rng_state(states[1], device)
