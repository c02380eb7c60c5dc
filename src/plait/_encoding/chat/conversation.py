"""A conversation as a rendered text: what is supervised, what may be cut, and what the template left out."""

from __future__ import annotations

import datetime
import json
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._encoding.chat.drops import Drops
from plait._encoding.chat.exchanges import Seams, exchange_starts
from plait._encoding.chat.forms import Forms
from plait._encoding.chat.grammar import Grammar
from plait._encoding.chat.inserting import inserted
from plait._encoding.chat.keys import check_keys, check_switched_on
from plait._encoding.chat.marks import guarded, with_each_text
from plait._encoding.chat.options import VARIABLES_COLUMN
from plait._encoding.chat.rendering import Parts, Rendering, render
from plait._encoding.chat.spans import ChatSlots, Focus
from plait._encoding.chat.template import ChatTemplate
from plait._encoding.chat.turns import Turn, TurnFinder
from plait._encoding.text.backend import HOLE
from plait._encoding.text.rendered import Context, Place, RenderedText, Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import BARE, Tokenizer
from plait._input.messages.messages import Message
from plait._input.messages.schemas import read_tools
from plait._input.messages.tools import arguments_of
from plait._input.unread import is_filled

_ESCAPED = Slot(cut="never")
_OTHER_PROMPT = Note(
    "the template's generation prompt is no prefix of its training text",
    "Inference follows the template, and labels start where the two part. A variable such as enable_thinking, in "
    "template_kwargs=, may bring them together",
)
_NO_STOP = Note("a turn has no stop token", "Pass a chat_template= that ends each turn with one")


class Dialogue(NamedTuple):
    """One record. `variables` are its own for the template, and `values` the texts of other columns."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}
    values: Mapping[str, str] = {}


@dataclass
class Conversation:
    """Renders the column `name`. With `shares_cut`, a row has siblings with the same prompt.

    `allow_dropped` names what the template may leave out.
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
        self._learnt_about = lru_cache(maxsize=64)(self._learn_about)

    @cached_property
    def _default_tools(self) -> Sequence[dict[str, Any]] | None:
        return read_tools(self.variables.get("tools"), "tools")

    def render(self, dialogue: Dialogue, day: datetime.date | None) -> RenderedText:
        try:
            return self._render_dialogue(dialogue, day)
        except Fault as fault:
            field = self.name + (fault.field or "") if (fault.field or "[")[0] == "[" else fault.field
            raise fault.in_field(field) from None

    def _render_dialogue(self, dialogue: Dialogue, day: datetime.date | None) -> RenderedText:
        drops = Drops(self.allow_dropped)
        messages, tools, notes = dialogue.messages, dialogue.tools or self._default_tools, drops.notes
        if self.inference and messages[-1].role == "assistant":
            messages = messages[:-1]
        starts, focus = self._focus(messages)
        learnt = self._learnt(messages, focus)
        forms, grammar = self._template_for(dialogue, bool(tools), day)
        if tools and not forms.shows_tools:
            drops.drop("schema", "the record's tools")
            tools, (forms, grammar) = None, self._template_for(dialogue, False, day)
        notes += check_keys(messages, learnt, forms.template, drops)
        _check_arguments(messages, learnt)
        tools, messages = tools and forms.fit_tools(tools), forms.fit_messages(messages)

        rendering, holes = self._render(forms, messages, tools, dialogue.values, focus)
        drops.check_texts(messages, rendering, learnt)
        finder = TurnFinder(grammar, messages, rendering, forms.template.keywords)
        drops.check_calls(messages, rendering.text, finder.turns)
        if tools:
            drops.check_schemas(tools, forms, rendering, finder.turns)

        rendered = RenderedText([rendering.text], [], BARE[1], holes, notes=notes)
        if self.inference:
            rendered.stop_before_answer()
        else:
            rendered.segments[0] += finder.missing_stop
            rendered.turns = self._supervised(messages, finder.turns, focus, len(rendered.segments[0]), notes)
            # Made-up chats do not show what a template does to a prompt that loses texts, or that ends on an answer.
            is_odd = rendering.lost or (focus.answer > 0 and messages[focus.answer - 1].role == "assistant")
            if is_odd and not rendering.text.startswith(rendering.prompt_before(focus.answer)):
                notes.append(_OTHER_PROMPT)
        self._allow_cuts(rendered, messages, rendering, starts, focus, Seams(grammar, messages, rendering, finder))
        return rendered

    def _focus(self, messages: Sequence[Message]) -> tuple[list[int], Focus]:
        """The starts of the exchanges up to the one in focus, and that one."""
        everything = self.supervise == "all"
        answers = [n for n, each in enumerate(messages) if each.is_learnt or (everything and each.role == "assistant")]
        if not messages or not (answers or self.inference or everything):
            problem = "the conversation has no " + ("assistant turn to learn from" if messages else "prompt")
            raise Fault("no answer", None, problem, "Add one, or use spec.for_inference() for prompts")
        answer = answers[-1] if answers and not self.inference else len(messages)
        # Siblings have only their prompt in common, so nothing after it may be cut for them all.
        is_completion = self.shares_cut and messages[0].in_prompt and not self.inference
        first = next((n for n in answers if not messages[n].in_prompt), answer) if is_completion else answer
        starts = exchange_starts(messages)
        starts = starts[: bisect_right(starts, first)]
        return starts, Focus(starts[-1] if starts else 0, first, answer)

    def _learnt(self, messages: Sequence[Message], focus: Focus) -> set[int]:
        """The numbers of the assistant's messages that have labels in this row."""
        if self.inference:
            return set()
        if self.supervise == "all":
            return {n for n, each in enumerate(messages) if each.role == "assistant" and not each.switched_off}
        check_switched_on(messages)
        return {focus.answer} if self.supervise == "last" else {n for n, each in enumerate(messages) if each.is_learnt}

    def _template_for(self, dialogue: Dialogue, tools: bool, day: datetime.date | None) -> tuple[Forms, Grammar]:
        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            cure = "Use the tokenizer of a chat model, or pass chat_template="
            raise Fault("chat template", None, "the tokenizer has no chat template for messages", cure)
        for variable, value in dialogue.variables.items():
            if variable not in self.templates[name].variables and is_filled(value):
                problem = f"it sets {show(variable)}, which the chat template does not read"
                cure = f"Correct it with map=, or leave the column out with Source(drop=[{VARIABLES_COLUMN!r}])"
                raise Fault("unknown variable", VARIABLES_COLUMN, problem, cure)
        own = json.dumps(self._guarded(dialogue.variables, self.slots.answer)) if dialogue.variables else "{}"
        return self._learnt_about(name, own, tools, day)

    def _learn_about(
        self, name: str, own_variables: str, tools: bool, day: datetime.date | None
    ) -> tuple[Forms, Grammar]:
        forms = Forms(self.templates[name], {**self.variables, **json.loads(own_variables)}, day)
        return forms, Grammar(forms, self.tokenizer, tools=tools)

    def _render(
        self, forms: Forms, messages: Sequence[Message], tools: Any, values: Mapping[str, str], focus: Focus
    ) -> tuple[Rendering, list[Context]]:
        messages, holes = list(map(self._guarded_message, messages)), []
        parts: Mapping[int, Parts] = {}
        if values:
            slots = self.slots.columns
            holes = [Context(text, name, slots[name]) for name, text in values.items() if text and slots[name].chunks]
            texts = {name: self._guarded(text, slots[name]) for name, text in values.items()}
            users = [number for number, message in enumerate(messages[: focus.answer]) if message.role == "user"]
            parts = inserted(messages, users, texts | {hole.name: HOLE for hole in holes})
            for number, own in parts.items():
                messages[number] = messages[number]._replace(text="".join(text for text, _ in own))
        tools = self._guarded(tools, self.slots.answer) if tools else None
        return render(forms, messages, tools, parts, prompt=self.inference), holes

    def _guarded_message(self, message: Message) -> Message:
        slot = self.slots.answer if message.role == "assistant" else self.slots.user
        text = self._guarded(message.text, slot)
        if message.reasoning or message.calls or message.extras:
            reasoning, calls, extras = self._guarded([message.reasoning, message.calls, message.extras], slot)
            return message._replace(text=text, reasoning=reasoning, calls=calls, extras=extras)
        return message if text == message.text else message._replace(text=text)

    def _guarded(self, value: Any, slot: Slot) -> Any:
        if not slot.escape:
            return value
        return with_each_text(value, partial(guarded, controls=self.slots.controls), keys=True)

    def _supervised(
        self, messages: Sequence[Message], turns: Sequence[Turn], focus: Focus, length: int, notes: list[Note]
    ) -> list[Place]:
        if self.supervise == "all":
            skipped = [turn for turn in turns if messages[turn.message].switched_off]
            starts, ends = [0, *(turn.end for turn in skipped)], [*(turn.start for turn in skipped), length]
            return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]
        last = [turn for turn in turns if turn.message == focus.answer]
        learnt = last if self.supervise == "last" else [turn for turn in turns if messages[turn.message].is_learnt]
        if not last[0].agrees:
            notes.append(_OTHER_PROMPT)
        if not all(turn.stops for turn in learnt):
            notes.append(_NO_STOP)
        return [(turn.start, turn.end) for turn in learnt]

    def _allow_cuts(
        self,
        rendered: RenderedText,
        messages: Sequence[Message],
        rendering: Rendering,
        starts: Sequence[int],
        focus: Focus,
        seams: Seams,
    ) -> None:
        if focus.answer < len(messages) - 1 and self.supervise != "all":
            rendered.ending = seams.ending(focus.answer)
        rendered.exchanges = seams.droppable(starts) if len(starts) > 1 else []
        # Siblings' prompts lose alike, so an ending that only one of them has must not count as prompt.
        shortens_ending = not (rendered.ending or self.shares_cut)
        rendered.spans = self.slots.spans(self.name, messages, rendering, focus, shortens_ending)
        rendered.spans += [Span(0, place, place + 1, self.name, _ESCAPED) for place in rendering.guards]


def _check_arguments(messages: Sequence[Message], learnt: Collection[int]) -> None:
    """A broken call that is not learnt is history, which the model may have to recover from."""
    for number in sorted(learnt):
        for call in messages[number].calls:
            if not isinstance(arguments := arguments_of(call), dict):
                problem = f"a tool call's arguments are no JSON object, but {show(arguments)}"
                cure = "With map=, correct them or give the message 'weight': 0. Or skip it with on_error='skip'"
                raise Fault("broken arguments", f"[{number}]", problem, cure)
