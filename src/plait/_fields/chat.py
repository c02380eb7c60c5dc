"""A stream from messages, through a chat template."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from plait._core.errors import Fault, SpecError, require_one_of
from plait._core.options import suggests_options
from plait._fields.node import Node, Part, Site
from plait._fields.positions import PositionsNode
from plait._fields.rendered import Reading, Rendered, RenderedNode
from plait._fields.rows import Rows, Subset, read_texts
from plait._text.chat import Conversation
from plait._text.draft import Draft
from plait._text.messages import read_messages, read_tools
from plait._text.slot import Slot
from plait._text.template import Template
from plait._text.tokenizer import BARE, Tokenizer, TokenizerLike


@suggests_options
@dataclass(frozen=True)
class Chat(Rendered):
    """The conversation in `column`, as `role`/`content` or `from`/`value` messages.

    An over-long chat loses its oldest exchanges, then the start of the last user turn. In `slots`, "user" and
    "assistant" rule that last exchange, and with `escape=False` all turns of their role. Any other slot is a column
    whose text goes where a user turn says `{name}`, or else before the first user turn's text.

    Args:
        supervise: Every "assistant" turn with its terminator, only the "last", or "all" tokens. The first two pass
            over a message with `"weight": 0`.
        tools: The column that may hold the tools' schemas; None to ignore it.
        plain: A `Text` template for records with no messages. Its last column is the answer, and an end token follows.
        chat_template: A Jinja template to use in place of the tokenizer's.
    """

    column: str
    tokenizer: TokenizerLike
    _: KW_ONLY
    supervise: Literal["assistant", "last", "all"] = "assistant"
    tools: str | None = "tools"
    plain: str | None = None
    chat_template: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of("supervise", self.supervise, ("assistant", "last", "all"))
        object.__setattr__(self, "tokenizer", Tokenizer.of(self.tokenizer))
        if not (self.chat_template or self.tokenizer.traits.chat_template or self.plain):
            raise SpecError("The tokenizer has no chat template. Use that of a chat model, or pass chat_template=.")
        for name, slot in self.slots.items():
            if (slot.supervise and name != "assistant") or (slot.chunks and name in ("user", "assistant")):
                raise SpecError(
                    f"In a chat only 'assistant' is supervised and only a column has chunks, unlike {name!r}."
                )

    def _compile(self, site: Site) -> ChatNode:
        return ChatNode(self, site)


class ChatNode(RenderedNode):
    def __init__(self, field: Chat, site: Site) -> None:
        tokenizer = field.tokenizer
        frames = [BARE[1], tokenizer.frames["single"]] if field.plain else [BARE[1]]
        super().__init__(field, site, tokenizer, frames, answers=True)
        self.field = field
        user = field.slots.get("user", Slot(cut="start"))
        answer = field.slots.get("assistant", Slot(supervise=True))
        if not answer.supervise:
            raise SpecError("The 'assistant' slot is an answer. Write Slot(supervise=True, ...).")
        self.slots = {name: slot for name, slot in field.slots.items() if name not in ("user", "assistant")}
        source = field.chat_template or tokenizer.traits.chat_template or {}
        sources = source if isinstance(source, Mapping) else {"default": source}
        supervise = "last" if answer.choices else field.supervise
        whole = Conversation(field.column, tokenizer, sources, supervise, self.slots, user, answer, inference=False)
        self._conversation = replace(whole, inference=self.is_prompt)

        self._plain, self._plain_reads = None, {}
        if field.plain:
            *prompts, last = Template.build([field.plain], {}, tokenizer, "single", add_eos=False).columns
            slots = dict.fromkeys(prompts, user) | self.slots | {last: answer}
            plain = Template.build([field.plain], slots, tokenizer, "single", add_eos=True)
            self._plain = plain.up_to_answer() if self.is_prompt else plain
            self._plain_reads = {
                name: name not in self._plain.columns for name in plain.columns if name not in self.slots
            }
        if answer.choices:
            if field.plain:
                raise SpecError("Choices have other tokens in a chat than in plain text. Leave out plain=.")
            question = {"role": "user", "content": "a"}
            self._constrain(
                field.column,
                answer.choices,
                lambda choice: whole.render(
                    [question, {"role": "assistant", "content": choice}], None, dict.fromkeys(self.slots, "")
                ),
            )
        optional = [*self._plain_reads, *filter(None, [field.tools])]
        self.reads = dict.fromkeys(optional, True) | {name: slot.optional for name, slot in self.slots.items()}
        self.reads |= {field.column: bool(field.plain)}

    def serve(self, sibling: Node) -> None:
        if isinstance(sibling, PositionsNode):
            raise SpecError(
                f"{sibling.name!r} needs a Text or Tokens stream, since a chat template may move characters."
            )
        super().serve(sibling)

    def _read(self, rows: Rows, part: Part) -> Reading:
        field = self.field
        texts = {name: read_texts(rows, name, optional=slot.optional) for name, slot in self.slots.items()}
        conversations = rows.column(field.column)
        tools = rows.column(field.tools) if field.tools else [None] * len(rows)
        plain_rows = [row for row, conversation in enumerate(conversations) if conversation is None]
        for name, optional in self._plain_reads.items():
            found = dict(zip(plain_rows, read_texts(Subset(rows, plain_rows), name, optional=optional), strict=True))
            texts[name] = [found.get(row, "") for row in range(len(rows))]
        ready: list[Any] = []
        for row, conversation in enumerate(conversations):
            values = {name: column[row] for name, column in texts.items()}
            try:
                messages = None if conversation is None else read_messages(conversation, field.column)
                ready.append((messages, read_tools(tools[row], field.tools or ""), values))
            except Fault as fault:
                rows.fail(row, fault)
                ready.append((None, None, values))
            if conversation is None and not self._plain:
                rows.fail_missing(row, field.column)

        def draft(row: int) -> Draft:
            messages, tools, values = ready[row]
            if messages:
                return self._conversation.render(messages, tools, values)
            if self._plain is None:
                return Draft([""], [], BARE[1])
            plain = self._plain.render(values)
            if field.supervise == "all" and not self.is_prompt:
                plain.turns = [(0, len(plain.segments[0]))]
            return plain

        answers = [_last_answer(messages, self.is_prompt) for messages, _, _ in ready] if self.choices else ()
        return Reading([json.dumps(row, ensure_ascii=False, default=repr) for row in ready], draft, answers)


def _last_answer(messages: list[dict[str, Any]] | None, at_end: bool) -> str:
    turns = (messages or [])[-1 if at_end else 0 :]
    return next((turn["content"] for turn in reversed(turns) if turn["role"] == "assistant"), "")
