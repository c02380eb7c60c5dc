"""Pads a batch as `tokenizer.pad` does, but a whole column at a time."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from plait._core.arguments import require_count, require_one_of
from plait._core.errors import Error, show
from plait._core.padding import IGNORED, length_mask
from plait._core.ragged import Array, Ragged
from plait.compat._rows import pad_to_width, ragged, require_equal

_NO_LIMIT = 10**12  # a tokenizer with no limit reports a `model_max_length` far above this


def fill_values(tokenizer: Any) -> dict[str, int]:
    """Return the padding value of each key that has an entry for every token."""
    pad_id = tokenizer.pad_token_id
    return {
        "input_ids": (tokenizer.eos_token_id or 0) if pad_id is None else pad_id,
        "attention_mask": 0,
        "token_type_ids": tokenizer.pad_token_type_id,
        "special_tokens_mask": 1,
        "labels": IGNORED,
    }


def padding_strategy(padding: Any) -> str:
    """Turn any of transformers' spellings of `padding` into "longest", "max_length" or "do_not_pad"."""
    padding = {True: "longest", False: "do_not_pad"}.get(padding, getattr(padding, "value", padding))
    require_one_of("padding", padding, ("longest", "max_length", "do_not_pad"))
    return padding


def pad_stream(
    tokenizer: Any,
    columns: Mapping[str, list[Any]],
    prefix: str,
    *,
    padding: Any,
    return_tensors: Any,
    max_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    padding_side: str | None = None,
    return_attention_mask: bool | None = None,
) -> dict[str, Any]:
    """Pad one tokenizer's columns. `prefix` goes in front of each key, in the result and in messages."""
    if "input_ids" not in columns:
        raise Error(f"The features have no {prefix}input_ids. Tokenize them first.")
    side, padding = padding_side or tokenizer.padding_side, padding_strategy(padding)
    require_one_of("padding_side", side, ("left", "right"))
    left, fills = side == "left", fill_values(tokenizer)
    ids = ragged(f"{prefix}input_ids", columns["input_ids"])
    lengths = ids.lengths
    width = _padded_width(tokenizer, lengths, prefix, padding, max_length, pad_to_multiple_of)

    padded: dict[str, Any] = {}
    for key, rows in columns.items():
        if key == "input_ids":
            padded[key] = pad_to_width(ids, width, fills[key], left=left)
        elif key in fills and (key != "labels" or _are_per_token(rows, lengths)):
            padded[key] = _pad_like_ids(prefix + key, rows, lengths, width, fills[key], left)
    if return_attention_mask is None:
        return_attention_mask = "attention_mask" in tokenizer.model_input_names
    if return_attention_mask and "attention_mask" not in padded:
        padded["attention_mask"] = length_mask(lengths, width, left=left)

    if padding == "do_not_pad" and lengths.min() < width:
        if return_tensors is not None:
            raise Error(f"The rows of {prefix}input_ids differ in length, so they make no tensor. Pass padding=True.")
        real = length_mask(lengths, width, left=left, dtype=np.bool_)
        padded = {
            key: [row[keep].tolist() for row, keep in zip(rows, real, strict=True)] for key, rows in padded.items()
        }
    return {prefix + key: convert(prefix + key, rows, return_tensors) for key, rows in {**columns, **padded}.items()}


def convert(name: str, values: Array | list[Any], return_tensors: Any) -> Any:
    """Return a tensor for "pt", an array for "np" and a list for None."""
    require_one_of("return_tensors", return_tensors, ("pt", "np", None))
    if return_tensors is None:
        return values.tolist() if isinstance(values, np.ndarray) else values
    try:
        if return_tensors == "np":
            return np.asarray(values)
        import torch

        if isinstance(values, np.ndarray):
            return torch.from_numpy(values)
        return torch.stack(values) if torch.is_tensor(values[0]) else torch.tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise Error(
            f"{name} makes no tensor: it is {show(values)}. Give it one shape in every row, or leave it out."
        ) from None


def _padded_width(
    tokenizer: Any, lengths: Array, prefix: str, padding: str, max_length: int | None, multiple: int | None
) -> int:
    require_count("max_length", max_length, optional=True)
    require_count("pad_to_multiple_of", multiple, optional=True)
    longest = int(lengths.max())
    if padding == "do_not_pad":
        return longest
    width = longest if padding == "longest" else max_length or tokenizer.model_max_length
    if width > _NO_LIMIT:
        raise Error(f"The tokenizer of {prefix}input_ids has no limit to pad to. Pass max_length.")
    width = -(-width // multiple) * multiple if multiple else width
    require_within(f"{prefix}input_ids", longest, width)
    return width


def require_within(name: str, longest: int, max_length: int) -> None:
    if longest > max_length:
        raise Error(
            f"A row of {name} has {longest} tokens, but max_length is {max_length}. "
            "Raise max_length, or truncate when you tokenize: cutting here would lose the end token."
        )


def _are_per_token(labels: list[Any], lengths: Array) -> bool:
    """Return False for labels that need no padding: one class for each row, or lists that all have one length."""
    if isinstance(labels[0], int | float) or getattr(labels[0], "ndim", 1) == 0:
        return False
    sizes = list(map(len, labels))
    return sizes == lengths.tolist() or len(set(sizes)) > 1


def _pad_like_ids(name: str, rows: list[Any], lengths: Array, width: int, fill: int, left: bool) -> Array:
    require_equal(name, list(map(len, rows)), "input_ids", lengths)
    if set(map(type, rows)) == {list}:
        # A mask is usually all ones and type ids often all zeros, and counting is faster than converting.
        if fill == 0 and all(row.count(1) == len(row) for row in rows):
            return length_mask(lengths, width, left=left)
        if fill == 0 and all(row.count(0) == len(row) for row in rows):
            return np.zeros((len(rows), width), np.int64)
        with suppress(TypeError, ValueError):  # numbers under 256 convert fastest to bytes
            values = np.frombuffer(b"".join(map(bytearray, rows)), np.uint8)
            return pad_to_width(Ragged.from_lengths(values, lengths), width, fill, left=left)
    return pad_to_width(ragged(name, rows), width, fill, left=left)
