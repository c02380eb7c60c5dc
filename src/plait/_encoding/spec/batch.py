"""The batch, and the bookkeeping that travels beside it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Error, MissingAttribute, Origin
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.groups.ids import decode_ids
from plait._encoding.layouts.packed import BFLOAT16
from plait._encoding.spec.rebuilding import find_original, remember, restore_precision

MODEL_INPUTS = frozenset(
    """input_ids attention_mask token_type_ids position_ids labels shift_labels decoder_input_ids decoder_attention_mask
    seq_idx cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k use_cache""".split()  # noqa: SIM905
)


class Details(NamedTuple):
    """What is looked up only if it is asked for. `ids` lacks a group whose store has no ids."""

    members: dict[str, Array]
    ids: dict[str, Ragged]
    raw: dict[str, list[Any]]
    prompts: Mapping[str, list[int]] = {}


class Info:
    """What a batch is made of. It follows `to`, and a rebuilding that keeps the batch's tensors.

    Attributes:
        records: The number of each row's record in the dataset, from 0; -1 in a filler.
        filler: Whether the batch only evens out the ranks. Its labels are all -100 and its masks False.
        epoch: The loader's epoch, from 0, or the one given to `collate` or `micro_batches`.
        datasets: In a mix, the name of each row's dataset, within which `records` counts. Otherwise None.
        targets: From `micro_batches`, the number of labels in the update's batches on all ranks. Otherwise None.
    """

    epoch: int = 0
    datasets: list[str] | None = None
    targets: int | None = None
    _origins: Callable[[], list[Origin]] | None = None
    _windows: Array | None = None

    def __init__(self, records: Array, filler: bool, details: Callable[[], Details], windows: Array | None = None):
        self.records, self.filler, self._find_details, self._windows = records, filler, details, windows

    @property
    def windows(self) -> Array:
        """Each row's number within its record, from 0. A record has several rows if it has windows or split turns."""
        return np.zeros_like(self.records) if self._windows is None else self._windows.copy()

    @property
    def origins(self) -> list[Origin]:
        """For data that streams, each row's `file` and the `number` of its line or row there. A filler has none."""
        if self._origins is None:
            raise MissingAttribute("Only a batch of streaming data has origins. Look up info.records in data.origins.")
        return self._origins()

    @property
    def members(self) -> dict[str, Array]:
        """For each group, each member's index in the list that its `Take` reads."""
        return self._details.members

    @property
    def ids(self) -> dict[str, list[str | None]]:
        """For each group, each member's id as text, or None for one that has none."""
        if self._details.ids.keys() != self._details.members.keys():
            raise MissingAttribute("This store was made before members' ids were kept. Prepare its source again.")
        return {group: decode_ids(texts) for group, texts in self._details.ids.items()}

    @property
    def raw(self) -> dict[str, list[Any]]:
        """The columns named in `Spec(keep=...)`, as the source has them."""
        return self._details.raw

    @cached_property
    def _details(self) -> Details:
        return self._find_details()

    def __getstate__(self) -> dict[str, Any]:
        names = ("records", "filler", "epoch", "datasets", "targets", "_details", "_windows", "_origins")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        datasets = f", datasets={self.datasets}" if self.datasets else ""
        return f"Info(records={self.records.tolist()}, filler={self.filler}{datasets})"


class Batch(dict[str, Any]):
    """What a model or a loss takes. Everything below it is a plain dict."""

    _info: Info | None = None
    _main: Collection[str] = MODEL_INPUTS

    def __init__(self, /, *args: Any, **entries: Any) -> None:
        """Take over the bookkeeping of the batch whose tensors these are, if there is one."""
        super().__init__(*args, **entries)
        if (original := find_original(self)) is not None:
            vars(self).update(vars(original))
            restore_precision(self, original)
            remember(self)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        remember(self)

    @property
    def info(self) -> Info:
        if self._info is None:
            raise AttributeError("This batch was rebuilt from other tensors, and has lost its info. Move it with to().")
        return self._info

    @property
    def main(self) -> dict[str, Any]:
        """The model's own inputs, without the other fields: `model(**batch.main)`."""
        return {key: value for key, value in self.items() if key in self._main}

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """Return the same batch with its tensors on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        return self._map(lambda tensor: tensor.pin_memory())

    def copy(self) -> Batch:
        return new_batch(self, self._info, self._main)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (dict(self), self._info, self._main)

    def _map(self, change: Callable[[Any], Any]) -> Batch:
        return new_batch(_mapped(dict(self), change), self._info, self._main)


def new_batch(entries: Mapping[str, Any], info: Info | None = None, main: Collection[str] = MODEL_INPUTS) -> Batch:
    """Make a batch with this bookkeeping, without asking whether it is a rebuilt one."""
    batch = Batch.__new__(Batch)
    batch.update(entries)
    vars(batch).update(_info=info, _main=main)
    remember(batch)
    return batch


def as_tensors(batch: Batch) -> Batch:
    """Return the same batch with torch tensors in place of its arrays."""
    return new_batch(to_tensors(dict(batch)), batch._info, batch._main)  # noqa: SLF001


def to_tensors(entries: dict[str, Any]) -> dict[str, Any]:
    """Turn the arrays in nested dicts into torch tensors over the same memory, in place."""
    convert, waiting = _torch().from_numpy, [entries]
    for inner in waiting:
        for key, value in inner.items():
            if type(value) is np.ndarray:
                try:
                    inner[key] = convert(value)
                except TypeError:  # a mask in a type that NumPy lacks
                    inner[key] = convert(value[BFLOAT16]).view(_torch().bfloat16)
            elif type(value) is dict:
                waiting.append(value)
    return entries


def _unpickled(entries: Mapping[str, Any], info: Info | None, main: Collection[str]) -> Batch:
    if sys.modules.get("torch"):  # if a worker made the batch, this process has not yet registered the type
        _torch()
    return new_batch(entries, info, main)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each tensor in nested dicts."""
    if type(value) is dict:
        return {key: _mapped(inner, change) for key, inner in value.items()}
    return change(value) if isinstance(value, _torch().Tensor) else value


@dataclass(frozen=True)
class _Bookkeeping:
    """What a batch has beside its entries, in a pytree's context. It is no part of the structure, so all are equal."""

    info: Info | None = field(compare=False)
    main: Collection[str] = field(compare=False)


@cache
def _torch() -> Any:
    """Import torch, and register `Batch` as a pytree."""
    try:
        import torch
        from torch.utils import _pytree as pytree
    except ImportError as error:
        raise Error("torch is not installed. Install it, or pass return_tensors='np'.") from error

    def flatten(batch: Batch) -> tuple[list[Any], Any]:
        return list(batch.values()), (tuple(batch), _Bookkeeping(batch._info, batch._main))  # noqa: SLF001

    def flatten_with_keys(batch: Batch) -> tuple[list[Any], Any]:
        return [(pytree.MappingKey(key), value) for key, value in batch.items()], flatten(batch)[1]

    def unflatten(values: Any, context: Any) -> Batch:
        return new_batch(dict(zip(context[0], values, strict=True)), context[1].info, context[1].main)

    pytree.register_pytree_node(Batch, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
    return torch
