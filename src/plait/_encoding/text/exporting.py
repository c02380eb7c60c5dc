"""A tokenizer as the two files that transformers' `AutoTokenizer` loads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from plait._encoding.text.tokenizer import OWN_SETTINGS, Frame, Tokenizer, digest_of

_DEFINITION, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_TOKENIZER_FILES = (_DEFINITION, _SETTINGS, "vocab.*", "*.model")


def has_tokenizer(folder: Path) -> bool:
    """Whether the user has put one there. One that `export` wrote, and that is unchanged since, does not count."""
    try:
        written = json.loads((folder / _SETTINGS).read_text(encoding="utf-8"))[OWN_SETTINGS]["digest"]
        return bool(written != digest_of((folder / _DEFINITION).read_text(encoding="utf-8")))
    except (OSError, ValueError, KeyError):
        return any(path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern))


def export(tokenizer: Tokenizer, folder: Path, chat_template: str | None) -> None:
    """Write it under the generic class, which takes the definition as it is. A model's own class may build another."""
    traits, template = tokenizer.traits, chat_template or tokenizer.traits.chat_template
    definition = _definition_with_frames(tokenizer)
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * traits.takes_types, "attention_mask"],
        "padding_side": traits.padding_side,
        "truncation_side": traits.truncation_side,
        **traits.named_tokens,
        OWN_SETTINGS: {"digest": digest_of(definition), "first_position": traits.first_position},
    }
    if traits.frames["target"] != traits.frames["single"]:
        settings[OWN_SETTINGS]["target"] = traits.frames["target"]
    if traits.lacks_target_language:
        settings[OWN_SETTINGS]["lacks_target_language"] = True
    if traits.max_length:
        settings["model_max_length"] = traits.max_length
    if isinstance(template, str):
        settings["chat_template"] = template
    elif template:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    (folder / _DEFINITION).write_text(definition, encoding="utf-8")
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def _definition_with_frames(tokenizer: Tokenizer) -> str:
    """plait keeps the special tokens around a text apart from the definition. This puts them back."""
    import tokenizers

    single, pair = tokenizer.frames["single"], tokenizer.frames["pair"]
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    ids = sorted({id for frame in (single, pair) for own in frame.ids for id in own})
    special = {str(backend.id_to_token(id)): id for id in ids}
    names = {id: name for name, id in special.items()}
    processor = {
        "type": "TemplateProcessing",
        "single": _pieces(single, names),
        "pair": _pieces(pair, names),
        "special_tokens": {name: {"id": name, "ids": [id], "tokens": [name]} for name, id in special.items()},
    }
    return json.dumps(json.loads(tokenizer.definition) | {"post_processor": processor}, ensure_ascii=False)


def _pieces(frame: Frame, names: dict[int, str]) -> list[dict[str, Any]]:
    pieces: list[dict[str, Any]] = []
    for place, ids in enumerate(frame.ids):
        if place:
            pieces.append({"Sequence": {"id": "AB"[place - 1], "type_id": frame.types[2 * place - 1][0]}})
        for id, type_id in zip(ids, frame.types[2 * place], strict=True):
            pieces.append({"SpecialToken": {"id": names[id], "type_id": type_id}})
    return pieces
