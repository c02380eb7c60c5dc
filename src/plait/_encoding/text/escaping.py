"""Handles a record whose own text names a control token, such as `</s>`.

By default the name is escaped: it is tokenized as ordinary text. For that, the backend has a second tokenizer in which
each control token goes by an alias, and `with_aliases` renames only the control tokens that the template wrote. With
`escape=False` the name is the token, and `adopt_own_bos_and_eos` keeps a BOS or an EOS from being in the row twice.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache

import numpy as np

from plait._core.errors import Fault, show
from plait._encoding.text.backend import SENTINEL, Backend
from plait._encoding.text.rendered import CharRange, RenderedText, Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import SpecialTokens, Tokenizer, Traits

_MOST_STRAY_TOKENS = 2
_CURE = (
    "If they are meant as those tokens, pass escape=False to the recipe or the Slot. "
    "If they are ordinary text, pass escape='always'"
)


def intended_controls(rendered: RenderedText, backend: Backend) -> list[list[CharRange]]:
    """Return, for each segment, the names of control tokens that are meant as tokens: those outside escaped spans."""
    found = []
    for number, text in enumerate(rendered.segments):
        escaped = sorted(
            (span.start, span.end) for span in rendered.spans if span.segment == number and span.slot.escape
        )
        names, cursor = [], 0
        for start, end in [*escaped, (len(text), len(text))]:
            if start > cursor:
                names += [match.span() for match in backend.control_pattern.finditer(text, cursor, start)]
            cursor = max(cursor, end)
        if rendered.unescaped:
            names = sorted({*names, *(match.span() for match in re.finditer(re.escape(rendered.unescaped), text))})
        found.append(names)
    return found


def count_intended_controls(rendered: RenderedText, backend: Backend) -> int:
    """Count what `intended_controls` finds. An image's text may have thousands, and recurs, so it is searched once."""
    in_images = 0
    if rendered.images:
        in_images = sum(_count_controls(rendered.segments[0][start:end], backend) for start, end, _ in rendered.images)
        passed_over = [Span(0, start, end, "", Slot()) for start, end, _ in rendered.images]
        rendered = replace(rendered, spans=rendered.spans + passed_over)
    return in_images + sum(map(len, intended_controls(rendered, backend)))


@lru_cache(maxsize=1024)
def _count_controls(text: str, backend: Backend) -> int:
    return len(backend.control_pattern.findall(text))


def with_aliases(rendered: RenderedText, backend: Backend) -> list[str]:
    """Return the segments with each intended control token under its alias, which is as long, so no offset moves."""
    texts = []
    for text, names in zip(rendered.segments, intended_controls(rendered, backend), strict=True):
        fragments, cursor = [], 0
        for start, end in names:
            fragments += [text[cursor:start], backend.aliases[text[start:end]]]
            cursor = end
        texts.append("".join(fragments) + text[cursor:])
    return texts


def inescapable_fault(rendered: RenderedText) -> Fault:
    span = max(rendered.spans, key=lambda span: span.end - span.start, default=None)
    text = rendered.text_of(span) if span else rendered.segments[0]
    problem = f"the tokenizer turns part of {show(text)} into a control token, even when it is escaped"
    cure = "Remove that part, or allow control tokens with escape=False"
    return Fault("control token", span.name if span else None, problem, cure)


def templated_fault(rendered: RenderedText, backend: Backend, traits: Traits) -> Fault | None:
    """Return a fault if a column seems to have been through a template, since escaping would ruin its control tokens.

    Scraped and generated texts hold a stray `</s>` now and then. A templated text has several control tokens, or one at
    its start or end, or a pair such as `<subj>` and `</subj>`.
    """
    for span in rendered.spans:
        if span.slot.escape in (False, "always"):
            continue
        text = rendered.text_of(span).strip()
        names = [name for name in backend.control_pattern.findall(text) if name not in (SENTINEL, rendered.unescaped)]
        added = set(names) - set(traits.named_tokens.values())  # `<s>` and `</s>` are HTML too
        has_pair = any("/" in name and name.replace("/", "") in added for name in added)
        if len(names) > _MOST_STRAY_TOKENS or has_pair or text.startswith(tuple(names)) or text.endswith(tuple(names)):
            problem = f"it looks templated already, as it has the control tokens {show(list(dict.fromkeys(names)))}"
            return Fault("templated text", span.name, problem, _CURE)
    return None


def adopt_own_bos_and_eos(rendered: RenderedText, tokenizer: Tokenizer) -> None:
    """Add no BOS or EOS around an unescaped text that brings its own, as "<s>Owls</s>" does.

    The text's own tokens move out of their span, so that no cut deletes them and each window has them.
    """
    names = {id: name for name, id in tokenizer.traits.controls.items()}
    last = rendered.inserts[-1] if rendered.inserts else None  # as `add_eos` makes it
    if isinstance(last, np.ndarray) and len(last) == 1 and _take_from_last_span(rendered, names.get(last[0]), SENTINEL):
        rendered.segments[-1] = rendered.segments[-1].removesuffix(SENTINEL)
        rendered.inserts = rendered.inserts[:-1]
    if len(rendered.segments) > 1:
        return
    before, after = rendered.special_tokens.ids
    types_before, text_type, types_after = rendered.special_tokens.types
    if len(before) == 1 and _take_from_first_span(rendered, names.get(before[0])):
        before, types_before = [], []
    if len(after) == 1 and _take_from_last_span(rendered, names.get(after[0])):
        after, types_after = [], []
    if len(before) + len(after) < rendered.special_tokens.size:
        rendered.special_tokens = SpecialTokens([before, after], [types_before, text_type, types_after])


def _take_from_first_span(rendered: RenderedText, token: str | None) -> bool:
    """Move the token out of the first span if the row starts with both, and return whether it moved."""
    span = rendered.spans[0]
    if not token or span.slot.escape or span.start > 0 or not rendered.segments[0].startswith(token, 0, span.end):
        return False
    rendered.spans[0] = span._replace(start=len(token))
    return True


def _take_from_last_span(rendered: RenderedText, token: str | None, rest: str = "") -> bool:
    """Move the token out of the last span if only white space and `rest` follow it, and return whether it moved."""
    span = rendered.spans[-1]
    ends_row = span.segment == len(rendered.segments) - 1 and rendered.segments[-1][span.end :] == rest
    text = rendered.text_of(span).rstrip()
    if not token or span.slot.escape or not ends_row or not text.endswith(token):
        return False
    rendered.spans[-1] = span._replace(end=span.start + len(text) - len(token))
    return True
