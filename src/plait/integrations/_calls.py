"""Checking the calls of a Trainer's model, whoever makes them, on the first batch of each form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from plait._encoding.spec.batch import Batch
from plait._model.anatomy import is_compiled
from plait._model.guard import check_virtual_tokens, checked_calls


class CallChecker:
    def __init__(self) -> None:
        self._passed: set[Any] = set()

    @contextmanager
    def checking(self, model: torch.nn.Module, batch: Batch, purpose: str) -> Iterator[None]:
        streams, dataset = dict(streams_in(batch)), (batch.info.datasets or [""])[0]
        forms = {(purpose, dataset, path, form) for path, each in streams.items() if (form := _form_of(each))}
        if forms <= self._passed:
            yield
            return
        for stream in streams.values():
            check_virtual_tokens(model, stream)
        packs = [each["input_ids"] for each in streams.values() if "cu_seq_lens_q" in each]
        uncompiled = torch.compiler.set_stance("force_eager") if is_compiled(model) else nullcontext()
        with uncompiled, checked_calls(model, packs):
            yield
        self._passed |= forms


def streams_in(entries: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """With their dotted paths. That of the main stream is ""."""
    if "input_ids" in entries:
        yield path, entries
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from streams_in(value, f"{path}.{key}".removeprefix("."))


def _form_of(stream: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """None for rows without padding, which no model can misread."""
    mask = stream.get("attention_mask")
    if "cu_seq_lens_q" in stream:  # whether a mask lacks the model's sliding window shows only on long sequences
        return "packed", mask is not None and stream["max_length_q"], int(stream["position_ids"][0, :1].sum())
    if mask is None or mask.ndim != 2 or mask.all():
        return None
    return "padded", bool(mask[:, 0].all()), int(stream["input_ids"][mask == 0][0])
