"""Run a model's transformers on buckets of rows of like length, so that they compute less padding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import CNN
from torch import Tensor

from plait import ops
from plait._core.arguments import require_count
from plait._core.errors import Error
from plait.integrations.sentence_transformers._library import incompatible, require_settings

_Model = TypeVar("_Model", bound=torch.nn.Module)
_OUTPUTS = ("token_embeddings", "all_layer_embeddings", "sentence_embedding")
_EXPANDED = "query_expansion_positions"  # the key that marks the mask tokens that a model adds to a query


def skip_padding(model: _Model, *, parts: int | None = None) -> _Model:
    """Make a model run its transformers through `ops.apply`: the same embeddings, from far less padding.

    The model is changed in place and returned. That works with any loss and any data, and is not saved with the model.
    Its other modules, such as the pooling, see the whole batch as before.
    """
    require_count("parts", parts, optional=True)
    require_settings()
    if any(isinstance(module, CNN) for module in model.modules()):
        raise Error("The model's CNN reads its outputs at padding, so they cannot be skipped. Use the model as it is.")
    transformers: list[Any] = [module for module in model.modules() if isinstance(module, Transformer)]
    for module in transformers or [next(model.children())]:
        if getattr(module, "query_expansion", None) and _EXPANDED not in module.preprocess(["owls"], task="query"):
            raise incompatible(f"it expands a query without giving {_EXPANDED}")
        module.forward = partial(_forward_in_buckets, module.forward, parts)
    return model


def _forward_in_buckets(forward: Callable[..., Any], parts: int | None, features: Any, **options: Any) -> Any:
    inputs = {key: value for key, value in features.items() if key not in _OUTPUTS}  # a loss may pass them again
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.ndim > 1}
    mask = tensors.get("attention_mask")
    if mask is None or mask.ndim != 2 or any(value.shape[:2] != mask.shape for value in tensors.values()):
        return forward(features, **options)  # not padded text
    if _EXPANDED in features:  # the outputs at those positions count, though the mask may hide them
        return forward(features, **options)

    def embed(**bucket: Tensor) -> dict[str, Any]:
        given = inputs | bucket
        outputs = forward(dict(given), **options)
        return {key: value for key, value in outputs.items() if value is not given.get(key)}

    features.update(ops.apply(embed, tensors, parts=parts))  # in place, which some losses count on
    return features
