"""Whether a call holds images, and what they change about its positions and about packing.

Qwen's models and their kin count an image's positions in three dimensions. They do so only if a call has no
`position_ids`, and only for each row. So they would read a pack's positions, which count tokens, without a complaint.
Gemma 3 lets an image's tokens see each other. In a pack, transformers looks those tokens up by position, not by column.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from plait._core.errors import Error
from plait._model.anatomy import (
    has_flash_attention,
    multimodal_backbones_of,
    parameters_of,
    towers_of,
    transformers_models,
)
from plait._model.forwards import installed, is_traced
from plait._model.trials import describe_error

_OTHER_IMAGE_KEYS = ("mm_encoder_outputs", "image_patches", "flattened_patches")


def has_images(arguments: Mapping[str, Any]) -> bool:
    return any(
        value is not None and ("pixel_values" in name or name in _OTHER_IMAGE_KEYS) for name, value in arguments.items()
    )


def require_image_reader(model: Module, arguments: Mapping[str, Any]) -> None:
    """Refuse images for a model that takes any keyword, and would pass over them."""
    if not any(has_images(parameters_of(each)) for each in transformers_models(model).values()):
        raise Error(
            f"{type(model).__name__} reads no images, and would pass over those of the batch. Load the model with "
            "AutoModelForImageTextToText."
        )


def position_counter(model: Module) -> Any:
    """Return the module of `model` that counts positions in several dimensions, or None."""
    return next((each for each in model.modules() if hasattr(type(each), "get_rope_index")), None)


def masks_by_token_type(multimodal: Module) -> bool:
    """Tell whether the model may widen its causal mask by the tokens' types. Qwen's types are for its positions."""
    return any("token_type" in name for name in parameters_of(multimodal)) and position_counter(multimodal) is None


def has_token_positions(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the call has one position for each token, and not one for each of its dimensions."""
    return getattr(arguments.get("position_ids"), "ndim", None) == 2


def why_images_cannot_be_packed(model: Module, *, has_mask: bool, has_dimensions: bool = False) -> str | None:
    """Return why a pack's sequences would not see their images as they do alone, and the cure. Or return None.

    Args:
        has_dimensions: Whether the caller has counted the positions in each dimension.
    """
    multimodal = multimodal_backbones_of(model)
    if not multimodal or any(
        "cross_attention_states" in parameters_of(model.get_submodule(each)) for each in multimodal
    ):
        return "it does not read its images as tokens, so a sequence might see another's. Use layout='padded'."
    if has_mask:
        return (
            "the pack's mask takes the place of its own, which may let an image's tokens see each other. "
            "Use layout='padded', or layout='packed' and plait.compact(model)."
        )
    cure = "Use layout='padded', or plait.compact(model), which mends that unless the whole model is compiled."
    compacted = [each for each in multimodal.values() if installed(each) and not is_traced()]
    counter = position_counter(model)
    if counter is not None and not has_dimensions and counter not in compacted:
        return f"it counts an image's positions in three dimensions, and a pack's positions count tokens. {cure}"
    if any(masks_by_token_type(each) and each not in compacted for each in multimodal.values()):
        return f"it lets an image's tokens see each other, and in a pack it looks for them in the wrong columns. {cure}"
    towers = [tower for each in multimodal.values() for tower in towers_of(each)]
    if any(has_flash_attention(tower.config) and not installed(tower) for tower in towers):
        return f"its vision tower's flash attention may take the pack's bounds for those of its images. {cure}"
    return None


def require_packable_images(model: Module, arguments: Mapping[str, Any]) -> None:
    """Refuse a pack with images that the model would misread."""
    mask = arguments.get("attention_mask")
    has_mask = isinstance(mask, Mapping) or getattr(mask, "ndim", 2) > 2
    has_dimensions = getattr(arguments.get("position_ids"), "ndim", 2) > 2
    if reason := why_images_cannot_be_packed(model, has_mask=has_mask, has_dimensions=has_dimensions):
        raise Error(f"{type(model).__name__} cannot take a pack with images: {reason}")


def require_own_positions(model: Module, arguments: Mapping[str, Any]) -> None:
    """Refuse rows with images whose `position_ids` would keep the model from counting in three dimensions."""
    if has_token_positions(arguments) and position_counter(model) is not None:
        raise Error(
            f"{type(model).__name__} counts an image's positions in three dimensions, but only if it gets no "
            "position_ids. Leave them out of the batch."
        )


def positions_in_pack(counter: Any, arguments: Mapping[str, Any], bounds: Tensor) -> Tensor:
    """Return the positions [dimensions, rows, width] that the model gives each of a pack's sequences alone."""
    ids = arguments["input_ids"]
    lengths = bounds.diff().to(ids.device)
    lengths = lengths[lengths > 0]
    real = torch.arange(int(lengths.max()), device=ids.device) < lengths[:, None]

    def unpacked(values: Any) -> Any:
        return values.new_zeros(real.shape).masked_scatter(real, values)

    names = inspect.signature(counter.get_rope_index).parameters
    given = {name: value for name, value in arguments.items() if name in names}
    given |= {name: unpacked(value) for name, value in given.items() if name == "input_ids" or "token_type" in name}
    try:
        positions = counter.get_rope_index(**given | {"attention_mask": real.long()})[0]
        return positions[:, real].unflatten(1, ids.shape)
    except (TypeError, ValueError, IndexError, RuntimeError, StopIteration) as error:
        raise Error(
            f"{type(counter).__name__} cannot count the positions of this pack's images: it raises "
            f"{describe_error(error)}. Give it all the keys of the packed stream, or use layout='padded'."
        ) from error
