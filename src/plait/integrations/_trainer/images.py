"""Training on chats with images: their processor, and ranks that have no image while others do.

Such a rank skips the vision tower. DDP then waits for the tower's gradients unless it looks for unused weights, and
under FSDP the other ranks wait for its share of the tower's weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plait._core.errors import Error, show
from plait._data.dataset.record_set import NamedDatasets, RowSource
from plait._encoding.processors import build_processor, processor_settings
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.text.tokenizer import Tokenizer
from plait._model.anatomy import multimodal_backbones_of
from plait._model.images import has_images
from plait.integrations._images import have_images
from plait.integrations._trainer.batch_checks import streams_in

_SHARDED = (
    "Under FSDP or DeepSpeed, a rank whose batch has no image would leave the others waiting in the vision tower. "
    "Use DDP, or train on the records with images and on those without in separate runs."
)
_UNSHARDED = (
    "Under DDP, a rank whose batch has no image would leave the others waiting for the vision tower's gradients. "
    "Leave out ddp_find_unused_parameters=False, or freeze the tower and its projector."
)


def _processor_tokenizers(compiled: CompiledSpec) -> list[Tokenizer]:
    return [node.tokenizer for node in compiled.text_streams if node.tokenizer.traits.processor]


def _settings_of(tokenizer: Tokenizer) -> Any:
    assert tokenizer.traits.processor is not None
    return tokenizer.traits.processor["settings"]


def require_same_processor(compiled: CompiledSpec, given: Any) -> None:
    """Refuse a `processing_class` that would be saved with the model, and would show it images in another way."""
    tokenizers = _processor_tokenizers(compiled)
    if not tokenizers or not (hasattr(given, "image_processor") and hasattr(given, "tokenizer")):
        return

    def options(settings: Any) -> dict[str, Any]:
        return {**settings["attributes"], **settings["image_processor"]["options"]}

    theirs, ours = options(processor_settings(given)), options(_settings_of(tokenizers[0]))
    for name in sorted(theirs.keys() & ours.keys()):  # another version of transformers may have further ones
        if theirs[name] != ours[name]:
            raise Error(
                f"The data was prepared with {name}={show(ours[name])}, but the Trainer's processing_class, which is "
                f"saved with the model, has {show(theirs[name])}. Pass the spec's processor, or none."
            )


def save_processor(rows: NamedDatasets, processing_class: Any, directory: Path) -> None:
    """Save the chats' processor in transformers' own files, unless the Trainer saves one or the chats have several."""
    tokenizers = [each for records in rows.named_datasets.values() for each in _processor_tokenizers(records.compiled)]
    if not tokenizers or hasattr(processing_class, "image_processor"):
        return
    first = tokenizers[0]
    if all(_settings_of(each) == _settings_of(first) for each in tokenizers):
        processor = build_processor(_settings_of(first), first)
        processor.chat_template = first.traits.chat_template
        if processing_class is not None:
            processor.tokenizer = processing_class
        parts = [name for name in processor.get_attributes() if getattr(processor, name) is not None]
        for name in set(processor.get_attributes()) - set(parts):  # a spec holds no video processor
            delattr(processor, name)
            processor.image_processor.save_pretrained(directory)  # from whose file transformers then makes one
        processor.get_attributes = lambda: parts
        processor.save_pretrained(directory)


def reads_chat_images(rows: NamedDatasets) -> bool:
    return any(_processor_tokenizers(records.compiled) for records in rows.named_datasets.values())


def keep_ranks_in_step(trainer: Any, rows: NamedDatasets, *, is_sharded: bool) -> str | None:
    """Let ranks differ in having images if they can. If not, refuse data where they might, and return the reason.

    Of streaming data only the first few records are known, so `require_ranks_alike` must check each update too.
    """
    if not is_sharded and not _trains_vision(trainer.model):
        return None
    by_record = np.concatenate([have_images(records) for records in rows.named_datasets.values()])
    is_mixed = by_record.any() and not by_record.all()
    if not is_sharded and trainer.args.ddp_find_unused_parameters is not False:
        if is_mixed or not isinstance(rows, RowSource) or not by_record.any():
            _find_unused_weights(trainer)
        return None
    reason = _SHARDED if is_sharded else _UNSHARDED
    if is_mixed:
        raise Error(f"{int((~by_record).sum()):,} of {len(by_record):,} records have no image. {reason}")
    return reason


def _trains_vision(model: Any) -> bool:
    """Tell whether some weights that learn are used only for images."""
    for name, multimodal in multimodal_backbones_of(model).items():
        of_text = set(model.get_submodule(name).parameters())
        if any(weight.requires_grad and weight not in of_text for weight in multimodal.parameters()):
            return True
    return False


def _find_unused_weights(trainer: Any) -> None:
    """Trainer would not look for them under activation checkpointing. It may have set DDP's options already."""
    trainer.args.ddp_find_unused_parameters = True
    if trainer.accelerator.ddp_handler is not None:
        trainer.accelerator.ddp_handler.find_unused_parameters = True


def require_ranks_alike(batches: Sequence[Batch], accelerator: Any, reason: str) -> None:
    """Stop all ranks before an update in which only some of them would have images."""
    own = [any(has_images(stream) for _, stream in streams_in(batch)) for batch in batches]
    by_rank = accelerator.gather(torch.tensor([own], dtype=torch.int64, device=accelerator.device))
    if (by_rank != by_rank[0]).any():
        raise Error(f"Only some ranks have images in their next batches. {reason}")
