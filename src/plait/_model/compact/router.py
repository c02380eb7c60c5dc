"""Sending each call of a backbone down the route that is exact for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.anatomy import input_device
from plait._model.compact.bucketed import run_bucketed
from plait._model.compact.calls import Backbone, Call, Unsupported, read_call, why_unsupported, without_full_mask
from plait._model.compact.fallback import CallCounts, NoSavingWarner, leak_error, leaks
from plait._model.compact.flat import run_flat
from plait._model.compact.routes import RouteFinder, Routes, known_obstacle
from plait._model.compact.settings import ModuleScan, TrialSetting, setting_of
from plait._model.compact.vision.fused_calls import split_fusion
from plait._model.compact.vision.identities import CellSources
from plait._model.forwards import WANTED_STATES
from plait._model.packs import is_unmasked_pack


class Router:
    """Routes the calls of a text backbone, and of any multimodal backbone around it. Each brings its own finder.

    Attributes:
        share: The argument of `compact`.
        multimodal_routes: The routes of the multimodal backbone, once it has compacted a call.
    """

    def __init__(self, text_model: Any, warner: NoSavingWarner) -> None:
        self.share: bool | None = None
        self.multimodal_routes: Routes | None = None
        self.counts = CallCounts(warner)
        self.scan = ModuleScan(text_model)

    def require_route(self, backbone: Backbone, finder: RouteFinder) -> None:
        """Refuse a backbone that has no route. A backbone that cannot run yet is tried when it is called."""
        reason = known_obstacle(backbone)
        if not reason and not self.scan.is_sharded:
            setting = setting_of(backbone, self.scan, {}, input_device(backbone.module))
            routes = finder.routes(backbone, setting, may_wait=True)
            reason = routes.why_not_bucketed if routes.was_tried else None
        if reason:
            name = type(backbone.module).__name__
            raise Error(f"{name} cannot be compacted exactly: {reason}. Use the model as it is.")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(
        self,
        backbone: Backbone,
        finder: RouteFinder,
        arguments: Mapping[str, Any],
        heads_reason: str | None,
        sources: CellSources | None = None,
    ) -> Any:
        """Return the backbone's output, or raise `Unsupported`, for which a head may have found a reason already.

        Args:
            sources: What the call's embeddings were made from, if images are among that.
        """
        self.scan = self.scan.updated(backbone.text_model)
        fusion = None
        if sources is not None:
            arguments, fusion = split_fusion(arguments, backbone, sources)
        if self.scan.is_sharded:  # all ranks must make the trial together, whatever their own calls hold
            setting = self._setting(backbone, finder.keywords.without_unread(backbone, self.scan, arguments))
            finder.routes(backbone, setting)
            if fusion is not None:
                finder.why_not_fused(backbone, setting, fusion)
        arguments = without_full_mask(arguments, backbone.config)
        if reason := heads_reason or why_unsupported(arguments, backbone.config):
            raise Unsupported(reason)
        if torch._C._are_functorch_transforms_active():  # noqa: SLF001
            raise Unsupported("torch.func hides the tokens")
        if self.scan.has_hooks():
            raise Unsupported("a hook inside the model may expect the batch's shape")
        arguments = finder.keywords.without_unread(backbone, self.scan, arguments)
        call = read_call(arguments, backbone)
        setting = self._setting(backbone, arguments)
        routes = finder.routes(backbone, setting)
        if sources is not None and fusion is not None:
            if reason := finder.why_not_fused(backbone, setting, fusion):
                raise Unsupported(reason)
            call = replace(call, fusion=replace(fusion, identities=self._identities(sources, call)))
        if routes.knows_packs_by_position:
            call = call.split_by_position()
        call = replace(call, wanted=WANTED_STATES.get().get(backbone.module))

        output, computed = self._run_route(backbone, call, routes)
        if backbone.is_multimodal:
            self.multimodal_routes = routes
        self.counts.add_compacted(call.size, computed)
        return output if arguments.get("return_dict", backbone.module.config.return_dict) else output.to_tuple()

    def allow_unchanged(
        self, backbone: Backbone, finder: RouteFinder, arguments: Mapping[str, Any], reason: str
    ) -> None:
        """Count a call that goes through unchanged, or refuse it if it is a pack that would then leak."""
        if is_unmasked_pack(arguments) and leaks(
            backbone, finder.routes(backbone, self._setting(backbone, arguments)), arguments
        ):
            raise leak_error(backbone, reason)
        self.counts.add_unchanged(type(backbone.text_model).__name__, reason)

    def _identities(self, sources: CellSources, call: Call) -> Tensor | None:
        try:
            return sources.identities(call.tokens)
        except Unsupported as reason:
            self.counts.unchanged[f"rows with images share nothing, since {reason}"] += 1
            return None

    def _setting(self, backbone: Backbone, arguments: Mapping[str, Any]) -> TrialSetting:
        tokens = arguments.get("input_ids", arguments.get("inputs_embeds"))
        device = tokens.device if isinstance(tokens, Tensor) else input_device(backbone.module)
        return setting_of(backbone, self.scan, arguments, device)

    def _run_route(self, backbone: Backbone, call: Call, routes: Routes) -> tuple[Any, int]:
        share = not self.scan.has_active_dropout() if self.share is None else self.share
        if _hidden_states_need_gradients(backbone, call):
            # States that are spread back to the rows are copies, which the loss's gradient would pass by. Only a pack
            # that shares nothing is computed in its own shape.
            if not (routes.flat and call.bounds is not None and call.shape[0] == 1):
                raise Unsupported("hidden states were asked for, whose gradients follow the batch's shape")
            share = False
        if routes.flat and not call.encoder_inputs:
            return run_flat(backbone, call, routes.flat, share=share)
        if not (routes.flat or routes.bucketed):
            raise Unsupported(routes.why_not_bucketed)
        if not routes.bucketed or (call.encoder_inputs and not routes.bucketed.reads_encoder):
            raise Unsupported("an encoder's states were passed")
        if self.scan.is_sharded:
            raise Unsupported("parts would put the ranks of a sharded model out of step")
        return run_bucketed(backbone, call, routes.bucketed, share=share)


def _hidden_states_need_gradients(backbone: Backbone, call: Call) -> bool:
    if not (torch.is_grad_enabled() and call.options.get("output_hidden_states", backbone.config.output_hidden_states)):
        return False
    return call.tokens.requires_grad or any(weight.requires_grad for weight in backbone.module.parameters())
