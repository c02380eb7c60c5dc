"""The templates of `Text`: a string such as "query: {question}" and a record go in, a `RenderedText` comes out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.ragged import Array, offsets_of
from plait._encoding.text.backend import SENTINEL
from plait._encoding.text.rendered import Context, RenderedText, Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import NO_SPECIAL_TOKENS, NO_SPECIAL_TOKENS_IN_PAIR, SpecialTokens, Tokenizer

_ELEMENT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")
_STREAM_TOKENS = re.compile(r"@([^\[\]]+)(?:\[(-?\d+)?:(-?\d+)?\])?")


class Column(NamedTuple):
    """A `{name}` in a template."""

    name: str
    slot: Slot


class StreamTokens(NamedTuple):
    """A `{@stream[a:b]}` in a template: some of another stream's tokens."""

    stream: str
    bounds: slice


Element = str | Column | StreamTokens | Array
"""Literal text, a column, another stream's tokens, or the id of a `{#id}`."""


def _parse(template: str, slots: Mapping[str, Slot], tokenizer: Tokenizer) -> list[Element]:
    """Split a template, and evaluate nothing: "Q: {q}{#2}" gives ["Q: ", Column("q", Slot()), array([2])]."""
    if not isinstance(template, str):
        raise SpecError(f"A template is a string such as 'query: {{question}}', not {show(template)}.")
    if re.search("[\ud800-\udfff]", template):
        raise SpecError(f"The template {show(template)} holds half of a surrogate pair. Remove that escape.")
    elements: list[Element] = []
    for match in _ELEMENT.finditer(template):
        text, name = match[0], match[1]
        if text in "{}" or (name and '"' in name) or SENTINEL in text:
            raise SpecError(f"The template {show(template)} has a stray brace. Write {{{{ or }}}} for a literal one.")
        if name is None:
            literal = text[0] if text in ("{{", "}}") else text
            if elements and isinstance(elements[-1], str):
                elements[-1] += literal
            else:
                elements.append(literal)
        elif re.fullmatch(r"#\d+", name):
            if int(name[1:]) >= tokenizer.traits.size:
                raise SpecError(f"{text} is no token: the tokenizer has {tokenizer.traits.size:,} ids.")
            elements.append(np.array([int(name[1:])], np.uint32))
        elif reference := _STREAM_TOKENS.fullmatch(name):
            start, stop = (int(bound) if bound else None for bound in reference.groups()[1:])
            elements.append(StreamTokens(reference[1], slice(start, stop)))
        else:
            elements.append(Column(name, slots.get(name) or Slot()))
    return elements


def column_names(template: str) -> list[str]:
    return [match[1] for match in _ELEMENT.finditer(template) if match[1] and match[1][0] not in "#@"]


@dataclass
class Template:
    """A parsed template, or the two templates of a pair.

    Attributes:
        kind: Which special tokens go around a lone segment: "single", "target", or None for none at all.
        is_prompt: Whether the template stops where its answer would start.
        columns: The slot of each column, by name.
        borrowed: The names of the streams whose tokens the template takes.
        contexts: The columns that have chunks.
        special_tokens: The special tokens for one segment, and those for two.
    """

    segments: Sequence[list[Element]]
    tokenizer: Tokenizer
    kind: str | None
    is_prompt: bool = False

    def __post_init__(self) -> None:
        elements = [element for segment in self.segments for element in segment]
        self.columns = {element.name: element.slot for element in elements if isinstance(element, Column)}
        self.borrowed = [element.stream for element in elements if isinstance(element, StreamTokens)]
        self.contexts = [element for element in elements if isinstance(element, Column) and element.slot.chunks]
        special_tokens = self.tokenizer.special_tokens
        self.special_tokens = (
            [NO_SPECIAL_TOKENS, NO_SPECIAL_TOKENS_IN_PAIR]
            if self.kind is None
            else [special_tokens[self.kind], special_tokens["pair"]]
        )

    @classmethod
    def build(
        cls, texts: Sequence[str], slots: Mapping[str, Slot], tokenizer: Tokenizer, kind: str | None, add_eos: bool
    ) -> Template:
        """Parse one text for each segment. A BOS or an EOS that the tokenizer adds itself is not added twice."""
        segments = [_parse(text, slots, tokenizer) for text in texts]
        traits = tokenizer.traits
        before, after = tokenizer.special_tokens[kind].ids if kind else ([], [])
        bos = traits.named_tokens.get("bos_token")
        if bos and list(before) == [traits.bos_id] and texts[0].startswith(bos):
            segments[0] = _parse(texts[0].removeprefix(bos), slots, tokenizer)
        if add_eos and traits.eos_id not in after:
            if traits.eos_id is not None:
                segments[-1].append(np.array([traits.eos_id], np.uint32))
            elif not after:
                raise SpecError("add_eos needs a tokenizer with an end token. Set its eos_token.")
        return cls(segments, tokenizer, kind)

    @property
    def title_columns(self) -> set[str]:
        """The columns that are in the first segment of a pair, and not in the second."""
        names = [{element.name for element in segment if isinstance(element, Column)} for segment in self.segments]
        return names[0] - names[1] if len(names) > 1 else set()

    @property
    def title_precedes_prefix(self) -> bool:
        """Whether a title would come before a prefix, as in the pair of an optional "{title}" and "passage: {text}"."""
        match self.segments:
            case [[Column(slot=title)], [str(prefix), *_]]:
                return title.optional and bool(prefix.strip())
        return False

    def up_to_answer(self) -> Template:
        """Return the template for inference: "Q: {q} A: {a}" gives "Q: {q} A: "."""
        for number, segment in enumerate(self.segments):
            for index, element in enumerate(segment):
                if isinstance(element, Column) and element.slot.supervise:
                    segments = [*self.segments[:number], segment[:index]]
                    return Template(segments, self.tokenizer, self.kind, is_prompt=True)
        return self

    def render(self, values: Mapping[str, Any], *, first: int = 0) -> RenderedText:
        """Fill in `values`, which has each column's text and, under "@name", the ids of each stream that is borrowed.

        With `first=1`, the first segment of a pair is left out.
        """
        texts, spans = [], []
        inserts: list[Array | Context] = []
        special_tokens = self.special_tokens[len(self.segments) - first - 1]
        for number, elements in enumerate(self.segments[first:]):
            text = ""
            for index, element in enumerate(elements):
                if isinstance(element, str):
                    text += element
                elif isinstance(element, StreamTokens):
                    inserts.append(values[f"@{element.stream}"][element.bounds])
                    text += SENTINEL
                elif not isinstance(element, Column):
                    inserts.append(element)
                    text += SENTINEL
                elif element.slot.chunks and values[element.name]:
                    inserts.append(Context(values[element.name], element.name, element.slot))
                    text += SENTINEL
                else:
                    name, slot = element
                    value = values[name]
                    if slot.continues and index > 0 and isinstance(elements[index - 1], str):
                        text = _without_needless_space(text, value)
                    if slot.continues and number == 0 and not text.strip():
                        special_tokens = self._with_start_token(special_tokens)
                    spans.append(Span(number, len(text), len(text) + len(value), name, slot))
                    text += value
                    if slot.suffix and value.strip():
                        text += slot.suffix
            texts.append(text)
        rendered = RenderedText(texts, spans, special_tokens, inserts)
        if self.is_prompt:
            rendered.end_as_prompt()
        return rendered

    def _with_start_token(self, special_tokens: SpecialTokens) -> SpecialTokens:
        """Add BOS, or else EOS, if no token comes first. Nothing predicts a row's first token, so it has no score."""
        traits = self.tokenizer.traits
        start = traits.eos_id if traits.bos_id is None else traits.bos_id
        if special_tokens.ids[0] or start is None:
            return special_tokens
        return SpecialTokens([[start], *special_tokens.ids[1:]], [special_tokens.types[1], *special_tokens.types[1:]])


def _without_needless_space(text: str, answer: str) -> str:
    """Remove the template's space from the end of `text`, unless nothing else separates the text and the answer."""
    stripped = text.removesuffix(" ")
    if not stripped or stripped[-1].isspace() or answer[:1].isspace():
        return stripped
    return text


def literal_mask(template: Template, texts: Sequence[str]) -> Array:
    """Return a mask of the tokens that spell the template's literal text. `texts` has each token, decoded.

    Under "query: {q}", the tokens "query", ":" and " owls" give [True, True, False].
    """
    tokens = [_comparable(text) for text in texts]
    row = "".join(tokens)
    elements = [element for segment in template.segments for element in segment]
    is_literal = np.zeros(len(row), np.bool_)
    cursor = 0
    for number, element in enumerate(elements, 1):
        if isinstance(element, str) and (literal := _comparable(element)):
            found = row.rfind(literal, cursor) if number == len(elements) else row.find(literal, cursor)
            if found >= 0:
                cursor = found + len(literal)
                is_literal[found:cursor] = True
    bounds = offsets_of([len(token) for token in tokens]).tolist()
    return np.array([start < stop and is_literal[start:stop].all() for start, stop in pairwise(bounds)], np.bool_)


def _comparable(text: str) -> str:
    """Remove case and white space, which decoding may not give back."""
    return "".join(text.lower().split())
