"""Writes a `Tokenizer` as the two files that transformers' `AutoTokenizer` loads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plait._encoding.text.tokenizer import PLAIT_SETTINGS, SpecialTokens, Tokenizer, digest_of

_DEFINITION, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_TOKENIZER_FILES = (_DEFINITION, _SETTINGS, "vocab.*", "*.model")


def has_tokenizer(folder: Path) -> bool:
    """Return whether the user put a tokenizer in the folder. Unchanged files that `export` wrote do not count."""
    try:
        written = json.loads((folder / _SETTINGS).read_text(encoding="utf-8"))[PLAIT_SETTINGS]["digest"]
        return bool(written != digest_of((folder / _DEFINITION).read_text(encoding="utf-8")))
    except (OSError, ValueError, KeyError):
        return any(path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern))


def export(tokenizer: Tokenizer, folder: Path, chat_template: str | None) -> None:
    """Write the tokenizer under the generic class, since a model's own class may rebuild it differently."""
    traits = tokenizer.traits
    template = chat_template or traits.chat_template
    type_ids = ["token_type_ids"] if traits.takes_types else []
    definition = _with_post_processor(tokenizer)
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *type_ids, "attention_mask"],
        "padding_side": traits.padding_side,
        "truncation_side": traits.truncation_side,
        **traits.named_tokens,
        PLAIT_SETTINGS: {"digest": digest_of(definition), "first_position": traits.first_position},
    }
    if traits.frames["target"] != traits.frames["single"]:
        settings[PLAIT_SETTINGS]["target"] = traits.frames["target"]
    if traits.lacks_target_language:
        settings[PLAIT_SETTINGS]["lacks_target_language"] = True
    if traits.max_length:
        settings["model_max_length"] = traits.max_length
    if isinstance(template, str):
        settings["chat_template"] = template
    elif template:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    (folder / _DEFINITION).write_text(definition, encoding="utf-8")
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def as_transformers(tokenizer: Tokenizer, tokens: Mapping[str, str]) -> Any:
    """Return it as an object of transformers' generic class. `tokens` are those with a role, such as "image_token"."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    usual = {role: text for role, text in tokens.items() if role in PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_with_post_processor(tokenizer)),
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens={role: text for role, text in tokens.items() if role not in usual},
        **usual,
    )


def _with_post_processor(tokenizer: Tokenizer) -> str:
    """Return the definition with a post-processor that adds the special tokens, which plait keeps apart."""
    import tokenizers

    single, pair = tokenizer.special_tokens["single"], tokenizer.special_tokens["pair"]
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    ids = sorted({id for special_tokens in (single, pair) for entry in special_tokens.ids for id in entry})
    special = {str(backend.id_to_token(id)): id for id in ids}
    names = {id: name for name, id in special.items()}
    processor = {
        "type": "TemplateProcessing",
        "single": _processor_template(single, names),
        "pair": _processor_template(pair, names),
        "special_tokens": {name: {"id": name, "ids": [id], "tokens": [name]} for name, id in special.items()},
    }
    return json.dumps(json.loads(tokenizer.definition) | {"post_processor": processor}, ensure_ascii=False)


def _processor_template(special_tokens: SpecialTokens, names: dict[int, str]) -> list[dict[str, Any]]:
    template: list[dict[str, Any]] = []
    for index, ids in enumerate(special_tokens.ids):
        if index > 0:
            template.append({"Sequence": {"id": "AB"[index - 1], "type_id": special_tokens.types[2 * index - 1][0]}})
        for id, type_id in zip(ids, special_tokens.types[2 * index], strict=True):
            template.append({"SpecialToken": {"id": names[id], "type_id": type_id}})
    return template
