"""Finding the routes that are exact for one backbone, by trying each against its plain call."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from plait._model import trials
from plait._model.compact.calls import Backbone, Call, Unserved, as_unserved
from plait._model.compact.flat import Flat
from plait._model.compact.flat_proof import prove_flat
from plait._model.compact.parts import Parts, run_in_parts
from plait._model.compact.settings import Setting
from plait._model.compact.trial import LEFT_PADDED, ROWS, Trial, with_inputs
from plait._model.guard import unchecked


@dataclass(frozen=True)
class Routes:
    """At most one of `flat` and `parts`.

    Attributes:
        splits_by_position: Whether the plain call takes positions that start again, and no mask, for a pack.
        splits_by_bounds: Whether it keeps a pack's sequences apart if it is also given their bounds.
    """

    flat: Flat | None = None
    parts: Parts | None = None
    why_not_flat: str = ""
    why_not_parts: str = ""
    was_tried: bool = True
    splits_by_position: bool = False
    splits_by_bounds: bool = False

    @property
    def knows_packs_by_position(self) -> bool:
        """A hybrid's attention does, though the plain call's recurrent layers run on."""
        return self.splits_by_position or bool(self.flat and self.flat.is_recurrent)


class Prover:
    """Tries one backbone once in each setting. `in_pair`, it is an encoder-decoder's encoder or its decoder."""

    def __init__(self, *, in_pair: bool = False) -> None:
        self.latest = Routes(why_not_parts="it is sharded, so one rank cannot try it out", was_tried=False)
        self._in_pair = in_pair
        self._found: dict[Setting, Routes] = {}

    def routes(self, backbone: Backbone, setting: Setting, *, may_wait: bool = False) -> Routes:
        """With `may_wait`, a plain call that fails is no answer, since the model may yet be moved to its device."""
        routes = self._found.get(setting._replace(has_gradients=True)) or self._found.get(setting)
        if routes is None:
            with unchecked(), trials.evaluating(backbone.module):
                routes = self._prove(backbone, setting)
            if routes.was_tried or not may_wait:
                self._found[setting] = routes
        self.latest = routes
        return routes

    def _prove(self, backbone: Backbone, setting: Setting) -> Routes:
        if obstacle := why_no_trial_tells(backbone):
            return Routes(why_not_flat=obstacle, why_not_parts=obstacle)
        try:
            with as_unserved("its plain call"):
                trial = Trial(backbone, setting, in_pair=self._in_pair)
        except Unserved as reason:
            takes_no_such_call = isinstance(reason.__cause__, TypeError)  # which no other device would change
            return Routes(why_not_flat=str(reason), why_not_parts=str(reason), was_tried=takes_no_such_call)
        earlier = [each for other, each in self._found.items() if other.form == setting.form and each.was_tried]
        routes = Routes(splits_by_position=_splits(trial, bounds=False), splits_by_bounds=_splits(trial, bounds=True))
        try:
            _require_none([each.why_not_flat for each in earlier])
            with as_unserved("it"):
                flat = prove_flat(trial)
                _require_padding_ignored(trial)
            return replace(routes, flat=flat)
        except Unserved as reason:
            routes = replace(routes, why_not_flat=str(reason))
        if backbone.is_fusion:  # its stack can run in parts by itself
            return replace(routes, why_not_parts=routes.why_not_flat)
        try:
            _require_none([each.why_not_parts for each in earlier])
            return replace(routes, parts=_prove_parts(trial))
        except Unserved as reason:
            return replace(routes, why_not_parts=str(reason))


def why_no_trial_tells(backbone: Backbone) -> str | None:
    """These mix rows only in training, or change with a length that no small trial reaches."""
    if any(isinstance(module, _BatchNorm) for module in backbone.stack.modules()):
        return "its batch normalisation mixes the rows and their padding"
    if any(getattr(module, "scale_grad_by_freq", False) for module in backbone.stack.modules()):
        return "its embeddings scale their gradients by how often a batch has each token"
    if getattr(backbone.config, "expert_capacity", None) is not None:
        return "its experts drop tokens once they are full"
    if getattr(backbone.config, "attention_type", None) == "block_sparse":
        return "its sparse attention depends on the width of the batch"
    return None


def _require_none(reasons: list[str]) -> None:
    if any(reasons):
        raise Unserved(next(filter(None, reasons)))


def _require_padding_ignored(trial: Trial) -> None:
    """In half precision, what padding does to a row can be smaller than the rounding."""
    if not trial.ignores(trial.main, ~trial.main.real, trial.main.real):
        raise Unserved("its outputs depend on the padding's tokens")


def _prove_parts(trial: Trial) -> Parts:
    def run(route: Parts, call: Call) -> Any:
        return run_in_parts(trial.backbone, call, route, share=False, cuts_all=True)[0]

    route = Parts(reads_source=trial.is_decoder, feeds_decoder=trial.in_pair and not trial.is_decoder)
    try:
        with as_unserved("it"):
            trial.require_exact(partial(run, route))
            _require_padding_ignored(trial)
    except Unserved as reason:
        raise Unserved(f"even in parts, {reason}") from reason.__cause__
    with suppress(Unserved), as_unserved("it"):
        row = trial.call(ROWS[:1])
        is_last = torch.arange(row.shape[1], device=row.tokens.device)[None] == row.shape[1] - 1
        if trial.ignores(row, is_last, ~is_last):  # other models' heads read the first column
            trial.require_exact(partial(run, replace(route, trims_left=True)), trial.call(LEFT_PADDED))
            return replace(route, trims_left=True)
    return route


def _splits(trial: Trial, *, bounds: bool) -> bool:
    """Whether the plain call keeps the two halves of a row apart."""
    if "position_ids" not in trial.takes:
        return False
    row = replace(trial.call(ROWS[:1]), mask=None)
    columns, half = torch.arange(row.shape[1], device=row.tokens.device)[None], row.shape[1] // 2
    row = with_inputs(row, position_ids=columns % half + trial.pad_id % 4 + 1)
    if bounds:
        offsets = columns.new_tensor([0, half, 2 * half]).int()
        marks = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": half, "max_length_k": half}
        row = replace(row, options={**row.options, **marks, "seq_idx": (columns // half).int()})
    with suppress(Unserved), as_unserved("it"):
        return trial.ignores(row, columns < half, columns >= half)
    return False
