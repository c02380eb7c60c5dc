"""How a template opens and closes an assistant's turn, learnt from made-up chats."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

from plait._encoding.chat.forms import (
    ANSWER,
    ARGUMENT,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    RULES,
    THOUGHT,
    Forms,
    after_made_up_call,
    made_up_answer,
    made_up_message,
)
from plait._encoding.text.backend import backend_of
from plait._encoding.text.tokenizer import Tokenizer
from plait._input.messages.messages import Message


class Opening(NamedTuple):
    """What a prompt for inference has after the last message's text.

    Attributes:
        cue: All of that, as in `<|im_end|>\\n<|im_start|>assistant\\n<think>\\n`.
        header: The generation prompt, which is the cue without the last message's own end. Some templates have none.
        sought: The starts of the header, or else of the cue, longest first. A chat may show only one of those.
        agrees: Whether all that comes before the cue is the same in training.
    """

    cue: str
    header: str
    sought: Sequence[str]
    agrees: bool


class Closing(NamedTuple):
    """The `stop` at which a model ends its turn. One that is `borrowed` is the start of the next message.

    A template may have no stop at all, and put only white `space` after a turn.
    """

    stop: str
    borrowed: bool = False
    space: str = ""


class Grammar:
    """For chats with or without `tools`. Texts are compared word by word, where a token or a tag is one word."""

    def __init__(self, forms: Forms, tokenizer: Tokenizer, *, tools: bool) -> None:
        backend = backend_of(tokenizer)
        self._forms, self._tools = forms, tools
        self._words = re.compile(backend.control_pattern.pattern + r"|<[^<>\s]+>|\[/?\w+\]|\w+|(?s:.)").findall
        self._tokens = {token["content"] for token in backend.parts["added_tokens"] if token["content"].strip()}
        self.end_token = tokenizer.traits.named_tokens.get("eos_token", "")
        self.opening = lru_cache(maxsize=256)(self._opening)
        self.closing = lru_cache(maxsize=None)(self._closing)
        self.header = lru_cache(maxsize=None)(self._header)

    def common_start(self, one: str, other: str) -> str:
        pairs = zip(self._words(one), self._words(other), strict=False)
        return "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def is_token(self, text: str) -> bool:
        return text in self._tokens

    def has_only_tokens(self, text: str) -> bool:
        return all(word in self._tokens or word.isspace() for word in self._words(text))

    def _opening(self, role: str, keywords: str = "", system_keywords: str | None = None) -> Opening:
        """After a message of this `role`. Keywords in it, or in the system message, may switch the header."""
        last = made_up_message(role, f"{FOLLOW_UP} {keywords}".strip())
        question, thinking = Message("user", QUESTION), Message("assistant", RESULT, THOUGHT)
        system = [] if system_keywords is None else [Message("system", f"{RULES} {system_keywords}".strip())]
        earlier = [question, made_up_answer(calls=1) if role == "tool" else thinking]
        for chat in ([*system, *earlier, last], [*earlier, last], [last]):
            prompted = self._probe(chat, prompt=True)
            if FOLLOW_UP in prompted:
                break
        else:
            return Opening("", "", (), True) if role == "user" else self.opening("user", "", system_keywords)

        before, _, cue = prompted.rpartition(FOLLOW_UP)
        cue, unprompted = (text.removeprefix(f" {keywords}" * bool(keywords)) for text in (cue, self._after(chat)))
        if role == "tool":  # some templates name the call after its result
            cue, unprompted = after_made_up_call(cue), after_made_up_call(unprompted)
        header = cue.removeprefix(self.common_start(cue, unprompted))
        starts = accumulate(self._words(header if header.strip() else cue))
        sought = [start for start in starts if start.strip() or not cue.strip()]
        answered = self._probe([*chat, made_up_answer(calls=0)])
        return Opening(cue, header, sought[::-1], answered.startswith(before))

    def _closing(self, calls: int, next_role: str | None) -> Closing:
        """Of a turn with 0, 1 or 2 `calls`, which is the last or comes before a message of `next_role`."""
        ending, usual_role = self._ending(calls), "tool" if calls else "user"
        gap = self._gap(calls, next_role or usual_role) or self._gap(calls, usual_role)
        beyond = self._tokens_in(gap.removeprefix(self.common_start(ending, gap)))
        if not self._ending(0).strip():
            return Closing(beyond[0], borrowed=True) if beyond else Closing("", space=self._ending(0))
        own = self._stop_in(ending, calls)
        if next_role is None or own in gap or not gap or (calls and not beyond):
            return Closing(own)
        return Closing(beyond[0] if beyond else "")  # as where only the last turn ends on the end token

    def _header(self, role: str) -> str | None:
        """What comes before the text of a user's or a system message."""
        gap, closing = self._gap(0, role), self.closing(0, role)
        if not gap or closing.stop not in gap:
            return None
        return gap[gap.index(closing.stop) + (0 if closing.borrowed else len(closing.stop)) :].lstrip()

    def _stop_in(self, ending: str, calls: int) -> str:
        if calls and (usual := self.closing(0, None).stop) in ending:
            return usual
        if self.end_token and self.end_token in ending:
            return self.end_token
        tokens = self._tokens_in(ending)
        if tokens or calls:
            return (tokens or self._words(ending.strip()) or [self.closing(0, None).stop])[-1]
        return ending.strip()

    def _ending(self, calls: int) -> str:
        """What follows the last turn's last text and belongs to that turn."""
        chat = [Message("user", QUESTION), made_up_answer(calls)]
        return self._after(chat, ARGUMENT if calls else ANSWER).removesuffix(self._trailer)

    @cached_property
    def _trailer(self) -> str:
        """What ends every chat, whoever spoke last: an end token, or a generation prompt that was not asked for."""
        question = Message("user", QUESTION)
        ending, gap = self._after([question, made_up_answer(0)], ANSWER), self._gap(0, "user")
        shared = self._tokens_in(self.common_start(ending, gap))
        if gap.startswith(ending.rstrip()) or not shared:
            return ""
        rest = ending.partition(self.end_token if self.end_token in shared else shared[0])[2]
        return rest if self._after([question], QUESTION).endswith(rest) else ""

    def _gap(self, calls: int, next_role: str) -> str:
        """Between a turn's last text and the next message's, or nothing if the template shows no such thing."""
        answer = made_up_answer(calls)
        following = [made_up_message(next_role, FOLLOW_UP), *[made_up_message("tool", RESULT)] * (calls - 1)]
        text = self._probe([Message("user", QUESTION), answer, *following[: 2 if next_role == "tool" else 1]])
        _, found, gap = text.partition(FOLLOW_UP)[0].rpartition(ARGUMENT if calls else ANSWER)
        return gap if found and FOLLOW_UP in text else ""

    def _after(self, chat: Sequence[Message], text: str = FOLLOW_UP) -> str:
        _, found, rest = self._probe(chat).rpartition(text)
        return rest if found else ""

    def _probe(self, chat: Sequence[Message], *, prompt: bool = False) -> str:
        return self._forms.probe(chat, tools=self._tools, prompt=prompt)

    def _tokens_in(self, text: str) -> list[str]:
        return [word for word in self._words(text) if word in self._tokens]
