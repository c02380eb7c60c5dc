"""Learns from probe chats what a template writes around an assistant's turn: a generation prompt, and a stop."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

from plait._encoding.chat.formatter import (
    ANSWER,
    ARGUMENT,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    SYSTEM,
    THOUGHT,
    ChatFormatter,
    after_probe_call,
    probe_answer,
    probe_message,
)
from plait._encoding.text.backend import backend_of
from plait._encoding.text.tokenizer import Tokenizer
from plait._input.messages.messages import Message


class GenerationPrompt(NamedTuple):
    r"""What a prompt for inference has after the text of its last message. Under ChatML:

        suffix    "<|im_end|>\n<|im_start|>assistant\n"
        header    "<|im_start|>assistant\n"
        prefixes  ["<|im_start|>assistant\n", "<|im_start|>assistant", "<|im_start|>"]

    Attributes:
        suffix: All of that text.
        header: What `add_generation_prompt` adds. Some templates add nothing.
        prefixes: The starts of the header, or else of the suffix, longest first. A chat for training may hold only a
            start, as when the header ends on a "<think>" that earlier turns lack.
        matches_training: Whether the text before the suffix stays the same once an answer follows.
    """

    suffix: str
    header: str
    prefixes: Sequence[str]
    matches_training: bool


class TurnEnd(NamedTuple):
    """How an assistant's turn ends. Under ChatML that is `TurnEnd("<|im_end|>")`.

    Attributes:
        stop: The text at which a model stops. Some templates have none.
        opens_next_message: Whether the stop is really the start of the next message, as GLM's "<|user|>" is.
        space: The white space after a turn, under a template that has no stop.
    """

    stop: str
    opens_next_message: bool = False
    space: str = ""


class TurnDelimiters:
    """The delimiters of one template, for chats with `tools` or without. Each is learnt when it is first asked for.

    Outputs are compared word by word, and a control token or a tag such as `<think>` counts as one word.
    """

    def __init__(self, formatter: ChatFormatter, tokenizer: Tokenizer, *, tools: bool) -> None:
        backend = backend_of(tokenizer)
        self._formatter, self._tools = formatter, tools
        self._words = re.compile(backend.control_pattern.pattern + r"|<[^<>\s]+>|\[/?\w+\]|\w+|(?s:.)").findall
        self.added_tokens = {token["content"] for token in backend.config["added_tokens"] if token["content"].strip()}
        self.eos = tokenizer.traits.named_tokens.get("eos_token", "")
        self.generation_prompt = lru_cache(maxsize=256)(self._generation_prompt)
        self.turn_end = cache(self._turn_end)
        self.header = cache(self._header)

    def common_prefix(self, first: str, second: str) -> str:
        pairs = zip(self._words(first), self._words(second), strict=False)
        return "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def has_only_added_tokens(self, text: str) -> bool:
        return all(word in self.added_tokens or word.isspace() for word in self._words(text))

    def _generation_prompt(self, role: str, keywords: str = "", system_keywords: str | None = None) -> GenerationPrompt:
        """Learn the generation prompt after a message of this `role`.

        Keywords such as "/no_think", in that message or in the system message, may change it. `system_keywords` is None
        for a chat that has no system message.
        """
        last = probe_message(role, f"{FOLLOW_UP} {keywords}".strip())
        system = [] if system_keywords is None else [Message("system", f"{SYSTEM} {system_keywords}".strip())]
        answer = probe_answer(calls=1) if role == "tool" else Message("assistant", RESULT, reasoning=THOUGHT)
        history = [Message("user", QUESTION), answer]
        for chat in ([*system, *history, last], [*history, last], [last]):  # the fullest that the template takes
            prompt = self._probe(chat, prompt=True)
            if FOLLOW_UP in prompt:
                break
        else:
            if role == "user":
                return GenerationPrompt("", "", (), matches_training=True)
            return self.generation_prompt("user", "", system_keywords)

        before, _, suffix = prompt.rpartition(FOLLOW_UP)
        message_end = self._text_after(FOLLOW_UP, chat)
        if keywords:
            suffix, message_end = suffix.removeprefix(f" {keywords}"), message_end.removeprefix(f" {keywords}")
        if role == "tool":  # some templates name the call after its result
            suffix, message_end = after_probe_call(suffix), after_probe_call(message_end)
        header = suffix.removeprefix(self.common_prefix(suffix, message_end))
        prefixes = accumulate(self._words(header if header.strip() else suffix))
        telling = [prefix for prefix in prefixes if prefix.strip() or not suffix.strip()]
        answered = self._probe([*chat, probe_answer(calls=0)])
        return GenerationPrompt(suffix, header, telling[::-1], answered.startswith(before))

    def _turn_end(self, calls: int, next_role: str | None) -> TurnEnd:
        """Learn how a turn with 0, 1 or 2 `calls` ends before a message of `next_role`, or before nothing for None."""
        usual_role = "tool" if calls else "user"
        ending = self._last_turn_ending(calls)
        between = self._text_between(calls, next_role or usual_role) or self._text_between(calls, usual_role)
        later_tokens = self._added_tokens_in(between.removeprefix(self.common_prefix(ending, between)))
        if not self._last_turn_ending(0).strip():  # the template writes nothing to end a turn
            if later_tokens:
                return TurnEnd(later_tokens[0], opens_next_message=True)
            return TurnEnd("", space=self._last_turn_ending(0))
        stop = self._stop_in(ending, calls)
        if next_role is None or stop in between or not between or (calls and not later_tokens):
            return TurnEnd(stop)
        return TurnEnd(later_tokens[0] if later_tokens else "")  # as where only the last turn ends on EOS

    def _header(self, role: str) -> str | None:
        r"""Learn what comes before the text of a user's or a system message, such as "<|im_start|>user\n"."""
        between, end = self._text_between(0, role), self.turn_end(0, role)
        if not between or end.stop not in between:
            return None
        start = between.index(end.stop)
        if not end.opens_next_message:
            start += len(end.stop)
        return between[start:].lstrip()

    def _stop_in(self, ending: str, calls: int) -> str:
        """Pick the stop out of all that a template writes after a turn's last text."""
        if calls and (usual := self.turn_end(0, None).stop) in ending:
            return usual
        if self.eos and self.eos in ending:
            return self.eos
        if tokens := self._added_tokens_in(ending):
            return tokens[-1]
        if not calls:
            return ending.strip()
        words = self._words(ending.strip())
        return words[-1] if words else self.turn_end(0, None).stop

    def _last_turn_ending(self, calls: int) -> str:
        """Return what follows the last text of a chat's last turn, and still belongs to that turn."""
        chat = [Message("user", QUESTION), probe_answer(calls)]
        return self._text_after(ARGUMENT if calls else ANSWER, chat).removesuffix(self._footer)

    @cached_property
    def _footer(self) -> str:
        """What ends every chat, whoever spoke last: an end token, or a generation prompt that was not asked for."""
        question = Message("user", QUESTION)
        ending, between = self._text_after(ANSWER, [question, probe_answer(0)]), self._text_between(0, "user")
        shared = self._added_tokens_in(self.common_prefix(ending, between))
        if between.startswith(ending.rstrip()) or not shared:
            return ""
        footer = ending.partition(self.eos if self.eos in shared else shared[0])[2]
        return footer if self._text_after(QUESTION, [question]).endswith(footer) else ""

    def _text_between(self, calls: int, next_role: str) -> str:
        """Return what lies between a turn's last text and the next message's text, or "" if either is not shown."""
        chat = [Message("user", QUESTION), probe_answer(calls), probe_message(next_role, FOLLOW_UP)]
        if next_role == "tool" and calls > 1:  # each call needs its result
            chat.append(probe_message("tool", RESULT))
        before, has_next, _ = self._probe(chat).partition(FOLLOW_UP)
        _, has_turn, between = before.rpartition(ARGUMENT if calls else ANSWER)
        return between if has_turn and has_next else ""

    def _text_after(self, text: str, chat: Sequence[Message]) -> str:
        _, found, rest = self._probe(chat).rpartition(text)
        return rest if found else ""

    def _probe(self, chat: Sequence[Message], *, prompt: bool = False) -> str:
        return self._formatter.probe(chat, tools=self._tools, prompt=prompt)

    def _added_tokens_in(self, text: str) -> list[str]:
        return [word for word in self._words(text) if word in self.added_tokens]
