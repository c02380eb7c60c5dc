"""A stream from messages, through a chat template."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from plait._core.arguments import require_one_of, suggests_options
from plait._core.errors import Fault, SpecError, show, suggest
from plait._core.notes import Note
from plait._encoding.chat.conversation import Conversation, Dialogue
from plait._encoding.chat.marks import PREFIX
from plait._encoding.chat.options import (
    VARIABLES_COLUMN,
    checked_date,
    checked_droppable,
    checked_variables,
    read_variables,
    reads_the_date,
    templates_of,
)
from plait._encoding.chat.plain import PlainChat
from plait._encoding.chat.spans import ChatSlots
from plait._encoding.fields.annotation import Annotation
from plait._encoding.fields.distinct_rows import Reading, short_identity
from plait._encoding.fields.node import EncodeState, FieldPath, Node
from plait._encoding.fields.rendered import Rendered, RenderedNode
from plait._encoding.fields.rows import Rows, Subset, read_texts
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import BARE, Tokenizer, TokenizerLike
from plait._input.messages.messages import Message, read_messages
from plait._input.messages.schemas import read_tools


@suggests_options
@dataclass(frozen=True)
class Chat(Rendered):
    """The conversation in `column`, as `role`/`content` or `from`/`value` messages.

    An over-long chat loses its oldest exchanges, then the start of the last question. In `slots`, "user" and
    "assistant" rule that last exchange, and with `escape=False` all turns of their role. Any other slot is a column
    whose text goes where a user turn says `{name}`, or else before the first user turn's text.

    Args:
        supervise: Every "assistant" turn through its stop token, only the "last", or "all" tokens. Each passes
            over a message that is switched off, as by `"weight": 0` or `"loss": false`.
        tools: The column that may hold the tools' schemas; None to ignore it.
        plain: A `Text` template for records with no messages. Its last column is the answer, and an end token follows.
        chat_template: A Jinja template to use in place of the tokenizer's, or the name of one of the tokenizer's.
        template_kwargs: Variables for the template. Those in a record's `chat_template_kwargs` come first.
        date: The day for a template that prints today's, such as "2026-01-31".
        turns: The "whole" conversation is one row. "split" gives a row for each turn that is learnt, with the history
            as the model saw it then, which suits a template that drops earlier reasoning.
        allow_dropped: What the template may leave out, where that would be a bad record: "reasoning", a "system"
            message, the "text" beside a call or part of a text, and all or part of a tool's "schema".
    """

    column: str
    tokenizer: TokenizerLike
    _: KW_ONLY
    supervise: Literal["assistant", "last", "all"] = "assistant"
    tools: str | None = "tools"
    plain: str | None = None
    chat_template: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    date: str | datetime.date | None = None
    turns: Literal["whole", "split"] = "whole"
    allow_dropped: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of("supervise", self.supervise, ("assistant", "last", "all"))
        require_one_of("turns", self.turns, ("whole", "split"))
        if self.turns == "split" and self.supervise != "assistant":
            raise SpecError(
                f"turns='split' learns each assistant turn in its own row. Leave out supervise={self.supervise!r}."
            )
        object.__setattr__(self, "tokenizer", Tokenizer.of(self.tokenizer))
        templates = templates_of(self.tokenizer, self.chat_template)
        if not (templates or self.plain):
            raise SpecError("The tokenizer has no chat template. Use that of a chat model, or pass chat_template=.")
        object.__setattr__(self, "template_kwargs", checked_variables(self.template_kwargs, templates))
        object.__setattr__(self, "date", checked_date(self.date, templates))
        object.__setattr__(self, "allow_dropped", checked_droppable(self.allow_dropped))
        for name, slot in self.slots.items():
            if slot.cut == "window" or slot.suffix:
                raise SpecError(f"A chat's slots have no windows and no suffix, unlike {name!r}. Use a Text for those.")
            if (slot.supervise and name != "assistant") or (slot.chunks and name in ("user", "assistant")):
                raise SpecError(
                    f"In a chat only 'assistant' is supervised and only a column has chunks, unlike {name!r}."
                )

    def _compile(self, where: FieldPath) -> ChatNode:
        return ChatNode(self, where)


class ChatNode(RenderedNode):
    def __init__(self, field: Chat, where: FieldPath) -> None:
        tokenizer = field.tokenizer
        frames = [BARE[1], tokenizer.frames["single"]] if field.plain else [BARE[1]]
        super().__init__(field, where, tokenizer, frames, answers=True)
        self.field, self._rules = field, replace(self._rules, spares_question=True)
        answer = field.slots.get("assistant", Slot(supervise=True))
        if not answer.supervise:
            raise SpecError("The 'assistant' slot is an answer. Write Slot(supervise=True, ...).")
        self.slots = {name: slot for name, slot in field.slots.items() if name not in ("user", "assistant")}
        slots = ChatSlots(tokenizer, field.slots.get("user", Slot(cut="start")), answer, self.slots)
        splits = field.turns == "split"
        if splits and where.in_group:
            raise SpecError(f"{self.name!r} is in a group, whose members have one row each. Leave out turns='split'.")
        self.row_bounds = self.names.row_bounds if splits and not self.is_prompt else None
        self._conversation = Conversation(
            field.column,
            tokenizer,
            templates_of(tokenizer, field.chat_template),
            field.template_kwargs or {},
            "last" if answer.choices or splits else field.supervise,
            slots,
            inference=self.is_prompt,
            shares_cut=field.share_cut,
            allow_dropped=field.allow_dropped,
        )
        self._plain = None
        if field.plain:
            everything = field.supervise == "all"
            self._plain = PlainChat(field.plain, tokenizer, slots, inference=self.is_prompt, supervise_all=everything)
        if answer.choices:
            if field.plain:
                raise SpecError("Choices have other tokens in a chat than in plain text. Leave out plain=.")
            self._constrain(field.column, answer.choices, self._made_up_row)
        optional = [*(self._plain.reads if self._plain else ()), *filter(None, [field.tools])]
        self.reads = dict.fromkeys(optional, True) | {name: slot.optional for name, slot in self.slots.items()}
        self.reads |= {field.column: bool(field.plain)}
        self.also_reads = (VARIABLES_COLUMN,)

    @cached_property
    def reads_today(self) -> bool:
        conversation = self._conversation
        return self.field.date is None and reads_the_date(conversation.templates, conversation.variables)

    def serve(self, sibling: Node) -> None:
        if isinstance(sibling, Annotation):
            raise SpecError(
                f"{sibling.name!r} needs a Text or Tokens stream, since a chat template may move characters."
            )
        super().serve(sibling)

    def _read(self, rows: Rows, state: EncodeState) -> Reading:
        self._refuse_a_name_for_a_template()
        field = self.field
        texts = {name: read_texts(rows, name, optional=slot.optional) for name, slot in self.slots.items()}
        conversations, variables = rows.column(field.column), rows.column(VARIABLES_COLUMN)
        tools = rows.column(field.tools) if field.tools else [None] * len(rows)
        plain_rows = [row for row, conversation in enumerate(conversations) if conversation is None]
        plain_texts = self._read_plain(Subset(rows, plain_rows))
        plain_values = {
            row: {name: texts[place] for name, texts in plain_texts.items()} for place, row in enumerate(plain_rows)
        }

        dialogues: list[Dialogue] = []
        for row, conversation in enumerate(conversations):
            values = {name: column[row] for name, column in texts.items()} | plain_values.get(row, {})
            dialogues.append(Dialogue([], values=values))
            try:
                own_tools = read_tools(tools[row], field.tools or "")
                own_variables = read_variables(variables[row], VARIABLES_COLUMN)
                if conversation is not None:
                    messages = read_messages(conversation, field.column, own_tools)
                    dialogues[row] = Dialogue(messages, own_tools, own_variables, values)
                elif own_tools or own_variables:
                    raise _no_template(str(field.tools) if own_tools else VARIABLES_COLUMN)
            except Fault as fault:
                rows.fail(row, fault)
        identities = [json.dumps(dialogue, ensure_ascii=False, default=_as_json) for dialogue in dialogues]

        def render(row: int, stop: int | None = None) -> RenderedText:
            dialogue = dialogues[row]._replace(messages=dialogues[row].messages[:stop])
            if not dialogue.messages:
                return self._plain.render(dialogue.values) if self._plain and row in plain_values else _nothing()
            if PREFIX in identities[row]:
                raise Fault("bad text", field.column, f"it holds the number {PREFIX}, which plait uses", "Change it")
            return self._conversation.render(dialogue, self._day(state.today))

        if self.row_bounds:
            return _split(rows, dialogues, identities, render)
        answers = [_last_answer(dialogue.messages, self.is_prompt) for dialogue in dialogues] if self.choices else ()
        return Reading(identities, render, answers)

    def _read_plain(self, rows: Subset) -> dict[str, list[str]]:
        """The columns of the records that have no messages."""
        if self._plain is None:
            for row in range(len(rows)):
                rows.fail_missing(row, self.field.column)
            return {}
        return {name: read_texts(rows, name, optional=optional) for name, optional in self._plain.reads.items()}

    def _day(self, today: datetime.date) -> datetime.date | None:
        """None where the store's key does not cover the date."""
        if self.field.date:
            return datetime.date.fromisoformat(str(self.field.date))
        return today if self.reads_today else None

    def _made_up_row(self, answer: str) -> RenderedText:
        dialogue = Dialogue([Message("user", "a"), Message("assistant", answer)], values=dict.fromkeys(self.slots, ""))
        try:
            return replace(self._conversation, inference=False).render(dialogue, datetime.date.today())
        except Fault as fault:
            raise SpecError(
                f"The choices of {self.name!r} cannot be rendered: {fault.problem}. {fault.cure}."
            ) from None

    def _refuse_a_name_for_a_template(self) -> None:
        """Here and not in the field, so that a spec that was saved with one still loads."""
        given, own = self.field.chat_template, self.tokenizer.traits.chat_template
        names = own if isinstance(own, Mapping) else {}
        if given and given not in names and "{{" not in given and "{%" not in given:
            cure = suggest(given, names) if names else "Pass the template's own text"
            raise SpecError(f"chat_template={show(given)} is no Jinja template, nor one of the tokenizer's. {cure}.")


def _no_template(column: str) -> Fault:
    problem = "it stands beside plain strings, which go through no chat template that could show it"
    cure = f"Write the prompt and the completion as messages, or leave it out with Source(drop=[{show(column)}])"
    return Fault("unread column", column, problem, cure)


_AFTER_THE_LAST_ANSWER = Note(
    "messages after the last answer are in no row", "End the conversation with an answer to learn"
)


def _split(
    rows: Rows, dialogues: list[Dialogue], identities: list[str], render: Callable[[int, int | None], RenderedText]
) -> Reading:
    """A row for each turn that is learnt, which ends with that turn. A record with none stays whole, for its fault."""
    ends: list[tuple[int, int | None]] = []
    answers, sizes = [], []
    for row, (messages, *_) in enumerate(dialogues):
        learnt = [number for number, message in enumerate(messages) if message.is_learnt]
        if learnt and learnt[-1] < len(messages) - 1:
            rows.note(row, _AFTER_THE_LAST_ANSWER)
        ends += [(row, number + 1) for number in learnt] or [(row, None)]
        answers += [messages[number].text for number in learnt] or [""]
        sizes.append(max(len(learnt), 1))
    digests = [short_identity(identity) for identity in identities]
    return Reading([f"{digests[row]} {stop}" for row, stop in ends], lambda end: render(*ends[end]), answers, sizes)


def _nothing() -> RenderedText:
    return RenderedText([""], [], BARE[1])


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _last_answer(messages: Any, at_end: bool) -> str:
    """Inference leaves out only an answer `at_end`."""
    turns = [turn for turn in messages[-1:] if turn.role == "assistant"] if at_end else messages
    return next((turn.text for turn in reversed(turns) if turn.is_learnt or at_end), "")
