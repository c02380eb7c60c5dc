"""One call of a backbone, read from its arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._model import trials
from plait._model.anatomy import has_flash_attention, parameters_of
from plait._model.forwards import plain_forward
from plait._model.places import Places

TYPES = ("token_type_ids", "mm_token_type_ids")
BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", *TYPES)
SOURCE = ("encoder_hidden_states", "encoder_attention_mask")
BOUNDS = ("cu_seq_lens_q", "seq_idx")
CACHES = ("cache", "cache_params", "past_key_values")
_OF_A_PACK = (*BOUNDS, "cu_seq_lens_k", "max_length_q", "max_length_k")
# A backbone that is told of `logits_to_keep` may skip some columns. Its head keeps them itself if it gets all.
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
_READ = frozenset({*BY_TOKEN, *SOURCE, *_OF_A_PACK, *_FOR_THE_HEAD, "attention_mask", "return_dict"})


class Unserved(Exception):
    """The call must go through unchanged. The text says why, as a clause."""


class LooksAhead(Unserved):
    def __str__(self) -> str:
        return "its attention looks ahead"


@contextmanager
def as_unserved(subject: str) -> Iterator[None]:
    """Models fail on a route in many ways, and each is an answer."""
    try:
        yield
    except (Unserved, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unserved(f"{subject} raises {trials.first_line(error)}") from error


class Backbone(NamedTuple):
    """What serves a call: a stack, or the fusion around it. `forward` is its plain one, and `config` the stack's."""

    module: Any
    stack: Any
    forward: Callable[..., Any]
    config: Any

    @classmethod
    def of(cls, module: Any, stack: Any) -> Backbone:
        return cls(module, stack, plain_forward(module), stack.config)

    @property
    def is_fusion(self) -> bool:
        return self.module is not self.stack

    @property
    def takes(self) -> Collection[str]:
        return parameters_of(self.module)

    def plain(self, call: Call) -> Any:
        mask = {} if call.mask is None else {"attention_mask": call.mask}
        return self.forward(**call.by_token, **mask, **call.source, **call.options, return_dict=True)


@dataclass(frozen=True)
class Call:
    """A pack has `bounds`, which number the cells row by row. `options` are the arguments that are no tensors."""

    by_token: Mapping[str, Tensor]
    mask: Tensor | None
    bounds: Tensor | None
    source: Mapping[str, Tensor]
    options: Mapping[str, Any]
    wanted: Places | None = None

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

    def split_by_position(self) -> Call:
        """As a pack, if it has neither a mask nor bounds, and positions that start again."""
        if self.mask is not None or self.bounds is not None or "position_ids" not in self.by_token:
            return self
        bounds = _bounds_at(self.by_token["position_ids"].diff(dim=1) != 1)
        return replace(self, bounds=bounds) if len(bounds) > self.shape[0] + 1 else self


def cache_in(arguments: Mapping[str, Any]) -> Any:
    given = [arguments[name] for name in CACHES if arguments.get(name) is not None]
    return given[0] if given else None


def options_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _READ}


def without_full_mask(arguments: Mapping[str, Any], config: Any) -> Mapping[str, Any]:
    """A mask of ones does not undo a pack's bounds. Flash attention ignores it in any case."""
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return arguments
    is_ignored = arguments.keys() & BOUNDS or (has_flash_attention(config) and len(mask) == 1)
    if is_ignored and bool((mask == 1).all()):
        return {name: value for name, value in arguments.items() if name != "attention_mask"}
    return arguments


def why_unserved(arguments: Mapping[str, Any], config: Any) -> str | None:
    """The reasons that show in a head's arguments as they do in a stack's."""
    if arguments.get("use_cache") or cache_in(arguments) is not None:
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


def read_call(arguments: Mapping[str, Any], backbone: Backbone) -> Call:
    """From the arguments that are not None. A malformed call is unserved, so the model gives its own error."""
    options = options_in(arguments)
    for name, value in options.items():
        if not _is_harmless(name, value, backbone):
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
        return Call(by_token, None, _bounds(arguments, *shape), source, options)
    if mask.shape != shape or bool((mask != mask.bool()).any()):
        raise Unserved("attention_mask is not a 0 or a 1 for each token")
    return Call(by_token, mask, None, source, options)


def _is_harmless(name: str, value: Any, backbone: Backbone) -> bool:
    """A switch is part of the proof. A number that the backbone takes by name could count its columns."""
    if isinstance(value, bool | str):
        return True
    if isinstance(value, int | float | list) and value == getattr(backbone.module.config, name, None):
        return True  # a default, which the head has filled in
    return isinstance(value, int | float) and name not in backbone.takes


def _as_rows(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    if values.ndim != (3 if name == "inputs_embeds" else 2) or values.shape[:2] not in (shape, (1, shape[1])):
        raise Unserved(f"{name} does not have one entry for each token")
    return values.expand(*shape, *values.shape[2:])


def _bounds(arguments: Mapping[str, Any], rows: int, width: int) -> Tensor | None:
    if (bounds := arguments.get("cu_seq_lens_q")) is not None:
        bounds = torch.as_tensor(bounds).flatten().long().cpu()
        row_bounds = torch.arange(rows + 1) * width
        if not torch.isin(row_bounds, bounds).all() or bounds[-1] != rows * width or (bounds.diff() < 0).any():
            raise Unserved("cu_seq_lens_q does not cover the rows")
        return bounds
    if (numbers := arguments.get("seq_idx")) is None:
        return None
    if not isinstance(numbers, Tensor) or numbers.shape != (rows, width):
        raise Unserved("seq_idx does not have one entry for each token")
    return _bounds_at(numbers.diff(dim=1) != 0)


def _bounds_at(breaks: Tensor) -> Tensor:
    """`breaks` is true between two columns that belong to different sequences."""
    starts = torch.nn.functional.pad(breaks.cpu(), (1, 0), value=True).flatten()
    return torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])])
