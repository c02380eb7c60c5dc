"""One call of a backbone, read from its arguments.

A cell is one entry of the call's [rows, width], be it a token or padding. Cells are numbered row by row.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._model.anatomy import has_flash_attention, parameters_of
from plait._model.compact.fusion import Fusion
from plait._model.forwards import WantedStates, plain_forward
from plait._model.packs import BOUNDS, FLASH_BOUNDS, has_bounds
from plait._model.trials import describe_error

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", *TOKEN_TYPES)
CACHES = ("cache", "cache_params", "past_key_values")
_FROM_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
# A backbone that is told of `logits_to_keep` may skip some columns. Its head picks them itself if it gets all.
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
_NO_OPTIONS = {*BY_TOKEN, *_FROM_ENCODER, *BOUNDS, *FLASH_BOUNDS, *_FOR_THE_HEAD, "attention_mask", "return_dict"}


class Unsupported(Exception):
    """The call must go through unchanged, or a route is not exact. The text says why, as a clause."""


class LooksAhead(Unsupported):
    def __str__(self) -> str:
        return "its attention looks ahead"


@contextmanager
def errors_as_unsupported(subject: str = "it") -> Iterator[None]:
    """Turn a model's error into `Unsupported`. Models fail a trial in many ways, and each is an answer."""
    try:
        yield
    except (Unsupported, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"{subject} raises {describe_error(error)}") from error


class Backbone(NamedTuple):
    """The module whose calls are compacted: a text backbone, or the multimodal backbone around one.

    Attributes:
        text_model: The text backbone, which may be `module` itself.
        forward: The plain `forward` of `module`.
        config: The config of `text_model`.
    """

    module: Any
    text_model: Any
    forward: Callable[..., Any]
    config: Any

    @classmethod
    def of(cls, module: Any, text_model: Any) -> Backbone:
        return cls(module, text_model, plain_forward(module), text_model.config)

    @property
    def is_multimodal(self) -> bool:
        return self.module is not self.text_model

    @property
    def parameters(self) -> Collection[str]:
        """The names of the parameters of `forward`."""
        return parameters_of(self.module)

    def run_plain(self, call: Call) -> Any:
        mask = {} if call.mask is None else {"attention_mask": call.mask}
        fused = {} if call.fusion is None else call.fusion.arguments
        return self.forward(
            **{**call.by_token, **mask, **fused}, **call.encoder_inputs, **call.options, return_dict=True
        )


@dataclass(frozen=True)
class Call:
    """A backbone's arguments, sorted by kind.

    Attributes:
        by_token: The tensors with an entry for each cell, apart from the mask.
        bounds: In a pack, the first cell of each sequence, and last the number of cells.
        encoder_inputs: For a decoder, the encoder's states and their mask.
        options: The arguments that are no tensors.
        wanted: The only positions at which the caller needs the last states, if it has said so.
        fusion: What the call has beside all that, if images are among its embeddings.
    """

    by_token: Mapping[str, Tensor]
    mask: Tensor | None
    bounds: Tensor | None
    encoder_inputs: Mapping[str, Tensor]
    options: Mapping[str, Any]
    wanted: WantedStates | None = None
    fusion: Fusion | None = None

    @property
    def tokens(self) -> Tensor:
        return self.by_token["input_ids" if "input_ids" in self.by_token else "inputs_embeds"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.tokens.shape[0], self.tokens.shape[1]

    @property
    def size(self) -> int:
        """The number of cells."""
        return self.shape[0] * self.shape[1]

    @property
    def real(self) -> Tensor:
        """For each cell, whether the mask leaves it visible."""
        if self.mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.tokens.device)
        return self.mask.bool()

    def with_inputs(self, **by_token: Tensor) -> Call:
        return replace(self, by_token={**self.by_token, **by_token})

    def split_by_position(self) -> Call:
        """Return the call as a pack, if it has neither a mask nor bounds, and its positions start again."""
        if self.mask is not None or self.bounds is not None or "position_ids" not in self.by_token:
            return self
        bounds = _bounds_at(self.by_token["position_ids"].diff(dim=1) != 1)
        return replace(self, bounds=bounds) if len(bounds) > self.shape[0] + 1 else self


def cache_in(arguments: Mapping[str, Any]) -> Any:
    given = [arguments[name] for name in CACHES if arguments.get(name) is not None]
    return given[0] if given else None


def options_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _NO_OPTIONS}


def without_full_mask(arguments: Mapping[str, Any], config: Any) -> Mapping[str, Any]:
    """Drop a mask of ones where it must not hide a pack: beside bounds, or where flash attention ignores it."""
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return arguments
    is_ignored = has_bounds(arguments) or (has_flash_attention(config) and len(mask) == 1)
    if is_ignored and bool((mask == 1).all()):
        return {name: value for name, value in arguments.items() if name != "attention_mask"}
    return arguments


def why_unsupported(arguments: Mapping[str, Any], config: Any) -> str | None:
    """Return any reason to let a call through that shows in a head's arguments as it does in a backbone's."""
    if arguments.get("use_cache") or cache_in(arguments) is not None:
        return "a cache was passed or asked for"
    if arguments.get("output_attentions", getattr(config, "output_attentions", False)):
        return "attentions were asked for"
    for name in ("attention_mask", "decoder_attention_mask"):
        if isinstance(arguments.get(name), Mapping) or getattr(arguments.get(name), "ndim", 2) > 3:
            return "a ready-made attention mask was passed"
    if "attention_mask" not in arguments and not has_bounds(arguments) and _jumps(arguments.get("position_ids")):
        return "position_ids jump, which transformers takes for a pack only if it makes no cache"
    return None


def _jumps(positions: Any) -> bool:
    """Tell whether positions break off without starting again: [0, 1, 5] jumps, and [0, 1, 0] does not."""
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    return bool(((positions.diff(dim=1) != 1) & (positions[:, 1:] > positions[:, :1])).any())


def read_call(arguments: Mapping[str, Any], backbone: Backbone) -> Call:
    """Sort the arguments, of which none is None. A malformed call is unsupported, so the model gives its own error."""
    options = options_in(arguments)
    for name, value in options.items():
        if not _is_harmless(name, value, backbone):
            raise Unsupported(f"{name} was passed")
    if "use_cache" in parameters_of(backbone.text_model):
        options["use_cache"] = False
    tensors = {name: arguments[name] for name in (*BY_TOKEN, *_FROM_ENCODER, "attention_mask") if name in arguments}
    given = [name for name in ("input_ids", "inputs_embeds") if name in tensors]
    if len(given) != 1 or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise Unsupported("its inputs are not one tensor of tokens")
    shape = tensors[given[0]].shape[:2]
    if len(shape) < 2 or not shape.numel():
        raise Unsupported("its inputs are not rows of tokens")

    by_token = {name: _as_rows(name, tensors[name], shape) for name in BY_TOKEN if name in tensors}
    encoder_inputs = {name: tensors[name] for name in _FROM_ENCODER if name in tensors}
    if any(len(value) != shape[0] or value.ndim > 3 for value in encoder_inputs.values()):
        raise Unsupported("the encoder's states are not one to a row")
    mask = tensors.get("attention_mask")
    if mask is None:
        return Call(by_token, None, _read_bounds(arguments, *shape), encoder_inputs, options)
    if mask.shape != shape or bool((mask != mask.bool()).any()):
        raise Unsupported("attention_mask is not a 0 or a 1 for each token")
    return Call(by_token, mask, None, encoder_inputs, options)


def _is_harmless(name: str, value: Any, backbone: Backbone) -> bool:
    """Tell whether an option means the same whatever the call's shape."""
    if isinstance(value, bool | str) or name == "use_cache":  # a trial is made with each such switch
        return True
    if isinstance(value, int | float | list) and value == getattr(backbone.module.config, name, None):
        return True  # a default, which the head has filled in
    return isinstance(value, int | float) and name not in backbone.parameters  # a number it reads may count columns


def _as_rows(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    if values.ndim != (3 if name == "inputs_embeds" else 2) or values.shape[:2] not in (shape, (1, shape[1])):
        raise Unsupported(f"{name} does not have one entry for each token")
    return values.expand(*shape, *values.shape[2:])


def pack_bounds(arguments: Mapping[str, Any]) -> Tensor:
    """Return the bounds that a pack of ids states, or else those at which its positions start again."""
    bounds = _read_bounds(arguments, *arguments["input_ids"].shape)
    return _bounds_at(arguments["position_ids"].diff(dim=1) != 1) if bounds is None else bounds


def _read_bounds(arguments: Mapping[str, Any], rows: int, width: int) -> Tensor | None:
    if (bounds := arguments.get("cu_seq_lens_q")) is not None:
        bounds = torch.as_tensor(bounds).flatten().long().cpu()
        row_bounds = torch.arange(rows + 1) * width
        if not torch.isin(row_bounds, bounds).all() or bounds[-1] != rows * width or (bounds.diff() < 0).any():
            raise Unsupported("cu_seq_lens_q does not cover the rows")
        return bounds
    if (numbers := arguments.get("seq_idx")) is None:
        return None
    if not isinstance(numbers, Tensor) or numbers.shape != (rows, width):
        raise Unsupported("seq_idx does not have one entry for each token")
    return _bounds_at(numbers.diff(dim=1) != 0)


def _bounds_at(breaks: Tensor) -> Tensor:
    """Return a pack's bounds from `breaks`, which is true between two columns of different sequences."""
    starts = torch.nn.functional.pad(breaks.cpu(), (1, 0), value=True).flatten()
    return torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])])
