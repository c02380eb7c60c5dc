"""The batch, and the bookkeeping that travels beside it."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from plait._core.errors import Error, MissingAttribute
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.ids import decode_ids
from plait._encoding.layouts.packed import BFLOAT16
from plait._encoding.spec.rebuilding import cast_numbers, has_same_rows

MODEL_INPUTS = frozenset(
    """input_ids attention_mask token_type_ids position_ids labels shift_labels decoder_input_ids decoder_attention_mask
    seq_idx cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k use_cache""".split()  # noqa: SIM905
)

_LAST_READ = threading.local()  # its `batch` is the one whose items this thread read last


class Details(NamedTuple):
    """What is looked up only if it is asked for. `ids` lacks a group whose store has none."""

    members: dict[str, Array]
    ids: dict[str, Ragged]
    raw: dict[str, list[Any]]
    prompts: Mapping[str, list[int]] = {}


class Info:
    """What a batch is made of. It follows `to`, and a rebuilding that keeps the batch's tensors.

    Attributes:
        records: The number of each row's record in the dataset, from 0; -1 in a filler.
        filler: Whether the batch only evens out the ranks. Its labels are all -100 and its masks False.
        datasets: In a mix, the name of each row's dataset, within which `records` counts. Otherwise None.
    """

    datasets: list[str] | None = None
    _windows: Array | None = None

    def __init__(self, records: Array, filler: bool, details: Callable[[], Details], windows: Array | None = None):
        self.records, self.filler, self._find_details, self._windows = records, filler, details, windows

    @property
    def windows(self) -> Array:
        """Each row's number within its record, from 0. A record has several rows if it has windows or split turns."""
        return np.zeros_like(self.records) if self._windows is None else self._windows.copy()

    @property
    def members(self) -> dict[str, Array]:
        """For each group, each member's place in the list that its `Take` reads."""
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
        names = ("records", "filler", "datasets", "_details", "_windows")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        datasets = f", datasets={self.datasets}" if self.datasets else ""
        return f"Info(records={self.records.tolist()}, filler={self.filler}{datasets})"


class Batch(dict[str, Any]):
    """What a model or a loss takes. Everything below it is a plain dict."""

    _info: Info | None = None
    _main: Collection[str] = MODEL_INPUTS

    def __init__(self, /, *args: Any, **entries: Any) -> None:
        """Lightning and DDP rebuild a batch as `type(batch)(its items)`, so the batch last read may be this one's."""
        super().__init__(*args, **entries)
        original = _LAST_READ.batch() if args and hasattr(_LAST_READ, "batch") else None
        if original is not None and has_same_rows(self, original):
            self.__dict__.update(original.__dict__)
            if type(args[0]) is OrderedDict:  # Lightning's, which casts every float to the model's precision
                for place, key, value in cast_numbers(self, original):
                    place[key] = value

    def items(self) -> Any:
        if not _is_compiling():
            _LAST_READ.batch = weakref.ref(self)
        return super().items()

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
        """The same batch with its tensors on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        return self._map(lambda tensor: tensor.pin_memory())

    def copy(self) -> Batch:
        return _rebuilt(self, self.__dict__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (dict(self), self.__dict__)

    def _map(self, change: Callable[[Any], Any]) -> Batch:
        return _rebuilt(_mapped(self, _torch().Tensor, change), self.__dict__)


def new_batch(entries: Mapping[str, Any]) -> Batch:
    """Without asking whether it is a rebuilt one."""
    batch = Batch.__new__(Batch)
    batch.update(entries)
    return batch


def prompts_of(batch: Batch) -> Mapping[str, list[int]]:
    return {} if batch._info is None else batch._info._details.prompts


def _is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def as_tensors(batch: Batch) -> Batch:
    """Turn the batch's arrays into torch tensors over the same memory, in place."""
    convert, waiting = _torch().from_numpy, [cast(dict[str, Any], batch)]
    for items in waiting:
        for key, value in dict.items(items):
            if type(value) is np.ndarray:
                try:
                    items[key] = convert(value)
                except TypeError:  # a mask in a type that NumPy lacks
                    items[key] = convert(value[BFLOAT16]).view(_torch().bfloat16)
            elif type(value) is dict:
                waiting.append(value)
    return batch


def _mapped(items: Mapping[str, Any], kind: type, change: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        key: change(value)
        if isinstance(value, kind)
        else _mapped(value, kind, change)
        if type(value) is dict
        else value
        for key, value in items.items()
    }


class _Attributes:
    """A batch's attributes in a pytree's context. They are no part of its structure, so all compare equal."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes)

    def __hash__(self) -> int:
        return 0


@cache
def _torch() -> Any:
    """torch, once it knows `Batch` as a pytree."""
    try:
        import torch
        from torch.utils import _pytree as pytree
    except ImportError as error:
        raise Error("torch is not installed. Install it, or pass return_tensors='np'.") from error

    def flatten(batch: Batch) -> tuple[list[Any], Any]:
        return list(batch.values()), (tuple(batch), _Attributes(batch.__dict__))

    def flatten_with_keys(batch: Batch) -> tuple[list[Any], Any]:
        return [(pytree.MappingKey(key), value) for key, value in batch.items()], flatten(batch)[1]

    def unflatten(values: Any, context: Any) -> Batch:
        return _rebuilt(dict(zip(context[0], values, strict=True)), context[1].values)

    pytree.register_pytree_node(Batch, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
    return torch


def _rebuilt(items: Mapping[str, Any], attributes: dict[str, Any]) -> Batch:
    if sys.modules.get("torch"):  # if a worker made the batch, this process has not yet registered the type
        _torch()
    batch = new_batch(items)
    batch.__dict__.update(attributes)
    return batch
