"""The language token that a translation model's tokenizer puts around a text, chosen by each record."""

from __future__ import annotations

import re

from plait._core.errors import Fault, SourceFault, not_among, show
from plait._encoding.fields.items import Items
from plait._encoding.fields.reading import read_texts
from plait._encoding.text.tokenizer import SpecialTokens, Tokenizer

_TOKEN = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__[a-z]{2,3}__")  # NLLB's and mBART's, or SeamlessM4T's
_SOURCE_COLUMNS = ("src_lang", "source_lang", "source_language")
_TARGET_COLUMNS = ("tgt_lang", "target_lang", "target_language")


class Languages:
    """`columns` may name a record's language. There are none if the tokenizer puts no such token around a text."""

    def __init__(self, tokenizer: Tokenizer, kind: str | None) -> None:
        self._ids = {name: id for name, id in tokenizer.traits.controls.items() if _TOKEN.fullmatch(name)}
        around = {id for ids in tokenizer.special_tokens[kind].ids for id in ids} if kind else set()
        self._usual = next((id for id in self._ids.values() if id in around), None)
        self._is_needed = kind == "target" and tokenizer.traits.lacks_target_language
        self.columns: tuple[str, ...] = ()
        if self._usual is not None:
            self.columns = _TARGET_COLUMNS if kind == "target" else _SOURCE_COLUMNS

    def read(self, items: Items, *, inference: bool) -> list[str]:
        """Return each item's language token, or "" for the tokenizer's own. The list is empty if it has none."""
        tokens = [""] * len(items) if self.columns else []
        for column in self.columns:
            for item, name in enumerate(read_texts(items, column, optional=True)):
                if name.strip() and not tokens[item]:
                    try:
                        tokens[item] = self._token(name.strip(), column)
                    except Fault as fault:
                        items.fail(item, fault)
        for item, token in enumerate(tokens):
            if self._is_needed and not token and not inference:
                problem = "neither the record nor the tokenizer names the target's language"
                cure = "Load the tokenizer with tgt_lang=, or give each record that column"
                items.fail(item, SourceFault("missing column", self.columns[0], problem, cure))
        return tokens

    def special_tokens_with(self, token: str, usual: SpecialTokens) -> SpecialTokens:
        return SpecialTokens(
            [[self._ids[token] if id == self._usual else id for id in ids] for ids in usual.ids], usual.types
        )

    def _token(self, name: str, column: str) -> str:
        """Find a language's token. A short code such as "de" will do if just one has it, as mBART's "de_DE" does."""
        matches = [name] if name in self._ids else [each for each in self._ids if each.strip("_").split("_")[0] == name]
        if len(matches) != 1:
            problem = f"{show(name)} names none of the tokenizer's languages, or several"
            raise not_among("unknown language", column, problem, name, self._ids)
        return matches[0]
