"""A prompt with options of its own, of which one is right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from plait._core.arguments import require_one_of, suggests_options
from plait._core.errors import SpecError, show
from plait._encoding.fields import Group, Take, Text, Value
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.template import column_names
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._input.adapters import Adapter
from plait.recipes._options import LayoutOptions, before_answer, is_causal


@suggests_options
def multiple_choice(
    tok: TokenizerLike,
    *,
    prompt: str = "{prompt}",
    choices: str | Sequence[str] = "choices",
    causal: bool | None = None,
    max_length: int | None = None,
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> Spec:
    """The group `options` with `text`, and `label`: the place of the right option, from 0.

    Args:
        prompt: A template over the record's columns.
        choices: The column with the list of options, the start of numbered columns such as "ending", or their names.
        causal: Whether a row is the prompt, a space and the supervised option, for a language model to score. If not,
            it is the pair of the two. By default it is, unless the tokenizer ends each text with a special token.
    """
    require_one_of("causal", causal, (None, True, False))
    columns = column_names(prompt) if isinstance(prompt, str) else []
    if not columns or "option" in columns:
        raise SpecError(
            f"prompt is a template with columns other than 'option', such as '{{question}}', not {show(prompt)}."
        )
    tok = Tokenizer.of(tok)
    if is_causal(tok) if causal is None else causal:
        slots = {name: Slot(cut="start") for name in columns} | {"option": Slot(supervise=True, continues=True)}
        template = before_answer(prompt) + "{option}"
        text = Text(template, tok, max_length=max_length, slots=slots, share_cut=True, escape=escape, **options)
    else:
        text = Text(prompt, tok, pair="{option}", max_length=max_length, escape=escape, **options)
    fields = {"options": Group(Take("options"), {"text": text}), "label": Value("label", "int64")}
    reading = {"choices": choices if isinstance(choices, str) else list(choices), "prompt": columns}
    return Spec(fields, keep=keep, adapter=Adapter("options", reading))
