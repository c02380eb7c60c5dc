"""What the arguments of transformers' Trainer mean for a loader, and those that can mean nothing here."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from plait._core.errors import Error


def loader_options(args: Any) -> dict[str, Any]:
    """Those that training and evaluation share."""
    by_length = args.train_sampling_strategy == "group_by_length" or getattr(args, "sortish_sampler", False)
    return {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "group_by_length": by_length or None,
        "num_workers": args.dataloader_num_workers,
        "prefetch": (args.dataloader_prefetch_factor or 0) * args.dataloader_num_workers,
        "start_method": getattr(args, "dataloader_multiprocessing_context", None),
        "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
    }


def refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    unsupported = {
        "several GPUs in one process, which would cut a batch apart. Launch it with torchrun": args.n_gpu > 1,
        "tensor, context or sequence parallelism. Use plait.Loader in a loop of your own": (
            trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
        ),
        "batch_eval_metrics or include_for_metrics. Return what the metrics need from predict_fn": (
            args.batch_eval_metrics or args.include_for_metrics
        ),
        'the strategy "batch_rebalance". Pass loader_options={"max_tokens": ...}': (
            args.train_sampling_strategy == "batch_rebalance"
        ),
    }
    for problem, present in unsupported.items():
        if present:
            raise Error(f"plait's Trainer does not take {problem}.")


def refuse_idle(args: Any, given: Mapping[str, Any]) -> None:
    """Refuse what asks for another result than the run would give. `given` are the Trainer's other arguments."""
    has = {name for name, value in given.items() if value is not None}
    several_ranks = args.world_size > 1
    idle = [
        ("data_collator", "data_collator" in has, "the spec makes the batches, and can pad and mask them"),
        ("compute_loss_func", {"compute_loss_func", "loss_fn"} <= has, "loss_fn is the loss"),
        (
            "label_smoothing_factor",
            args.label_smoothing_factor and has & {"compute_loss_func", "loss_fn"},
            "the loss is yours, so smooth the labels there",
        ),
        (
            "predict_with_generate",
            getattr(args, "predict_with_generate", False) and "predict_fn" in has,
            "predict_fn gives the predictions",
        ),
        (
            "average_tokens_across_devices=False",
            several_ranks and not args.average_tokens_across_devices,
            "every target has the same weight",
        ),
        ("eval_do_concat_batches=False", not args.eval_do_concat_batches, "predictions have a row for each record"),
        ("split_batches", several_ranks and args.accelerator_config.split_batches, "the batch size is each rank's own"),
    ]
    for name, is_set, reason in idle:
        if is_set:
            raise Error(f"{name} would have no effect in plait's Trainer: {reason}. Leave it out.")


def warn_of_costs(args: Any, options: Mapping[str, Any]) -> None:
    if args.auto_find_batch_size and (options.get("batch_size") or options.get("max_tokens")):
        warnings.warn("auto_find_batch_size saves no memory, as loader_options fix the batches' size.", stacklevel=3)
    if args.dataloader_persistent_workers:
        warnings.warn("dataloader_persistent_workers saves no time: workers start afresh for each pass.", stacklevel=3)
