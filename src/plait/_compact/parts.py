"""The route by parts: the stack is called on a few tightly padded groups of rows, as `ops.apply` would call it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._compact.calls import Call, Unserved
from plait._compact.positions import rope_reach
from plait.ops._cutting import Budget, plan_parts
from plait.ops._joining import join_results
from plait.ops._repeats import keeping_projections, repeat_rows
from plait.ops._running import Inputs, first_twins, lengths_and_side, run_parts
from plait.ops._streams import size_mask


@dataclass(frozen=True)
class Parts:
    """What the proof found. `parts` is the number of calls, where the cost of a call is not to decide it."""

    trims_left: bool = False
    reads_source: bool = False
    feeds_decoder: bool = False
    parts: int | None = None


def run_in_parts(stack: Any, forward: Callable[..., Any], call: Call, route: Parts, *, share: bool) -> tuple[Any, int]:
    """The stack's output, and the number of tokens computed."""
    if call.options.get("output_router_logits", getattr(stack.config, "output_router_logits", False)):
        raise Unserved("router logits were asked for")
    if _reach_needed(call) > rope_reach(stack.config):
        raise Unserved("the model scales its positions by the last one")
    if call.bounds is not None:
        return _run_pack(stack, forward, call, call.bounds, route, share)

    by_token = {**call.by_token} | ({} if call.mask is None else {"attention_mask": call.mask})
    lengths, left = lengths_and_side(call.real, may_be_left=route.trims_left)
    can_share = share and "input_ids" in by_token and not call.source
    twins = first_twins(list(by_token.values())) if can_share else np.arange(len(lengths))
    plan = plan_parts(lengths, call.shape[1], twins, Budget(call.tokens.device, route.parts))
    computed = sum(len(part.rows) * part.width for part in plan)
    forward = partial(forward, **call.options, return_dict=True)
    if len(plan) == 1 and len(plan[0].rows) == len(lengths):
        return forward(**by_token, **call.source), computed

    # A checkpoint's second pass must do what its first did, so neither may find a projection ready.
    is_checkpointed = stack.training and any(map(_is_checkpointed, stack.modules()))
    with nullcontext() if is_checkpointed else keeping_projections(call.source.get("encoder_hidden_states")):
        output = run_parts(forward, Inputs(by_token, call.source, twins, call.shape[1], left), plan)
    if route.feeds_decoder and (twins != np.arange(len(twins))).any():
        output["last_hidden_state"] = repeat_rows(output[0], torch.from_numpy(twins).to(output[0].device))
    return output, computed


def _reach_needed(call: Call) -> int:
    return int(call.by_token["position_ids"].max()) + 1 if "position_ids" in call.by_token else call.shape[1]


def _is_checkpointed(module: Any) -> bool:
    return getattr(module, "gradient_checkpointing", False) or type(module).__name__ == "CheckpointWrapper"


def _run_pack(
    stack: Any, forward: Callable[..., Any], call: Call, bounds: Tensor, route: Parts, share: bool
) -> tuple[Any, int]:
    """The sequences become padded rows, and their outputs a pack again."""
    if call.source:
        raise Unserved("a pack came with an encoder's states")
    lengths = bounds.diff()
    mask = size_mask(lengths[lengths > 0]).to(call.tokens.device)
    cells = (mask.flatten().cumsum(0) - 1).view_as(mask)  # a sequence's last token is also its padding
    by_token = {name: values.flatten(0, 1)[cells] for name, values in call.by_token.items()}
    output, computed = run_in_parts(
        stack, forward, replace(call, by_token=by_token, mask=mask.long(), bounds=None), route, share=share
    )

    def packed(pieces: Any, _name: str) -> Tensor:
        values = pieces[0]
        return values[mask].unflatten(0, call.shape) if values.ndim > 2 else values[:1]

    return join_results([output], packed), computed
