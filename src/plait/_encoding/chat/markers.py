r"""Markers that go into a record's texts before rendering, and show afterwards where the template put each text.

A marker is a run of digits, since digits survive whatever a template does: JSON, escaping or a change of case.
With « and » for a start and an end marker, and · for an escape marker,

    <think>\nHm.\n</think>\n\nSay <|end|>.    becomes    <think>\n«Hm.»\n</think>\n\n«Say <·|end|>.»

White space and the template's keywords stay outside the markers, so the template trims and splits the text as usual.
The escape marker keeps a control token's name in the record from being taken for one that the template wrote.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from plait._core.errors import Fault
from plait._encoding.text.rendered import CharRange
from plait._input.messages.images import NEXT_PART

MARKER_PREFIX = "7304958162083541"  # no end of it is also its start, so a record's digits cannot run into a marker

# A marker is the prefix and a code of eight digits. An even code starts a range, and the next odd code ends it.
_MARKER = re.compile(MARKER_PREFIX + "([0-9]{8})")
_ESCAPE_CODE, _GENERATION_START_CODE, _GENERATION_END_CODE, _FIRST_TEXT_CODE = 0, 2, 3, 4
_ESCAPE, GENERATION_START, GENERATION_END = (
    f"{MARKER_PREFIX}{code:08}" for code in (_ESCAPE_CODE, _GENERATION_START_CODE, _GENERATION_END_CODE)
)

TextKind = Literal["text", "reasoning", "argument", "result", "image"]


class TextSource(NamedTuple):
    """Says which of a record's texts something is. The reasoning of `messages[1]` is `TextSource(1, "reasoning")`.

    Attributes:
        column: The column whose text was put into the message, "" for a separator, or None for the message's own text.
        fragment: Tells apart several texts of one message that are alike in all else.
        part: In a message of several parts, the number of the part within that fragment.
    """

    message: int
    kind: TextKind = "text"
    column: str | None = None
    fragment: int = 0
    part: int = 0


class TextMarker:
    """Marks the texts of one record. Each pair of markers has a number, which is its index in `sources`."""

    def __init__(self, keywords: re.Pattern[str]) -> None:
        self._keywords = keywords
        self.sources: list[TextSource] = []

    def mark(self, text: str, source: TextSource, *, even_if_blank: bool = False) -> str:
        """Put a pair of markers around each run of the text between the template's keywords."""
        count = len(self.sources)
        runs = self._keywords.split(text)  # the keywords are at the odd indices
        runs[::2] = [self._enclose(run, source) if run.strip() else run for run in runs[::2]]
        if even_if_blank and len(self.sources) == count:
            runs.append(self._enclose("", source))
        return "".join(runs)

    def _enclose(self, text: str, source: TextSource) -> str:
        code = _FIRST_TEXT_CODE + 2 * len(self.sources)
        self.sources.append(source)
        stripped = text.strip()
        start = text.index(stripped[:1])
        end = start + len(stripped)
        return f"{text[:start]}{MARKER_PREFIX}{code:08}{stripped}{MARKER_PREFIX}{code + 1:08}{text[end:]}"


def escape_controls(text: str, control_pattern: re.Pattern[str]) -> str:
    """Put an escape marker after the first character of each control token's name."""
    return control_pattern.sub(lambda name: name[0][0] + _ESCAPE + name[0][1:], text)


def spells_a_control(text: str, control_pattern: re.Pattern[str]) -> bool:
    """Whether a control token's name runs across a message's parts, once a template has trimmed and joined those."""
    joined = "".join(part.strip() for part in text.split(NEXT_PART))
    return len(control_pattern.findall(joined)) > len(control_pattern.findall(text))


def map_strings(value: Any, change: Callable[[str], str], *, keys: bool) -> Any:
    """Return a copy of a JSON value in which every string is changed, at any depth, and with `keys` every key too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {
            change(key) if keys and isinstance(key, str) else key: map_strings(inner, change, keys=keys)
            for key, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(inner, change, keys=keys) for inner in value]
    return value


class Unmarked(NamedTuple):
    """A template's output without its markers, and where those were.

    Attributes:
        pairs: The start, the end and the number of each pair of markers that came through, in the order of the text.
        escaped: The first character of each control token's name that had an escape marker.
        generation_blocks: The characters in each `{% generation %}` block.
    """

    text: str
    pairs: list[tuple[int, int, int]]
    escaped: list[int]
    generation_blocks: list[CharRange]


def remove_markers(output: str) -> Unmarked:
    if MARKER_PREFIX not in output:
        return Unmarked(output, [], [], [])
    split = _MARKER.split(output)
    runs, codes = split[::2], map(int, split[1::2])
    result = Unmarked("".join(runs), [], [], [])
    starts = {}  # by the code that will end each range
    for position, code in zip(accumulate(map(len, runs)), codes, strict=False):
        if code == _ESCAPE_CODE:
            result.escaped.append(position - 1)
        elif code % 2 == 0:
            starts[code + 1] = position
        elif code == _GENERATION_END_CODE and code in starts:
            result.generation_blocks.append((starts.pop(code), position))
        elif code in starts:
            result.pairs.append((starts.pop(code), position, (code - _FIRST_TEXT_CODE) // 2))
    return result


def align(marked: Unmarked, text: str) -> Unmarked:
    """Find the marked texts in the true `text` by the template's own text around them.

    This is for a template that treats a text differently once it has markers.
    """
    starts = [*(start for start, _, _ in marked.pairs), len(marked.text)]
    if not text.startswith(marked.text[: starts[0]]):
        raise _rewritten_fault()
    pairs, cursor = [], starts[0]
    for (start, end, number), next_start in zip(marked.pairs, starts[1:], strict=True):
        content, after = marked.text[start:end], marked.text[end:next_start]
        if next_start == len(marked.text):
            stop = len(text) - len(after) if text.endswith(after, cursor) else -1
        elif text.startswith(content + after, cursor):
            stop = cursor + len(content)
        else:
            stop = text.find(after, cursor)
        if stop < 0:
            raise _rewritten_fault()
        pairs.append((cursor, stop, number))
        cursor = stop + len(after)
    return Unmarked(text, pairs, [], [])


def _rewritten_fault() -> Fault:
    problem = "the chat template rewrites the conversation so much that its texts cannot be found"
    return Fault("chat template", None, problem, "Pass a plainer chat_template=")
