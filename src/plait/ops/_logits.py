"""A model's logits at a few positions only, through its own head.

The model is called as usual, but its last backbone hands the head only the states at those positions, as one short row.
So whatever the head does to them, such as a soft cap, a scale or a bias, is done. Many positions are taken in chunks:
the head runs again for each chunk, while the backbones only repeat their outputs. All that happens inside one call of
the model, as DDP and FSDP require.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.anatomy import backbones_of, is_compiled, multimodal_backbones_of, parameters_of, unwrapped
from plait._model.forwards import WANTED_STATES, TokenPositions, intercepting, scoped
from plait._model.guard import check_call, check_virtual_tokens, checked_call, unchecked
from plait._model.ranks import is_sharded, max_over_ranks
from plait.ops._recomputing import recomputed

_MOST_LOGITS = 2**26  # in one chunk: 256 MB in float32

Reduce = Callable[[Tensor, slice], Tensor]
"""Takes the logits [positions, vocabulary] of a chunk and its slice of the positions, and returns what is kept."""


def reduce_logits(
    model: Callable[..., Any], inputs: Mapping[str, Any], positions: TokenPositions, reduce: Reduce
) -> Any:
    """Return a dict of `reduce`'s results end to end, as "logits", and of any "encoder_last_hidden_state"."""
    check_virtual_tokens(model, inputs)
    head = unwrapped(model)
    backbones = [] if head is None else list((backbones_of(head) | multimodal_backbones_of(head)).values())
    if head is not None and "use_cache" in parameters_of(head):
        inputs = {"use_cache": False, **inputs}
    if not backbones or head in backbones or is_compiled(head):
        return _from_all_logits(checked_call(model, inputs), positions, reduce)
    chunked = _ChunkedHead(head, backbones, positions, reduce)
    with intercepting([head], chunked):
        output = model(**inputs)
    if chunked.was_called:
        return output
    # A wrapper has held on to the `forward` that the head had, as PEFT's adaption prompts do.
    check_call(head, head, inputs)
    return _from_all_logits(output, positions, reduce)


def _from_all_logits(output: Any, positions: TokenPositions, reduce: Reduce) -> dict[str, Any]:
    return _result(reduce(positions.select(_logits_in(output)), slice(None)), output)


def _result(reduced: Tensor, output: Any) -> dict[str, Any]:
    return {"logits": reduced, "encoder_last_hidden_state": getattr(output, "encoder_last_hidden_state", None)}


class _ChunkedHead:
    """Intercepts one call of a head, and runs the head once for each chunk of the positions."""

    def __init__(self, head: Any, backbones: list[Any], positions: TokenPositions, reduce: Reduce) -> None:
        self._backbones = backbones
        self._last = backbones[-1]  # whose states the head reads
        self._positions = positions
        self._reduce = reduce
        size = max(_MOST_LOGITS // head.config.get_text_config().vocab_size, 1)
        count = max(-(-len(positions.row) // size), 1)
        if is_sharded(head):  # each call of the head may gather its weights from all ranks
            count = max_over_ranks(count)
        self._chunks = [slice(number * size, (number + 1) * size) for number in range(count)]
        self._outputs: dict[Any, Any] = {}  # of each backbone that has run
        self._states = torch.empty(0)  # the last backbone's, at the positions
        self.was_called = False

    def __call__(self, head: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.was_called = True
        if not check_call(head, forward, kwargs) and len(self._backbones) == 1:
            check_call(self._last, self._last, kwargs)
        call = partial(forward, *args, **kwargs | {"return_dict": True})
        first, *others = self._chunks
        output = self._try_head(call, first)
        if output is None:
            return _from_all_logits(call(), self._positions, self._reduce)

        def run_chunk(chunk: slice, **_: Tensor) -> Tensor:
            return self._reduced(self._run_head(call, chunk), chunk)

        results = [self._reduced(output, first)]
        # The checkpoint is given the states so that it finds their device.
        results += [recomputed(run_chunk)(chunk=chunk, states=self._states) for chunk in others]
        return _result(torch.cat(results), output)

    def _try_head(self, call: Callable[[], Any], chunk: slice) -> Any:
        """Return the head's output, or None if it reads more than the last states or needs the stream's shape."""
        try:
            output = self._run_head(call, chunk)
        except (RuntimeError, ValueError, IndexError) as error:
            if self._last not in self._outputs or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            return None
        expected = (1, max(len(self._positions.row[chunk]), 1))
        return output if self._last in self._outputs and _logits_in(output).shape[:2] == expected else None

    def _run_head(self, call: Callable[[], Any], chunk: slice) -> Any:
        with unchecked(), intercepting(self._backbones, partial(self._backbone_output, chunk)):
            return call()

    def _backbone_output(self, chunk: slice, backbone: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a backbone only on its first call. In the last backbone's output, leave only the chunk's states."""
        if backbone not in self._outputs:
            call = partial(forward, *args, **kwargs)
            self._outputs[backbone] = self._run_last(call) if backbone is self._last else call()
        output = self._outputs[backbone]
        if backbone is not self._last:
            return output
        states = self._states[None, chunk]
        if not states.shape[1]:  # a chunk that only keeps this rank in step
            states = self._states[None, :1]
        if isinstance(output, tuple):
            return states, *output[1:]
        output = copy.copy(output)
        output[next(iter(output.keys()))] = states
        return output

    def _run_last(self, call: Callable[[], Any]) -> Any:
        positions = self._positions
        if not len(positions.row):  # heads fail on no positions, and every weight must stay in the graph
            positions = TokenPositions(positions.row.new_zeros(1), positions.col.new_zeros(1), positions.width)
        with scoped(WANTED_STATES, {self._last: positions}):
            output = call()
        is_selected = output[0].ndim == 2  # by a compacted backbone
        self._states = output[0] if is_selected else positions.select(output[0])
        return output

    def _reduced(self, output: Any, chunk: slice) -> Tensor:
        logits = _logits_in(output).squeeze(0)
        if not len(self._positions.row[chunk]):  # slicing every chunk would cost a copy in the backward pass
            logits = logits[:0]
        return self._reduce(logits, chunk)


def _logits_in(output: Any) -> Tensor:
    logits = output
    if isinstance(output, Mapping):
        logits = output.get("logits")
    elif isinstance(output, tuple):
        logits = output[0]
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise Error("The model gives no logits for each token. Load it with its head, as AutoModelForCausalLM does.")
    return logits
