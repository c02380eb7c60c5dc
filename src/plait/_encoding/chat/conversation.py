"""Runs the steps in order: one record's messages go in, and a `RenderedText` comes out."""

from __future__ import annotations

import datetime
import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._encoding.chat.checks import ChatChecker, check_arguments, check_only_assistant_is_flagged
from plait._encoding.chat.cuts import ChatSlots, Exchanges, MessageBounds, exchange_starts
from plait._encoding.chat.delimiters import TurnDelimiters
from plait._encoding.chat.formatter import ChatFormatter
from plait._encoding.chat.images import insert_images
from plait._encoding.chat.markers import escape_controls, map_strings, spells_a_control
from plait._encoding.chat.options import VARIABLES_COLUMN
from plait._encoding.chat.rendering import RenderedChat, insert_columns, render_chat
from plait._encoding.chat.template import ChatTemplate
from plait._encoding.chat.turns import Turn, TurnFinder
from plait._encoding.text.backend import SENTINEL
from plait._encoding.text.rendered import CharRange, Context, PlacedImage, RenderedText, Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import NO_SPECIAL_TOKENS, SpecialTokens, Tokenizer
from plait._encoding.vision.probing import processor_of
from plait._input.messages.messages import Message
from plait._input.messages.schemas import read_tools
from plait._input.unread import is_filled

_ESCAPED_SLOT = Slot(cut="never")
_PROMPT_DIFFERS = Note(
    "the template's generation prompt is no prefix of its training text",
    "Inference follows the template, and labels start where the two part. A variable such as enable_thinking, in "
    "template_kwargs=, may bring them together",
)
_NO_STOP = Note("a turn has no stop token", "Pass a chat_template= that ends each turn with one")


class ChatRecord(NamedTuple):
    """One record. `variables` are its `chat_template_kwargs`, and `values` the texts of other columns, by name."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}
    values: Mapping[str, str] = {}


@dataclass
class ConversationRenderer:
    """Renders the chats of one `Chat` field. `supervise` and `allow_dropped` are that field's options.

    Attributes:
        name: The column that holds the messages.
        variables: The field's `template_kwargs`.
        inference: Render a prompt: leave out a final answer, and add the generation prompt.
        shares_cut: Other rows have the same prompt, as a chosen and a rejected answer do, and are cut alike.
    """

    name: str
    tokenizer: Tokenizer
    templates: Mapping[str, ChatTemplate]
    variables: Mapping[str, Any]
    supervise: str
    slots: ChatSlots
    inference: bool
    shares_cut: bool
    allow_dropped: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._bind_template_once = lru_cache(maxsize=64)(self._bind_template)
        self._processor = processor_of(self.tokenizer)

    def render(self, record: ChatRecord, day: datetime.date | None) -> RenderedText:
        """Render a record. `day` is the date for a template that prints today's."""
        try:
            return self._render(record, day)
        except Fault as fault:
            field = fault.field or ""
            if not field or field.startswith("["):  # the steps know a message only as "[2]"
                field = self.name + field
            raise fault.in_field(field) from None

    def _render(self, record: ChatRecord, day: datetime.date | None) -> RenderedText:
        messages, tools = record.messages, record.tools or self._default_tools
        if self.inference and messages[-1].role == "assistant":
            messages = messages[:-1]
        exchanges = self._exchanges(messages)
        learnt = self._learnt_messages(messages, exchanges.last_answer)
        checker = ChatChecker(self.allow_dropped)

        # Choose the template, and fit the record to it.
        formatter, delimiters = self._template_for(record, day, has_tools=bool(tools))
        if tools and not formatter.shows_tools:
            checker.drop("schema", "the record's tools")
            tools = None
            formatter, delimiters = self._template_for(record, day, has_tools=False)
        checker.check_keys(messages, learnt, formatter.template)
        check_arguments(messages, learnt)
        if tools:
            tools = formatter.fit_tools(tools)
        messages = formatter.fit_messages(messages)

        # Render it, find the turns, and check that nothing was lost.
        chat, contexts = self._render_escaped(formatter, messages, tools, record.values, exchanges.last_answer)
        checker.check_texts(messages, chat, learnt)
        images: Sequence[PlacedImage] = ()
        if self._processor:
            chat, images = insert_images(chat, messages, formatter, self._processor)
        finder = TurnFinder(delimiters, messages, chat, formatter.template.keywords)
        checker.check_calls(messages, chat.text, finder.turns)
        if tools:
            checker.check_tools(tools, formatter, chat, finder.turns)

        # Say what is learnt, and what a cut may take.
        rendered = RenderedText([chat.text], [], self._special_tokens(chat.text), contexts, images=images)
        if self.inference:
            rendered.end_as_prompt()
        else:
            rendered.segments[0] += finder.missing_stop
            rendered.turns = self._supervised_ranges(messages, finder.turns, learnt, len(rendered.segments[0]))
            checker.notes += self._notes_on_turns(messages, chat, finder.turns, learnt, exchanges.last_answer)
        rendered.notes = checker.notes
        self._allow_cuts(rendered, messages, chat, exchanges, MessageBounds(delimiters, messages, chat, finder))
        return rendered

    def _special_tokens(self, text: str) -> SpecialTokens:
        """A tokenizer adds none to a chat. A processor does, unless the template has written the BOS."""
        bos = self.tokenizer.traits.named_tokens.get("bos_token")
        if self._processor and self._processor.traits.adds_special_tokens and not (bos and text.startswith(bos)):
            return self.tokenizer.special_tokens["single"]
        return NO_SPECIAL_TOKENS

    @cached_property
    def _default_tools(self) -> Sequence[dict[str, Any]] | None:
        return read_tools(self.variables.get("tools"), "tools")

    def _exchanges(self, messages: Sequence[Message]) -> Exchanges:
        learns_all = self.supervise == "all"
        answers = [n for n, each in enumerate(messages) if each.is_learnt or (learns_all and each.role == "assistant")]
        if not messages or not (answers or self.inference or learns_all):
            problem = "the conversation has no " + ("assistant turn to learn from" if messages else "prompt")
            raise Fault("no answer", None, problem, "Add one, or use spec.for_inference() for prompts")
        first_answer = last_answer = answers[-1] if answers and not self.inference else len(messages)
        if self.shares_cut and messages[0].in_prompt and not self.inference:
            # These rows have only their prompt in common, so nothing after the prompt may be cut for them all.
            first_answer = next((index for index in answers if not messages[index].in_prompt), last_answer)
        starts = exchange_starts(messages)
        return Exchanges(starts[: bisect_right(starts, first_answer)], first_answer, last_answer)

    def _learnt_messages(self, messages: Sequence[Message], last_answer: int) -> set[int]:
        """Return the indices of the assistant's messages that get labels in this row."""
        if self.inference:
            return set()
        if self.supervise == "all":
            return {n for n, each in enumerate(messages) if each.role == "assistant" and not each.switched_off}
        check_only_assistant_is_flagged(messages)
        return {last_answer} if self.supervise == "last" else {n for n, each in enumerate(messages) if each.is_learnt}

    def _template_for(
        self, record: ChatRecord, day: datetime.date | None, *, has_tools: bool
    ) -> tuple[ChatFormatter, TurnDelimiters]:
        name = "tool_use" if has_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            cure = "Use the tokenizer of a chat model, or pass chat_template="
            raise Fault("chat template", None, "the tokenizer has no chat template for messages", cure)
        for variable, value in record.variables.items():
            if variable not in self.templates[name].variables and is_filled(value):
                problem = f"it sets {show(variable)}, which the chat template does not read"
                cure = f"Correct it with map=, or leave the column out with Source(drop=[{VARIABLES_COLUMN!r}])"
                raise Fault("unknown variable", VARIABLES_COLUMN, problem, cure)
        variables = json.dumps(self._escape(record.variables, self.slots.answer)) if record.variables else "{}"
        return self._bind_template_once(name, variables, has_tools, day)

    def _bind_template(
        self, name: str, variables_json: str, has_tools: bool, day: datetime.date | None
    ) -> tuple[ChatFormatter, TurnDelimiters]:
        """Give a template its variables. Those may change what probe chats show, so each set is probed on its own."""
        formatter = ChatFormatter(self.templates[name], {**self.variables, **json.loads(variables_json)}, day)
        return formatter, TurnDelimiters(formatter, self.tokenizer, tools=has_tools)

    def _render_escaped(
        self, formatter: ChatFormatter, messages: Sequence[Message], tools: Any, values: Mapping[str, str], answer: int
    ) -> tuple[RenderedChat, list[Context]]:
        """Escape the record's texts, put other columns' `values` into the messages before `answer`, and render."""
        messages = list(map(self._escape_message, messages))
        texts, contexts = {}, []
        for name, text in values.items():
            slot = self.slots.columns[name]
            if text and slot.chunks:
                contexts.append(Context(text, name, slot))
                texts[name] = SENTINEL
            else:
                texts[name] = self._escape(text, slot)
        fragments = insert_columns(messages[:answer], texts) if texts else {}
        for index, own in fragments.items():
            messages[index] = messages[index]._replace(text="".join(fragment.text for fragment in own))
        tools = self._escape(tools, self.slots.answer) if tools else None
        return render_chat(formatter, messages, tools, fragments, prompt=self.inference), contexts

    def _escape_message(self, message: Message) -> Message:
        slot = self.slots.answer if message.role == "assistant" else self.slots.user
        is_at_risk = message.is_split and slot.escape and spells_a_control(message.text, self.slots.control_pattern)
        text = self._escape(message.joined if is_at_risk else message.text, slot)
        if message.reasoning or message.calls or message.extras:
            reasoning, calls, extras = self._escape([message.reasoning, message.calls, message.extras], slot)
            return message._replace(text=text, reasoning=reasoning, calls=calls, extras=extras)
        return message if text == message.text else message._replace(text=text)

    def _escape(self, value: Any, slot: Slot) -> Any:
        if not slot.escape:
            return value
        return map_strings(value, partial(escape_controls, control_pattern=self.slots.control_pattern), keys=True)

    def _supervised_ranges(
        self, messages: Sequence[Message], turns: Sequence[Turn], learnt: set[int], length: int
    ) -> list[CharRange]:
        """Return the characters to learn, in a text of this `length`."""
        if self.supervise != "all":
            return [(turn.start, turn.end) for turn in turns if turn.message in learnt]
        skipped = [turn for turn in turns if messages[turn.message].switched_off]
        starts, ends = [0, *(turn.end for turn in skipped)], [*(turn.start for turn in skipped), length]
        return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]

    def _notes_on_turns(
        self, messages: Sequence[Message], chat: RenderedChat, turns: Sequence[Turn], learnt: set[int], answer: int
    ) -> Iterator[Note]:
        """Note a last `answer` that inference would prompt differently, and a learnt turn that has no stop."""
        if self.supervise != "all":
            if not next(turn for turn in turns if turn.message == answer).matches_inference:
                yield _PROMPT_DIFFERS
            if not all(turn.has_stop for turn in turns if turn.message in learnt):
                yield _NO_STOP
        # Probe chats do not show what a template does to a prompt that loses texts, or that ends on an answer.
        is_unusual = chat.dropped or (answer > 0 and messages[answer - 1].role == "assistant")
        if is_unusual and not chat.text.startswith(chat.prompt_before(answer)):
            yield _PROMPT_DIFFERS

    def _allow_cuts(
        self,
        rendered: RenderedText,
        messages: Sequence[Message],
        chat: RenderedChat,
        exchanges: Exchanges,
        bounds: MessageBounds,
    ) -> None:
        """Give the rendered text its spans, and the ranges that a cut may drop whole."""
        if exchanges.last_answer < len(messages) - 1 and self.supervise != "all":
            rendered.after_answer = bounds.after_answer(exchanges.last_answer)
        if len(exchanges.starts) > 1:
            rendered.exchanges = bounds.earlier_exchanges(exchanges.starts)
        # Rows that share a prompt lose the same tokens of it, so what follows an answer must not count as prompt.
        cuts_after_answer = not (rendered.after_answer or self.shares_cut)
        rendered.spans = self.slots.spans(self.name, messages, chat, exchanges, cuts_after_answer)
        # A span on the first character of a control token's name tells the tokenizer to keep that name text.
        rendered.spans += [Span(0, position, position + 1, self.name, _ESCAPED_SLOT) for position in chat.escaped]
