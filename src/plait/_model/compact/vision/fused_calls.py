"""Reading a text backbone's call with images, and trying whether the flat route is exact for such a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.compact.calls import Backbone, Call, Unsupported, options_in, pack_bounds
from plait._model.compact.flat import FlatRoute, run_flat
from plait._model.compact.fusion import ONE_MASK, Fusion
from plait._model.compact.trial import RouteTrial
from plait._model.compact.vision.identities import CellSources
from plait._model.images import masks_by_token_type, position_counter, positions_in_pack


def for_pack_with_images(multimodal: Any, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments to change so that each sequence gets the positions and the mask that it gets alone.

    The model can then no longer tell the pack by its positions, so the pack's bounds are returned too.
    """
    counter = position_counter(multimodal)
    needs_positions = counter is not None and getattr(arguments.get("position_ids"), "ndim", 2) == 2
    if not (needs_positions or masks_by_token_type(multimodal)):
        return {}, {}
    if "input_ids" not in arguments:
        raise Error("A pack's images are found by its input_ids. Pass those, or pad the batch.")
    try:
        bounds = pack_bounds(arguments)
    except Unsupported as reason:
        raise Error(f"The pack's sequences cannot be told apart, since {reason}.") from None
    if needs_positions:
        return {"position_ids": positions_in_pack(counter, arguments, bounds)}, {"cu_seq_lens_q": bounds}
    # It makes its mask as for one long sequence, of which the flat route reads each sequence's own part.
    mask = arguments.get("attention_mask", torch.ones_like(arguments["input_ids"]))
    return {"attention_mask": mask}, {"cu_seq_lens_q": bounds}


def split_fusion(
    arguments: Mapping[str, Any], backbone: Backbone, sources: CellSources
) -> tuple[dict[str, Any], Fusion | None]:
    """Return the arguments that a call without images could have, and the others. What is not understood stays."""
    plain = dict(arguments)
    shape = sources.ids.shape
    if "inputs_embeds" not in plain or plain["inputs_embeds"].shape[:2] != shape:
        return plain, None

    axes = None
    if getattr(plain.get("position_ids"), "ndim", 0) == 3 and plain["position_ids"].shape[1:] == shape:
        axes = plain.pop("position_ids")
        if len(axes) == 4:  # the first axis counts tokens, and tells transformers of a pack
            plain["position_ids"] = axes[0]

    own = {name: value for name, value in options_in(plain).items() if name in backbone.parameters}
    marks = {name: plain.pop(name) for name, each in own.items() if _is_mark(each, shape)}
    count = int(sources.is_image.sum())
    by_placeholder = {name: plain.pop(name) for name, each in own.items() if _is_by_placeholder(each, count)}

    made = plain.get("attention_mask")
    masks: dict[str, Any] = dict(made) if isinstance(made, Mapping) else {ONE_MASK: made}
    if made is sources.mask or not all(_is_square_mask(each, shape) for each in masks.values()):
        masks = {}
    elif sources.mask is None:
        del plain["attention_mask"]
    else:
        plain["attention_mask"] = sources.mask
    return plain, Fusion(None, marks, axes, sources.is_image, by_placeholder, masks)


def _is_mark(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and value.dtype == torch.bool


def _is_by_placeholder(value: Any, count: int) -> bool:
    return isinstance(value, list) and all(isinstance(each, Tensor) and each.shape[:-1] == (count,) for each in value)


def _is_square_mask(mask: Any, shape: torch.Size) -> bool:
    return isinstance(mask, Tensor) and mask.shape == (shape[0], 1, shape[1], shape[1])


def require_exact_fusion(trial: RouteTrial, route: FlatRoute, fusion: Fusion) -> None:
    """Give the trial's tokens what some of the real call's placeholders and other cells have, and compare."""
    call = trial.main
    is_image = fusion.is_image.flatten()
    some = torch.cat([is_image.nonzero()[-5:, 0], (~is_image).nonzero()[:5, 0]])
    small = fusion.at(some[call.tokens.to(some.device) % len(some)])
    masks = {name: _causal_mask(call, mask.dtype) for name, mask in fusion.masks.items()}
    trial.require_exact(
        lambda call: run_flat(trial.backbone, call, route, share=True, always_splits=True)[0],
        replace(call, fusion=replace(small, identities=call.tokens, masks=masks)),
    )


def _causal_mask(call: Call, dtype: torch.dtype) -> Tensor:
    allowed = call.real[:, None, None].expand(-1, -1, call.shape[1], -1).tril()
    return allowed if dtype == torch.bool else (~allowed).to(dtype) * torch.finfo(dtype).min
