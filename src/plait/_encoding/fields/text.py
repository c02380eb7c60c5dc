"""A stream from a template over columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_one_of, suggests_options
from plait._core.arrays import Arrays
from plait._core.errors import Blank, SourceFault, SpecError, show, suggest
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.annotation import Annotation
from plait._encoding.fields.distinct_rows import Reading, identities_of
from plait._encoding.fields.languages import Languages
from plait._encoding.fields.masking import Masker, Masking
from plait._encoding.fields.node import BatchContext, EncodeState, FieldColumns, FieldPath, Node
from plait._encoding.fields.rendered import Rendered, RenderedNode
from plait._encoding.fields.rows import Rows, read_texts
from plait._encoding.fields.stream import Stream
from plait._encoding.fields.token_offsets import TokenOffsets
from plait._encoding.fields.window_slot import window_column
from plait._encoding.fields.word_lists import read_words
from plait._encoding.layouts import Layout
from plait._encoding.text.backend import backend_of
from plait._encoding.text.encoding import Rules, encode_texts
from plait._encoding.text.literals import spell_template
from plait._encoding.text.markers import adopt_own_markers
from plait._encoding.text.rendered import Kind, RenderedText
from plait._encoding.text.slot import Escape, Slot, with_default_cut
from plait._encoding.text.template import Template, column_names
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.tokenizer import BARE, Tokenizer, TokenizerLike


@suggests_options
@dataclass(frozen=True)
class Text(Rendered):
    """The ids that `tokenizer` gives the whole rendered `template`.

    A template holds `{column}` or `{a.dotted.path}`, `{#2}` for the token with that id, `{@name}` or `{@name[:-1]}`
    for the tokens of a sibling stream, and `{{` and `}}` for braces.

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
        columns = self._template().columns
        for name in self.slots.keys() - columns.keys():
            raise SpecError(f"slots= names {name!r}, which is not in the template. {suggest(name, columns)}.")
        if not isinstance(self.offsets, bool) and self.offsets not in columns:
            cure = suggest(self.offsets, columns)
            raise SpecError(f"offsets is True or a column of the template, not {show(self.offsets)}. {cure}.")
        if not isinstance(self.masking, Masking | None):
            raise SpecError(f"masking must be a Masking, as in Masking(0.15), not {show(self.masking)}.")
        if self.masking and (self.supervise or any(slot.supervise for slot in columns.values())):
            raise SpecError("masking and supervise both make the labels. Leave one out.")

    def _as_stored(self) -> Stream:
        stored = super()._as_stored()
        vars(stored)["masking"] = self.masking and Masking(1, whole_word=self.masking.whole_word)
        return stored

    def _template(self) -> Template:
        texts = [self.template] if self.pair is None else [self.template, self.pair]
        frame = {True: "single", False: None, "target": "target"}[self.special_tokens]
        names = [name for text in texts if isinstance(text, str) for name in column_names(text)]
        return Template.build(texts, {name: self._slot(name) for name in names}, self.tokenizer, frame, self.add_eos)

    def _slot(self, column: str) -> Slot:
        slot = self.slots.get(column) or with_default_cut(Slot(), self.tokenizer)
        return replace(slot, escape=self.escape) if slot.escape is True else slot

    def _compile(self, where: FieldPath) -> TextNode:
        return TextNode(self, where)


class TextNode(RenderedNode):
    """`template` is the field's own or, for a prompt, what comes before its answer.

    Attributes:
        word_lists: The slots whose columns are lists of words, since a sibling field tags them.
    """

    word_lists: tuple[str, ...] = ()
    _masker: Masker | None = None
    _offsets: TokenOffsets | None = None

    def __init__(self, field: Text, where: FieldPath) -> None:
        whole = field._template()
        answers = any(slot.supervise for slot in whole.columns.values())
        frames = whole.frames[: len(whole.segments)]
        super().__init__(field, where, field.tokenizer, frames, answers=answers, supervise_all=field.supervise)
        if len(whole.contexts) > 1:
            raise SpecError(f"A slot with chunks may stand only once in the template of {self.name!r}.")
        self.template = whole.up_to_answer() if self.is_prompt else whole
        self._languages = Languages(field.tokenizer, whole.frame)
        self.also_reads = self._languages.columns
        self.needs = tuple(self.template.borrowed)
        self._scope = self.path.removesuffix(self.name)
        # A wholly supervised stream beside the main one is a target, which inference may lack.
        self.may_be_empty = field.supervise and where.inference and not (answers or where.main or where.in_group)
        self._title = {name for name in whole.title_columns if where.in_group or whole.columns[name].optional}
        self._hides_a_prefix = whole.hides_a_prefix
        self.slots = dict(self.template.columns)
        self._has_unescaped = not all(slot.escape for slot in self.slots.values())
        fills_masks = field.masking and where.inference and all(slot.escape is True for slot in self.slots.values())
        self._mask_token = field.tokenizer.traits.named_tokens.get("mask_token") if fills_masks else None
        self._answer = next((name for name, slot in whole.columns.items() if slot.choices), None)
        if self._answer:
            answer, slot = self._answer, whole.columns[self._answer]
            if sum(other.supervise for other in whole.columns.values()) > 1 or field.supervise:
                raise SpecError(f"The slot with choices must be all that {self.name!r} supervises.")
            made_up = dict.fromkeys(whole.columns, "a") | {
                f"@{name}": np.zeros(3, np.uint32) for name in whole.borrowed
            }
            self._constrain(answer, slot.choices or (), lambda choice: whole.render(made_up | {answer: choice}))
            self.slots[answer] = slot
        self.reads = {
            name: slot.optional or self.may_be_empty or name in self._title or name not in self.template.columns
            for name, slot in self.slots.items()
        }
        if window := window_column(self.template, self):
            self.row_bounds, self._rules = self.names.row_bounds, replace(self._rules, windows=True, whole=True)
        if field.masking and not where.inference:
            self._mask(field.masking)
        if isinstance(field.offsets, str):
            self.give_offsets([field.offsets])
        elif field.offsets:
            self.give_offsets([window] if window else self.slots)

    def _mask(self, masking: Masking) -> None:
        self._masker, self.varies = Masker(masking, self.tokenizer, self.names), True
        self._rules = replace(self._rules, labelled=True, whole=True, words=masking.whole_word)
        self.inputs += ("labels",)
        self.token_columns += (self.names.lots,)

    def give_offsets(self, slots: Collection[str]) -> None:
        if self._offsets is None:
            self._offsets, self.extras = TokenOffsets(slots, self.names), ("offsets", "word_ids")
            self._rules = replace(self._rules, labelled=True, whole=True, words=True)
            self.token_columns += (self.names.starts, self.names.ends, self.names.words)

    @property
    def stands_alone(self) -> bool:
        """Whether a row's tokens depend on its own columns only, so that a table can hold them."""
        return not (self.served or self.needs or self._share_cut)

    @property
    def opening(self) -> str:
        """The template's own words before its first column."""
        pieces = self.template.segments[-1 if self._hides_a_prefix else 0]
        return pieces[0] if pieces and isinstance(pieces[0], str) else ""

    @cached_property
    def prompt(self) -> list[int]:
        if not self.opening:
            return []
        frame = self.template.frames[0]
        [token_row], _ = encode_texts([RenderedText([self.opening], [], frame)], Rules(self.tokenizer))
        return token_row.edited_ids()[: len(token_row) - len(frame.ids[-1])].tolist()

    def serve(self, sibling: Node) -> None:
        super().serve(sibling)
        if isinstance(sibling, Annotation):
            slots = [name for name, slot in self.slots.items() if not slot.chunks]
            sibling.slot = sibling.slot or (slots[0] if len(slots) == 1 else None)
            if sibling.slot not in slots and not (self.is_prompt and sibling.slot):
                raise SpecError(
                    f"{sibling.name!r} needs the slot= that its spans are in. {suggest(sibling.slot, slots)}."
                )
            sibling.row_bounds = self.row_bounds
            if sibling.reads_words:
                self.word_lists += (str(sibling.slot),)
            if sibling.leads_back and self.where.inference:
                self.give_offsets([str(sibling.slot)])
        elif isinstance(sibling, TextNode) and sibling.tokenizer.traits.digest != self.tokenizer.traits.digest:
            raise SpecError(f"{sibling.name!r} borrows the tokens of {self.name!r}, which has another tokenizer.")

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        columns = super().encode(rows, state)
        if self.where.main and not self.where.inference and (self._masker or self._learns_windows):
            for row, texts in enumerate(zip(*map(rows.column, self.slots), strict=True)):
                if all(isinstance(text, str) and (not text or text.isspace()) for text in texts):
                    rows.fail(row, Blank("blank", next(iter(self.slots)), "it has nothing to learn", "Leave it out"))
        return columns

    def _read(self, rows: Rows, state: EncodeState) -> Reading:
        backend, inference = partial(backend_of, self.tokenizer), self.where.inference
        lists = {name: read_words(rows, name, backend, inference=inference) for name in self.word_lists}
        texts = {
            name: [words.text for words in lists[name]]
            if name in lists
            else read_texts(rows, name, optional=self.reads[name], inherit=not slot.optional)
            for name, slot in self.slots.items()
        }
        values: dict[str, Sequence[Any]] = dict(texts)
        parts = [*texts.values(), *([words.identity for words in column] for column in lists.values())]
        for name in self.needs:
            ids = values[f"@{name}"] = list(map(state.siblings[self._scope + name].ids, range(len(rows))))
            parts.append([row.tobytes().hex() for row in ids])
        if languages := self._languages.read(rows, inference=inference):
            parts.append(languages)

        def render(row: int) -> RenderedText:
            own = {name: column[row] for name, column in values.items()}
            if self.may_be_empty and not any(own[name] for name in texts):
                return RenderedText([""], [], BARE[1])
            untitled = bool(self._title) and not any(own[name].strip() for name in self._title)
            if self._hides_a_prefix and not untitled:
                problem = "it has a title, which would stand before the words that open the template"
                cure = "Place the title in the template, as in 'passage: {title} {text}'"
                raise SourceFault("title before the prefix", None, problem, cure)
            rendered = self.template.render(own, first=int(untitled))
            rendered.unescaped = self._mask_token
            if languages and languages[row]:
                rendered.frame = self._languages.frame_with(languages[row], rendered.frame)
            # Annotations and offsets count a column's characters from its first, so there its slot must stay whole.
            if self._has_unescaped and rendered.spans and not (self.served or self._offsets):
                adopt_own_markers(rendered, self.tokenizer)
            if lists:
                rendered.word_starts = {
                    name: starts for name, column in lists.items() if (starts := column[row].starts) is not None
                }
            return rendered

        return Reading(identities_of(parts, len(rows)), render, texts[self._answer] if self._answer else ())

    def _columns_of(self, token_rows: list[TokenRow | None], golds: list[int], state: EncodeState) -> dict[str, Array]:
        columns = super()._columns_of(token_rows, golds, state)
        if self._masker:
            columns |= self._masker.encode(token_rows)
        if self._offsets:
            columns |= self._offsets.encode(token_rows)
        return columns

    def _lay_out_rest(
        self, stored: Array, starts: Array, canvas: Layout, batch: BatchContext, out: dict[str, Any]
    ) -> None:
        super()._lay_out_rest(stored, starts, canvas, batch, out)
        if self._masker:
            self._masker.lay_out(starts, canvas, batch, out[self.name])
        if self._offsets:
            out[self.name] |= self._offsets.lay_out(batch.columns, starts, canvas)

    def label_finder(self, columns: Arrays) -> Callable[[Array], Array] | None:
        return partial(self._masker.at, columns) if self._masker else super().label_finder(columns)

    def token_kinds(self, columns: Arrays, places: Array, texts: Sequence[str]) -> Array:
        kinds = super().token_kinds(columns, places, texts)
        return kinds if self._has_kinds else np.where(spell_template(self.template, texts), Kind.TEMPLATE, kinds)

    def are_blank(self, columns: Arrays, stored: Array) -> Array:
        if self._has_kinds:
            return super().are_blank(columns, stored)
        if not self.slots or self.needs or self.may_be_empty:
            return np.zeros(len(stored), np.bool_)
        nothing = dict.fromkeys(self.slots, "")
        blanks = [self.template.render(nothing, first=first) for first in range(len(self.template.segments))]
        token_rows, _ = encode_texts(blanks, Rules(self.tokenizer))
        keys = row_keys(Ragged.from_lists(token_row.edited_ids().tolist() for token_row in token_rows))
        return np.isin(columns[self.names.key].take(stored), keys)
