"""Any function of the logits at a stream's labels, without the logits of any other position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._model.anatomy import predicts_next, transformers_models, unwrapped
from plait._model.forwards import TokenPositions
from plait._model.padding import with_positions
from plait.ops._choices import Choices, target_log_probs
from plait.ops._label_function import LabelFunction
from plait.ops._logits import reduce_logits
from plait.ops._streams import Stream, is_packed, require_own_labels

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])


def at_labels(model: Callable[..., Any], stream: Stream, fn: Callable[..., Result], **values: Tensor) -> Result:
    """Apply `fn` to the logits that predict each label, and return its results at the labels' places.

        def surrogate(logits, labels, old, advantages):
            log_probs = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
            return (log_probs - old).exp() * advantages

        gains = ops.at_labels(model, batch.main, surrogate, old=batch["old"], advantages=batch["advantages"])

    The result is [rows, width, ...], or a tuple of such, and is 0 where the label is -100. A causal model's `labels`
    are read from the position before, so a sequence's first gives 0. `shift_labels`, a decoder's labels and a masked
    model's are read from their own position. The model's head runs only on those positions, a bounded number at a time.

    Args:
        model: A transformers model with a language-model head, also under PEFT, DDP or FSDP. Any other function that
            gives logits works too, without the saving, and counts as causal unless it is a module around such a model.
        stream: The model's inputs and labels, padded or packed.
        fn: Called as `fn(logits, labels, **values)` on some n of the places, where n may be 0. The logits are
            [n, vocabulary], in float32 at least. It returns a tensor [n, ...] or a tuple of them. The backward pass
            may call it again, with torch's random state as it was, and it must then give the same.
        values: Tensors [rows, width, ...] that line up with the labels. `fn` gets each at its places, as [n, ...].
    """
    if not callable(fn):
        raise Error(f"fn must be a function of the logits and the labels, not {show(fn)}.")
    labels, inputs, shift = _read_stream(model, stream)
    scored = labels != IGNORED
    if shift:
        scored &= _continues(stream, labels)
    row, col = scored.nonzero(as_tuple=True)
    by_label = {name: _at_places(name, each, labels, row, col) for name, each in values.items()}
    function = LabelFunction(fn, labels[row, col], by_label)
    results = reduce_logits(model, inputs, TokenPositions(row, col - shift, labels.shape[1]), function)["logits"]
    return function.as_returned([_placed(each, labels, row, col) for each in results])


def label_log_probs(
    model: Callable[..., Any], stream: Stream, *, choices: Choices | None = None, temperature: float = 1.0
) -> Tensor:
    """Return at [r, c] the log-probability of the label at [r, c], or 0 where that is -100.

        loss = -ops.label_log_probs(model, batch.main).sum() / (batch["labels"] != -100).sum()

    It is one use of `at_labels`, and takes the same models and streams.

    Args:
        choices: `batch["choices"]`, to normalise over the allowed ids alone.
        temperature: What the logits are divided by, as in sampling.
    """
    if not temperature > 0:
        raise Error(f"temperature must be above 0, not {show(temperature)}. For greedy samples, leave it at 1.")

    def log_probs(logits: Tensor, labels: Tensor) -> Tensor:
        is_plain = not isinstance(temperature, Tensor) and temperature == 1  # which saves a copy of the logits
        return -cross_entropy(logits if is_plain else logits / temperature, labels, reduction="none")

    if choices is None:
        return at_labels(model, stream, log_probs)
    labels, inputs, shift = _read_stream(model, stream)
    values = target_log_probs(model, inputs, choices, labels.shape[1], temperature)
    return _placed(values, labels, choices["row"], choices["col"] + shift)


def _read_stream(model: Callable[..., Any], stream: Stream) -> tuple[Tensor, dict[str, Any], int]:
    """Return the labels, the model's inputs, and how many columns before a label its logits lie."""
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
    return labels, inputs, shift


def _at_places(name: str, values: Any, labels: Tensor, row: Tensor, col: Tensor) -> Tensor:
    if not isinstance(values, Tensor):
        raise Error(
            f"{name} must be a tensor that lines up with the labels, not a {type(values).__name__}. "
            "Give fn a constant through a closure or functools.partial."
        )
    if values.shape[:2] != labels.shape:
        raise Error(
            f"{name} has shape {list(values.shape)}, but must start with the labels' shape, {list(labels.shape)}. "
            "Put each value at its label's place, with no shift. One for each padded row can be given as "
            "values[:, None].expand_as(labels)."
        )
    return values[row.to(values.device), col.to(values.device)]


def _placed(values: Tensor, labels: Tensor, row: Tensor, col: Tensor) -> Tensor:
    """Return zeros [rows, width, ...] with `values` [n, ...] at the places."""
    zeros = values.new_zeros(*labels.shape, *values.shape[1:])
    return zeros.index_put_((row.to(values.device), col.to(values.device)), values)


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
