"""A stream from messages, through a chat template."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from plait._core.arguments import require_one_of, suggests_options
from plait._core.errors import Fault, SpecError, show, suggest
from plait._core.notes import Note
from plait._encoding.chat.conversation import ChatRecord, ConversationRenderer
from plait._encoding.chat.cuts import ChatSlots
from plait._encoding.chat.markers import MARKER_PREFIX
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
from plait._encoding.fields.items import Items, SomeItems
from plait._encoding.fields.node import EncodeState, Placement, compile_field
from plait._encoding.fields.reading import read_texts
from plait._encoding.fields.streams.chat_images import ImageColumns, refuse_image_tokens, refuse_images
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.fields.streams.renderer import (
    AllowedAnswers,
    RenderedStream,
    Renderer,
    Unrendered,
    ends_before_answer,
)
from plait._encoding.fields.streams.unique_rows import short_identity
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import NO_SPECIAL_TOKENS, TokenizerLike
from plait._encoding.vision.probing import processor_of, tokenizer_of
from plait._input.images import StoredImage
from plait._input.messages.image_columns import IMAGE_COLUMNS
from plait._input.messages.messages import Message, read_messages, with_results_in_order
from plait._input.messages.schemas import read_tools


@suggests_options
@dataclass(frozen=True)
class Chat(RenderedStream):
    """The conversation in `column`, as `role`/`content` or `from`/`value` messages.

    An over-long chat loses its oldest exchanges, then the start of the last question. In `slots`, "user" and
    "assistant" rule that last exchange, and with `escape=False` all turns of their role. Any other slot is a column
    whose text goes where a user turn says `{name}`, or else before the first user turn's text.

    With a model's processor as its `tokenizer`, messages may have images: in their parts, or in a column `images`.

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
        object.__setattr__(self, "tokenizer", tokenizer_of(self.tokenizer))
        templates = templates_of(self.tokenizer, self.chat_template)
        if not (templates or self.plain):
            raise SpecError("The tokenizer has no chat template. Use that of a chat model, or pass chat_template=.")
        object.__setattr__(self, "template_kwargs", checked_variables(self.template_kwargs, templates))
        object.__setattr__(self, "date", checked_date(self.date, templates))
        object.__setattr__(self, "allow_dropped", checked_droppable(self.allow_dropped))
        for name, slot in self.slots.items():
            if slot.cut in ("window", "random") or slot.suffix:
                raise SpecError(
                    f"A chat's slots have no windows, no random crops and no suffix, unlike {name!r}. Use a Text."
                )
            if (slot.supervise and name != "assistant") or (slot.chunks and name in ("user", "assistant")):
                raise SpecError(
                    f"In a chat only 'assistant' is supervised and only a column has chunks, unlike {name!r}."
                )


_AFTER_THE_LAST_ANSWER = Note(
    "messages after the last answer are in no row", "End the conversation with an answer to learn"
)


@compile_field.register
def _compile(field: Chat, where: Placement) -> RenderedNode:
    return RenderedNode(field, where, ChatRenderer(field, where))


class ChatRenderer(Renderer):
    """Renders a record's messages through the chat template, or its plain strings through the template `plain`."""

    has_answer = True
    spares_question = True

    def __init__(self, field: Chat, where: Placement) -> None:
        answer_slot = field.slots.get("assistant", Slot(supervise=True))
        _check_placement(field, where, answer_slot)
        self._field, self.tokenizer = field, field.tokenizer
        self.processor = processor_of(self.tokenizer)
        self.special_tokens = (
            [NO_SPECIAL_TOKENS, self.tokenizer.special_tokens["single"]] if field.plain else [NO_SPECIAL_TOKENS]
        )
        self.is_prompt = ends_before_answer(field, where)
        self.splits_turns = field.turns == "split" and not self.is_prompt
        self.slots = {name: slot for name, slot in field.slots.items() if name not in ("user", "assistant")}

        slots = ChatSlots(self.tokenizer, field.slots.get("user", Slot(cut="start")), answer_slot, self.slots)
        self._conversation = ConversationRenderer(
            field.column,
            self.tokenizer,
            templates_of(self.tokenizer, field.chat_template),
            field.template_kwargs or {},
            "last" if answer_slot.choices or field.turns == "split" else field.supervise,
            slots,
            inference=self.is_prompt,
            shares_cut=field.share_cut,
            allow_dropped=field.allow_dropped,
        )
        self._plain = None
        if field.plain:
            learns_all = field.supervise == "all"
            self._plain = PlainChat(
                field.plain, self.tokenizer, slots, inference=self.is_prompt, supervise_all=learns_all
            )
        if answer_slot.choices:
            self.allowed_answers = AllowedAnswers(field.column, answer_slot.choices, self._render_sample)

        reads = dict.fromkeys(self._plain.reads if self._plain else (), True)
        if field.tools:
            reads[field.tools] = True
        reads |= {name: slot.optional for name, slot in self.slots.items()}
        self.reads = reads | {field.column: bool(field.plain)}
        self.also_reads = (VARIABLES_COLUMN, *(IMAGE_COLUMNS if self.processor else ()))
        self._name = where.name

    @cached_property
    def reads_today(self) -> bool:
        conversation = self._conversation
        return self._field.date is None and reads_the_date(conversation.templates, conversation.variables)

    def read(self, items: Items, state: EncodeState) -> Unrendered:
        """Read the messages, but render nothing yet. `NewRows.render` calls `render` for each chat that is new."""
        self._refuse_a_name_for_a_template()
        column = self._field.column
        chats, plain_items = self._read_chats(items)
        identities = [json.dumps(chat, ensure_ascii=False, default=_as_json) for chat in chats]

        def render(item: int, message_count: int | None = None) -> RenderedText:
            chat = chats[item]._replace(messages=chats[item].messages[:message_count])
            if self.processor and not all(slot.escape for slot in self._field.slots.values()):
                refuse_image_tokens(identities[item], column, self.processor)
            if self._plain and item in plain_items:
                return self._plain.render(chat.values)
            if not chat.messages:  # the record is faulty, and has been reported
                return RenderedText([""], [], NO_SPECIAL_TOKENS)
            if MARKER_PREFIX in identities[item]:
                raise Fault("bad text", column, f"it holds the number {MARKER_PREFIX}, which plait uses", "Change it")
            return self._conversation.render(chat, self._date(state.today))

        if self.splits_turns:
            return _split_turns(items, chats, identities, render)
        if self.allowed_answers:
            return Unrendered(identities, render, [self._last_answer(chat.messages) for chat in chats])
        return Unrendered(identities, render)

    def _read_chats(self, items: Items) -> tuple[list[ChatRecord], Collection[int]]:
        """Return each item's messages, tools, variables and other texts, and which items have no messages."""
        field = self._field
        texts = {name: read_texts(items, name, optional=slot.optional) for name, slot in self.slots.items()}
        conversations, variables = items.column(field.column), items.column(VARIABLES_COLUMN)
        tools = items.column(field.tools) if field.tools else [None] * len(items)
        plain_texts = self._read_plain(items, [item for item, each in enumerate(conversations) if each is None])

        has_markers = field.slots.get("user", Slot()).escape != "always"
        images = ImageColumns(items, field.column, markers=has_markers) if self.processor else None

        chats = []
        for item, conversation in enumerate(conversations):
            values = {name: column[item] for name, column in texts.items()} | plain_texts.get(item, {})
            chat = ChatRecord([], values=values)
            try:
                own_tools = read_tools(tools[item], field.tools or "")
                own_variables = read_variables(variables[item], VARIABLES_COLUMN)
                if conversation is not None:
                    messages = read_messages(conversation, field.column, own_tools, keep_parts=bool(images))
                    messages = images.put_into(messages, item) if images else refuse_images(messages, field.column)
                    chat = ChatRecord(with_results_in_order(messages), own_tools, own_variables, values)
                elif own_tools or own_variables:
                    raise _no_template(str(field.tools) if own_tools else VARIABLES_COLUMN)
                elif images and images.of(item)[1]:
                    raise _no_template(images.of(item)[0])
            except Fault as fault:
                items.fail(item, fault)
            chats.append(chat)
        return chats, plain_texts.keys()

    def _read_plain(self, items: Items, chosen: list[int]) -> dict[int, dict[str, str]]:
        """Read the columns of `plain` for the chosen items, which have no messages."""
        some = SomeItems(items, chosen)
        if self._plain is None:
            for number in range(len(some)):
                some.fail_missing(number, self._field.column)
            return {}
        texts = {name: read_texts(some, name, optional=optional) for name, optional in self._plain.reads.items()}
        return {item: {name: column[number] for name, column in texts.items()} for number, item in enumerate(chosen)}

    def _date(self, today: datetime.date) -> datetime.date | None:
        """Return the date for the template. None if the store's key does not cover it, so it must not be printed."""
        if self._field.date:
            return datetime.date.fromisoformat(str(self._field.date))
        return today if self.reads_today else None

    def _last_answer(self, messages: Sequence[Message]) -> str:
        """Return the text of the last answer that is learnt. A prompt has one only if its last message is an answer."""
        if self.is_prompt:
            return messages[-1].joined if messages and messages[-1].role == "assistant" else ""
        return next((message.joined for message in reversed(messages) if message.is_learnt), "")

    def _render_sample(self, answer: str) -> RenderedText:
        chat = ChatRecord([Message("user", "a"), Message("assistant", answer)], values=dict.fromkeys(self.slots, ""))
        try:
            return replace(self._conversation, inference=False).render(chat, datetime.date.today())
        except Fault as fault:
            problem = f"The choices of {self._name!r} cannot be rendered: {fault.problem}"
            raise SpecError(f"{problem}. {fault.cure}.") from None

    def _refuse_a_name_for_a_template(self) -> None:
        """This is checked here and not in the field, so that a spec that was saved with such a name still loads."""
        given, own = self._field.chat_template, self.tokenizer.traits.chat_template
        names = own if isinstance(own, Mapping) else {}
        if given and given not in names and "{{" not in given and "{%" not in given:
            cure = suggest(given, names) if names else "Pass the template's own text"
            raise SpecError(f"chat_template={show(given)} is no Jinja template, nor one of the tokenizer's. {cure}.")


def _check_placement(field: Chat, where: Placement, answer_slot: Slot) -> None:
    if not answer_slot.supervise:
        raise SpecError("The 'assistant' slot is an answer. Write Slot(supervise=True, ...).")
    if answer_slot.choices and field.plain:
        raise SpecError("Choices have other tokens in a chat than in plain text. Leave out plain=.")
    if field.tokenizer.traits.processor and (where.requests or any(slot.chunks for slot in field.slots.values())):
        raise SpecError(f"{where.name!r} has chunks or lends its ids, so it takes no images. Pass processor.tokenizer.")
    if field.turns == "split" and where.in_group:
        raise SpecError(f"{where.name!r} is in a group, whose members have one row each. Leave out turns='split'.")
    for request in where.requests:
        if request.kind != "tokens":
            raise SpecError(f"{request.by!r} needs a Text or Tokens stream, since a chat template may move characters.")


def _no_template(column: str) -> Fault:
    problem = "it stands beside plain strings, which go through no chat template that could show it"
    cure = f"Write the prompt and the completion as messages, or leave it out with Source(drop=[{show(column)}])"
    return Fault("unread column", column, problem, cure)


def _split_turns(
    items: Items, chats: list[ChatRecord], identities: list[str], render: Callable[[int, int | None], RenderedText]
) -> Unrendered:
    """Make a row for each turn that is learnt, which ends with that turn.

    A record with no such turn stays one whole row, so that rendering it reports the fault.
    """
    rows: list[tuple[int, int | None]] = []  # each row's item, and how many of its messages the row has
    answers, sizes = [], []
    for item, chat in enumerate(chats):
        learnt = [number for number, message in enumerate(chat.messages) if message.is_learnt]
        if learnt and learnt[-1] < len(chat.messages) - 1:
            items.note(item, _AFTER_THE_LAST_ANSWER)
        rows += [(item, number + 1) for number in learnt] or [(item, None)]
        answers += [chat.messages[number].joined for number in learnt] or [""]
        sizes.append(max(len(learnt), 1))
    digests = [short_identity(identity) for identity in identities]
    return Unrendered(
        [f"{digests[item]} {count}" for item, count in rows], lambda row: render(*rows[row]), answers, sizes
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, StoredImage):
        return value.checksum.hex()
    return value.tolist() if hasattr(value, "tolist") else repr(value)
