"""What a text backbone gets beside its embeddings when a multimodal backbone has fused images into them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ONE_MASK = ""  # the name of a ready-made mask that is for all layers


@dataclass(frozen=True)
class Fusion:
    """The arguments that only a call with images has.

    Attributes:
        identities: For each cell a number, equal only for cells that are the same. None if nothing may be shared.
        marks: Booleans [rows, width], by which the backbone finds its placeholders.
        axes: Positions in several dimensions, as [dimensions, rows, width].
        is_image: Which cells are placeholders.
        by_placeholder: Lists of tensors [placeholders, size], such as Qwen3-VL's features for its deeper layers.
        masks: The masks [rows, 1, width, width] that the model has made, by the type of their layers.
    """

    identities: Tensor | None
    marks: Mapping[str, Tensor]
    axes: Tensor | None
    is_image: Tensor
    by_placeholder: Mapping[str, list[Tensor]]
    masks: Mapping[str, Tensor]

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments, as the text backbone takes them."""
        arguments: dict[str, Any] = {**self.marks, **self.by_placeholder}
        if self.axes is not None:
            arguments["position_ids"] = self.axes
        if self.masks:
            arguments["attention_mask"] = self.masks.get(ONE_MASK, self.masks)
        return arguments

    @property
    def features(self) -> list[Tensor]:
        """The integers [rows, width] in which two cells must agree, if they are to be one token."""
        return [*self.marks.values(), *(() if self.axes is None else self.axes)]

    def at(self, cells: Tensor) -> Fusion:
        """Return the fusion of a call that consists of these cells, without masks. `cells` has that call's shape."""

        def take(values: Tensor) -> Tensor:
            return values.flatten(0, 1)[cells.to(values.device)]

        is_image = take(self.is_image)
        placeholders = (self.is_image.flatten().cumsum(0) - 1)[cells.to(is_image.device)[is_image]]
        return Fusion(
            identities=cells,
            marks={name: take(values) for name, values in self.marks.items()},
            axes=None if self.axes is None else torch.stack([take(axis) for axis in self.axes]),
            is_image=is_image,
            by_placeholder={
                name: [each.index_select(0, placeholders.to(each.device)) for each in layers]
                for name, layers in self.by_placeholder.items()
            },
            masks={},
        )
