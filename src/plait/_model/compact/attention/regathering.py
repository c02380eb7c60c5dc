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

from plait._model.compact.selecting import Selector, selected

Role = Literal["query", "key", "value"]
_Remake = Callable[[Tensor], Tensor]


class _Saved:
    """What autograd holds instead of a tensor. From the end of the layer until the backward pass it is empty.

    Attributes:
        origin: The name of the flat tensor that it is remade from, or its number among the tensors that are kept.
        remake: Makes the saved tensor from its origin.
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
        self._remakeable: dict[int, tuple[Tensor, str, _Remake]] = {}  # in the current call, by their storage

    def take(self, role: Role, index: Tensor | None, repeats: int = 1) -> Tensor:
        """Return the tokens at `index`, or with None all tokens, with each head repeated so many times."""
        if index is None:
            return self._selectors[role].values
        taken = _repeated(self._selectors[role].take(index), repeats)
        return self._mark_remakeable(taken, role, lambda values: _repeated(selected(values, index), repeats))

    def mask(self, make: Callable[[], Tensor]) -> Tensor:
        """Return `make()`, which the backward pass will call again."""
        return self._mark_remakeable(make(), "query", lambda _: make())

    def call(self, kernel: Callable[[], Tensor], queries: Tensor | None) -> None:
        """Run a kernel, whose result has the shape [*queries.shape, heads, size]."""
        first = len(self._saved)
        with self._saving():
            result = kernel()
        if queries is not None and result.nbytes == result.untyped_storage().nbytes():
            # A padded query's result is not in the flat row. Any other result will do, as its gradient is zero.
            self._mark_remakeable(result, "result", partial(_laid_out, queries, result.stride()))
        for saved in self._saved[first:]:
            self._drop_if_remakeable(saved)
        self._remakeable.clear()
        self._results.append(result.flatten(0, -3))

    def result(self, result_index: Tensor | None) -> Tensor:
        """Return the result [tokens, heads, size], where token `k`'s is the calls' `result_index[k]`-th."""
        result = self._results[0] if len(self._results) == 1 else torch.cat(self._results)
        if result_index is not None:
            result = selected(result, result_index)
        if not self._saved:
            return result
        kept: dict[Any, Tensor] = {"query": self.query, "key": self.key, "value": self.value, "result": result}
        for number, saved in enumerate(self._saved):
            if saved.tensor is not None:
                kept[number] = saved.tensor
                saved.origin = number
                saved.tensor = None
        return _Keep.apply(result, self._saved, kept)  # type: ignore[no-untyped-call]

    @contextmanager
    def _saving(self) -> Iterator[None]:
        all_saved = self._saved

        def pack(tensor: Tensor) -> _Saved:
            all_saved.append(_Saved(tensor))
            return all_saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            yield

    def _mark_remakeable(self, tensor: Tensor, origin: str, remake: _Remake) -> Tensor:
        self._remakeable[tensor.untyped_storage().data_ptr()] = tensor, origin, remake
        return tensor

    def _drop_if_remakeable(self, saved: _Saved) -> None:
        view = saved.tensor
        if view is not None and (found := self._remakeable.get(view.untyped_storage().data_ptr())):
            made, saved.origin, remake = found
            layout = view.shape, view.stride(), view.storage_offset() - made.storage_offset()
            saved.tensor = None
            saved.remake = lambda values: remake(values).as_strided(*layout)


class _Keep(torch.autograd.Function):
    """Saves the tensors in the usual way, so that checkpointing and offloading see them, and hands them back.

    Its backward pass comes just before those of the kernel's calls.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, all_saved: list[_Saved], kept: dict[Any, Tensor]) -> Tensor:
        needed = list(dict.fromkeys(saved.origin for saved in all_saved))
        ctx.save_for_backward(*(kept[origin].detach() for origin in needed))
        ctx.origins = needed
        ctx.waiting = list(map(ref, all_saved))  # weakly, so that each is freed once it is used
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
    """Remake a call's result from the flat row's, with the strides that the kernel gave it."""
    values = selected(results, queries)
    return values if values.stride() == strides else values.new_empty_strided(values.shape, strides).copy_(values)
