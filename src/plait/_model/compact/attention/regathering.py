"""One layer's attention, in several calls of a kernel that keep no copies for the backward pass.

A kernel saves its queries, keys, values, mask and result. Those are copies of the flat row's, or can be made again, so
they are dropped, and the backward pass makes each when it needs it. A layer then keeps what a pack's would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal
from weakref import ref

import torch
from torch import Tensor

from plait._model.compact.gathering import Selector, selected

Role = Literal["query", "key", "value"]
_Remake = Callable[[Tensor], Tensor]


class _Saved:
    """What autograd holds in the place of a tensor. Until the backward pass it is empty.

    Attributes:
        origin: The name of the flat tensor that it is made from, or its number among those that are kept as they are.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.origin: str | int | None = None
        self.remake: _Remake | None = None

    def unpack(self) -> Tensor:
        assert self.tensor is not None
        return self.tensor if self.remake is None else self.remake(self.tensor.detach())


class Regathering:
    """The flat row's queries, keys and values, each as [tokens, heads, size], and the results of the calls so far."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        self.query, self.key, self.value = query, key, value
        self._selectors = {"query": Selector(query), "key": Selector(key), "value": Selector(value)}
        self._results: list[Tensor] = []
        self._saved: list[_Saved] = []
        self._made: dict[int, tuple[Tensor, str, _Remake]] = {}  # in the current call, by their storage

    def take(self, role: Role, index: Tensor | None, repeats: int = 1) -> Tensor:
        """The tokens at `index`, or all of them, with each head so many times."""
        if index is None:
            return self._selectors[role].values
        taken = _repeated(self._selectors[role].take(index), repeats)
        return self._note(taken, role, lambda values: _repeated(selected(values, index), repeats))

    def mask(self, make: Callable[[], Tensor]) -> Tensor:
        return self._note(make(), "query", lambda _: make())

    def call(self, kernel: Callable[[], Tensor], queries: Tensor | None) -> None:
        """Run a kernel, whose result has the shape [*queries.shape, heads, size]."""
        first = len(self._saved)
        with self._saving():
            result = kernel()
        if queries is not None and result.nbytes == result.untyped_storage().nbytes():
            # A padded query's result is not in the flat row. Another's will do, since its gradient is zero.
            self._note(result, "result", partial(_laid_out, queries, result.stride()))
        for saved in self._saved[first:]:
            self._drop_if_made(saved)
        self._made.clear()
        self._results.append(result.flatten(0, -3))

    def result(self, slots: Tensor | None) -> Tensor:
        """As [tokens, heads, size]. `slots` says where each token's is among the calls' results, if not in order."""
        result = self._results[0] if len(self._results) == 1 else torch.cat(self._results)
        if slots is not None:
            result = selected(result, slots)
        if not self._saved:
            return result
        kept: dict[Any, Tensor] = {role: selector.values for role, selector in self._selectors.items()} | {
            "result": result
        }
        for number, saved in enumerate(self._saved):
            if saved.tensor is not None:
                kept[number], saved.origin, saved.tensor = saved.tensor, number, None
        return _Keep.apply(result, self._saved, kept)  # type: ignore[no-untyped-call]

    @contextmanager
    def _saving(self) -> Iterator[None]:
        all_saved = self._saved

        def pack(tensor: Tensor) -> _Saved:
            all_saved.append(_Saved(tensor))
            return all_saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            yield

    def _note(self, tensor: Tensor, origin: str, remake: _Remake) -> Tensor:
        self._made[tensor.untyped_storage().data_ptr()] = tensor, origin, remake
        return tensor

    def _drop_if_made(self, saved: _Saved) -> None:
        view = saved.tensor
        if view is not None and (found := self._made.get(view.untyped_storage().data_ptr())):
            made, saved.origin, remake = found
            layout = view.shape, view.stride(), view.storage_offset() - made.storage_offset()
            saved.tensor, saved.remake = None, lambda values: remake(values).as_strided(*layout)


class _Keep(torch.autograd.Function):
    """Saves the tensors in the usual way, so that checkpointing and offloading see them, and hands them back.

    Its backward pass comes just before those of the kernel's calls.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, all_saved: list[_Saved], kept: dict[Any, Tensor]) -> Tensor:
        needed = list(dict.fromkeys(saved.origin for saved in all_saved))
        ctx.save_for_backward(*(kept[origin].detach() for origin in needed))
        ctx.origins, ctx.waiting = needed, list(map(ref, all_saved))  # weakly, so that each goes once it is used
        all_saved.clear()
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        kept = dict(zip(ctx.origins, ctx.saved_tensors, strict=True))
        for weak in ctx.waiting:
            if (saved := weak()) is not None:
                saved.tensor = kept[saved.origin]
        return gradient, None, None


def _repeated(values: Tensor, repeats: int) -> Tensor:
    return values if repeats == 1 else values.repeat_interleave(repeats, dim=-2)


def _laid_out(queries: Tensor, strides: tuple[int, ...], results: Tensor) -> Tensor:
    values = selected(results, queries)
    return values if values.stride() == strides else values.new_empty_strided(values.shape, strides).copy_(values)
