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
from plait._core.ragged import Array
from plait._model.buckets import BucketLimits, PaddedInputs, choose_buckets, join_results, run_buckets
from plait._model.guard import checked_call
from plait._model.packs import bounds_arguments
from plait._model.padding import lengths_and_side
from plait._model.ranks import world_size
from plait.ops._recomputing import recomputed
from plait.ops._streams import Stream, is_packed, require_no_images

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
    """Return `fn(**stream, **per_row)`, computed in tightly padded buckets of rows of similar length.

        vectors = ops.apply(embed, batch["passages"]["text"])

    Rows of 3, 90, 4 and 100 tokens in two buckets are two calls, of shapes [2, 100] and [2, 4]. `fn` returns tensors
    with one entry a row or a token, alone or in tuples and mappings. They come back in the stream's order and at its
    width, with zeros where padding was left out. A packed stream has no padding to leave out, and takes one call.

    Args:
        fn: Takes a bucket's tensors as keywords. A row's result must not depend on other rows or on its padding.
        stream: Tensors with an `attention_mask`, padded on either side. It need not come from plait. Padding on the
            left is left out only if there are `position_ids`, since the tokens would otherwise move.
        parts: The most calls to make. By default, as many as repay their cost. With several ranks each makes exactly
            this many, by default six, as DDP requires.
        per_row: More keywords for `fn`, with one entry a row. They are split like the rows and never trimmed.
        pad_to_multiple_of: Round each bucket's width up to a multiple of this.
        max_tokens: The most tokens in a call, padding included, in place of `parts`. A longer row has a call to itself.
            With several ranks, all must call `apply`, and each makes as many calls as the busiest.
        checkpoint: Keep no activations, and call `fn` again for each bucket in the backward pass. Memory then follows
            the largest bucket, however many rows there are.
        unique: Compute equal rows once. Under dropout they then get equal results.
    """
    require_count("parts", parts, optional=True)
    require_count("pad_to_multiple_of", pad_to_multiple_of, optional=True)
    require_count("max_tokens", max_tokens, optional=True)
    if is_packed(stream) and isinstance(fn, torch.nn.Module):
        fn = partial(_call_on_pack, fn)
    if checkpoint:
        fn = recomputed(fn)
    per_row = per_row or {}
    if parts and max_tokens:
        raise Error("parts and max_tokens both decide the number of calls. Pass one of them.")
    if shared := sorted(set(per_row) & set(stream)):
        raise Error(f"per_row and the stream both hold {show(shared)}. Give per_row's another name.")
    if is_packed(stream):
        if max_tokens or unique:
            raise Error("max_tokens and unique choose among sequences, which a pack has joined. Use layout='padded'.")
        return fn(**stream, **per_row) if stream["position_ids"].numel() else _apply_to_empty_pack(fn, stream, per_row)

    cure = "Use plait.compact(model), or pass tensors that do have an entry for each row in per_row="
    require_no_images(stream, "apply", cure)
    mask = _padding_mask(stream)
    by_token, by_row, constants = _sort_arguments(stream, per_row, mask)
    lengths, left = lengths_and_side(mask)
    if left and "position_ids" not in stream:
        warnings.warn("apply keeps the padding on the left, as the stream has no position_ids.", stacklevel=2)
        lengths, left = lengths_and_side(mask, may_be_left=False)
    representatives = _first_equal_rows([*by_token.values(), *by_row.values()]) if unique else np.arange(len(mask))
    limits = BucketLimits(mask.device, parts, max_tokens, pad_to_multiple_of or 1, with_ranks=world_size() > 1)
    buckets = choose_buckets(np.unique(representatives), lengths, mask.shape[1], limits)
    if not len(mask):
        widest = max(bucket.width for bucket in buckets)
        by_token = {key: _made_up(key, value.sum(1, dtype=value.dtype), 1, widest) for key, value in by_token.items()}
        by_row = {key: _made_up(key, value, 1) for key, value in by_row.items()}
    inputs = PaddedInputs(by_token, by_row, representatives, mask.shape[1], left)
    return run_buckets(partial(fn, **constants), inputs, buckets)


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
    """Return the arguments with an entry for each token, those with one for each row, and the constant ones."""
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
    """Tell whether an entry of the stream is a decoder's, and so must not be trimmed to the source's width.

    A target may be as wide as its source by chance, so labels are trimmed only if that can lose none of them.
    """
    if key != "labels":
        return key.startswith("decoder_")
    labels = stream[key]
    return "decoder_input_ids" in stream or labels.shape != mask.shape or bool(((labels != IGNORED) & ~mask).any())


def _first_equal_rows(tensors: Sequence[Tensor]) -> Array:
    """Return for each row the first row that equals it in all the tensors: [7, 5, 7] gives [0, 1, 0]."""
    if any(values.requires_grad for values in tensors):
        raise Error("unique=True cannot merge rows that each need their own gradient. Embed the tokens inside fn.")
    rows = len(tensors[0])
    if not tensors[0].numel():
        return np.arange(rows)
    as_bytes = [values.flatten().contiguous().view(torch.uint8).view(rows, -1).cpu().numpy() for values in tensors]
    table = np.concatenate(as_bytes, axis=1)
    _, firsts, inverse = np.unique(table.view(f"V{table.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return firsts[inverse]


def _made_up(key: str, empty: Tensor, *shape: int) -> Tensor:
    """Make up rows for a tensor with none. Models crash on zero rows, and DDP waits for a rank that skips a call."""
    if key.endswith("mask"):
        return empty.new_ones(*shape, *empty.shape[1:])
    zeros = empty.sum(0, dtype=empty.dtype)  # unlike new zeros, these lead the backward pass to what made `empty`
    return zeros.expand(*shape, *zeros.shape).contiguous()


def _apply_to_empty_pack(fn: Callable[..., Result], stream: Stream, per_row: Mapping[str, Tensor]) -> Result:
    """Call `fn` on two made-up sequences in one row, which shows whether a result is by sequence or by token."""
    bounds = stream["cu_seq_lens_q"].new_tensor([0, 1, 2])
    tensors = {key: value for key, value in stream.items() if isinstance(value, Tensor)}
    pack: dict[str, Any] = {key: _made_up(key, value[0], 1, 2) for key, value in tensors.items() if value.ndim > 1}
    pack |= {"seq_idx": bounds[None, :2], **bounds_arguments(bounds, 1)}
    if "attention_mask" in stream:
        pack["attention_mask"] = torch.zeros(1, 1, 2, 2, device=stream["position_ids"].device)

    def emptied(pieces: Sequence[Tensor], _name: str) -> Tensor:
        [result] = pieces
        if not result.ndim:
            return result * 0
        is_by_token = len(result) == 1
        return result[:, :0] if is_by_token else result[:0]

    by_sequence = {key: _made_up(key, value, 2) for key, value in per_row.items()}
    return join_results([fn(**{**stream, **pack}, **by_sequence)], emptied)
