"""The private parts of transformers' Trainer that plait leans on, and checks that they still do their job."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from plait._core.errors import Error

_PARAMETERS = {
    "_inner_training_loop": ("resume_from_checkpoint",),
    "_init_training_state": (),
    "_run_epoch": ("epoch", "steps_in_epoch", "num_update_steps_per_epoch"),
    "_save_checkpoint": ("model", "trial"),
    "_get_output_dir": ("trial",),
    "_get_num_items_in_batch": (),
    "_prepare_inputs": (),
    "get_resumed_dataloader": (),
    "loss_is_scaled_for_ga": (),
}
BEFORE_A_STEP = ("_inner_training_loop", "set_initial_training_values", "_init_training_state", "_run_epoch")


def broken(problem: str) -> Error:
    return Error(
        f"plait's Trainer cannot run on transformers {transformers.__version__}, whose Trainer {problem}. "
        "Upgrade transformers or plait, or use plait.Loader in a loop of your own. It is tested on 5.25 to 5.27."
    )


def require_hooks() -> None:
    for name, parameters in _PARAMETERS.items():
        if not hasattr(transformers.Trainer, name):
            raise broken(f"has no {name}")
        for parameter in parameters:
            if parameter not in inspect.signature(getattr(transformers.Trainer, name)).parameters:
                raise broken(f"has no {parameter} in {name}")


def require_calls(called: Collection[str]) -> None:
    for name in (*BEFORE_A_STEP, "get_batch_samples"):
        if name not in called:
            raise broken(f"took a step without calling {name}")


@contextmanager
def checked_scaling(trainer: Any, divisor: float) -> Iterator[Callable[[Tensor], None]]:
    """Watches the loss of one step. The function that it gives checks that the step's result is that loss, divided."""
    own, compute_loss, losses = vars(trainer).get("compute_loss"), trainer.compute_loss, []

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        loss = compute_loss(*args, **kwargs)
        losses.append(loss.detach().clone())
        return loss

    def check(result: Tensor) -> None:
        if len(losses) != 1 or not torch.allclose(result, losses[0] / divisor, rtol=0.02, atol=0, equal_nan=True):
            raise broken("does not divide the loss by current_gradient_accumulation_steps")

    trainer.compute_loss = watched
    try:
        yield check
    finally:
        del trainer.compute_loss
        if own is not None:
            trainer.compute_loss = own
