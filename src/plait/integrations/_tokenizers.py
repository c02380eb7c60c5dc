"""Compare a spec's tokenizer with a model's."""

from __future__ import annotations

from typing import Any

from plait._core.errors import show
from plait._encoding.text.backend import backend_of
from plait._encoding.text.tokenizer import Tokenizer

PROBE = "Owls hunt at night, and the 12 ferries of Tromsø don't wait"


def tokenizer_difference(own: Tokenizer, given: Any) -> str | None:
    """Say how a tokenizer of transformers differs from the spec's `own`, or return None.

    `given` may have gained special tokens, such as one to pad with, since no text is tokenized to them.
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
