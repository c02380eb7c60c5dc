"""Templates: literal text around columns, bare token ids and other streams' tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.ragged import Array
from plait._encoding.text.backend import HOLE
from plait._encoding.text.rendered import Context, RenderedText, Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import BARE, Frame, Tokenizer

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")
_BORROWED = re.compile(r"@([^\[\]]+)(?:\[(-?\d+)?:(-?\d+)?\])?")


class Column(NamedTuple):
    name: str
    slot: Slot


class Borrowed(NamedTuple):
    """Another stream's tokens."""

    stream: str
    part: slice


Piece = str | Column | Borrowed | Array


def parse(template: str, slots: Mapping[str, Slot], tokenizer: Tokenizer) -> list[Piece]:
    """Split at `{column}`, `{#id}` and `{@stream[a:b]}`. Nothing in a template is evaluated."""
    if not isinstance(template, str):
        raise SpecError(f"A template is a string such as 'query: {{question}}', not {show(template)}.")
    if re.search("[\ud800-\udfff]", template):
        raise SpecError(f"The template {show(template)} holds half of a surrogate pair. Remove that escape.")
    pieces: list[Piece] = []
    for match in _PIECE.finditer(template):
        text, name = match[0], match[1]
        if text in "{}" or (name and '"' in name) or HOLE in text:
            raise SpecError(f"The template {show(template)} has a stray brace. Write {{{{ or }}}} for a literal one.")
        if name is None:
            literal = text[0] if text in ("{{", "}}") else text
            pieces.append(pieces.pop() + literal if pieces and isinstance(pieces[-1], str) else literal)  # type: ignore[operator]
        elif re.fullmatch(r"#\d+", name):
            if int(name[1:]) >= tokenizer.traits.size:
                raise SpecError(f"{text} is no token: the tokenizer has {tokenizer.traits.size:,} ids.")
            pieces.append(np.array([int(name[1:])], np.uint32))
        elif borrowed := _BORROWED.fullmatch(name):
            start, stop = (int(bound) if bound else None for bound in borrowed.groups()[1:])
            pieces.append(Borrowed(borrowed[1], slice(start, stop)))
        else:
            pieces.append(Column(name, slots.get(name) or Slot()))
    return pieces


def column_names(template: str) -> list[str]:
    return [match[1] for match in _PIECE.finditer(template) if match[1] and match[1][0] not in "#@"]


@dataclass
class Template:
    """The parsed segments of a stream. `frame` names the tokenizer's frame for one segment, or is None for no frame."""

    segments: Sequence[list[Piece]]
    tokenizer: Tokenizer
    frame: str | None
    stops: bool = False

    def __post_init__(self) -> None:
        pieces = [piece for segment in self.segments for piece in segment]
        self.columns = {piece.name: piece.slot for piece in pieces if isinstance(piece, Column)}
        self.borrowed = [piece.stream for piece in pieces if isinstance(piece, Borrowed)]
        self.contexts = [piece for piece in pieces if isinstance(piece, Column) and piece.slot.chunks]
        frames = self.tokenizer.frames
        self.frames = [BARE[1], BARE[2]] if self.frame is None else [frames[self.frame], frames["pair"]]

    def columns_of(self, segment: int) -> set[str]:
        return {piece.name for piece in self.segments[segment] if isinstance(piece, Column)}

    @property
    def title_columns(self) -> set[str]:
        """Those that only the first segment of a pair has."""
        return self.columns_of(0) - self.columns_of(1) if len(self.segments) > 1 else set()

    @property
    def hides_a_prefix(self) -> bool:
        """As in the pair of an optional "{title}" and "passage: {text}", whose first word is first without a title."""
        match self.segments:
            case [[Column(slot=title)], [str(prefix), *_]]:
                return title.optional and bool(prefix.strip())
        return False

    @classmethod
    def build(
        cls, texts: Sequence[str], slots: Mapping[str, Slot], tokenizer: Tokenizer, frame: str | None, add_eos: bool
    ) -> Template:
        segments = [parse(text, slots, tokenizer) for text in texts]
        traits = tokenizer.traits
        before, after = tokenizer.frames[frame].ids if frame else ([], [])
        start = traits.named_tokens.get("bos_token")
        if start and list(before) == [traits.bos_id] and texts[0].startswith(start):  # the frame brings it already
            segments[0] = parse(texts[0].removeprefix(start), slots, tokenizer)
        if add_eos and traits.eos_id not in after:
            if traits.eos_id is not None:
                segments[-1].append(np.array([traits.eos_id], np.uint32))
            elif not after:
                raise SpecError("add_eos needs a tokenizer with an end token. Set its eos_token.")
        return cls(segments, tokenizer, frame)

    def up_to_answer(self) -> Template:
        for number, segment in enumerate(self.segments):
            for place, piece in enumerate(segment):
                if isinstance(piece, Column) and piece.slot.supervise:
                    return Template([*self.segments[:number], segment[:place]], self.tokenizer, self.frame, stops=True)
        return self

    def render(self, values: Mapping[str, Any], *, first: int = 0) -> RenderedText:
        """`values` has each column's text and, under "@name", each borrowed stream's ids."""
        texts, spans = [], []
        holes: list[Array | Context] = []
        frame = self.frames[len(self.segments) - first - 1]
        for number, pieces in enumerate(self.segments[first:]):
            text = ""
            for place, piece in enumerate(pieces):
                if isinstance(piece, str):
                    text += piece
                elif not isinstance(piece, Column):
                    holes.append(values[f"@{piece.stream}"][piece.part] if isinstance(piece, Borrowed) else piece)
                    text += HOLE
                elif piece.slot.chunks and values[piece.name]:
                    holes.append(Context(values[piece.name], *piece))
                    text += HOLE
                else:
                    if piece.slot.continues and place and isinstance(pieces[place - 1], str):
                        text = _before_continuation(text, values[piece.name])
                    if piece.slot.continues and not (number or text.strip()):
                        frame = self._with_a_start(frame)
                    start = len(text)
                    text += values[piece.name]
                    spans.append(Span(number, start, len(text), *piece))
                    text += piece.slot.suffix if values[piece.name].strip() else ""
            texts.append(text)
        rendered = RenderedText(texts, spans, frame, holes)
        if self.stops:
            rendered.stop_before_answer()
        return rendered

    def _with_a_start(self, frame: Frame) -> Frame:
        """Nothing predicts a row's first token, so a text that is scored from there needs one before it."""
        traits = self.tokenizer.traits
        start = traits.eos_id if traits.bos_id is None else traits.bos_id
        if frame.ids[0] or start is None:
            return frame
        return Frame([[start], *frame.ids[1:]], [frame.types[1], *frame.types[1:]])


def _before_continuation(text: str, answer: str) -> str:
    """The text without the template's space at its end, unless that is all that parts it from the answer."""
    bare = text.removesuffix(" ")
    return bare if not bare or bare[-1].isspace() or answer[:1].isspace() else text
