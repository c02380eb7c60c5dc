"""One call of a stack, read from its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
SOURCE = ("encoder_hidden_states", "encoder_attention_mask")
BOUNDS = ("cu_seq_lens_q", "seq_idx")
_OF_A_PACK = (*BOUNDS, "cu_seq_lens_k", "max_length_q", "max_length_k")
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch")
_READ = frozenset({*BY_TOKEN, *SOURCE, *_OF_A_PACK, *_FOR_THE_HEAD, "attention_mask", "return_dict"})


class Unserved(Exception):
    """The call must go through unchanged. The text says why, as a clause."""


@dataclass(frozen=True)
class Call:
    """A pack has `bounds`, which number the cells row by row. `options` are the arguments that are no tensors."""

    by_token: Mapping[str, Tensor]
    mask: Tensor | None
    bounds: Tensor | None
    source: Mapping[str, Tensor]
    options: Mapping[str, Any]

    @property
    def tokens(self) -> Tensor:
        return self.by_token["input_ids" if "input_ids" in self.by_token else "inputs_embeds"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.tokens.shape[0], self.tokens.shape[1]

    @property
    def real(self) -> Tensor:
        if self.mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.tokens.device)
        return self.mask.bool()


def why_unserved(arguments: Mapping[str, Any], config: Any) -> str | None:
    """The reasons that show in a head's arguments as they do in a stack's."""
    if arguments.get("use_cache") or any(arguments.get(name) is not None for name in ("cache", "past_key_values")):
        return "a cache was passed or asked for"
    if arguments.get("output_attentions", getattr(config, "output_attentions", False)):
        return "attentions were asked for"
    for name in ("attention_mask", "decoder_attention_mask"):
        if isinstance(arguments.get(name), Mapping) or getattr(arguments.get(name), "ndim", 2) > 3:
            return "a ready-made attention mask was passed"
    if not arguments.keys() & {"attention_mask", *BOUNDS} and _jumps(arguments.get("position_ids")):
        return "position_ids jump, which transformers takes for a pack only if it makes no cache"
    return None


def _jumps(positions: Any) -> bool:
    """Positions that start again are no jump."""
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    return bool(((positions.diff(dim=1) != 1) & (positions[:, 1:] > positions[:, :1])).any())


def read_call(arguments: Mapping[str, Any], *, splits_by_position: bool) -> Call:
    """From the arguments that are not None. A malformed call is unserved, so the model gives its own error."""
    options = {name: value for name, value in arguments.items() if name not in _READ}
    for name, value in options.items():
        if not isinstance(value, bool | int | float | str):
            raise Unserved(f"{name} was passed")
    tensors = {name: arguments[name] for name in (*BY_TOKEN, *SOURCE, "attention_mask") if name in arguments}
    given = [name for name in ("input_ids", "inputs_embeds") if name in tensors]
    if len(given) != 1 or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise Unserved("its inputs are not one tensor of tokens")
    shape = tensors[given[0]].shape[:2]
    if len(shape) < 2 or not shape.numel():
        raise Unserved("its inputs are not rows of tokens")

    by_token = {name: _as_rows(name, tensors[name], shape) for name in BY_TOKEN if name in tensors}
    source = {name: tensors[name] for name in SOURCE if name in tensors}
    if any(len(value) != shape[0] or value.ndim > 3 for value in source.values()):
        raise Unserved("the encoder's states are not one to a row")
    mask = tensors.get("attention_mask")
    if mask is None:
        return Call(by_token, None, _bounds(arguments, by_token, splits_by_position), source, options)
    if mask.shape != shape or bool((mask != mask.bool()).any()):
        raise Unserved("attention_mask is not a 0 or a 1 for each token")
    return Call(by_token, mask, None, source, options)


def _as_rows(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    if values.ndim != (3 if name == "inputs_embeds" else 2) or values.shape[:2] not in (shape, (1, shape[1])):
        raise Unserved(f"{name} does not have one entry for each token")
    return values.expand(*shape, *values.shape[2:])


def _bounds(arguments: Mapping[str, Any], by_token: Mapping[str, Tensor], splits_by_position: bool) -> Tensor | None:
    rows, width = next(iter(by_token.values())).shape[:2]
    if (bounds := arguments.get("cu_seq_lens_q")) is not None:
        bounds = torch.as_tensor(bounds).flatten().long().cpu()
        row_bounds = torch.arange(rows + 1) * width
        if not torch.isin(row_bounds, bounds).all() or bounds[-1] != rows * width or (bounds.diff() < 0).any():
            raise Unserved("cu_seq_lens_q does not cover the rows")
        return bounds
    if isinstance(numbers := arguments.get("seq_idx"), Tensor) and numbers.shape == (rows, width):
        return _bounds_at(numbers.diff(dim=1) != 0)
    if not (splits_by_position and "position_ids" in by_token):
        return None
    bounds = _bounds_at(by_token["position_ids"].diff(dim=1) != 1)
    return bounds if len(bounds) > rows + 1 else None


def _bounds_at(breaks: Tensor) -> Tensor:
    """`breaks` is true between two columns that belong to different sequences."""
    starts = torch.nn.functional.pad(breaks.cpu(), (1, 0), value=True).flatten()
    return torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])])
