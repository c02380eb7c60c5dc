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
from plait._model.forwards import WANTED_STATES, TokenPositions, WantedStates, intercepting, scoped
from plait._model.guard import check_call, check_virtual_tokens, checked_call, unchecked
from plait._model.ranks import is_sharded, max_over_ranks
from plait.ops._recomputing import recomputed

_MOST_LOGITS = 2**26  # in one chunk: 256 MB in float32
_MOST_POSITIONS = 2**12  # in one chunk: with a small vocabulary, the head's states are larger than its logits
_UNNEEDED_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")  # of the stream's shape

Reduce = Callable[[Tensor, slice], tuple[Tensor, ...]]
"""Takes the logits [positions, vocabulary] of a chunk and its slice of the positions, and returns what is kept.

The backward pass calls it again for all but the first chunk, to its end, so that it can check its results.
"""


def reduce_logits(
    model: Callable[..., Any], inputs: Mapping[str, Any], positions: TokenPositions, reduce: Reduce
) -> Any:
    """Return a dict of `reduce`'s results end to end, as "logits", and of any "encoder_last_hidden_state"."""
    check_virtual_tokens(model, inputs)
    head = unwrapped(model)
    backbones = [] if head is None else list((backbones_of(head) | multimodal_backbones_of(head)).values())
    if head is not None:
        inputs = _only_for_logits(head, inputs)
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


def _only_for_logits(head: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Switch off the head's other outputs, and leave out the tensors that it cannot take, such as advantages."""
    parameters = parameters_of(head)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    configs = head.config, head.config.get_text_config()
    off = {name: False for name in _UNNEEDED_OUTPUTS if any(getattr(config, name, False) for config in configs)}
    if "use_cache" in parameters:
        off["use_cache"] = False
    by_token = {name for name, each in inputs.items() if isinstance(each, Tensor) and each.ndim > 1}
    left_out = set() if takes_any else by_token - parameters.keys()
    return off | {name: each for name, each in inputs.items() if name not in left_out}


def _chunk_size(vocabulary: int) -> int:
    return min(max(_MOST_LOGITS // vocabulary, 1), _MOST_POSITIONS)


def _from_all_logits(output: Any, positions: TokenPositions, reduce: Reduce) -> dict[str, Any]:
    logits = positions.select(_logits_in(output))
    size = _chunk_size(logits.shape[1])

    def run_chunk(number: int, logits: Tensor) -> tuple[Tensor, ...]:
        return reduce(logits.clone(), slice(number * size, (number + 1) * size))  # `reduce` may change its logits

    first, *others = logits.split(size)
    results = [run_chunk(0, first)]
    results += [
        recomputed(run_chunk, to_its_end=True)(number=number, logits=each) for number, each in enumerate(others, 1)
    ]
    return _result(results, output)


def _result(by_chunk: list[tuple[Tensor, ...]], output: Any) -> dict[str, Any]:
    joined = tuple(torch.cat(pieces) for pieces in zip(*by_chunk, strict=True))
    return {"logits": joined, "encoder_last_hidden_state": getattr(output, "encoder_last_hidden_state", None)}


class _ChunkedHead:
    """Intercepts one call of a head, and runs the head once for each chunk of the positions."""

    def __init__(self, head: Any, backbones: list[Any], positions: TokenPositions, reduce: Reduce) -> None:
        self._backbones = backbones
        self._last = backbones[-1]  # whose states the head reads
        self._positions = positions
        self._reduce = reduce
        size = _chunk_size(head.config.get_text_config().vocab_size)
        count = max(-(-len(positions.row) // size), 1)
        if is_sharded(head):  # each call of the head may gather its weights from all ranks
            count = max_over_ranks(count)
        self._chunks = [slice(number * size, (number + 1) * size) for number in range(count)]
        self._outputs: dict[Any, Any] = {}  # of each backbone that has run
        self._states = torch.empty(0)  # the last backbone's, as [tokens, size]. Rows that share a token share its state
        self._tokens = torch.empty(0)  # for each position, its index in the states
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

        def run_chunk(chunk: slice, **_: Tensor) -> tuple[Tensor, ...]:
            return self._reduced(self._run_head(call, chunk), chunk)

        results = [self._reduced(output, first)]
        # The checkpoint keeps the random state of the devices that it is given tensors on.
        on_devices = {"states": self._states, "logits": _logits_in(output).new_empty(0)}
        results += [recomputed(run_chunk, to_its_end=True)(chunk=chunk, **on_devices) for chunk in others]
        return _result(results, output)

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
        tokens = self._tokens[chunk]
        if not len(tokens):  # a chunk that only keeps this rank in step
            tokens = self._tokens[:1]
        states = self._states.index_select(0, tokens)[None]
        if isinstance(output, tuple):
            return states, *output[1:]
        output = copy.copy(output)
        output[next(iter(output.keys()))] = states
        return output

    def _run_last(self, call: Callable[[], Any]) -> Any:
        positions = self._positions
        if not len(positions.row):  # heads fail on no positions, and every weight must stay in the graph
            positions = TokenPositions(positions.row.new_zeros(1), positions.col.new_zeros(1), positions.width)
        wanted = WantedStates(positions)
        with scoped(WANTED_STATES, {self._last: wanted}):
            output = call()
        if wanted.tokens is None:
            self._states = positions.select(output[0])
            self._tokens = torch.arange(len(self._states), device=self._states.device)
        else:
            self._states, self._tokens = output[0], wanted.tokens.to(output[0].device)
        return output

    def _reduced(self, output: Any, chunk: slice) -> tuple[Tensor, ...]:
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
