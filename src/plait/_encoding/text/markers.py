"""Control tokens that a record's own text names: when they are meant, and when they would stand twice."""

from __future__ import annotations

import numpy as np

from plait._core.errors import Fault, show
from plait._encoding.text.backend import HOLE, Backend
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.tokenizer import Frame, Tokenizer, Traits

_MOST_STRAYS = 2
_CURE = (
    "If they are meant as those tokens, pass escape=False to the recipe or the Slot. "
    "If they are ordinary text, pass escape='always'"
)


def templated_fault(rendered: RenderedText, backend: Backend, traits: Traits) -> Fault | None:
    """Refuse a text that was written for the tokenizer, since escaping would spell its markers out.

    Scraped and generated texts hold a stray `</s>` now and then. A templated text has several, one at its start or
    end, or a pair of markers such as `<subj>` and `</subj>`.
    """
    for span in rendered.spans:
        if span.slot.escape in (False, "always"):
            continue
        text = rendered.segments[span.segment][span.start : span.end].strip()
        names = [name for name in backend.control_pattern.findall(text) if name not in (HOLE, rendered.unescaped)]
        added = set(names) - set(traits.named_tokens.values())  # `<s>` and `</s>` are HTML too
        has_pair = any("/" in name and name.replace("/", "") in added for name in added)
        if len(names) > _MOST_STRAYS or has_pair or text.startswith(tuple(names)) or text.endswith(tuple(names)):
            problem = f"it looks templated already, as it has the control tokens {show(list(dict.fromkeys(names)))}"
            return Fault("templated text", span.name, problem, _CURE)
    return None


def adopt_own_markers(rendered: RenderedText, tokenizer: Tokenizer) -> None:
    """Let an unescaped text's own start and end token stand in for those that would be added around it.

    They move out of their slot, so that a cut spares them and each window has them.
    """
    names = {id: name for name, id in tokenizer.traits.controls.items()}
    last = rendered.holes[-1] if rendered.holes else None
    if isinstance(last, np.ndarray) and len(last) == 1 and _release_end(rendered, names.get(last[0]), before=HOLE):
        rendered.segments[-1], rendered.holes = rendered.segments[-1].removesuffix(HOLE), rendered.holes[:-1]
    if len(rendered.segments) > 1:
        return
    (start, end), (start_types, own_type, end_types) = rendered.frame.ids, rendered.frame.types
    if len(start) == 1 and _release_start(rendered, names.get(start[0])):
        start, start_types = [], []
    if len(end) == 1 and _release_end(rendered, names.get(end[0])):
        end, end_types = [], []
    if len(start) + len(end) < rendered.frame.size:
        rendered.frame = Frame([start, end], [start_types, own_type, end_types])


def _release_start(rendered: RenderedText, token: str | None) -> bool:
    """Move the token out of the first slot, if that opens the row with it."""
    span = rendered.spans[0]
    if not token or span.slot.escape or span.start or not rendered.segments[0].startswith(token, 0, span.end):
        return False
    rendered.spans[0] = span._replace(start=len(token))
    return True


def _release_end(rendered: RenderedText, token: str | None, *, before: str = "") -> bool:
    """Move the token out of the last slot, if only white space and `before` follow it in the row."""
    span, segment = rendered.spans[-1], rendered.segments[-1]
    is_last = span.segment == len(rendered.segments) - 1 and segment[span.end :] == before
    text = segment[span.start : span.end].rstrip()
    if not token or span.slot.escape or not is_last or not text.endswith(token):
        return False
    rendered.spans[-1] = span._replace(end=span.start + len(text) - len(token))
    return True
