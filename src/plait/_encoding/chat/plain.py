"""A prompt and an answer as plain strings go in, and a `RenderedText` comes out, through no chat template."""

from __future__ import annotations

from collections.abc import Mapping

from plait._encoding.chat.cuts import ChatSlots
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.template import Template
from plait._encoding.text.tokenizer import Tokenizer


class PlainChat:
    """Renders a `template` such as "{prompt}{completion}". Its last column is the answer, which EOS follows.

    Attributes:
        reads: Maps each column of the prompt and the answer to whether a record may lack it.
    """

    def __init__(
        self, template: str, tokenizer: Tokenizer, slots: ChatSlots, *, inference: bool, supervise_all: bool
    ) -> None:
        self._tokenizer, self._slots, self._inference = tokenizer, slots, inference
        self._supervise_all = supervise_all and not inference
        *self._prompts, self._answer = Template.build([template], {}, tokenizer, "single", add_eos=False).columns
        by_column = dict.fromkeys(self._prompts, slots.user) | dict(slots.columns) | {self._answer: slots.answer}
        with_eos = Template.build([template], by_column, tokenizer, "single", add_eos=True)
        self._without_eos = Template.build([template], by_column, tokenizer, "single", add_eos=False)
        self._template = with_eos.up_to_answer() if inference else with_eos
        self.reads = {
            name: name not in self._template.columns for name in with_eos.columns if name not in slots.columns
        }

    def render(self, values: Mapping[str, str]) -> RenderedText:
        is_escaped = self._slots.user.escape and self._slots.answer.escape
        rendered = self._template.render(values) if is_escaped else self._render_unescaped(values)
        if self._supervise_all:
            rendered.turns = [(0, len(rendered.segments[0]))]
        return rendered

    def _render_unescaped(self, values: Mapping[str, str]) -> RenderedText:
        """Render texts that may have been through a chat template already, and add no second BOS or end token."""
        traits = self._tokenizer.traits
        texts = dict(values)
        bos = traits.named_tokens.get("bos_token")
        adds_bos = traits.bos_id in self._template.special_tokens[0].ids[0]
        if bos and adds_bos and self._prompts and not self._slots.user.escape:
            texts[self._prompts[0]] = texts[self._prompts[0]].removeprefix(bos)
        answer = texts[self._answer].rstrip()
        has_end_token = not self._slots.answer.escape and answer.endswith(tuple(traits.controls))
        template = self._without_eos if has_end_token and not self._inference else self._template
        rendered = template.render(texts)

        text, unsplit = rendered.segments[0], rendered.spans
        rendered.spans = list(self._slots.split_at_controls(unsplit, text))
        is_templated = rendered.spans != unsplit or has_end_token or texts != values
        start = next((span.start for span in unsplit if span.slot.supervise), None)
        if is_templated and start is not None:
            # White space after the answer's own end token is not the model's to write.
            rendered.turns = [(start, start + len(answer) if has_end_token else len(text))]
        return rendered
