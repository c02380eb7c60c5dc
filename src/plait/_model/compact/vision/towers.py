"""Running a vision tower once on each distinct image, and handing it back the outputs for all of them.

Only a real call shows what the tower takes. So its trial is made on the first call with copies, with two of its images.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from plait._core.ragged import Array
from plait._core.trees import map_leaves
from plait._model.anatomy import attention_of, parameters_of
from plait._model.compact.calls import Unsupported, errors_as_unsupported
from plait._model.compact.router import Router
from plait._model.compact.settings import ModuleScan
from plait._model.compact.vision.copies import ImageTensors, take_runs
from plait._model.forwards import Forward, is_traced, lock_of, named_arguments, plain_forward
from plait._model.packs import FLASH_BOUNDS
from plait._model.ranks import gathers_weights
from plait._model.trials import MARGIN, NEGLIGIBLE, NUDGE, differences, evaluating

Arrangement = Literal["a row each", "rows by area", "columns by area"]
"""How a tower's outputs hold its images: as CLIP's do, as Qwen's, or as Pixtral's."""

TowerRun = Callable[[ImageTensors], Any]


class TowerForward(Forward):
    """Runs a tower's call on its distinct images if that is exact. `router` is that of the model's text backbone."""

    def __init__(self, module: Any, router: Router) -> None:
        super().__init__(module)
        self._router = router
        self._scan = ModuleScan(module)
        self._found: dict[Any, Arrangement | None] = {}

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Many models hand the text's keywords to their tower, whose flash attention would cut its patches by them.
        kwargs = {name: value for name, value in kwargs.items() if name not in FLASH_BOUNDS}
        if is_traced() or self._router.share is False or torch._C._are_functorch_transforms_active():  # noqa: SLF001
            return plain_forward(module)(*args, **kwargs)
        with lock_of(module):
            try:
                return self._run(module, args, kwargs)
            except Unsupported as reason:
                self._router.counts.unchanged[f"the vision tower gets every image, since {reason}"] += 1
            return plain_forward(module)(*args, **kwargs)

    def _run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = named_arguments(module, args, kwargs)
        given = [name for name in parameters_of(module) if isinstance(arguments.get(name), Tensor | list | tuple)]
        images = ImageTensors.of({name: arguments[name] for name in given})

        def run(images: ImageTensors) -> Any:
            named = {**dict(zip(parameters_of(module), args, strict=False)), **kwargs, **images.tensors}
            values = [named.pop(name) for name in list(parameters_of(module))[: len(args)]]
            return plain_forward(module)(*values, **named)

        distinct, copy_of = np.unique(images.originals(), return_inverse=True)
        has_copies = len(distinct) < len(images)
        arrangement = None
        if has_copies or gathers_weights(module):  # all ranks must make the trial together, whatever their images are
            self._scan = self._scan.updated(module)
            arrangement = self._arrangement(module, run, images, arguments)
        if not has_copies:
            self._router.counts.add_images(len(images), len(images))
            return run(images)
        self._require_no_obstacle(module)
        if arrangement is None:
            raise Unsupported("its outputs for an image depend on the others, or cannot be told from theirs")
        output = _taken(run(images.take(distinct)), images.areas[distinct], arrangement, copy_of)
        self._router.counts.add_images(len(images), len(distinct))
        return output

    def _require_no_obstacle(self, module: Any) -> None:
        if self._router.share is None and self._scan.has_active_dropout():
            raise Unsupported("its dropout is on")
        if any(isinstance(each, _BatchNorm) and each.training for each in module.modules()):
            raise Unsupported("its batch normalisation counts each copy")
        if self._scan.has_hooks():
            raise Unsupported("a hook inside it may expect them all")

    def _arrangement(
        self, module: Any, run: TowerRun, images: ImageTensors, arguments: Mapping[str, Any]
    ) -> Arrangement | None:
        """Return what the trial finds for such a call, in the tower's present setting."""
        if self._scan.has_hooks():  # which must not see the trial either
            return None
        pixels = images.pixels
        empty = pixels.new_empty(0, 0, dtype=torch.float32)
        form = frozenset((name, each if isinstance(each, bool | str) else None) for name, each in arguments.items())
        types = next(module.parameters()).dtype, (empty @ empty).dtype
        in_step = gathers_weights(module)
        has_unlike_sizes = not in_step and len(set(images.areas)) > 1  # which a trial on like ones has not covered
        setting = form, self._scan.code, attention_of(module.config), pixels.device, types, has_unlike_sizes
        if setting not in self._found:
            self._found[setting] = None
            with evaluating(module), suppress(Unsupported), errors_as_unsupported():
                self._found[setting] = _find_arrangement(run, images, in_step=in_step)
        return self._found[setting]


def _taken(output: Any, areas: Array, arrangement: Arrangement, chosen: Array) -> Any:
    """From a tower's output for images of these `areas`, make its output for the chosen ones."""
    weights = np.ones_like(areas) if arrangement == "a row each" else areas
    dim = int(arrangement == "columns by area")

    @cache  # a tensor that stands twice in the output stays one tensor
    def take(values: Tensor) -> Tensor:
        is_amiss = values.ndim <= dim + 1 or (arrangement == "a row each" and len(values) != len(areas))
        if is_amiss or (weights * values.shape[dim] % weights.sum()).any():
            raise Unsupported("an output does not have an entry for each of them")
        return take_runs(values, weights * values.shape[dim] // weights.sum(), chosen, dim)

    def take_leaf(leaf: Any) -> Any:
        return take(leaf) if isinstance(leaf, Tensor) else leaf

    if not isinstance(output, Mapping):
        return map_leaves(take_leaf, output, from_model=True)
    taken: Any = copy.copy(output)
    for name, values in output.items():
        taken[name] = map_leaves(take_leaf, values, from_model=True)
    return taken


def _find_arrangement(run: TowerRun, images: ImageTensors, *, in_step: bool) -> Arrangement | None:
    """Return the arrangement by which the outputs for two images A and B give those for A, B and A.

    Args:
        in_step: Make the same number of calls whatever they show, since other ranks make them too.
    """
    real = images.take(images.areas.argsort()[[0, -1]])
    first_pixels, second_pixels = real.pixels.split(real.rows_in(real.pixels).tolist())
    two = real.with_pixels(torch.cat([first_pixels, -second_pixels]))  # since the two may be copies
    copy_of = np.array([0, 1, 0])
    three = two.take(copy_of)
    output, expected = run(two), _tensors_in(run(three))
    errors: dict[Arrangement, float] = {}
    for arrangement in get_args(Arrangement):
        with suppress(Unsupported):
            errors[arrangement] = _largest(_tensors_in(_taken(output, two.areas, arrangement, copy_of)), expected)
    best = min(errors, key=errors.__getitem__)
    if errors[best] <= NEGLIGIBLE and not in_step:
        return best

    # Rounding is measured as in `trials`. It may hide that images see each other, which a change of neighbour shows.
    nudge = max(NUDGE, torch.finfo(three.pixels.dtype).eps)
    up, down = (_tensors_in(run(three.with_pixels(three.pixels * (1 + sign * nudge)))) for sign in (1, -1))
    rounding = _largest({name: (up[name] + down[name]) / 2 for name in expected}, expected)
    first, beside_other = (_tensors_in(_taken(each, two.areas, best, copy_of[:1])) for each in (output, run(real)))
    is_exact = errors[best] <= max(NEGLIGIBLE, MARGIN * rounding) and _largest(beside_other, first) <= NEGLIGIBLE
    return best if is_exact else None


def _tensors_in(output: Any) -> dict[str, Tensor]:
    """Return each tensor of an output by its number, as [vectors, size]."""
    leaves: list[Any] = []
    map_leaves(leaves.append, list(output.values()) if isinstance(output, Mapping) else output, from_model=True)
    tensors = [torch.atleast_2d(each).flatten(0, -2).float() for each in leaves if isinstance(each, Tensor)]
    return {str(number): values for number, values in enumerate(tensors)}


def _largest(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    return float(np.max(list(differences(actual, expected).values())))
