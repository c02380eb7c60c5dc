"""Finding the routes that are exact for one stack, by trying each against its plain call on a few tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from plait._compact.attention import has_interfaces
from plait._compact.calls import Call, Unserved, read_call
from plait._compact.flat import Flat, run_flat
from plait._compact.parts import Parts, run_in_parts
from plait._compact.positions import COUNTINGS, default_positions, pad_id_of
from plait._core.errors import Error
from plait._models import trials
from plait._models.anatomy import input_device, parameters_of

# A digit is a token, a dot is padding, and p is the padding id as a real token. There are rows that share a prefix,
# a row that repeats another, a hole, and padding on the left.
_ROWS = ("123456789123", "12345987....", "12345987....", "123.........", "45p6..7812..", ".....9172635")
_RIGHT_PADDED, _LEFT_PADDED = ("123456789123", "1234598.....", "321........."), ("123456789123", ".......98765")
_UNPADDED = ("123456789123", "123459876543", "123459876543")  # a model may attend otherwise when it needs no mask
_POISONED_ROW = 4


@dataclass(frozen=True)
class Routes:
    """With `splits_by_position`, the plain call takes positions that start again, and no mask, for a pack."""

    flat: Flat | None
    parts: Parts | None
    why_not_flat: str
    splits_by_position: bool


def prove(stack: Any, forward: Callable[..., Any], *, in_pair: bool) -> Routes:
    if reason := _why_no_trial_tells(stack):
        raise _refusal(stack, reason)
    with _trying(stack):
        trial = _Trial(stack, forward, in_pair, hidden_states=False)
        try:
            with _as_unserved():
                return Routes(trial.flat(), None, "", trial.splits_by_position())
        except Unserved as reason:
            why_not_flat = str(reason)
        try:
            with _as_unserved():
                return Routes(None, trial.parts(), why_not_flat, trial.splits_by_position())
        except Unserved as reason:
            raise _refusal(stack, f"even in parts, {reason}") from reason.__cause__


def proves_hidden_states(stack: Any, forward: Callable[..., Any], routes: Routes, *, in_pair: bool) -> bool:
    """Tried only once they are wanted: asking for them leaves hooks on a model, which can then not be pickled."""
    trial = _Trial(stack, forward, in_pair, hidden_states=True)
    with _trying(stack), suppress(Unserved), _as_unserved():
        return trial.flat() == routes.flat if routes.flat else trial.parts() == routes.parts
    return False


@contextmanager
def _trying(stack: Any) -> Iterator[None]:
    with trials.evaluating(stack), torch.autocast(input_device(stack).type, enabled=False):
        yield


def _why_no_trial_tells(stack: Any) -> str | None:
    """These mix rows only in training, or change with a length that no small trial reaches."""
    if any(isinstance(module, _BatchNorm) for module in stack.modules()):
        return "its batch normalisation mixes the rows and their padding"
    if getattr(stack.config, "expert_capacity", None) is not None:
        return "its experts drop tokens once they are full"
    if getattr(stack.config, "attention_type", None) == "block_sparse":
        return "its sparse attention depends on the width of the batch"
    return None


def _refusal(stack: Any, reason: str) -> Error:
    return Error(f"{type(stack).__name__} cannot be compacted exactly: {reason}. Use the model as it is.")


@contextmanager
def _as_unserved() -> Iterator[None]:
    try:
        yield
    except (Unserved, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # models fail on a route in many ways, and each is an answer
        raise Unserved(f"it raises {trials.first_line(error)}") from error


class _Trial:
    def __init__(self, stack: Any, forward: Callable[..., Any], in_pair: bool, *, hidden_states: bool) -> None:
        self._stack, self._forward, self._device = stack, forward, input_device(stack)
        self._takes = parameters_of(stack)
        says_decoder = getattr(stack.config, "is_decoder", False) or "Decoder" in type(stack).__name__
        self._in_pair, self._is_decoder = in_pair, in_pair and says_decoder and "encoder_hidden_states" in self._takes
        self._pad_id = pad_id_of(stack.config)
        self._options = {"output_hidden_states": hidden_states}
        if "use_cache" in self._takes:
            self._options["use_cache"] = False
        for name in ("output_attentions", "output_router_logits"):
            if getattr(stack.config, name, False):
                self._options[name] = False

    def flat(self) -> Flat:
        if self._is_decoder:
            raise Unserved("it attends to an encoder")
        if not has_interfaces():
            raise Unserved("this version of transformers has no interface for attention")
        if "position_ids" not in self._takes:
            raise Unserved("it takes no position_ids")
        call = self._call(_ROWS)
        expected = self._plain(call)
        counting = min(COUNTINGS, key=partial(self._miscount, call, expected))
        for route in (Flat(True, counting), Flat(False, counting)):
            try:
                actual, _ = run_flat(self._stack, self._forward, call, route, share=True)
                break
            except Unserved as reason:
                if not route.causal or "looks ahead" not in str(reason):
                    raise
        self._require_same(actual, expected, call)
        self._require_no_leak(call, route)
        self._require_flat(self._call(_UNPADDED), route)
        if "inputs_embeds" in self._takes:
            self._require_flat(self._embedded(call), route)
        return route

    def parts(self) -> Parts:
        route = Parts(reads_source=self._is_decoder, feeds_decoder=self._in_pair and not self._is_decoder)
        self._require_exact(route, _RIGHT_PADDED)
        if self._is_causal():  # other models' heads read the first column
            with suppress(Unserved):
                self._require_exact(replace(route, trims_left=True), _LEFT_PADDED)
                return replace(route, trims_left=True)
        return route

    def splits_by_position(self) -> bool:
        if "position_ids" not in self._takes:
            return False
        call = replace(self._call(_ROWS[:1]), mask=None)
        positions = torch.arange(call.shape[1], device=self._device)[None] % 6 + self._pad_id % 4 + 1
        return self._ignores(replace(call, by_token={**call.by_token, "position_ids": positions}), 0, slice(6, None))

    def _is_causal(self) -> bool:
        return self._ignores(self._call(_ROWS[:1]), -1, slice(-1))

    def _ignores(self, call: Call, changed: int, watched: slice) -> bool:
        """Whether the outputs in the `watched` columns stay as they are when the token in another column changes."""
        ids = call.tokens.clone()
        ids[:, changed] = ids[:, 4]
        one, other = (
            self._plain(each)[0][0, watched]
            for each in (call, replace(call, by_token={**call.by_token, "input_ids": ids}))
        )
        return bool(trials.difference(one, other) < 1e-5)

    def _require_flat(self, call: Call, route: Flat) -> None:
        actual, _ = run_flat(self._stack, self._forward, call, route, share=True)
        self._require_same(actual, self._plain(call), call)

    def _require_exact(self, route: Parts, rows: tuple[str, ...]) -> None:
        call = self._call(rows)
        actual, _ = run_in_parts(self._stack, self._forward, call, replace(route, parts=len(rows)), share=False)
        self._require_same(actual, self._plain(call), call)

    def _require_same(self, actual: Any, expected: Any, call: Call) -> None:
        tolerance = trials.rounding(self._stack, expected[0])
        for name in expected:
            for ours, theirs in zip(_tensors(actual.get(name)), _tensors(expected[name]), strict=True):
                if ours.shape != theirs.shape:
                    raise Unserved(f"its {name} changes shape")
                if theirs.shape[:2] == call.shape:
                    ours, theirs = ours[call.real], theirs[call.real]
                difference = trials.difference(ours.flatten(1), theirs.flatten(1))
                if not difference <= tolerance:
                    raise Unserved(f"its {name} differs by {difference:.2%} from the plain call's")

    def _require_no_leak(self, call: Call, route: Flat) -> None:
        """NaN shows a path from one row to another even where its weights are still zero, or rounding would hide it."""
        only_there = call.tokens[_POISONED_ROW, 0]

        def poison(_module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output.masked_fill((args[0] == only_there)[..., None], torch.nan)

        ids = call.tokens.where(call.tokens != only_there, call.tokens[0, 0])
        ids[_POISONED_ROW] = only_there
        call = replace(call, by_token={**call.by_token, "input_ids": ids})
        with self._stack.get_input_embeddings().register_forward_hook(poison):
            output, _ = run_flat(self._stack, self._forward, call, route, share=False)
        if output[0].isnan().flatten(1).any(1).nonzero().flatten().tolist() != [_POISONED_ROW]:
            raise Unserved("it mixes tokens outside attention")

    def _miscount(self, call: Call, expected: Any, counting: Any) -> float:
        """With the right positions the plain call repeats itself to the last bit, so no tolerance is needed."""
        positions = default_positions(call, counting, self._pad_id)
        if positions.max() >= (getattr(self._stack.config, "max_position_embeddings", None) or torch.inf):
            return torch.inf
        actual = self._plain(replace(call, by_token={**call.by_token, "position_ids": positions}))
        return float(trials.difference(actual[0][call.real], expected[0][call.real]))

    def _plain(self, call: Call) -> Any:
        mask = {} if call.mask is None else {"attention_mask": call.mask}
        return self._forward(**call.by_token, **mask, **call.source, **call.options, return_dict=True)

    def _call(self, rows: tuple[str, ...]) -> Call:
        size = self._stack.config.vocab_size
        usable = [id for id in range(size // 3, size) if id != self._pad_id][:10]  # special tokens lie at the ends
        ids = [[usable[int(mark) % len(usable)] if mark.isdigit() else self._pad_id for mark in row] for row in rows]
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor(ids, device=self._device),
            "attention_mask": torch.tensor([[int(mark != ".") for mark in row] for row in rows], device=self._device),
            **self._options,
        }
        if self._is_decoder:
            config = self._stack.config
            size = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
            states = torch.randn(len(rows), 5, size, generator=torch.Generator().manual_seed(0))
            arguments["encoder_hidden_states"] = states.to(self._device, self._stack.dtype)
        return read_call(arguments, splits_by_position=False)

    def _embedded(self, call: Call) -> Call:
        return replace(call, by_token={"inputs_embeds": self._stack.get_input_embeddings()(call.tokens)})


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in _tensors(each)]
    return [values] if isinstance(values, Tensor) else []
