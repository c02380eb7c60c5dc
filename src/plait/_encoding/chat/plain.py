"""A prompt and an answer that are plain strings, and so go through no chat template."""

from __future__ import annotations

from collections.abc import Mapping

from plait._encoding.chat.spans import ChatSlots
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.template import Template
from plait._encoding.text.tokenizer import Tokenizer


class PlainChat:
    """The last column of `template` is the answer. `reads` has the columns, each with whether it may be missing."""

    def __init__(
        self, template: str, tokenizer: Tokenizer, slots: ChatSlots, *, inference: bool, supervise_all: bool
    ) -> None:
        *self._prompts, self._answer = Template.build([template], {}, tokenizer, "single", add_eos=False).columns
        rules = dict.fromkeys(self._prompts, slots.user) | dict(slots.columns) | {self._answer: slots.answer}
        ended, self._unended = (Template.build([template], rules, tokenizer, "single", add) for add in (True, False))
        self._template = ended.up_to_answer() if inference else ended
        self._tokenizer, self._slots, self._inference = tokenizer, slots, inference
        self._supervise_all = supervise_all and not inference
        self.reads = {name: name not in self._template.columns for name in ended.columns if name not in slots.columns}

    def render(self, values: Mapping[str, str]) -> RenderedText:
        is_escaped = self._slots.user.escape and self._slots.answer.escape
        rendered = self._template.render(values) if is_escaped else self._templated(values)
        if self._supervise_all:
            rendered.turns = [(0, len(rendered.segments[0]))]
        return rendered

    def _templated(self, values: Mapping[str, str]) -> RenderedText:
        """Text that may bring its own start and end tokens gets no second ones."""
        traits = self._tokenizer.traits
        template, given = self._template, dict(values)
        start = traits.named_tokens.get("bos_token")
        if start and self._prompts and not self._slots.user.escape and traits.bos_id in template.frames[0].ids[0]:
            given[self._prompts[0]] = given[self._prompts[0]].removeprefix(start)
        answer = given[self._answer].rstrip()
        has_end = not self._slots.answer.escape and answer.endswith(tuple(traits.controls))
        rendered = (self._unended if has_end and not self._inference else template).render(given)

        text, whole = rendered.segments[0], rendered.spans
        rendered.spans = list(self._slots.around_controls(whole, text))
        if rendered.spans != whole or has_end or given != values:
            answers = [span for span in whole if span.slot.supervise]
            if answers and has_end:  # white space after the end token is not the model's to write
                rendered.turns = [(answers[0].start, answers[0].start + len(answer))]
            elif answers:
                rendered.turns = [(answers[0].start, len(text))]
        return rendered
