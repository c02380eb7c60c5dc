"""What a proof holds for. A call in another setting has the backbone tried again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from plait._model.compact.calls import Backbone, options_in
from plait._model.compact.survey import Survey

_ASKED_BY_CONFIG = ("output_hidden_states", "output_router_logits")
_NO_PART_OF_A_TRIAL = ("use_cache", "output_attentions")


class Form(NamedTuple):
    """What is computed. A route that is not exact for it is not exact anywhere, though rounding may hide that."""

    options: tuple[tuple[str, bool | str], ...]
    is_embedded: bool
    kinds: frozenset[str]
    attention: tuple[str, bool | None]


class Setting(NamedTuple):
    """A form, and where and in which types it is computed."""

    form: Form
    device: torch.device
    dtypes: tuple[torch.dtype, torch.dtype]
    is_sharded: bool
    has_gradients: bool


def setting_of(backbone: Backbone, survey: Survey, arguments: Mapping[str, Any], device: torch.device) -> Setting:
    config = backbone.config
    options = {name: getattr(config, name, False) for name in _ASKED_BY_CONFIG} | options_in(arguments)
    switches = {
        name: value
        for name, value in options.items()
        if isinstance(value, bool | str) and name not in _NO_PART_OF_A_TRIAL
        if not (name in _ASKED_BY_CONFIG and not value and not getattr(config, name, False))
    }
    # With other tensors, embeddings go through unchanged. Gemma 4 would look those of a trial up in its vocabulary.
    is_embedded = "inputs_embeds" in arguments and not any(isinstance(each, torch.Tensor) for each in options.values())
    attention = str(config._attn_implementation), getattr(config, "is_causal", None)
    form = Form(tuple(sorted(switches.items())), is_embedded, survey.kinds, attention)
    empty = torch.empty(0, 0, dtype=torch.float32, device=device)
    dtypes = next(backbone.module.parameters()).dtype, (empty @ empty).dtype  # the second shows any autocast
    # A backward pass of its own would end a sharded model's step.
    return Setting(form, device, dtypes, survey.is_sharded, torch.is_grad_enabled() and not survey.is_sharded)
