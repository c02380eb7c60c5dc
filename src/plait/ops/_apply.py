"""Running a model on a padded stream without paying for most of its padding."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from plait._core.arguments import require_count
from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._model.buckets.cutting import Budget, plan_parts
from plait._model.buckets.joining import join_results
from plait._model.buckets.running import Inputs, first_twins, lengths_and_side, run_parts
from plait._model.ranks import world_size
from plait.ops._heads import checked_call
from plait.ops._recomputing import recomputed
from plait.ops._streams import Stream, is_packed

Result = TypeVar("Result")


def apply(
    fn: Callable[..., Result],
    stream: Stream,
    *,
    parts: int | None = None,
    per_row: Mapping[str, Tensor] | None = None,
    pad_to_multiple_of: int | None = None,
    max_tokens: int | None = None,
    checkpoint: bool = False,
    unique: bool = False,
) -> Result:
    """`fn(**stream, **per_row)`, computed in tightly padded parts of rows of similar length.

        vectors = ops.apply(embed, batch["passages"]["text"])

    Rows of 3, 90, 4 and 100 tokens in two parts are two calls, of shapes [2, 100] and [2, 4]. `fn` returns tensors
    with one entry a row or a token, alone or in tuples and mappings. They come back in the stream's order and at its
    width, with zeros where padding was left out. A packed stream has no padding to leave out, and takes one call.

    Args:
        fn: Takes a part's tensors as keywords. A row's result must not depend on other rows or on its padding.
        stream: Tensors with an `attention_mask`, padded on either side. It need not come from plait. Padding on the
            left is left out only if there are `position_ids`, since the tokens would otherwise move.
        parts: The most calls to make. By default, as many as repay their cost. With several ranks each makes exactly
            this many, by default six, as DDP requires.
        per_row: More keywords for `fn`, with one entry a row. They are split like the rows and never trimmed.
        pad_to_multiple_of: Round each part's width up to a multiple of this.
        max_tokens: The most tokens in a call, padding included, in place of `parts`. A longer row has a call to itself.
            With several ranks, all must call `apply`, and each makes as many calls as the busiest.
        checkpoint: Keep no activations, and call `fn` again for each part in the backward pass. Memory then follows
            the largest part, however many rows there are.
        unique: Compute equal rows once. Under dropout they then get equal results.
    """
    require_count("parts", parts, optional=True)
    require_count("pad_to_multiple_of", pad_to_multiple_of, optional=True)
    require_count("max_tokens", max_tokens, optional=True)
    if is_packed(stream) and isinstance(fn, torch.nn.Module):
        fn = partial(_call_on_pack, fn)
    per_row, fn = per_row or {}, recomputed(fn) if checkpoint else fn
    if parts and max_tokens:
        raise Error("parts and max_tokens both decide the number of calls. Pass one of them.")
    if shared := sorted(set(per_row) & set(stream)):
        raise Error(f"per_row and the stream both hold {show(shared)}. Give per_row's another name.")
    if is_packed(stream):
        if max_tokens or unique:
            raise Error("max_tokens and unique choose among rows, and a packed stream has one. Use layout='padded'.")
        return fn(**stream, **per_row) if stream["position_ids"].numel() else _apply_to_empty_pack(fn, stream, per_row)

    mask = _padding_mask(stream)
    by_token, by_row, constants = _sort_arguments(stream, per_row, mask)
    lengths, left = lengths_and_side(mask)
    if left and "position_ids" not in stream:
        warnings.warn("apply keeps the padding on the left, as the stream has no position_ids.", stacklevel=2)
        lengths, left = lengths_and_side(mask, may_be_left=False)
    twins = first_twins([*by_token.values(), *by_row.values()]) if unique else np.arange(len(mask))
    budget = Budget(mask.device, parts, max_tokens, pad_to_multiple_of or 1, with_ranks=world_size() > 1)
    plan = plan_parts(lengths, mask.shape[1], twins, budget)
    if not len(mask):
        widest = max(part.width for part in plan)
        by_token = {key: _stand_in(key, value.sum(1, dtype=value.dtype), 1, widest) for key, value in by_token.items()}
        by_row = {key: _stand_in(key, value, 1) for key, value in by_row.items()}
    return run_parts(partial(fn, **constants), Inputs(by_token, by_row, twins, mask.shape[1], left), plan)


def _call_on_pack(model: torch.nn.Module, /, **inputs: Any) -> Any:
    return checked_call(model, inputs)


def _padding_mask(stream: Stream) -> Tensor:
    mask = stream.get("attention_mask")
    if mask is None:
        raise Error(
            f"stream must have an attention_mask, but its keys are {show(list(stream))}. "
            "Pass one stream, such as batch.main or batch['passages']['text']."
        )
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        found = f"of shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise Error(f"attention_mask must be a [rows, width] tensor, not {found}. Pad with return_tensors='pt'.")
    return mask.bool()


def _sort_arguments(
    stream: Stream, per_row: Mapping[str, Tensor], mask: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Any]]:
    """Those with one entry a token, those with one a row, and those that every call gets as they are."""
    by_token, by_row, constants = {}, dict(per_row), {}
    for key, value in stream.items():
        if value is None or isinstance(value, int | float | str) or (isinstance(value, Tensor) and not value.ndim):
            constants[key] = value
        elif not isinstance(value, Tensor):
            raise Error(f"stream[{key!r}] must be a tensor, not a {type(value).__name__}. Of a batch, pass batch.main.")
        elif value.ndim == 1 or _belongs_to_decoder(key, stream, mask):
            by_row[key] = value
        elif value.shape[:2] == mask.shape:
            by_token[key] = value
        else:
            raise Error(
                f"stream[{key!r}] has shape {list(value.shape)}, but attention_mask {list(mask.shape)}. "
                "Pass what has no entry for each token in per_row=."
            )
    for key, value in by_row.items():
        if not isinstance(value, Tensor) or value.shape[:1] != mask.shape[:1]:
            found = list(value.shape) if isinstance(value, Tensor) else show(value)
            raise Error(
                f"{key!r} must be a tensor with one entry for each of the {len(mask)} rows, not {found}. "
                "Index what a record's members share by the group's owner."
            )
    return by_token, by_row, constants


def _belongs_to_decoder(key: str, stream: Stream, mask: Tensor) -> bool:
    """A target may be as wide as its source by chance, so labels are trimmed only if that can lose none of them."""
    if key != "labels":
        return key.startswith("decoder_")
    labels = stream[key]
    return "decoder_input_ids" in stream or labels.shape != mask.shape or bool(((labels != IGNORED) & ~mask).any())


def _stand_in(key: str, empty: Tensor, *shape: int) -> Tensor:
    """Made-up rows for a tensor with none: models crash on zero rows, and DDP waits for a rank that skips the model."""
    if key.endswith("mask"):
        return empty.new_ones(*shape, *empty.shape[1:])
    zeros = empty.sum(0, dtype=empty.dtype)  # unlike new zeros, these lead the backward pass to what made `empty`
    return zeros.expand(*shape, *zeros.shape).contiguous()


def _apply_to_empty_pack(fn: Callable[..., Result], stream: Stream, per_row: Mapping[str, Tensor]) -> Result:
    """Two made-up sequences in one row, so that a result's first axis shows whether it is by sequence or by token."""
    positions, bounds = stream["position_ids"], stream["cu_seq_lens_q"].new_tensor([0, 1, 2])
    tensors = {key: value for key, value in stream.items() if isinstance(value, Tensor)}
    pack: dict[str, Any] = {key: _stand_in(key, value[0], 1, 2) for key, value in tensors.items() if value.ndim > 1}
    pack |= {"seq_idx": bounds[None, :2], "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    pack |= {"max_length_q": 1, "max_length_k": 1}
    if "attention_mask" in stream:
        pack["attention_mask"] = torch.zeros(1, 1, 2, 2, device=positions.device)

    def emptied(pieces: Sequence[Tensor], _name: str) -> Tensor:
        piece = pieces[0]
        return piece * 0 if not piece.ndim else piece[:, :0] if len(piece) == 1 else piece[:0]

    return join_results(
        [fn(**{**stream, **pack}, **{key: _stand_in(key, v, 2) for key, v in per_row.items()})], emptied
    )
