"""Turn transformers' training arguments into a loader's options, and refuse those that plait cannot honour."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from plait._core.errors import Error


def loader_options(args: Any) -> dict[str, Any]:
    """Return the keywords for `Loader` that training and evaluation share."""
    by_length = args.train_sampling_strategy == "group_by_length" or getattr(args, "sortish_sampler", False)
    return {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "group_by_length": True if by_length else None,
        "num_workers": args.dataloader_num_workers,
        "prefetch": (args.dataloader_prefetch_factor or 0) * args.dataloader_num_workers,
        "start_method": getattr(args, "dataloader_multiprocessing_context", None),
        "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
    }


def refuse_unsupported(trainer: Any) -> None:
    def refuse(setting: str, cure: str) -> None:
        raise Error(f"plait's Trainer does not take {setting}. {cure}.")

    args = trainer.args
    if args.n_gpu > 1:
        refuse("several GPUs in one process, which would cut a batch apart", "Launch it with torchrun")
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        refuse("tensor, context or sequence parallelism", "Use plait.Loader in a loop of your own")
    if args.batch_eval_metrics or args.include_for_metrics:
        refuse("batch_eval_metrics or include_for_metrics", "Return what the metrics need from predict_fn")
    if args.train_sampling_strategy == "batch_rebalance":
        refuse('the strategy "batch_rebalance"', 'Pass loader_options={"max_tokens": ...}')


def refuse_ineffective(args: Any, given: Collection[str]) -> None:
    """Refuse an argument that the run would ignore. `given` names the Trainer's arguments that are not None."""

    def refuse(name: str, reason: str) -> None:
        raise Error(f"{name} would have no effect in plait's Trainer: {reason}. Leave it out.")

    if "data_collator" in given:
        refuse("data_collator", "the spec makes the batches, and can pad and mask them")
    if "compute_loss_func" in given and "loss_fn" in given:
        refuse("compute_loss_func", "loss_fn is the loss")
    if args.label_smoothing_factor and ("compute_loss_func" in given or "loss_fn" in given):
        refuse("label_smoothing_factor", "the loss is yours, so smooth the labels there")
    if getattr(args, "predict_with_generate", False) and "predict_fn" in given:
        refuse("predict_with_generate", "predict_fn gives the predictions")
    if args.world_size > 1 and not args.average_tokens_across_devices:
        refuse("average_tokens_across_devices=False", "every target has the same weight")
    if not args.eval_do_concat_batches:
        refuse("eval_do_concat_batches=False", "predictions have a row for each record")
    if args.world_size > 1 and args.accelerator_config.split_batches:
        refuse("split_batches", "the batch size is each rank's own")


def refuse_epochs(args: Any) -> None:
    """Refuse what counts in epochs, for data that streams. Trainer itself insists on `max_steps`."""
    for name in ("save_strategy", "eval_strategy", "logging_strategy"):
        if getattr(args, name) == "epoch":
            raise Error(f'On streaming data the whole run is one epoch, so {name}="epoch" would act once. Use "steps".')


def warn_of_costs(args: Any, options: Mapping[str, Any]) -> None:
    if args.auto_find_batch_size and (options.get("batch_size") or options.get("max_tokens")):
        warnings.warn("auto_find_batch_size saves no memory, as loader_options fix the batches' size.", stacklevel=3)
    if args.dataloader_persistent_workers:
        warnings.warn("dataloader_persistent_workers saves no time: workers start afresh for each pass.", stacklevel=3)
