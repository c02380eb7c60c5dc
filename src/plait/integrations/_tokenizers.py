"""Whether a dataset's ids mean to a model what they meant to the spec's tokenizer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from plait._core.errors import Error, show
from plait._encoding.fields.streams.chat import Chat
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.text.backend import backend_of
from plait._encoding.text.tokenizer import Tokenizer

PROBE = "Owls hunt at night, and the 12 ferries of Tromsø don't wait"
_SAMPLED = 500  # tokens of a vocabulary
_RENAMED = 0.1  # the share of a vocabulary that may have other names, as its reserved places often do


def require_same_tokenizer(compiled: CompiledSpec, processing_class: Any) -> None:
    """The Trainer saves that one with the model. It must be the main stream's, or without one any stream's."""
    given, own = getattr(processing_class, "tokenizer", processing_class), _tokenizers_of(compiled)
    if not own or not hasattr(given, "backend_tokenizer"):
        return
    differences = [difference(each, given) for each in own]
    if all(differences):
        raise Error(
            f"The data was prepared with another tokenizer than the Trainer's processing_class: {differences[0]}. "
            "Prepare it with the model's tokenizer, and pass that one."
        )
    for node in compiled.all_streams.values():
        if isinstance(node.field, Chat) and node.tokenizer in own and node.field.chat_template:
            served = given.chat_template.values() if isinstance(given.chat_template, dict) else [given.chat_template]
            is_a_name = isinstance(given.chat_template, dict) and node.field.chat_template in given.chat_template
            if not is_a_name and node.field.chat_template not in served:
                raise Error(
                    "The spec has a chat template of its own, but the model would be saved with processing_class, "
                    "which lacks it. Set that tokenizer's chat_template to the spec's."
                )


def require_models_vocabulary(compiled: CompiledSpec, config: Any) -> None:
    """For a Trainer that has no tokenizer: compare with the one that lies where the model was loaded from."""
    own = _tokenizers_of(compiled)
    original = _vocabulary_at(config.name_or_path) if own and config.name_or_path else {}
    size = getattr(config.get_text_config(), "vocab_size", None)
    was_resized = any(size == each.traits.size and abs(size - len(original)) > _RENAMED * size for each in own)
    if not original or was_resized:
        return
    sample = list(original.items())[:: max(len(original) // _SAMPLED, 1)]
    unlike = [sum(backend_of(each).id_of(token) != id for token, id in sample) for each in own]
    if min(unlike) > _RENAMED * len(sample):
        raise Error(
            f"The data was prepared with another tokenizer than that of {show(config.name_or_path)}, which the model "
            "comes from. Prepare it with that one. If the model is to learn a new vocabulary, give the Trainer its "
            "tokenizer as processing_class."
        )


def require_trained_tokenizer(trained: CompiledSpec, evaluated: CompiledSpec) -> None:
    learnt, own = (
        {backend_of(each).encode([PROBE])[0].tobytes() for each in _tokenizers_of(spec)}
        for spec in (trained, evaluated)
    )
    if learnt and own and learnt.isdisjoint(own):
        raise Error("One dataset was prepared with another tokenizer than the training set. Use one for all.")


def _tokenizers_of(compiled: CompiledSpec) -> list[Tokenizer]:
    """List the tokenizers of the main stream or, with none, of all streams. A user's field has those that it reads."""
    return [node.tokenizer for node in compiled.text_streams if compiled.main in (None, node.path.partition(".")[0])]


def difference(own: Tokenizer, given: Any) -> str | None:
    """How two tokenizers differ, or None.

    `given` may have gained special tokens, such as one to pad with, since no text becomes those.
    """
    backend, vocabulary = backend_of(own), given.get_vocab()
    special = {id for id, token in given.added_tokens_decoder.items() if token.special}
    for token, id in vocabulary.items():
        if backend.id_of(token) != id and not (id in special and id >= own.traits.size):
            return f"they differ in the id of {show(token)}"
    if max(vocabulary.values()) < own.traits.size - 1:
        return f"that one has {len(vocabulary):,} tokens, and the spec's {own.traits.size:,}"
    if backend.encode([PROBE])[0].tolist() != given(PROBE, add_special_tokens=False)["input_ids"]:
        return "they split a text differently"
    return None


def _vocabulary_at(name: str) -> Mapping[str, int]:
    with suppress(OSError, ValueError, KeyError):  # a model may come without a tokenizer
        path = cached_file(name, "tokenizer.json")
        vocabulary = json.loads(Path(str(path)).read_text(encoding="utf-8"))["model"]["vocab"]
        return vocabulary if isinstance(vocabulary, dict) else {token: id for id, (token, _) in enumerate(vocabulary)}
    return {}
