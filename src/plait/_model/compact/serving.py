"""Serving the calls of one stack by the route that is proven for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.anatomy import input_device, parameters_of
from plait._model.compact.calls import Backbone, Call, Unserved, read_call, why_unserved, without_full_mask
from plait._model.compact.counts import CallCounts
from plait._model.compact.flat import run_flat
from plait._model.compact.packs import leak_error, leaks, may_be_pack
from plait._model.compact.parts import run_in_parts
from plait._model.compact.proof import Prover, Routes, why_no_trial_tells
from plait._model.compact.settings import setting_of
from plait._model.compact.survey import Survey
from plait._model.places import wanted_of


class Server:
    """For a stack and for the fusion around it, if there is one. Each of the two has its own prover."""

    def __init__(self, stack: Any, counts: CallCounts) -> None:
        self.share: bool | None = None
        self.fusions_routes: Routes | None = None  # once it has served a call
        self.counts, self.survey = counts, Survey(stack)

    def try_at_once(self, backbone: Backbone, prover: Prover) -> None:
        """Refuse a stack that has no route. One that cannot run yet is tried when it is called."""
        reason = why_no_trial_tells(backbone)
        if not reason and not self.survey.is_sharded:
            setting = setting_of(backbone, self.survey, {}, input_device(backbone.module))
            routes = prover.routes(backbone, setting, may_wait=True)
            reason = routes.why_not_parts if routes.was_tried else None
        if reason:
            name = type(backbone.module).__name__
            raise Error(f"{name} cannot be compacted exactly: {reason}. Use the model as it is.")

    def _routes(self, backbone: Backbone, prover: Prover, arguments: Mapping[str, Any]) -> Routes:
        tokens = arguments.get("input_ids", arguments.get("inputs_embeds"))
        device = tokens.device if isinstance(tokens, Tensor) else input_device(backbone.module)
        return prover.routes(backbone, setting_of(backbone, self.survey, arguments, device))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def serve(self, backbone: Backbone, prover: Prover, arguments: Mapping[str, Any], unserved: str | None) -> Any:
        """The backbone's output, or `Unserved`. A head may have a reason for that already."""
        self.survey = self.survey.updated(backbone.stack)
        if self.survey.is_sharded:  # all ranks must try it together, whatever their own calls hold
            self._routes(backbone, prover, arguments)
        arguments = without_full_mask(arguments, backbone.config)
        if reason := unserved or why_unserved(arguments, backbone.config):
            raise Unserved(reason)
        if torch._C._are_functorch_transforms_active():
            raise Unserved("torch.func hides the tokens")
        if self.survey.has_hooks:
            raise Unserved("a hook inside the model may expect the batch's shape")
        no_cache = {"use_cache": False} if "use_cache" in parameters_of(backbone.stack) else {}
        call = read_call({**arguments, **no_cache}, backbone)
        routes = self._routes(backbone, prover, arguments)
        if routes.knows_packs_by_position:
            call = call.split_by_position()

        output, computed = self._run(backbone, replace(call, wanted=wanted_of(backbone.module)), routes)
        if backbone.is_fusion:
            self.fusions_routes = routes
        self.counts.add_served(call.shape[0] * call.shape[1], computed)
        return output if arguments.get("return_dict", backbone.module.config.return_dict) else output.to_tuple()

    def let_through(self, backbone: Backbone, prover: Prover, arguments: Mapping[str, Any], reason: str) -> bool:
        """Count a call that goes through unchanged, or refuse it. Says whether it is a pack."""
        is_pack = may_be_pack(arguments)
        if is_pack and leaks(backbone, self._routes(backbone, prover, arguments), arguments):
            raise leak_error(backbone, reason) from None
        self.counts.add_unchanged(type(backbone.stack).__name__, reason)
        return is_pack

    def _run(self, backbone: Backbone, call: Call, routes: Routes) -> tuple[Any, int]:
        share = not self.survey.has_active_dropout() if self.share is None else self.share
        if _learns_at_hidden_states(backbone, call):
            # Those that are spread back to the rows are copies, which the loss's gradient would pass by.
            if not (routes.flat and call.bounds is not None and call.shape[0] == 1):
                raise Unserved("hidden states were asked for, whose gradients follow the batch's shape")
            share = False
        if routes.flat and not call.source:
            return run_flat(backbone, call, routes.flat, share=share)
        if not (routes.flat or routes.parts):
            raise Unserved(routes.why_not_parts)
        if not routes.parts or (call.source and not routes.parts.reads_source):
            raise Unserved("an encoder's states were passed")
        if self.survey.is_sharded:
            raise Unserved("parts would put the ranks of a sharded model out of step")
        return run_in_parts(backbone, call, routes.parts, share=share)


def _learns_at_hidden_states(backbone: Backbone, call: Call) -> bool:
    if not (torch.is_grad_enabled() and call.options.get("output_hidden_states", backbone.config.output_hidden_states)):
        return False
    return call.tokens.requires_grad or any(weight.requires_grad for weight in backbone.module.parameters())
