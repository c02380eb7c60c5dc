"""A stream from a template over columns."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, TypeGuard

import numpy as np

from plait._core.arguments import require_one_of, suggests_options
from plait._core.errors import SourceFault, SpecError, show, suggest
from plait._core.ragged import Array
from plait._encoding.fields.items import Items
from plait._encoding.fields.node import (
    EncodeState,
    Node,
    Placement,
    Request,
    as_stored,
    compile_field,
    requests_of,
)
from plait._encoding.fields.reading import read_texts
from plait._encoding.fields.streams.crops import CroppedNode
from plait._encoding.fields.streams.documents import DocumentNode, window_shape
from plait._encoding.fields.streams.languages import Languages
from plait._encoding.fields.streams.masking import Masking
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.fields.streams.renderer import (
    AllowedAnswers,
    RenderedStream,
    Renderer,
    Unrendered,
    ends_before_answer,
)
from plait._encoding.fields.streams.stream import Stream, limit_of, without_layout
from plait._encoding.fields.streams.unique_rows import identities_of
from plait._encoding.fields.streams.word_lists import read_words
from plait._encoding.text.escaping import adopt_own_bos_and_eos
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.slot import Escape, Slot, with_default_cut
from plait._encoding.text.template import Column, Template, column_names, literal_mask
from plait._encoding.text.tokenizer import NO_SPECIAL_TOKENS, Tokenizer, TokenizerLike


@suggests_options
@dataclass(frozen=True)
class Text(RenderedStream):
    """The ids that `tokenizer` gives the whole rendered `template`.

    A template holds `{column}` or `{a.dotted.path}`, `{#2}` for the token with that id, `{@name}` or `{@name[:-1]}`
    for the tokens of a stream beside it, and `{{` and `}}` for braces.

    Args:
        pair: A template for the second segment. A member of a group may lack the first, and is then one segment.
        special_tokens: Whether the tokenizer adds its special tokens; "target" for those of a translation's target.
        add_eos: End with the tokenizer's end token, if it adds none itself.
        supervise: Put every token into `labels`. A `Slot` supervises one column.
        masking: Hide some of the columns' tokens afresh each epoch, and put those into `labels`. Not in inference.
        offsets: Add `offsets` [rows, width, 2] and `word_ids`: each token's characters and word in its column's text.
            They cover the column with this name, or with True the one that has windows, or else all.
        escape: `Slot.escape` for every column whose slot does not set it.
    """

    template: str
    tokenizer: TokenizerLike
    _: KW_ONLY
    pair: str | None = None
    special_tokens: bool | Literal["target"] = True
    add_eos: bool = False
    supervise: bool = False
    masking: Masking | None = None
    offsets: bool | str = False
    escape: Escape = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of("special_tokens", self.special_tokens, (True, False, "target"))
        require_one_of("escape", self.escape, (True, False, "always"))
        object.__setattr__(self, "tokenizer", Tokenizer.of(self.tokenizer))
        object.__setattr__(
            self, "slots", {name: with_default_cut(slot, self.tokenizer) for name, slot in self.slots.items()}
        )
        columns = _template_of(self).columns
        for name in self.slots:
            if name not in columns:
                raise SpecError(f"slots= names {name!r}, which is not in the template. {suggest(name, columns)}.")
        if not isinstance(self.offsets, bool) and self.offsets not in columns:
            cure = suggest(self.offsets, columns)
            raise SpecError(f"offsets is True or a column of the template, not {show(self.offsets)}. {cure}.")
        if not isinstance(self.masking, Masking | None):
            raise SpecError(f"masking must be a Masking, as in Masking(0.15), not {show(self.masking)}.")
        if self.masking and (self.supervise or any(slot.supervise for slot in columns.values())):
            raise SpecError("masking and supervise both make the labels. Leave one out.")


@compile_field.register
def _compile(field: Text, where: Placement) -> RenderedNode:
    column = _crop_column(field, where)
    if column and where.inference:
        side = "start" if Tokenizer.of(field.tokenizer).traits.truncation_side == "left" else "end"
        field, column = _with_slot(field, column, cut=side, fraction=None), None
    renderer = TextRenderer(field, where)
    if column:
        return CroppedNode(field, where, renderer, column)
    if shape := window_shape(renderer.template, renderer, where, (limit_of(field) or 0) + field.shift):
        return DocumentNode(field, where, renderer, shape, renderer.render)
    return RenderedNode(field, where, renderer)


@requests_of.register
def _requests(field: Text, where: Placement) -> list[Request]:
    template = _template_of(field)
    if _has_answer(template) and ends_before_answer(field, where):
        template = template.up_to_answer()
    return [Request(where.name, stream, "tokens") for stream in template.borrowed]


@as_stored.register
def _as_stored(field: Text) -> Stream:
    for column, slot in field.slots.items():
        if slot.fraction:
            field = _with_slot(field, column, fraction=None)
    stored = without_layout(field)
    if field.masking:
        vars(stored)["masking"] = Masking(1, whole_word=field.masking.whole_word)
    return stored


def _with_slot(field: Text, column: str, **options: Any) -> Text:
    changed = copy.copy(field)  # `replace` would call the `__init__` of a user's subclass
    vars(changed)["slots"] = {**field.slots, column: replace(field.slots[column], **options)}
    return changed


def is_text(node: Node) -> TypeGuard[RenderedNode]:
    return isinstance(node, RenderedNode) and isinstance(node.field, Text)


class TextRenderer(Renderer):
    """Fills a template with a record's columns. For a prompt, `template` is what comes before the answer."""

    def __init__(self, field: Text, where: Placement) -> None:
        whole = _template_of(field)
        if len(whole.contexts) > 1:
            raise SpecError(f"A slot with chunks may stand only once in the template of {where.name!r}.")
        self._where, self.tokenizer = where, field.tokenizer
        self.special_tokens = whole.special_tokens[: len(whole.segments)]
        self.has_answer, self.learns_all = _has_answer(whole), field.supervise
        self.is_prompt = self.has_answer and ends_before_answer(field, where)
        self.template = whole.up_to_answer() if self.is_prompt else whole
        self.masking = None if where.inference else field.masking
        # A wholly supervised stream beside the main one is a target, which records may lack in inference.
        is_target = field.supervise and not (self.has_answer or where.main or where.in_group)
        self.may_be_empty = is_target and where.inference
        self.borrows = tuple(self.template.borrowed)
        for stream in self.borrows:
            _check_lender(where.beside[stream], where.name, self.tokenizer)

        self._title_columns = {name for name in whole.title_columns if where.in_group or whole.columns[name].optional}
        self._hides_a_prefix = whole.title_precedes_prefix
        pieces = self.template.segments[-1 if self._hides_a_prefix else 0]
        self.opening = pieces[0] if pieces and isinstance(pieces[0], str) else ""

        self.slots = dict(self.template.columns)
        self._has_unescaped = not all(slot.escape for slot in self.slots.values())
        # In inference, a model that learnt by masking fills in the mask tokens that a record names.
        fills_masks = field.masking and where.inference and all(slot.escape is True for slot in self.slots.values())
        self._mask_token = self.tokenizer.traits.named_tokens.get("mask_token") if fills_masks else None
        self.allowed_answers = _allowed_answers(whole, field, where)
        if allowed := self.allowed_answers:
            self.slots |= {allowed.column: whole.columns[allowed.column]}

        self.reads = {name: self._may_lack(name) for name in self.slots}
        self._languages = Languages(self.tokenizer, whole.kind)
        self.also_reads = self._languages.columns
        window_column = _window_column(self.template, field, where)
        self.has_windows = window_column is not None
        self._word_lists = [self.slot_of(request) for request in where.requests if request.kind == "words"]
        self.offset_slots = self._offset_slots(field.offsets, window_column)

    def _may_lack(self, column: str) -> bool:
        is_optional = self.slots[column].optional or column in self._title_columns
        return is_optional or self.may_be_empty or column not in self.template.columns

    def _offset_slots(self, offsets: bool | str, window_column: str | None) -> list[str] | None:
        if isinstance(offsets, str):
            return [offsets]
        if offsets:
            return [window_column] if window_column else list(self.slots)
        for request in self._where.requests:
            if request.needs_offsets and self._where.inference:
                return [self.slot_of(request)]
        return None

    def slot_of(self, request: Request) -> str:
        slots = [name for name, slot in self.slots.items() if not slot.chunks]
        slot = request.slot or (slots[0] if len(slots) == 1 else None)
        if slot is None or (slot not in slots and not self.is_prompt):
            raise SpecError(f"{request.by!r} needs the slot= that its spans are in. {suggest(slot, slots)}.")
        return slot

    def read(self, items: Items, state: EncodeState) -> Unrendered:
        inference = self._where.inference
        words = {name: read_words(items, name, self.tokenizer, inference=inference) for name in self._word_lists}
        texts = {}
        for name, slot in self.slots.items():
            if name in words:
                texts[name] = [each.text for each in words[name]]
            else:
                texts[name] = read_texts(items, name, optional=self.reads[name], inherit=not slot.optional)
        values: dict[str, Sequence[Any]] = dict(texts)

        # All that a row's tokens depend on, as texts.
        inputs = [*texts.values(), *([each.identity for each in column] for column in words.values())]
        for name in self.borrows:
            lender = state.streams[self._where.beside[name].path]
            values[f"@{name}"] = [lender.ids(item) for item in range(len(items))]
            inputs.append([ids.tobytes().hex() for ids in values[f"@{name}"]])
        if languages := self._languages.read(items, inference=inference):
            inputs.append(languages)

        def render(item: int) -> RenderedText:
            own = {name: column[item] for name, column in values.items()}
            if self.may_be_empty and not any(own[name] for name in texts):
                return RenderedText([""], [], NO_SPECIAL_TOKENS)
            rendered = self.render(own)
            if languages and languages[item]:
                rendered.special_tokens = self._languages.special_tokens_with(languages[item], rendered.special_tokens)
            if words:
                starts = {name: column[item].starts for name, column in words.items()}
                rendered.word_starts = {name: each for name, each in starts.items() if each is not None}
            return rendered

        answers = texts[self.allowed_answers.column] if self.allowed_answers else ()
        return Unrendered(identities_of(inputs, len(items)), render, answers)

    def render(self, values: dict[str, Any]) -> RenderedText:
        is_untitled = bool(self._title_columns) and not any(values[name].strip() for name in self._title_columns)
        if self._hides_a_prefix and not is_untitled:
            problem = "it has a title, which would stand before the words that open the template"
            cure = "Place the title in the template, as in 'passage: {title} {text}'"
            raise SourceFault("title before the prefix", None, problem, cure)
        rendered = self.template.render(values, first=int(is_untitled))
        rendered.unescaped = self._mask_token
        # Spans and offsets count a column's characters from its first, so there its text must stay whole.
        counts_characters = bool(self._where.requests) or self.offset_slots is not None
        if self._has_unescaped and rendered.spans and not counts_characters:
            adopt_own_bos_and_eos(rendered, self.tokenizer)
        return rendered

    def are_template_tokens(self, texts: Sequence[str]) -> Array:
        return literal_mask(self.template, texts)

    def blank_rows(self) -> list[RenderedText]:
        if not self.slots or self.borrows or self.may_be_empty:
            return []
        nothing = dict.fromkeys(self.slots, "")
        return [self.template.render(nothing, first=first) for first in range(len(self.template.segments))]


def _template_of(field: Text) -> Template:
    texts = [field.template] if field.pair is None else [field.template, field.pair]
    slots = {}
    for column in (name for text in texts if isinstance(text, str) for name in column_names(text)):
        slot = field.slots.get(column) or with_default_cut(Slot(), field.tokenizer)
        slots[column] = replace(slot, escape=field.escape) if slot.escape is True else slot
    kind = {True: "single", False: None, "target": "target"}[field.special_tokens]
    return Template.build(texts, slots, field.tokenizer, kind, field.add_eos)


def _has_answer(template: Template) -> bool:
    return any(slot.supervise for slot in template.columns.values())


def _check_lender(lender: Node, borrower: str, tokenizer: Tokenizer) -> None:
    if lender.row_bounds:
        raise SpecError(f"{borrower!r} cannot borrow the tokens of {lender.name!r}, which has several rows.")
    if is_text(lender) and lender.tokenizer.traits.digest != tokenizer.traits.digest:
        raise SpecError(f"{borrower!r} borrows the tokens of {lender.name!r}, which has another tokenizer.")


def _allowed_answers(template: Template, field: Text, where: Placement) -> AllowedAnswers | None:
    column = next((name for name, slot in template.columns.items() if slot.choices), None)
    if column is None:
        return None
    if sum(slot.supervise for slot in template.columns.values()) > 1 or field.supervise:
        raise SpecError(f"The slot with choices must be all that {where.name!r} supervises.")
    made_up: dict[str, Any] = dict.fromkeys(template.columns, "a")
    made_up |= {f"@{name}": np.zeros(3, np.uint32) for name in template.borrowed}
    answers = template.columns[column].choices or ()
    return AllowedAnswers(column, answers, lambda answer: template.render(made_up | {column: answer}))


def _crop_column(field: Text, where: Placement) -> str | None:
    """Return the column that is cropped at random, if there is one, and check that the stream can have that."""
    pieces = (piece for segment in _template_of(field).segments for piece in segment)
    crops = [piece.name for piece in pieces if isinstance(piece, Column) and piece.slot.cut == "random"]
    if not crops:
        return None
    if len(crops) > 1 or any(slot.cut == "window" or slot.chunks or slot.choices for slot in field.slots.values()):
        raise SpecError(
            f"{where.name!r} may have one slot with cut='random', once in its template, and none with windows, chunks "
            "or choices."
        )
    if field.share_cut:
        raise SpecError(f"Each member draws its own crop, so {where.name!r} cannot share its cut. Leave one out.")
    return crops[0]


def _window_column(template: Template, field: Text, where: Placement) -> str | None:
    """Return the column that is cut into windows, if there is one, and check that the stream can have them."""
    columns = [piece for segment in template.segments for piece in segment if isinstance(piece, Column)]
    windows = [column for column in columns if column.slot.cut == "window"]
    if not windows:
        return None
    if len(windows) > 1 or any(slot.chunks for slot in field.slots.values()):
        raise SpecError(f"{where.name!r} may have one slot with windows, once in its template, and none with chunks.")
    if where.in_group:
        raise SpecError(f"{where.name!r} is in a group, whose members have one row each. Give it no cut='window'.")
    limit = limit_of(field)
    if limit is None:
        raise SpecError(f"The windows of {where.name!r} need a size, and its tokenizer has no limit. Pass max_length.")
    [(name, slot)] = windows
    if slot.overlap + template.special_tokens[len(template.segments) - 1].size >= limit:
        raise SpecError(
            f"overlap={slot.overlap} leaves a window of {limit} tokens no room to move on. "
            "Lower it, or raise max_length."
        )
    return name
