"""What plait needs of transformers' Trainer and of accelerate beyond their documented interfaces.

Each need is checked, so that a release that changes one gives an error and never a wrong run. Names are checked when
the Trainer is made, and behaviour in its first steps.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor

from plait._core.errors import Error

# The members of Trainer that plait overrides or calls, with the parameters that it names.
_MEMBERS = {
    "__init__": ("data_collator", "compute_loss_func"),
    "_inner_training_loop": ("resume_from_checkpoint",),
    "_init_training_state": (),
    "_run_epoch": ("epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
    "_save_checkpoint": ("model", "trial"),
    "_get_output_dir": ("trial",),
    "_get_num_items_in_batch": (),
    "_prepare_inputs": (),
    "_track_num_input_tokens": (),
    "get_resumed_dataloader": (),
    "loss_is_scaled_for_ga": (),
    "save_model": ("_internal_call",),
}
_ATTRIBUTES = ("_train_batch_size", "_loss_shifts_labels")
# Plain TrainingArguments lack these, so plait reads them with a default, which would hide a change of name.
_SEQ2SEQ_ARGUMENTS = (
    "predict_with_generate",
    "generation_config",
    "generation_max_length",
    "generation_num_beams",
    "sortish_sampler",
)
_CALLED_BEFORE_A_STEP = (
    "_inner_training_loop",
    "set_initial_training_values",
    "_init_training_state",
    "_run_epoch",
    "get_batch_samples",
)


def incompatible(problem: str) -> Error:
    """Make the error for a transformers whose Trainer has a `problem`, such as "has no _run_epoch"."""
    return Error(
        f"plait's Trainer cannot run on transformers {transformers.__version__}, whose Trainer {problem}. "
        "Upgrade transformers or plait, or use plait.Loader in a loop of your own. It is tested on 5.25 to 5.27."
    )


def require_members() -> None:
    for name, parameters in _MEMBERS.items():
        if not hasattr(transformers.Trainer, name):
            raise incompatible(f"has no {name}")
        for parameter in parameters:
            if parameter not in inspect.signature(getattr(transformers.Trainer, name)).parameters:
                raise incompatible(f"has no {parameter} in {name}")
    for name in _SEQ2SEQ_ARGUMENTS:
        if not hasattr(transformers.Seq2SeqTrainingArguments, name):
            raise incompatible(f"has no training argument {name}")


def require_attributes(trainer: Any) -> None:
    for name in _ATTRIBUTES:
        if not hasattr(trainer, name):
            raise incompatible(f"has no {name}")


def require_calls(called: Collection[str]) -> None:
    """Refuse a training step if the loop reached it without calling all of plait's overrides."""
    for name in _CALLED_BEFORE_A_STEP:
        if name not in called:
            raise incompatible(f"took a step without calling {name}")


@contextmanager
def checking_division(trainer: Any, divisor: float) -> Iterator[Callable[[Tensor], None]]:
    """Watch the loss of one step, and yield a function that checks that the step returned that loss, divided."""
    users_override = vars(trainer).get("compute_loss")
    compute_loss = trainer.compute_loss
    losses = []

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        loss = compute_loss(*args, **kwargs)
        losses.append(loss.detach().clone())
        return loss

    def check(result: Tensor) -> None:
        if len(losses) != 1 or not torch.allclose(result, losses[0] / divisor, rtol=0.02, atol=0, equal_nan=True):
            raise incompatible("does not divide the loss by current_gradient_accumulation_steps")

    trainer.compute_loss = watched
    try:
        yield check
    finally:
        del trainer.compute_loss
        if users_override is not None:
            trainer.compute_loss = users_override


def allow_ddp(model: Any) -> None:
    """Let accelerate wrap a model in DDP after it has prepared that model for evaluation.

    accelerate marks a model as prepared, never wraps a marked one, and has no public way to remove the mark.
    `require_ddp` checks that removing it worked.
    """
    model._is_accelerate_prepared = False  # noqa: SLF001


def require_ddp(accelerator: Any, model: torch.nn.Module) -> None:
    """Refuse to train on several ranks with a model that would not share its gradients."""
    needs_ddp = accelerator.num_processes > 1 and accelerator.distributed_type.name.startswith("MULTI_")
    if not needs_ddp or any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in model.modules()):
        return
    if not any(hasattr(weight, "device_mesh") for weight in model.parameters()):  # sharded weights need no DDP
        raise Error(
            f"accelerate {accelerate.__version__} did not wrap the model in DistributedDataParallel, so each rank "
            "would train a copy of its own. That happens to a model that it has prepared for evaluation. Train a "
            "freshly loaded model with a new Trainer, and evaluate afterwards or with eval_on_start=True."
        )
