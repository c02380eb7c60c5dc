"""Refusing a call of a transformers model whose result would depend on a row's neighbours or on its padding.

The model is tried out on a few random tokens, in the form that the call has, once for each such form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Literal, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from plait._core.errors import Error
from plait._encoding.layouts import LayoutSettings, Packed
from plait._model import trials
from plait._model.anatomy import (
    attention_of,
    has_flash_attention,
    input_device,
    is_compiled,
    is_peft,
    is_stock,
    parameters_of,
    sliding_reach,
    transformers_models,
    uncompiled,
    unwrapped,
)
from plait._model.forwards import installed, intercepting, named_arguments, scoped
from plait._model.images import has_images, require_image_reader, require_own_positions, require_packable_images
from plait._model.pack_trial import NoOutputsByToken, PackTrial
from plait._model.packs import BOUNDS, FLASH_BOUNDS, is_pack
from plait._model.padding import is_left_padded, pools_padding
from plait._model.ranks import is_sharded

_SKIPS_CHECKS = ContextVar("plait_skips_checks", default=False)
_TRIED: WeakKeyDictionary[Module, dict[Any, bool]] = WeakKeyDictionary()
_REFUSAL_MARGIN = 2  # a run is stopped only for a difference of so many times the tolerance
_TRIAL_PADDING = 7
_PACK_KEYS = {"attention_mask", "position_ids", "use_cache", *BOUNDS, *FLASH_BOUNDS}
_PACK_CURE = (
    "Use layout='padded', or give the model to plait.compact, which keeps a pack's sequences apart. "
    "plait.check_packing(model, spec) says whether another layout would do."
)


@contextmanager
def checked_calls(model: Module, packs: Sequence[Tensor] = ()) -> Iterator[None]:
    """Check each call of a transformers model in `model`. `packs` are ids that are packed, whatever a call says."""

    def check(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _SKIPS_CHECKS.get() and check_call(module, forward, named_arguments(module, args, kwargs), packs):
            with unchecked():
                return forward(*args, **kwargs)
        return forward(*args, **kwargs)

    with intercepting(transformers_models(model).values(), check):
        yield


def checked_call(model: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """Return `model(**inputs)`, unless a transformers model in it would misread a pack or the padding."""
    if not isinstance(model, Module):
        return model(**inputs)
    if not is_compiled(model):
        with checked_calls(model):
            return model(**inputs)
    if (head := unwrapped(uncompiled(model))) is not None:  # intercepting its `forward` would have it compiled anew
        check_call(head, head.forward, inputs)
    return model(**inputs)


def unchecked() -> AbstractContextManager[None]:
    """Suspend `checked_calls`, for a trial or for the inner models of a call that has passed."""
    return scoped(_SKIPS_CHECKS, True)


def check_virtual_tokens(model: Any, stream: Mapping[str, Any]) -> None:
    """Refuse a pack or left padding under PEFT's prompt tuning, which puts its tokens once at each row's start."""
    is_packed = "cu_seq_lens_q" in stream
    if not isinstance(model, Module) or not (is_packed or is_left_padded(stream.get("attention_mask"))):
        return
    adapters: list[Any] = [each.active_peft_config for each in model.modules() if is_peft(each)]
    for adapter in adapters:
        if adapter.is_prompt_learning and (is_packed or adapter.peft_type != "PREFIX_TUNING"):
            raise Error(
                "The adapter's virtual tokens would not stand right before each sequence, in a pack or before "
                "padding. Use layout='padded' and padding_side='right'. For generate, take one row at a time."
            )


def check_call(
    module: Any, forward: Callable[..., Any], arguments: Mapping[str, Any], packs: Sequence[Tensor] = ()
) -> bool:
    """Refuse a call that the module would misread. Return True if the models inside it need no check of their own."""
    if not is_stock(module):  # a user's own head may read a pack rightly, with no output for each token
        return installed(module) is not None  # a compacted head tells its backbone of a pack, outside the arguments
    given = {name: value for name, value in arguments.items() if value is not None}
    ids = given.get("input_ids")
    is_packed = is_pack(given) or any(ids is pack for pack in packs)
    if has_images(given) and ids is not None:
        require_image_reader(module, given)
        (require_packable_images if is_packed else require_own_positions)(module, given)
    if is_packed:
        return _check_pack(module, forward, given)
    if pools_padding(module, given) and ids is not None:
        pad_id = int(ids[given["attention_mask"] == 0][0])
        raise Error(
            f"{type(module).__name__} reads each row's last token that is not its config.pad_token_id, so here it "
            f"would read padding. The batch is padded with {pad_id}: set model.config.pad_token_id = {pad_id}."
        )
    return is_left_padded(given.get("attention_mask")) and _check_left_padding(module, forward, given)


def _check_pack(module: Any, forward: Callable[..., Any], given: Mapping[str, Any]) -> bool:
    name = type(module).__name__
    if module.config.is_encoder_decoder:
        raise Error(f"{name}'s cross-attention would read the whole packed row. Use layout='padded'.")
    reach = sliding_reach(module.config)
    packed = _layout_with(given.get("attention_mask"), reach)
    if packed is None:
        return True
    if packed.mask:
        longest = given.get("max_length_q", 0)
        if longest == 1:  # single tokens do not show whether the mask is causal
            return True
        if not packed.window and reach and longest > reach + 1:
            raise Error(
                f"The pack's mask takes the place of {name}'s own, but lacks its sliding window. "
                f"Pass window={reach} to plait.Packed. {_PACK_CURE}"
            )
        if longest > (getattr(module.config, "attention_chunk_size", None) or inf):
            raise Error(f"The pack's mask takes the place of {name}'s own, but lacks its chunks. {_PACK_CURE}")
    positions = given.get("position_ids", torch.zeros(1, 1))
    reads_bounds = packed.mask or installed(module) or has_flash_attention(module.config)
    if positions.ndim == 3 and len(positions) != 4 and not reads_bounds:  # the trial's positions have one dimension
        raise Error(f"{name} cannot tell a pack's sequences by positions in three dimensions. {_PACK_CURE}")
    if "cu_seq_lens_q" in given and positions.shape[-2] > 1:  # some kernels take only one packed row
        packed = replace(packed, rows=2)
    first_position = int(positions.flatten()[0])
    keys = frozenset(given) & _PACK_KEYS  # a key that only one rank has must not bring that rank a trial
    if given.get("use_cache"):  # the trial's pack says use_cache=False, which this call does not
        keys -= {"use_cache"}
    return _try_once(_try_pack, module, forward, LayoutSettings(first_position=first_position, packed=packed), keys)


def _layout_with(mask: Any, reach: int | None) -> Packed | None:
    """Return the layout that gives such a mask, or None if no layout does, so that the mask is the caller's own."""
    full = mask.get("full_attention") if isinstance(mask, Mapping) else mask
    if mask is None or (isinstance(full, Tensor) and full.ndim == 2):
        return Packed()
    dtype = str(getattr(full, "dtype", "")).removeprefix("torch.")
    if not isinstance(full, Tensor) or full.ndim != 4 or dtype not in ("float32", "float16", "bfloat16"):
        return None
    sees_ahead = bool((full[:, 0].diagonal(1, 1, 2) == 0).any())
    return Packed(
        mask="full" if sees_ahead else "causal",
        window=reach if isinstance(mask, Mapping) else None,
        mask_dtype=cast(Literal["float32"], dtype),
    )


def _try_pack(module: Any, forward: Callable[..., Any], layout: LayoutSettings, keys: frozenset[str]) -> None:
    name = type(module).__name__
    sequences = [{"input_ids": row} for row in trials.random_rows(module.config)]
    try:
        trial = PackTrial(module, sequences, forward=forward)
    except NoOutputsByToken:
        raise Error(
            f"{name} gives one result for a row, so a pack would be one record to it. Use layout='padded'."
        ) from None
    if problem := trial.compare(layout, keys, margin=_REFUSAL_MARGIN).problem:
        has_all_keys = keys >= {"position_ids", "cu_seq_lens_q", "use_cache"}
        cure = _PACK_CURE if has_all_keys else "Give the model all the keys of the packed stream, or pad it."
        raise Error(f"{name} does not keep a pack's sequences apart: {problem}. {cure}")


def _check_left_padding(module: Any, forward: Callable[..., Any], given: Mapping[str, Any]) -> bool:
    mask, ids, positions = given["attention_mask"], given.get("input_ids"), given.get("position_ids")
    is_later_step = any(each is not None and each.shape != mask.shape for each in (ids, positions))  # of generate
    if is_later_step or module.config.is_encoder_decoder or is_sharded(module):  # other ranks may have no padding
        return False
    pad_id = 0 if ids is None else int(ids[mask == 0][0])
    first_position = None if positions is None else int(positions[mask != 0].min())
    return _try_once(_try_left_padding, module, forward, pad_id, first_position)


def _try_left_padding(module: Any, forward: Callable[..., Any], pad_id: int, first_position: int | None) -> None:
    """Refuse a model whose output for a row changes with padding before it. None stands for no `position_ids`."""
    rows = [torch.from_numpy(row)[None].to(input_device(module)) for row in trials.random_rows(module.config)]

    def run_row(ids: Tensor, padding: int) -> Tensor:
        mask = torch.nn.functional.pad(torch.ones_like(ids), (padding, 0))
        inputs = {"input_ids": torch.nn.functional.pad(ids, (padding, 0), value=pad_id), "attention_mask": mask}
        if first_position is not None:
            inputs["position_ids"] = (mask.cumsum(1) - 1 + first_position) * mask
        output = trials.top_level_tensors(forward(**inputs))[0][0]
        is_by_token = output.ndim > 1
        return output[padding:] if is_by_token else output[None]

    def run(padding: int) -> dict[str, Tensor]:
        return {"outputs": torch.cat([run_row(ids, padding) for ids in rows]).flatten(1)}

    unpadded = trials.Reference(module, partial(run, 0))
    if unpadded.mismatch(unpadded.compare(partial(run, _TRIAL_PADDING)), _REFUSAL_MARGIN * unpadded.tolerance):
        cure = "Pass padding_side='right' to the recipe or the stream"
        if first_position is None and "position_ids" in parameters_of(module):
            cure += ", or position_ids=True"
        raise Error(
            f"{type(module).__name__}'s outputs for a row change with the padding on its left. {cure}. For "
            "generate, which needs it on the left, take one row at a time."
        )


def _try_once(trial: Callable[..., None], module: Any, forward: Callable[..., Any], *form: Any) -> bool:
    """Run a trial unless the module has had it in this form. Return False if the module needs more than tokens."""
    tried = _TRIED.setdefault(module, {})
    key = trial, form, attention_of(module.config)
    if key not in tried:
        with unchecked(), trials.evaluating(module):
            try:
                trial(module, forward, *form)
                tried[key] = True
            except (Error, torch.cuda.OutOfMemoryError):
                raise
            except Exception:
                tried[key] = False
    return tried[key]
