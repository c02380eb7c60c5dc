"""A model's logits at a few places only, through its own head.

The model is called as usual, but its last stack hands the head only the chosen places' states, as one short row. So
whatever the head does to them, such as a soft cap, a scale or a bias, is done. For more places the head runs again,
while the stacks only repeat their outputs. All that happens inside one call of the model, as DDP and FSDP require.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.anatomy import fusions_of, is_compiled, is_sharded, parameters_of, stacks_of, unwrapped
from plait._model.forwards import replaced_forward
from plait._model.guard import check_call, check_virtual_tokens, checked_calls, unchecked
from plait._model.places import Places, wanting
from plait._model.ranks import most_of_any_rank
from plait.ops._recomputing import recomputed

_MOST_LOGITS = 2**26  # at a time: 256 MB in float32

Reduce = Callable[[Tensor, slice], Tensor]
"""From the logits [n, vocabulary] of a slice of the places to the little that is wanted of them."""


def reduce_logits(model: Callable[..., Any], inputs: Mapping[str, Any], places: Places, reduce: Reduce) -> Any:
    """`reduce`'s results, end to end, as `logits`, and the `encoder_last_hidden_state` if there is one."""
    check_virtual_tokens(model, inputs)
    head = unwrapped(model)
    stacks = [] if head is None else list((stacks_of(head) | fusions_of(head)).values())
    if head is not None and "use_cache" in parameters_of(head):
        inputs = {"use_cache": False, **inputs}
    if stacks and head not in stacks and not is_compiled(head):
        stand_in = _Head(head, stacks, places, reduce)
        with replaced_forward(head, stand_in):
            output = model(**inputs)
        # A wrapper may hold on to the `forward` that the head had, as PEFT's adaption prompts do.
        if stand_in.was_called:
            return output
        check_call(head, head, inputs)
        return _from_all_logits(output, places, reduce)
    return _from_all_logits(checked_call(model, inputs), places, reduce)


def checked_call(model: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """`model(**inputs)`, refused if a transformers model in it would misread a pack or the padding."""
    if not isinstance(model, torch.nn.Module):
        return model(**inputs)
    if not is_compiled(model):
        with checked_calls(model):
            return model(**inputs)
    if (head := unwrapped(getattr(model, "_orig_mod", model))) is not None:  # a stand-in would have it compiled anew
        check_call(head, head.forward, inputs)
    return model(**inputs)


def _from_all_logits(output: Any, places: Places, reduce: Reduce) -> dict[str, Any]:
    return _result(reduce(places.of(_logits_in(output)), slice(None)), output)


def _result(reduced: Tensor, output: Any) -> dict[str, Any]:
    return {"logits": reduced, "encoder_last_hidden_state": getattr(output, "encoder_last_hidden_state", None)}


class _Head:
    """Stands in for the head's `forward` during one call."""

    def __init__(self, head: Any, stacks: list[Any], places: Places, reduce: Reduce) -> None:
        self._head, self._stacks, self._places, self._reduce = head, stacks, places, reduce
        self._step = max(_MOST_LOGITS // head.config.get_text_config().vocab_size, 1)
        self._turns = max(-(-len(places.row) // self._step), 1)
        if is_sharded(head):  # each call of the head may gather its weights from all ranks
            self._turns = most_of_any_rank(self._turns)
        self._outputs: dict[Any, Any] = {}
        self._last = stacks[-1]
        self._states = torch.empty(0)
        self.was_called = False

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.was_called = True
        if not check_call(self._head, forward, kwargs) and len(self._stacks) == 1:
            check_call(self._last, self._last, kwargs)
        call = partial(forward, *args, **kwargs | {"return_dict": True})
        first = slice(0, self._step)
        output = self._try(call, first)
        if output is None:
            return _from_all_logits(call(), self._places, self._reduce)
        results = [self._reduced(output, first)]

        def again(chosen: slice, **_: Tensor) -> Tensor:
            return self._reduced(self._run(call, chosen), chosen)

        for start in range(self._step, self._turns * self._step, self._step):
            results.append(recomputed(again)(chosen=slice(start, start + self._step), states=self._states))
        return _result(torch.cat(results), output)

    def _try(self, call: Callable[[], Any], chosen: slice) -> Any:
        """None for a head that reads more than its stack's first output, or needs that at the stream's shape."""
        try:
            output = self._run(call, chosen)
        except (RuntimeError, ValueError, IndexError) as error:
            if self._last not in self._outputs or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            return None
        expected = (1, max(len(self._places.row[chosen]), 1))
        return output if self._last in self._outputs and _logits_in(output).shape[:2] == expected else None

    def _run(self, call: Callable[[], Any], chosen: slice) -> Any:
        with unchecked(), ExitStack() as stand_ins:
            for stack in self._stacks:
                stand_ins.enter_context(replaced_forward(stack, partial(self._stack_output, stack, chosen)))
            return call()

    def _stack_output(self, stack: Any, chosen: slice, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if stack not in self._outputs:
            self._outputs[stack] = self._first_output(stack, partial(forward, *args, **kwargs))
        if stack is not self._last:
            return self._outputs[stack]
        states, output = self._states[None, chosen], self._outputs[stack]
        if not states.shape[1]:
            states = self._states[None, :1]
        if isinstance(output, tuple):
            return states, *output[1:]
        output = copy.copy(output)
        output[next(iter(output.keys()))] = states
        return output

    def _first_output(self, stack: Any, call: Callable[[], Any]) -> Any:
        if stack is not self._last:
            return call()
        places = self._places
        if not len(places.row):  # heads fail on no places, and every weight must stay in the graph
            places = Places(places.row.new_zeros(1), places.col.new_zeros(1), places.width)
        with wanting(stack, places):
            output = call()
        self._states = output[0] if output[0].ndim == 2 else places.of(output[0])
        return output

    def _reduced(self, output: Any, chosen: slice) -> Tensor:
        logits, count = _logits_in(output).squeeze(0), len(self._places.row[chosen])
        return self._reduce(logits if count else logits[:0], chosen)  # a slice would cost a copy in the backward pass


def _logits_in(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else output[0] if isinstance(output, tuple) else output
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise Error("The model gives no logits for each token. Load it with its head, as AutoModelForCausalLM does.")
    return logits
