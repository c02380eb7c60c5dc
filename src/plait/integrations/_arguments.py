"""What the arguments of transformers' Trainer mean for a loader, and those that can mean nothing here."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from plait._core.errors import Error


def loader_options(args: Any) -> dict[str, Any]:
    """Those that training and evaluation share."""
    return {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "group_by_length": args.train_sampling_strategy == "group_by_length" or None,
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


def warn_of_idle(args: Any, given: Mapping[str, Any]) -> None:
    """`given` are the Trainer's other arguments, by name."""
    has = {name for name, value in given.items() if value is not None}
    sized = any((given["loader_options"] or {}).get(name) for name in ("batch_size", "max_tokens"))
    generates, sharding = getattr(args, "predict_with_generate", False), args.accelerator_config
    idle = [
        ("data_collator", "data_collator" in has, "the spec makes the batches"),
        ("compute_loss_func", {"compute_loss_func", "loss_fn"} <= has, "loss_fn is the loss"),
        (
            "label_smoothing_factor",
            args.label_smoothing_factor and has & {"compute_loss_func", "loss_fn"},
            "the loss is yours",
        ),
        ("predict_with_generate", generates and "predict_fn" in has, "predict_fn gives the predictions"),
        ("auto_find_batch_size", args.auto_find_batch_size and sized, "loader_options fix the batches' size"),
        (
            "average_tokens_across_devices=False",
            args.world_size > 1 and not args.average_tokens_across_devices,
            "every target has the same weight",
        ),
        (
            "remove_unused_columns=False",
            not args.remove_unused_columns,
            "the model gets the main stream and what its forward names",
        ),
        ("length_column_name", args.length_column_name != "length", "the lengths are in the store"),
        (
            "sortish_sampler",
            getattr(args, "sortish_sampler", False),
            'train_sampling_strategy="group_by_length" does that',
        ),
        ("eval_do_concat_batches=False", not args.eval_do_concat_batches, "predictions have a row for each record"),
        ("dataloader_persistent_workers", args.dataloader_persistent_workers, "workers start afresh for each pass"),
        (
            "dataloader_in_order=False",
            not getattr(args, "dataloader_in_order", True),
            "batches come in the plan's order",
        ),
        ("split_batches", sharding.split_batches, "the batch size is each rank's own"),
        ("dispatch_batches", sharding.dispatch_batches, "each rank builds its own batches"),
    ]
    for name, is_set, reason in idle:
        if is_set:
            warnings.warn(f"{name} has no effect in plait's Trainer: {reason}.", stacklevel=3)
