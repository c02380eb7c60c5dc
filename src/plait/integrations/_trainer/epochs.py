"""Teach transformers' Trainer that epochs differ in length, and that a loader knows where it stopped.

Trainer reads `len(loader)` once, and finds a resumed run's position by dividing the global step by that length.
Here a *step* is one batch on each rank, and an *update* is one step of the optimizer, after gradient accumulation.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from plait._core.errors import Error
from plait._loading.loader import Loader
from plait._loading.loader.loader import whole_source
from plait._loading.loader.streaming.source import StreamingSource
from plait._model.anatomy import transformers_models
from plait._model.forwards import intercepting
from plait.integrations._trainer import arguments
from plait.integrations._trainer.hooks import incompatible

_STATE_FILE = "plait_loader.json"


class _UpdateStart(NamedTuple):
    """Where the run stood before an update. It is kept only if a signal may ask for a checkpoint."""

    global_step: int
    loader_state: dict[str, Any]
    random_states: list[torch.Tensor]


class ExactEpochs(transformers.Trainer):  # type: ignore[misc]
    _loader: Loader
    _resumed_updates: int  # those that were done before the checkpoint
    _steps_left = 0  # in this epoch
    _update_start: _UpdateStart | None = None
    _hooks_called: frozenset[str] = frozenset()  # in this run
    _changed = False

    def train(self, *args: Any, changed: bool = False, **kwargs: Any) -> Any:
        """Train as Trainer does. With `changed`, a run that streams may resume with other data, weights or sizes."""
        self._changed = changed
        return super().train(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader  # it has its position already

    def num_examples(self, dataloader: Loader) -> int:
        return whole_source(dataloader, "An epoch's length").rows_in(dataloader.epoch)

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
        self._hooks_called = frozenset(["_inner_training_loop"])
        self._checkpoint = resume_from_checkpoint
        self._update_start = None
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Loader) -> tuple[int, ...]:
        self._hooks_called |= {"set_initial_training_values"}
        self._loader = dataloader
        if self._streams:
            arguments.refuse_epochs(args)
        elif not len(dataloader):
            raise Error(
                f"{dataloader} has no batch to train on. Check the dataset's summary, and dataloader_drop_last."
            )
        self._loader.set_epoch(dataloader.epoch)  # a subclass may have looked at some batches
        self._resumed_updates = 0
        if self._checkpoint:
            self._restore_loader(Path(self._checkpoint))
        values = super().set_initial_training_values(args, dataloader)
        if self._streams:
            return 1, *values[1:]
        _, updates, records, _, total_batch_size, steps, _ = values
        epochs, max_steps = self._measure_run()
        return math.ceil(epochs), updates, records, round(epochs * records), total_batch_size, steps, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._hooks_called |= {"_init_training_state"}
        super()._init_training_state(*args, **kwargs)
        steps_done, _ = self._epoch_progress()
        return 0 if self._streams else self._loader.epoch, steps_done

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        self._hooks_called |= {"_run_epoch"}
        if self._streams:  # Trainer takes the whole run for one epoch
            kwargs.update(train_dataloader=self._loader.for_steps(kwargs["steps_in_epoch"]))
        else:
            self._loader.set_epoch(epoch)
        steps_done, self._steps_left = self._epoch_progress()
        steps = steps_done + self._steps_left
        kwargs.update(steps_in_epoch=steps, num_update_steps_per_epoch=self._count_updates(steps))
        super()._run_epoch(epoch=epoch, **kwargs)
        if self._steps_left and not (self.control.should_training_stop or self.control.should_epoch_stop):
            raise incompatible(f"ended an epoch with {self._steps_left} batches left")

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[Any, Any]:
        self._hooks_called |= {"get_batch_samples"}
        if self.is_in_train and self.args.enable_jit_checkpoint:
            self._update_start = _UpdateStart(self.state.global_step, self._loader.state_dict(), _random_states(device))
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._steps_left -= len(batches)
        return batches, count

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Save the loader's state too.

        A signal may ask for a checkpoint within an update. The update's gradients are lost, so the state that is saved
        is the one from before the update.
        """
        step, start = self.state.global_step, self._update_start
        if start is None or start.global_step != step:
            start = _UpdateStart(step, self._loader.state_dict(), [])
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
        if self.args.should_save:  # first, so that no checkpoint is complete without the loader's state
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"global_step": step, "loader": start.loader_state}
            (folder / _STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")
        current = _random_states(self.args.device)
        _set_random_states(self.args.device, start.random_states)
        with intercepting(transformers_models(self.model).values(), _save_under_own_names, "save_pretrained"):
            super()._save_checkpoint(model, trial)
        _set_random_states(self.args.device, current)
        # save_total_limit may have removed the whole folder.
        if self.args.should_save and folder.exists() and not (folder / TRAINER_STATE_NAME).exists():
            raise incompatible(f"did not save its checkpoint in {folder}, where the loader's state is")

    def _restore_loader(self, checkpoint: Path) -> None:
        if not (checkpoint / _STATE_FILE).is_file():
            raise Error(
                f"{checkpoint} has no {_STATE_FILE}, so another trainer saved it and the position in the data is "
                "unknown. Resume with that trainer. A new run from its weights would repeat the records that it has "
                "seen."
            )
        saved = json.loads((checkpoint / _STATE_FILE).read_text(encoding="utf-8"))
        self._resumed_updates = saved["global_step"]
        if self.args.ignore_data_skip:
            self._loader.set_epoch(0 if self._streams else saved["loader"]["epoch"])
            return
        try:
            self._loader.load_state_dict(saved["loader"], changed=self._changed)
        except Error as error:
            cure = "ignore_data_skip=True does that, with the same repeats"
            if self._streams:
                cure = "train() takes changed=True, and ignore_data_skip=True starts the data afresh"
            raise Error(f"{error} In the Trainer, {cure}.") from None
        if not self._streams and not self._epoch_progress()[1]:
            self._loader.set_epoch(self._loader.epoch + 1)

    @property
    def _streams(self) -> bool:
        return isinstance(self._loader._source, StreamingSource)

    def _epoch_progress(self) -> tuple[int, int]:
        """Count the epoch's steps that are done and that are left.

        After a change of world size the first count may end within an update, so it is rounded up to whole updates.
        """
        accumulated = self.args.gradient_accumulation_steps
        if self._streams:
            return self._resumed_updates * accumulated, max(
                self.args.max_steps - self._resumed_updates, 0
            ) * accumulated
        source = self._loader._source
        epoch, position = source.restore(self._loader.state_dict())
        left = source.begin_pass(epoch, position).steps_left or 0
        done = max(len(self._loader) - left, 0)
        return self._count_updates(done) * accumulated, left

    def _count_updates(self, steps: int) -> int:
        return math.ceil(steps / self.args.gradient_accumulation_steps)

    def _measure_run(self) -> tuple[float, int]:
        """Return the whole run's length in epochs and in updates, from the plan of each epoch."""
        max_steps, epochs = self.args.max_steps, self.args.num_train_epochs
        epoch, total = self._loader.epoch, self._resumed_updates
        done, left = map(self._count_updates, self._epoch_progress())
        if total >= max_steps > 0:
            return epoch, max_steps

        def is_last_epoch() -> bool:
            return total + left >= max_steps if max_steps > 0 else epoch + 1 >= epochs

        while not is_last_epoch():
            total += left
            epoch += 1
            done, left = 0, self._count_updates(self._loader._source.count_steps(epoch))
        if max_steps > 0:
            return epoch + (done + max_steps - total) / (done + left), max_steps
        return epochs, total + max(math.ceil((epochs - epoch) * (done + left)) - done, 0)


def _save_under_own_names(_model: Any, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keep the weights' names in a checkpoint.

    transformers saves many multimodal models' weights under older names. Trainer resumes by the present ones, and would
    go on with the weights that the model had before training.
    """
    return save(*args, **kwargs, save_original_format=False)


def _random_states(device: torch.device) -> list[torch.Tensor]:
    """Return the state of torch's generator for the CPU, and of that for a CUDA device."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return states


def _set_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    if states:
        torch.set_rng_state(states[0])
    if len(states) > 1:
        torch.cuda.set_rng_state(states[1], device)
