"""Refusing a call of a transformers model whose result would depend on a row's neighbours or on its padding.

The model is tried out on a few random tokens, in the form that the call has, once for each such form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any, Literal, cast
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module

from plait._core.errors import Error
from plait._encoding.layouts import LayoutSettings, Packed
from plait._model import trials
from plait._model.anatomy import (
    is_peft,
    is_sharded,
    is_stock,
    parameters_of,
    pools_padding,
    restarts,
    sliding_reach,
    transformers_models,
)
from plait._model.forwards import installed, replaced_forward
from plait._model.pack_trial import NoOutputsByToken, PackTrial
from plait._model.padding_side import is_left_padded, minds_left_padding
from plait._model.reference import REFUSAL_MARGIN

_IS_COVERED = ContextVar("is_covered", default=False)
_VERDICTS: WeakKeyDictionary[Module, dict[Any, bool]] = WeakKeyDictionary()
_PACK_CURE = (
    "Use layout='padded', or give the model to plait.compact, which keeps a pack's sequences apart. "
    "plait.check_packing(model, spec) says whether another layout would do."
)


@contextmanager
def checked_calls(model: Module, packs: Sequence[Tensor] = ()) -> Iterator[None]:
    """Check each call of a transformers model in `model`. `packs` are ids that are packed, whatever a call says."""

    def stand_in(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters_of(module), args, strict=False)) | kwargs
        if _IS_COVERED.get() or not check_call(module, forward, arguments, packs):
            return forward(*args, **kwargs)
        with unchecked():
            return forward(*args, **kwargs)

    with ExitStack() as stand_ins:
        for module in transformers_models(model).values():
            stand_ins.enter_context(replaced_forward(module, partial(stand_in, module)))
        yield


@contextmanager
def unchecked() -> Iterator[None]:
    token = _IS_COVERED.set(True)
    try:
        yield
    finally:
        _IS_COVERED.reset(token)


def check_virtual_tokens(model: Any, stream: Mapping[str, Any]) -> None:
    """PEFT's prompt and prefix tuning put their tokens once before each row, and so before its padding."""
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
    module: Any, call: Callable[..., Any], arguments: Mapping[str, Any], packs: Sequence[Tensor] = ()
) -> bool:
    """Refuse the arguments, or say whether they are proven. If they are not, the module's inner models may tell."""
    if not is_stock(module):  # a user's own head may read a pack rightly, with no output for each token
        return installed(module) is not None  # a compacted one tells its stack of a pack, unseen
    given = {name: value for name, value in arguments.items() if value is not None}
    ids = given.get("input_ids")
    mask = given.get("attention_mask")
    is_one_full_row = isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == 1 and bool(mask.all())
    has_restarts = (mask is None or is_one_full_row) and restarts(given.get("position_ids"))
    if has_restarts or given.keys() & {"cu_seq_lens_q", "seq_idx"} or any(ids is pack for pack in packs):
        return _check_pack(module, call, given)
    if pools_padding(module, given) and ids is not None:
        pad_id = int(ids[given["attention_mask"] == 0][0])
        raise Error(
            f"{type(module).__name__} reads each row's last token that is not its config.pad_token_id, so here it "
            f"would read padding. The batch is padded with {pad_id}: set model.config.pad_token_id = {pad_id}."
        )
    return is_left_padded(given.get("attention_mask")) and _check_left_padding(module, call, given)


def _check_pack(module: Any, call: Callable[..., Any], given: Mapping[str, Any]) -> bool:
    name, mask, reach = type(module).__name__, given.get("attention_mask"), sliding_reach(module.config)
    if module.config.is_encoder_decoder:
        raise Error(f"{name}'s cross-attention would read the whole packed row. Use layout='padded'.")
    packed = _packed_like(mask, reach)
    if packed is None or (packed.mask and given.get("max_length_q") == 1):  # single tokens show no direction
        return True
    if packed.mask and not packed.window and reach and given.get("max_length_q", 0) > reach + 1:
        raise Error(
            f"The pack's mask takes the place of {name}'s own, but lacks its sliding window. "
            f"Pass window={reach} to plait.Packed. {_PACK_CURE}"
        )
    if packed.mask and given.get("max_length_q", 0) > (getattr(module.config, "attention_chunk_size", None) or inf):
        raise Error(f"The pack's mask takes the place of {name}'s own, but lacks its chunks. {_PACK_CURE}")
    first = int(given["position_ids"].flatten()[0]) if "position_ids" in given else 0
    layout, keys = LayoutSettings(first_position=first, packed=packed), frozenset(given)
    keys -= {"use_cache"} if given.get("use_cache") else set()

    def try_out() -> None:
        sequences = [{"input_ids": row} for row in trials.random_rows(module.config)]
        try:
            trial = PackTrial(module, sequences, call=call)
        except NoOutputsByToken:
            raise Error(
                f"{name} gives one result for a row, so a pack would be one record to it. Use layout='padded'."
            ) from None
        found = trial.compare(layout, keys, REFUSAL_MARGIN)
        if not found.matches:
            has_marks = keys >= {"position_ids", "cu_seq_lens_q", "use_cache"}
            cure = _PACK_CURE if has_marks else "Give the model all the keys of the packed stream, or pad it."
            raise Error(f"{name} does not keep a pack's sequences apart: {found.problem}. {cure}")

    return _tried_once(module, (layout, keys), try_out)


def _packed_like(mask: Any, reach: int | None) -> Packed | None:
    """The layout that gives such a mask. None for a kind that no layout gives, which is the caller's own."""
    full = mask.get("full_attention") if isinstance(mask, Mapping) else mask
    if mask is None or (isinstance(full, Tensor) and full.ndim == 2):
        return Packed()
    dtype = str(getattr(full, "dtype", "")).removeprefix("torch.")
    if not isinstance(full, Tensor) or full.ndim != 4 or dtype not in ("float32", "float16", "bfloat16"):
        return None
    sees_ahead = bool((full[0, 0].diagonal(1) == 0).any())
    return Packed(
        mask="full" if sees_ahead else "causal",
        window=reach if isinstance(mask, Mapping) else None,
        mask_dtype=cast(Literal["float32"], dtype),
    )


def _check_left_padding(module: Any, call: Callable[..., Any], given: Mapping[str, Any]) -> bool:
    mask, ids, positions = given["attention_mask"], given.get("input_ids"), given.get("position_ids")
    is_later_step = any(each is not None and each.shape != mask.shape for each in (ids, positions))  # of generate
    if is_later_step or module.config.is_encoder_decoder or is_sharded(module):  # other ranks may have no padding
        return False
    pad_id = 0 if ids is None else int(ids[mask == 0][0])
    first = None if positions is None else int(positions[mask != 0].min())

    def try_out() -> None:
        if minds_left_padding(module, call, pad_id, first):
            could_count = first is None and "position_ids" in parameters_of(module)
            raise Error(
                f"{type(module).__name__}'s outputs for a row change with the padding on its left. Pass "
                f"padding_side='right' to the recipe or the stream{', or position_ids=True' * could_count}. For "
                "generate, which needs it on the left, take one row at a time."
            )

    return _tried_once(module, ("left", pad_id, first), try_out)


def _tried_once(module: Any, form: Any, try_out: Callable[[], None]) -> bool:
    """False for a model that does not run on tokens alone."""
    verdicts = _VERDICTS.setdefault(module, {})
    key = form, getattr(module.config, "_attn_implementation", None)
    if key not in verdicts:
        with unchecked(), trials.evaluating(module):
            try:
                try_out()
                verdicts[key] = True
            except Error:
                raise
            except Exception:
                verdicts[key] = False
    return verdicts[key]
