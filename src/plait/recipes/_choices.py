"""Recipes in which a model picks an answer: among a record's own options, or among a few fixed words."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import plait

if TYPE_CHECKING:
    from plait._encoding.text.slot import Escape
    from plait._encoding.text.tokenizer import TokenizerLike
    from plait.recipes._options import LayoutOptions

# OFA's prompts for seven GLUE tasks, over the columns of the Hugging Face data set.
_PROMPTS = {
    "cola": ' is the text " {sentence} " grammatically correct?',
    "sst2": ' is the sentiment of text " {sentence} " positive or negative?',
    "mrpc": ' does text1 " {sentence1} " and text2 " {sentence2} " have the same semantics?',
    "qqp": ' is question " {question1} " and question " {question2} " equivalent?',
    "mnli": ' can text1 " {premise} " imply text2 " {hypothesis} "?',
    "qnli": ' does " {sentence} " contain the answer to question " {question} "?',
    "rte": ' can text1 " {sentence1} " imply text2 " {sentence2} "?',
}
# Copies of the last three tasks number their labels differently, so only the labels' names are given for those.
_ANSWERS = {
    "cola": {"0": "no", "1": "yes", "unacceptable": "no", "acceptable": "yes"},
    "sst2": {"0": "negative", "1": "positive", "negative": "negative", "positive": "positive"},
    "mrpc": {"0": "no", "1": "yes", "not_equivalent": "no", "equivalent": "yes"},
    "qqp": {"0": "no", "1": "yes", "not_duplicate": "no", "duplicate": "yes"},
    "mnli": {"neutral": "maybe", "entailment": "yes", "contradiction": "no"},
    "qnli": {"not_entailment": "no", "entailment": "yes"},
    "rte": {"not_entailment": "no", "entailment": "yes"},
}
_ENCODER_DECODER_KEYS = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "decoder_input_ids": "decoder.input_ids",
    "decoder_attention_mask": "decoder.attention_mask",
    "labels": "decoder.shift_labels",  # an encoder-decoder's labels line up with its logits
    "choices": "choices",
}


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
) -> plait.Spec:
    """Score each option of a question. A batch has the group `options` with `text`, and `label`: the right one's index.

    Args:
        prompt: A template over the record's columns.
        choices: The column with the list of options, the start of numbered columns such as "ending", or their names.
        causal: If True, a row is the prompt, a space and the option, with `labels` for a language model. If False, it
            is the pair of the two. By default True, unless the tokenizer ends each text with a special token.
        max_length: The most tokens in a row. By default the tokenizer's limit.
    """
    _check_one_of("causal", causal, (None, True, False))
    columns = _columns_of(prompt) if isinstance(prompt, str) else []
    if not columns or "option" in columns:
        raise plait.SpecError(
            f"prompt is a template with columns other than 'option', such as '{{question}}', not {prompt!r}."
        )
    tok = plait.Text("{text}", tok).tokenizer
    if causal is None:
        _, after = tok.special_ids
        causal = not after
    if causal:
        slots = {name: plait.Slot(cut="start") for name in columns} | {
            "option": plait.Slot(supervise=True, continues=True)
        }
        template = _with_space(prompt) + "{option}"
        text = plait.Text(template, tok, max_length=max_length, slots=slots, share_cut=True, escape=escape, **options)
    else:
        text = plait.Text(prompt, tok, pair="{option}", max_length=max_length, escape=escape, **options)
    fields = {"options": plait.Group(plait.Take("options"), {"text": text}), "label": plait.Value("label", "int64")}
    return plait.Spec(
        fields, keep=keep, adapter=plait.adapters.multiple_choice(prompt_columns=columns, choices=choices)
    )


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
) -> plait.Spec:
    """Classify with a language model whose answer may only be one of a few words.

    A batch has the model's inputs, `labels`, and `choices`: the answer's positions, and the ids allowed at each.

    Args:
        task: cola, sst2, mrpc, qqp, mnli, qnli or rte, for OFA's prompt and answers over lower-cased text.
        prompt: A template over the record's columns.
        answers: A mapping from each `label` to its answer, or a list of answers, which labels name or number.
        max_length: The most tokens in a row. By default the tokenizer's limit.
        decoder: "causal" for a model with no encoder. Otherwise what OFA's decoder reads before the answer: only its
            start token ("none"), the source ("src"), or the source without its end token ("prev_output"). By
            default "none" if the tokenizer ends each text with a special token, and otherwise "causal".
    """
    _check_one_of("task", task, (None, *_PROMPTS))
    _check_one_of("decoder", decoder, (None, "causal", "none", "src", "prev_output"))
    if task and prompt is None:
        prompt = _PROMPTS[task]
    by_label = _answers_by_label(answers, _ANSWERS[task] if task else {})
    if not prompt or not by_label or "label" in _columns_of(prompt):
        raise plait.SpecError("constrained needs task=, or else answers= and a prompt= that ends before the answer.")
    adapter = plait.adapters.labels(by_label, lower=_columns_of(prompt) if task else [])
    choices = list(dict.fromkeys(by_label.values()))
    slots = {"label": plait.Slot(choices=choices)}

    tok = plait.Text("{text}", tok).tokenizer
    before, after = tok.special_ids
    if decoder is None:
        decoder = "none" if after else "causal"
    if decoder == "causal":
        template = _with_space(prompt) + "{label}"
        stream = plait.Text(template, tok, max_length=max_length, slots=slots, add_eos=True, escape=escape, **options)
        return plait.Spec({"lm": stream}, keep=keep, adapter=adapter)

    if options.get("layout", "padded") != "padded":
        raise plait.SpecError(
            "An encoder-decoder cannot keep packed records apart. Leave it padded, and use plait.compact."
        )
    # If one answer is the beginning of another, only an end token tells the two apart.
    answer_ids = _token_ids(tok, [f" {choice}" for choice in choices])
    beginnings = {ids[:length] for ids in answer_ids for length in range(len(ids))}
    needs_end = not beginnings.isdisjoint(answer_ids)

    start = f"{{#{before[0] if before else tok.pad_id}}}"
    limit = max_length or options.get("width") or tok.max_length
    if decoder == "none":
        lead = start
        room = 0
    else:  # the decoder repeats the source, which must leave room for the rest of the answer
        lead = "{@source}" if decoder == "src" else "{@source[:-1]}"
        room = max(map(len, answer_ids)) - 1 + int(needs_end)
        if not before:  # the source brings no start token
            lead = start + lead
            room += 1
    fields = {
        "source": plait.Text(prompt, tok, max_length=limit - room if limit else None, escape=escape, **options),
        "decoder": plait.Text(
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
    return plait.Spec(fields, main="source", outputs=_ENCODER_DECODER_KEYS, keep=keep, adapter=adapter)


def _answers_by_label(answers: Sequence[str] | Mapping[Any, str] | None, of_task: Mapping[str, str]) -> dict[Any, str]:
    """Return each label's answer. A task's named labels stay valid as long as their answers are among `answers`."""
    if answers is None:
        return dict(of_task)
    texts = list(answers.values() if isinstance(answers, Mapping) else answers)
    if isinstance(answers, str) or not all(isinstance(text, str) and text.strip() for text in texts):
        raise plait.SpecError(
            f"answers must list words, such as ['no', 'yes'], or map labels to them, not {answers!r}."
        )
    texts = [text.strip() for text in texts]
    by_label: dict[Any, str]
    if isinstance(answers, Mapping):
        by_label = dict(zip(answers, texts, strict=True))
    elif any(text.isdecimal() for text in texts):  # a number is then an answer itself, and no index
        by_label = {text: text for text in texts}
    else:
        by_label = dict(enumerate(texts))
    given = {str(label).strip() for label in by_label}
    for name, text in of_task.items():
        if text in texts and not name.isdecimal() and name not in given:
            by_label[name] = text
    return by_label


def _token_ids(tok: TokenizerLike, texts: Sequence[str]) -> list[tuple[int, ...]]:
    """Tokenize each text, without special tokens."""
    spec = plait.Spec({"text": plait.Text("{text}", tok, special_tokens=False, escape=False)})
    try:
        batch = spec.collate([{"text": text} for text in texts], return_tensors="np")
    except plait.RecordError as error:
        raise plait.SpecError(f"One of the answers {texts} cannot be used: {error.problem}.") from None
    return [tuple(ids[mask == 1]) for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def _columns_of(template: str) -> list[str]:
    """List the columns that a template shows: "{a} {{b}} {#2} {c.d}" gives ["a", "c.d"]."""
    return [name for name in re.findall(r"\{\{|\{([^{}#@][^{}]*)\}", template) if name]


def _with_space(prompt: str) -> str:
    return prompt if prompt[-1].isspace() else f"{prompt} "


def _check_one_of(option: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise plait.SpecError(f"{option} cannot be {value!r}. Choose from {list(allowed)}.")
