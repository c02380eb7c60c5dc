"""The log-probabilities of a stream's labels, without the logits of any other position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._model.anatomy import predicts_next, transformers_models, unwrapped
from plait._model.forwards import TokenPositions
from plait._model.padding import with_positions
from plait.ops._choices import Choices, target_log_probs
from plait.ops._logits import reduce_logits
from plait.ops._streams import Stream, is_packed, require_own_labels, widened


def label_log_probs(model: Callable[..., Any], stream: Stream, *, choices: Choices | None = None) -> Tensor:
    """Return at [r, c] the log-probability of the label at [r, c], or 0 where that is -100.

        loss = -ops.label_log_probs(model, batch.main).sum() / (batch["labels"] != -100).sum()

    A causal model's `labels` are read from the position before, so a sequence's first gives 0. `shift_labels`, a
    decoder's labels and a masked model's are read from their own position. The model's head runs only on those
    positions, a bounded number at a time.

    Args:
        model: A transformers model with a language-model head, also under PEFT or DDP. Any other function that gives
            logits works too, without the saving, and counts as causal unless it is a module around such a model.
        stream: The model's inputs and labels, padded or packed.
        choices: `batch["choices"]`, to normalise over the allowed ids alone.
    """
    key = "shift_labels" if "shift_labels" in stream else "labels"
    if not isinstance(stream.get(key), Tensor):
        raise Error(f"stream must have labels as a tensor, but its keys are {show(list(stream))}. Pass batch.main.")
    labels = stream[key]
    head = next(iter(transformers_models(model).values()), None) if isinstance(model, torch.nn.Module) else None
    inputs = _inputs(head, stream)
    if unwrapped(model) is not None:
        inputs = with_positions(head, inputs)
    is_causal = "decoder_input_ids" not in inputs if head is None else predicts_next(head)
    shift = int(is_causal and key == "labels")
    if shift and head is None and ((labels != IGNORED) & (labels != inputs.get("input_ids", labels))).any():
        raise Error(
            "The labels are not the inputs' own tokens, so a function's logits may be a masked model's or a causal "
            "one's. Pass the model itself, or name labels that line up with the logits shift_labels."
        )

    if choices is None:
        scored = labels != IGNORED
        if shift:
            scored &= _continues(stream, labels)
        row, col = scored.nonzero(as_tuple=True)
        targets = labels[row, col]

        def log_probs(logits: Tensor, chunk: slice) -> Tensor:
            return -cross_entropy(widened(logits), targets[chunk].to(logits.device), reduction="none")

        values = reduce_logits(model, inputs, TokenPositions(row, col - shift, labels.shape[1]), log_probs)["logits"]
    else:
        row, col = choices["row"], choices["col"] + shift
        values = target_log_probs(model, inputs, choices, labels.shape[1])
    return values.new_zeros(labels.shape).index_put((row.to(values.device), col.to(values.device)), values)


def _inputs(head: Any, stream: Stream) -> dict[str, Any]:
    """Return the stream without its labels, and with the inputs that a decoder makes from them."""
    inputs = {key: value for key, value in stream.items() if key not in ("labels", "shift_labels")}
    if head is None or not head.config.is_encoder_decoder:
        if stream.keys() & {"attention_mask", "seq_idx"} and getattr(stream.get("attention_mask"), "ndim", 2) == 2:
            require_own_labels(stream)
    elif is_packed(stream):
        raise Error("An encoder-decoder's cross-attention would read the whole packed row. Use layout='padded'.")
    elif not inputs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        if not hasattr(head, "prepare_decoder_input_ids_from_labels"):
            raise Error(f"{type(head).__name__} does not say how labels become its decoder_input_ids. Add them.")
        inputs["decoder_input_ids"] = head.prepare_decoder_input_ids_from_labels(labels=stream["labels"])
    return inputs


def _continues(stream: Stream, labels: Tensor) -> Tensor:
    """Tell for each label whether the position before it holds a token of the same sequence."""
    continues = torch.zeros_like(labels, dtype=torch.bool)
    mask, positions = stream.get("attention_mask"), stream.get("position_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        continues[:, 1:] = mask[:, :-1] != 0
    elif isinstance(positions, Tensor) and positions.ndim == 2:
        continues[:, 1:] = positions.diff(dim=1) > 0
    else:
        continues[:, 1:] = True
    return continues
