"""What plait needs of sentence-transformers beyond its documented interface.

Each need is checked before the first step, so that a release that changes one gives an error and never a wrong run.
"""

from __future__ import annotations

import inspect
from typing import Any

import sentence_transformers
import torch
from sentence_transformers.base.modules import Router, Transformer
from sentence_transformers.base.trainer import BaseTrainer
from sentence_transformers.sentence_transformer.modules import Pooling

from plait._core.errors import Error

HAS_MULTI_VECTOR = int(sentence_transformers.__version__.partition(".")[0]) >= 6
NO_CROSS_ENCODER = (
    "CrossEncoderTrainer cannot use plait's Records, Sampler or Collator, since its losses tokenize texts themselves. "
    "To train a cross-encoder, use plait.integrations.Trainer with recipes.reranking, as docs/trainers.md shows."
)


def incompatible(problem: str) -> Error:
    return Error(
        f"plait cannot work with sentence-transformers {sentence_transformers.__version__}: {problem}. "
        "Upgrade sentence-transformers or plait, or use plait.integrations.Trainer with a loss_fn."
    )


def calling_trainer(*, is_expected: bool) -> Any:
    """Find the trainer that is making a sampler, or return None for a sampler that the user makes.

    The library shows a sampler, a dataset and a collator neither its model nor its arguments, and the checks need both.
    So this walks up the call stack.

    Args:
        is_expected: Whether the sampler was given the keywords that only a trainer passes.
    """
    _require_parameters(BaseTrainer.get_batch_sampler, "valid_label_columns", "generator")
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "get_batch_sampler" and isinstance(frame.f_locals.get("self"), BaseTrainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    if is_expected:
        raise incompatible(
            "the Sampler was given a trainer's valid_label_columns or generator, but not by that trainer's "
            "get_batch_sampler, so the model and the arguments cannot be checked"
        )
    return None


def require_settings() -> None:
    """Refuse a release that has renamed a setting. The checks read these with a default, as some models lack them."""
    _require_parameters(Transformer.__init__, "processing_kwargs", "max_seq_length")
    _require_parameters(Pooling.__init__, "include_prompt")
    if HAS_MULTI_VECTOR:
        _require_parameters(Transformer.__init__, "query_expansion", "query_length", "document_length")
        _require_parameters(sentence_transformers.MultiVectorEncoderTrainingArguments.__init__, "max_length")


def _require_parameters(method: Any, *names: str) -> None:
    for name in names:
        if name not in inspect.signature(method).parameters:
            raise incompatible(f"{method.__qualname__} has no {name}")


def require_column_keys(trainer: Any) -> None:
    """Try whether the library reads a route, a prompt's length and a label under the keys that `Collator` writes."""
    keys = {"text0_input_ids": torch.ones(1, 2), "text0_task": "document", "text0_prompt_length": 1, "label": 7}
    columns, label = BaseTrainer.collect_features(trainer, keys)
    if len(columns) != 1 or label != 7:
        raise incompatible("its trainer does not find a batch's columns and label")
    router = Router({"query": [Pooling(1)], "document": [Pooling(1, include_prompt=False)]}, default_route="query")
    tokens = {"token_embeddings": torch.tensor([[[1.0], [3.0]]]), "attention_mask": torch.ones(1, 2, dtype=torch.long)}
    if router(columns[0] | tokens)["sentence_embedding"].item() != 3:  # 2 if it pools the prompt
        raise incompatible("its modules do not read a column's task and prompt_length")
