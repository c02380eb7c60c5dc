"""Calls of a few tokens, on which a backbone's routes are tried."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait._model.anatomy import parameters_of
from plait._model.compact.calls import Backbone, Call, Unserved, read_call
from plait._model.compact.positions import pad_id_of
from plait._model.compact.settings import Setting
from plait._model.reference import Reference, difference

# A digit is a token, a dot is padding, and p is the padding id as a real token. These rows share a prefix, fork one
# token apart, end one token after a fork, and repeat each other. Only one has the token 0, at both its ends.
ROWS = ("123456789123", "12345678765.", "04p0........", "12345678765.", "1234567872..", "123456787...", "9172635.....")
LEFT_PADDED = ("123456789123", "..1234567812", "..1234567898", "...987654321")
WITH_HOLES = ("123456789123", "45p6..7812..", "1.23456789..")
UNPADDED = ("123456789123", "123456789543", "123456789543")  # a model may attend otherwise when it needs no mask

Route = Callable[[Call], Any]
"""Gives the backbone's output for a call."""


class Trial:
    """Raises what the plain call does, if that cannot run in the setting."""

    def __init__(self, backbone: Backbone, setting: Setting, *, in_pair: bool) -> None:
        self.backbone, self.takes, self.setting = backbone, backbone.takes, setting
        says_decoder = getattr(backbone.config, "is_decoder", False) or "Decoder" in type(backbone.module).__name__
        self.in_pair, self.is_decoder = in_pair, in_pair and says_decoder and "encoder_hidden_states" in self.takes
        self.pad_id, size = pad_id_of(backbone.config), backbone.config.vocab_size
        usable = [id for id in range(size // 3, size) if id != self.pad_id][:10]  # special tokens lie at the ends
        self.ids = [usable[digit % len(usable)] for digit in range(10)]
        self.main = self.call(ROWS)
        self.reference = Reference(
            backbone.module, partial(self.outputs, backbone.plain, self.main), gradients=setting.has_gradients
        )

    def call(self, rows: tuple[str, ...]) -> Call:
        config, device = self.backbone.config, self.setting.device
        ids = [[self.ids[int(mark)] if mark.isdigit() else self.pad_id for mark in row] for row in rows]
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor(ids, device=device),
            "attention_mask": torch.tensor([[int(mark != ".") for mark in row] for row in rows], device=device),
            **dict(self.setting.form.options),
        }
        if "use_cache" in parameters_of(self.backbone.stack):
            arguments["use_cache"] = False
        if getattr(config, "output_attentions", False):
            arguments["output_attentions"] = False
        if self.is_decoder:
            size = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
            states = torch.randn(len(rows), 5, size, generator=torch.Generator().manual_seed(0), device="cpu")
            arguments["encoder_hidden_states"] = states.to(device, self.backbone.module.dtype)
        return read_call(arguments, self.backbone)

    def run(self, route: Route, call: Call) -> Any:
        """In the form that the setting has."""
        if self.setting.form.is_embedded:
            others = {name: values for name, values in call.by_token.items() if name != "input_ids"}
            embeddings = self.backbone.module.get_input_embeddings()(call.tokens)
            call = replace(call, by_token={"inputs_embeds": embeddings, **others})
        return route(call)

    def outputs(self, route: Route, call: Call, watched: Tensor | None = None) -> dict[str, Tensor]:
        """At the real tokens, or at the `watched` cells."""
        watched = call.real if watched is None else watched
        found: dict[str, list[Tensor]] = {}
        for name, values in self.run(route, call).items():
            for each in _tensors(values):
                if each.shape[:2] == call.shape:
                    each = each[watched.to(each.device)]
                elif each.shape[:1] == (watched.numel(),):
                    each = each[watched.flatten().to(each.device)]
                found.setdefault(name, []).append(torch.atleast_2d(each).flatten(1))
        return {
            name if len(tensors) == 1 else f"{name}[{number}]": each
            for name, tensors in found.items()
            for number, each in enumerate(tensors)
        }

    def require_exact(self, route: Route, call: Call | None = None) -> None:
        """On the main call, with its gradient, unless another is given."""
        if call is None:
            differences = self.reference.differences(partial(self.outputs, route, self.main))
        else:
            actual, expected = self.outputs(route, call), self.outputs(self.backbone.plain, call)
            differences = {name: difference(actual.get(name), values) for name, values in expected.items()}
        if mismatch := self.reference.mismatch(differences):
            raise Unserved(f"its {mismatch.name} differs by {mismatch.difference:.2%} from the plain call's")

    def ignores(self, call: Call, changed: Tensor, watched: Tensor) -> bool:
        """Whether the plain call's first output at the `watched` cells stays when the `changed` get other tokens."""
        other = with_inputs(call, input_ids=call.tokens.masked_fill(changed, self.ids[0]))

        def first_output(call: Call) -> dict[str, Tensor]:
            return {"states": next(iter(self.outputs(self.backbone.plain, call, watched).values()))}

        return not self.reference.change(partial(first_output, call), partial(first_output, other))


def with_inputs(call: Call, **by_token: Tensor) -> Call:
    return replace(call, by_token={**call.by_token, **by_token})


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Mapping):
        values = list(values.values())
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in _tensors(each)]
    return [values] if isinstance(values, Tensor) else []
