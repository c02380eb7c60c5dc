"""The calls of a few tokens on which a backbone's routes are tried."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait._core.trees import map_leaves
from plait._model.compact.calls import Backbone, Call, Unsupported, read_call
from plait._model.compact.positions import pad_id_of
from plait._model.compact.settings import TrialSetting
from plait._model.trials import Reference, differences

# A digit is a token, a dot is padding, and p is the padding id as a real token. These rows share a prefix, fork one
# token apart, end one token after a fork, and repeat each other. Only one has the token 0, at both its ends.
_MAIN = ("123456789123", "12345678765.", "04p0........", "12345678765.", "1234567872..", "123456787...", "9172635.....")
ONE_ROW = _MAIN[:1]
LEFT_PADDED = ("123456789123", "..1234567812", "..1234567898", "...987654321")
MASKED_WITHIN = ("123456789123", "45p6..7812..", "1.23456789..")
UNPADDED = ("123456789123", "123456789543", "123456789543")  # a model may attend otherwise when it needs no mask

Runner = Callable[[Call], Any]
"""Returns the backbone's output for a call, computed plainly or on some route."""


class RouteTrial:
    """The plain call's results in one setting, to compare routes with. Making it raises what the plain call raises.

    Attributes:
        is_encoder, is_decoder: Which half of an encoder-decoder the backbone is. In any other model it is neither.
        ids: The token for each digit in the rows above.
        main: The call on which gradients are compared too.
    """

    def __init__(self, backbone: Backbone, setting: TrialSetting, *, in_encoder_decoder: bool) -> None:
        self.backbone = backbone
        self._setting = setting
        says_decoder = getattr(backbone.config, "is_decoder", False) or "Decoder" in type(backbone.module).__name__
        self.is_decoder = in_encoder_decoder and says_decoder and "encoder_hidden_states" in backbone.parameters
        self.is_encoder = in_encoder_decoder and not self.is_decoder
        self.pad_id = pad_id_of(backbone.config)
        size = backbone.config.vocab_size
        # Special tokens lie at the ends of a vocabulary.
        usable = [token for token in range(size // 3, size) if token != self.pad_id][:10]
        self.ids = [usable[digit % len(usable)] for digit in range(10)]
        self.main = self.call(_MAIN)
        self._reference = Reference(
            backbone.module, partial(self._outputs, backbone.run_plain, self.main), gradients=setting.has_gradients
        )

    def call(self, rows: tuple[str, ...]) -> Call:
        """Return the call for rows that are written in digits and dots."""
        config, device = self.backbone.config, self._setting.device
        ids = [[self.ids[int(mark)] if mark.isdigit() else self.pad_id for mark in row] for row in rows]
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor(ids, device=device),
            "attention_mask": torch.tensor([[int(mark != ".") for mark in row] for row in rows], device=device),
            **dict(self._setting.computation.switches),
        }
        if getattr(config, "output_attentions", False):
            arguments["output_attentions"] = False
        if self.is_decoder:
            size = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
            states = torch.randn(len(rows), 5, size, generator=torch.Generator().manual_seed(0), device="cpu")
            arguments["encoder_hidden_states"] = states.to(device, self.backbone.module.dtype)
        return read_call(arguments, self.backbone)

    def run(self, runner: Runner, call: Call) -> Any:
        """Run the call, from embeddings in place of its ids if the setting has those."""
        if self._setting.computation.from_embeddings:
            others = {name: values for name, values in call.by_token.items() if name != "input_ids"}
            embeddings = self.backbone.module.get_input_embeddings()(call.tokens)
            call = replace(call, by_token={"inputs_embeds": embeddings, **others})
        return runner(call)

    def require_exact(self, runner: Runner, call: Call | None = None) -> None:
        """Raise `Unsupported` unless the runner matches the plain call: on `call`, or else on the main call."""
        if call is None:
            found = self._reference.compare(partial(self._outputs, runner, self.main))
        else:
            found = differences(self._outputs(runner, call), self._outputs(self.backbone.run_plain, call))
        if mismatch := self._reference.mismatch(found):
            raise Unsupported(f"its {mismatch.name} differs by {mismatch.difference:.2%} from the plain call's")

    def ignores(self, call: Call, *, changed: Tensor, watched: Tensor) -> bool:
        """Tell whether the plain call's states stay the same at the `watched` cells when the `changed` ones change."""
        other = call.with_inputs(input_ids=call.tokens.masked_fill(changed, self.ids[0]))
        run = partial(self.last_states, self.backbone.run_plain, watched=watched)
        return not self._reference.change(partial(run, call), partial(run, other))

    def last_states(self, runner: Runner, call: Call, watched: Tensor | None = None) -> dict[str, Tensor]:
        """Return the first output alone, as "states"."""
        return {"states": next(iter(self._outputs(runner, call, watched).values()))}

    def _outputs(self, runner: Runner, call: Call, watched: Tensor | None = None) -> dict[str, Tensor]:
        """Return each tensor of the output as [tokens, size], at the `watched` cells or else at the real tokens."""
        if watched is None:
            watched = call.real
        found = {}
        for name, nested in self.run(runner, call).items():
            leaves: list[Any] = []
            map_leaves(leaves.append, nested, from_model=True)
            tensors = [each for each in leaves if isinstance(each, Tensor)]
            for number, values in enumerate(tensors):
                found[name if len(tensors) == 1 else f"{name}[{number}]"] = _at_cells(values, watched)
        return found


def _at_cells(values: Tensor, watched: Tensor) -> Tensor:
    """Select the watched cells of a tensor that has an entry for each cell. Keep all of any other tensor."""
    if values.shape[:2] == watched.shape:
        values = values[watched.to(values.device)]
    elif values.shape[:1] == (watched.numel(),):
        values = values[watched.flatten().to(values.device)]
    return torch.atleast_2d(values).flatten(1)
