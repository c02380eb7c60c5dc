"""Finding the route that is exact for a backbone, by trying each route against the plain call."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from plait._model.compact.bucketed import BucketedRoute, run_bucketed
from plait._model.compact.calls import Backbone, Call, Unsupported, errors_as_unsupported
from plait._model.compact.flat import FlatRoute
from plait._model.compact.flat_trial import find_flat_route
from plait._model.compact.fusion import Fusion
from plait._model.compact.keywords import KeywordFilter
from plait._model.compact.settings import TrialSetting
from plait._model.compact.trial import LEFT_PADDED, ONE_ROW, RouteTrial
from plait._model.compact.vision.fused_calls import require_exact_fusion
from plait._model.guard import unchecked
from plait._model.packs import bounds_arguments
from plait._model.trials import evaluating


@dataclass(frozen=True)
class Routes:
    """What a trial found: at most one of `flat` and `bucketed`, and how the plain call reads a pack.

    Attributes:
        was_tried: False if the plain call could not run, so that nothing is known yet.
        splits_by_position: Whether the plain call takes positions that start again, and no mask, for a pack.
        splits_by_bounds: Whether it keeps a pack's sequences apart if it is also given their bounds.
    """

    flat: FlatRoute | None = None
    bucketed: BucketedRoute | None = None
    why_not_flat: str = ""
    why_not_bucketed: str = ""
    was_tried: bool = True
    splits_by_position: bool = False
    splits_by_bounds: bool = False

    @property
    def knows_packs_by_position(self) -> bool:
        """Whether the attention reads packs from positions. A hybrid's does, though its recurrent layers do not."""
        return self.splits_by_position or bool(self.flat and self.flat.is_recurrent)


class RouteFinder:
    """Tries one backbone once in each setting. `latest` holds the routes of the most recent setting."""

    def __init__(self, *, in_encoder_decoder: bool = False) -> None:
        self.latest = Routes(why_not_bucketed="it is sharded, so one rank cannot try it out", was_tried=False)
        self.keywords = KeywordFilter(in_encoder_decoder=in_encoder_decoder)
        self._in_encoder_decoder = in_encoder_decoder
        self._found: dict[TrialSetting, Routes] = {}
        self._why_not_fused: dict[tuple[TrialSetting, frozenset[str]], str] = {}

    def routes(self, backbone: Backbone, setting: TrialSetting, *, may_wait: bool = False) -> Routes:
        """Return the setting's routes. With `may_wait`, forget a plain call that fails: the model may yet be moved."""
        routes = self._found.get(setting._replace(has_gradients=True)) or self._found.get(setting)
        if routes is None:
            with unchecked(), evaluating(backbone.module):
                routes = self._find(backbone, setting)
            if routes.was_tried or not may_wait:
                self._found[setting] = routes
        self.latest = routes
        return routes

    def why_not_fused(self, backbone: Backbone, setting: TrialSetting, fusion: Fusion) -> str:
        """Return why the backbone cannot run flat with such arguments as the fusion has, or "" if it can."""
        names = frozenset(fusion.arguments)
        route = self.routes(backbone, setting).flat
        if not names or route is None:
            return f"{min(names)} came with its images, and it does not run flat" if names else ""
        setting = setting._replace(has_gradients=False)
        if (setting, names) not in self._why_not_fused:
            try:
                with unchecked(), evaluating(backbone.module), errors_as_unsupported():
                    require_exact_fusion(RouteTrial(backbone, setting, in_encoder_decoder=False), route, fusion)
                self._why_not_fused[setting, names] = ""
            except Unsupported as reason:
                self._why_not_fused[setting, names] = f"with images, {reason}"
        return self._why_not_fused[setting, names]

    def _find(self, backbone: Backbone, setting: TrialSetting) -> Routes:
        if obstacle := known_obstacle(backbone):
            return Routes(why_not_flat=obstacle, why_not_bucketed=obstacle)
        try:
            with errors_as_unsupported("its plain call"):
                trial = RouteTrial(backbone, setting, in_encoder_decoder=self._in_encoder_decoder)
        except Unsupported as reason:
            takes_no_such_call = isinstance(reason.__cause__, TypeError)  # which no other device would change
            return Routes(why_not_flat=str(reason), why_not_bucketed=str(reason), was_tried=takes_no_such_call)
        # A route that failed for this computation in another precision stays ruled out.
        earlier = [
            found
            for other, found in self._found.items()
            if other.computation == setting.computation and found.was_tried
        ]
        routes = Routes(splits_by_position=_splits(trial, bounds=False), splits_by_bounds=_splits(trial, bounds=True))
        try:
            _raise_first([each.why_not_flat for each in earlier])
            with errors_as_unsupported():
                flat = find_flat_route(trial)
                _require_padding_ignored(trial)
            return replace(routes, flat=flat)
        except Unsupported as reason:
            routes = replace(routes, why_not_flat=str(reason))
        if backbone.is_multimodal:  # its text backbone can run in buckets by itself
            return replace(routes, why_not_bucketed=routes.why_not_flat)
        try:
            _raise_first([each.why_not_bucketed for each in earlier])
            return replace(routes, bucketed=_find_bucketed_route(trial))
        except Unsupported as reason:
            return replace(routes, why_not_bucketed=str(reason))


def known_obstacle(backbone: Backbone) -> str | None:
    """Return any reason against all routes that a trial would miss, as it shows only in training or on long rows."""
    modules = list(backbone.text_model.modules())
    if any(isinstance(module, _BatchNorm) for module in modules):
        return "its batch normalisation mixes the rows and their padding"
    if any(getattr(module, "scale_grad_by_freq", False) for module in modules):
        return "its embeddings scale their gradients by how often a batch has each token"
    if getattr(backbone.config, "expert_capacity", None) is not None:
        return "its experts drop tokens once they are full"
    if getattr(backbone.config, "attention_type", None) == "block_sparse":
        return "its sparse attention depends on the width of the batch"
    return None


def _raise_first(reasons: list[str]) -> None:
    if reason := next(filter(None, reasons), None):
        raise Unsupported(reason)


def _require_padding_ignored(trial: RouteTrial) -> None:
    """Change the padding's tokens. In half precision, what padding does to a row can be smaller than the rounding."""
    if not trial.ignores(trial.main, changed=~trial.main.real, watched=trial.main.real):
        raise Unsupported("its outputs depend on the padding's tokens")


def _find_bucketed_route(trial: RouteTrial) -> BucketedRoute:
    def run(route: BucketedRoute, call: Call) -> Any:
        return run_bucketed(trial.backbone, call, route, share=False, always_splits=True)[0]

    route = BucketedRoute(reads_encoder=trial.is_decoder, feeds_decoder=trial.is_encoder)
    try:
        with errors_as_unsupported():
            trial.require_exact(partial(run, route))
            _require_padding_ignored(trial)
    except Unsupported as reason:
        raise Unsupported(f"even in parts, {reason}") from reason.__cause__
    with suppress(Unsupported), errors_as_unsupported():
        row = trial.call(ONE_ROW)
        is_last = torch.arange(row.shape[1], device=row.tokens.device)[None] == row.shape[1] - 1
        is_causal = trial.ignores(row, changed=is_last, watched=~is_last)
        if is_causal:  # other models' heads read the first column, even where that is padding
            trimming = replace(route, trims_left=True)
            trial.require_exact(partial(run, trimming), trial.call(LEFT_PADDED))
            return trimming
    return route


def _splits(trial: RouteTrial, *, bounds: bool) -> bool:
    """Tell whether the plain call keeps the two halves of a row apart, by their positions and perhaps their bounds."""
    if "position_ids" not in trial.backbone.parameters:
        return False
    row = replace(trial.call(ONE_ROW), mask=None)
    half = row.shape[1] // 2
    columns = torch.arange(row.shape[1], device=row.tokens.device)[None]
    row = row.with_inputs(position_ids=columns % half + trial.pad_id % 4 + 1)  # RoBERTa counts on from its padding id
    if bounds:
        marks = bounds_arguments(columns.new_tensor([0, half, 2 * half]).int(), half)
        row = replace(row, options={**row.options, **marks, "seq_idx": (columns // half).int()})
    with suppress(Unsupported), errors_as_unsupported():
        return trial.ignores(row, changed=columns < half, watched=columns >= half)
    return False
