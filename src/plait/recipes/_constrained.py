"""A prompt whose answer is one of a few."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from plait._core.arguments import require_one_of, suggests_options
from plait._core.errors import SpecError, show
from plait._encoding.fields import Text
from plait._encoding.spec import Spec
from plait._encoding.text.backend import backend_of
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.template import column_names
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._input.adapters import Adapter
from plait._input.adapters.labels import spelling
from plait.recipes._glue import TASKS
from plait.recipes._options import LayoutOptions, refuse_packing

_ENCODER_DECODER_KEYS = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "decoder_input_ids": "decoder.input_ids",
    "decoder_attention_mask": "decoder.attention_mask",
    "labels": "decoder.shift_labels",  # an encoder-decoder's labels line up with its logits
    "choices": "choices",
}


@suggests_options
def constrained(
    tok: TokenizerLike,
    *,
    task: str | None = None,
    prompt: str | None = None,
    answers: Sequence[str] | Mapping[Any, str] | None = None,
    max_length: int | None = None,
    decoder: Literal["causal", "none", "src", "prev_output"] | None = None,
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> Spec:
    """The model's inputs and labels, and `choices`: the answer's positions, and the ids allowed at each.

    Args:
        task: cola, sst2, mrpc, qqp, mnli, qnli or rte, for OFA's prompt and answers over lower-cased text.
        prompt: A template over the record's columns.
        answers: A mapping from each `label` to its answer, or a list that labels name or number.
        decoder: "causal" for a model with no encoder. Otherwise what OFA's decoder reads before the answer: only its
            start token ("none"), the source ("src"), or the source without its end token ("prev_output"). By
            default "none" if the tokenizer ends each text with a special token, and otherwise "causal".
    """
    require_one_of("task", task, (None, *TASKS))
    require_one_of("decoder", decoder, (None, "causal", "none", "src", "prev_output"))
    prompt = TASKS[task].prompt if task and prompt is None else prompt
    labels = _labels(answers, TASKS[task].answers if task else {})
    if not prompt or not labels or "label" in column_names(prompt):
        raise SpecError("constrained needs task=, or else answers= and a prompt= that ends before the answer.")
    tok, choices = Tokenizer.of(tok), list(dict.fromkeys(labels.values()))
    labels |= {choice: choice for choice in choices if choice not in labels}
    adapter = Adapter("labels", {"answers": labels, "lower": column_names(prompt) if task else []})
    slots = {"label": Slot(choices=choices)}
    before, after = tok.frames["single"].ids
    decoder = decoder or ("none" if after else "causal")
    if decoder == "causal":
        template = prompt + ("{label}" if prompt[-1].isspace() else " {label}")
        stream = Text(template, tok, max_length=max_length, slots=slots, add_eos=True, escape=escape, **options)
        return Spec({"lm": stream}, keep=keep, adapter=adapter)

    refuse_packing(options)
    encoded = backend_of(tok).encode([f" {choice}" for choice in choices])
    tokens = [tuple(encoded[number].tolist()) for number in range(len(encoded))]
    beginnings = {ids[:length] for ids in tokens for length in range(len(ids))}
    needs_end = not beginnings.isdisjoint(tokens)
    start = f"{{#{before[0] if before else tok.traits.pad_id}}}"
    lead = {"none": start, "src": "{@source}", "prev_output": "{@source[:-1]}"}[decoder]
    lead = lead if before or decoder == "none" else start + lead
    limit = max_length or options.get("width") or tok.traits.max_length
    # A decoder that reads the source needs room for the rest of the answer, and for a start token of its own.
    room = 0 if decoder == "none" else max(map(len, tokens)) - 1 + needs_end + (not before)
    fields = {
        "source": Text(prompt, tok, max_length=limit and limit - room, escape=escape, **options),
        "decoder": Text(
            lead + " {label}",
            tok,
            max_length=limit,
            slots=slots,
            special_tokens=False,
            add_eos=needs_end,
            shift=True,
            pad_to_multiple_of=options.get("pad_to_multiple_of"),
            width=options.get("width"),
            too_long=options.get("too_long", "cut"),
        ),
    }
    return Spec(fields, main="source", outputs=_ENCODER_DECODER_KEYS, keep=keep, adapter=adapter)


def _labels(answers: Sequence[str] | Mapping[Any, str] | None, known: Mapping[str, str]) -> dict[str, str]:
    """Each spelling of a label, with its answer. A task's label names stay good for answers that are still there."""
    if answers is None:
        return dict(known)
    texts = list(answers.values() if isinstance(answers, Mapping) else answers)
    if isinstance(answers, str) or not all(isinstance(text, str) and text.strip() for text in texts):
        raise SpecError(f"answers must list words, such as ['no', 'yes'], or map labels to them, not {show(answers)}.")
    texts = [text.strip() for text in texts]
    numbered = not any(text.isdecimal() for text in texts)  # else a number is an answer itself
    names = list(answers) if isinstance(answers, Mapping) else range(len(texts)) if numbered else texts
    own = dict(zip(map(spelling, names), texts, strict=True))
    return own | {
        name: text for name, text in known.items() if text in texts and not name.isdecimal() and name not in own
    }
