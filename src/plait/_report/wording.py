"""The words and the excerpts that the terminal and the page share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from plait._report.contents import (
    ClassCounts,
    Contents,
    Count,
    Distribution,
    EntryView,
    EpochShares,
    ImageView,
    Line,
    RecordView,
    Run,
    RunKind,
    StreamStats,
    ValueStats,
    Work,
)

Reword = Callable[[str], str]
"""Restates a cure for whoever reads the report. The command line's puts flags in place of Python's arguments."""

KINDS: dict[RunKind, str] = {
    "content": "record's text",
    "template": "template",
    "supervised": "supervised",
    "placeholder": "placeholder",
    "selected": "selected",
    "cut": "cut away",
    "ignored": "ignored label",
    "padding": "padding",
}
_MANY_CLASSES = 40
_MANY_RUNS = 24


class Plot(NamedTuple):
    name: str
    numbers: Distribution | None
    limit: int | None
    notes: list[str]


class Excerpt(NamedTuple):
    """A run's first and last tokens, and the words that stand for the tokens that are `omitted` between them."""

    kind: RunKind
    head: list[str]
    omitted: str
    tail: list[str]


def number(value: object) -> str:
    """Format a number briefly, or the start of a vector."""
    if isinstance(value, list):
        return f"[{first_few([number(each) for each in value[:5]], 4)}]"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"
    if type(value) is int:
        return f"{value:,}"
    return "none" if value is None else str(value)


def percent(amount: float, whole: float = 1) -> str:
    """Format a share, without rounding a little down to 0% or nearly all up to 100%."""
    share = amount / whole if whole else 0
    if 0 < share < 0.01:
        return f"{share:.1%}" if share >= 0.001 else "<0.1%"
    return f"{min(share, 0.99) if share < 1 else share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts if len(texts) <= most else [*texts[:most], "…"])


def quantiles(numbers: Distribution) -> dict[str, str]:
    values = {"least": numbers.least, "median": numbers.median, "95%": numbers.p95, "most": numbers.most}
    return {label: number(value) for label, value in values.items()}


def caption(line: Line) -> list[str]:
    """List what to say of a row besides its stream: which member it is, and that member's values."""
    values = [f"{name} {number(value)}" for name, value in line.values.items()]
    return [line.member, *values] if line.member else values


def entry_form(entry: EntryView) -> str:
    return f"{entry.dtype} {entry.shape}"


def entry_values(entry: EntryView) -> str:
    """List an entry's first values. Whole numbers have no commas here, since they may be ids."""
    texts = [number(value) if isinstance(value, float) else str(value) for value in entry.values]
    return " ".join(texts if len(texts) == math.prod(entry.shape) else [*texts, "…"])


def image_size(image: ImageView) -> str:
    return f"{image.width} × {image.height}, {max(round(image.file_size / 1000), 1):,} kB"


def image_source(image: ImageView) -> str:
    return image.path or "in the store"


def hidden_images(record: RecordView) -> str:
    return f"and {counted(record.more_images, 'more image')}"


def hidden_rows(record: RecordView) -> str:
    return "; ".join(f"and {counted(count, 'more row')} of {stream}" for stream, count in record.more.items())


def unread_columns(contents: Contents) -> str:
    """Name the columns and keys that nothing reads and that look harmless. Return "" if there are none."""
    among_findings = {note.kind for note in contents.notes if note.cure}
    names = [note.kind.removeprefix("unread ") for note in contents.notes if note.kind not in among_findings]
    return f"Not read: {', '.join(names)}." if names else ""


def work_shares(work: Work) -> str:
    """Divide a stream's cells into padding, tokens that another row has too, and the rest."""
    counts = {"padding": work.cells - work.tokens}
    if work.distinct < work.tokens:
        counts |= {"shared": work.tokens - work.distinct, "distinct": work.distinct}
    else:
        counts["real"] = work.tokens
    shares = ", ".join(f"{percent(count, work.cells)} {word}" for word, count in counts.items())
    return shares if work.labelled is None else f"{shares}; {percent(work.labelled, work.cells)} labelled"


def epoch_title(shares: EpochShares, is_last: bool) -> str:
    if not is_last:
        return f"Epoch {shares.epoch}"
    return f"From epoch {shares.epoch} on" if shares.epoch else "An epoch"


def epoch_table(shares: EpochShares) -> list[list[str]]:
    """Return a row of headings, and then a row for each dataset of a mix."""
    records = sum(each.records for each in shares.datasets)
    tokens = sum(each.tokens for each in shares.datasets)
    rows = [["dataset", "records", "share", "tokens", "share", "each record comes"]]
    for each in shares.datasets:
        counts = [f"{each.records:,}", percent(each.records, records), f"{each.tokens:,}", percent(each.tokens, tokens)]
        rows.append([each.name, *counts, "once" if each.times == 1 else f"{number(each.times)} times"])
    return rows


def excerpts(runs: list[Run], most: int | None) -> list[Excerpt]:
    """Keep about `most` tokens of each run, and of very many runs only the first and last few. None keeps all."""
    if most is None or len(runs) <= _MANY_RUNS:
        return [_excerpt(run, most) for run in runs]
    hidden = sum(run.count for run in runs[6:-4] if run.kind != "cut")
    return [*excerpts(runs[:6], most), Excerpt("content", [], _more(hidden), []), *excerpts(runs[-4:], most)]


def _excerpt(run: Run, most: int | None) -> Excerpt:
    if not run.tokens:
        return Excerpt(run.kind, [], counted(run.count, "cut token" if run.kind == "cut" else KINDS[run.kind]), [])
    if most is None or len(run.tokens) <= most + most // 4:
        head, tail = run.tokens, []
    else:
        head, tail = run.tokens[: most - most // 3], run.tokens[-(most // 3) :]
    hidden = run.count - len(head) - len(tail)
    return Excerpt(run.kind, head, _more(hidden) if hidden > 0 else "", tail)


def _more(tokens: int) -> str:
    return f"… {tokens:,} more …"


def shortened(line: Line) -> list[Run]:
    """Shorten a row of a batch for one line of text. Template text is shortened most, since every row repeats it."""
    runs = []
    for run in line.runs[:_MANY_RUNS]:
        most = 4 if run.kind == "template" else 14
        if len(run.tokens) > most + 3:
            runs.append(Run(run.kind, most + 1, [*run.tokens[:most], "…"]))
        else:
            runs.append(run)
    return [run for run in runs if run.kind not in ("cut", "padding")]


def kinds_in(lines: Iterable[Line], *without: RunKind) -> list[RunKind]:
    """List the kinds of token that a legend for these lines needs."""
    present = {run.kind for line in lines for run in line.runs}.difference(without)
    return [kind for kind in KINDS if kind in present]


def plots(contents: Contents) -> list[tuple[str, str, list[Plot]]]:
    """Return the title, the subtitle and the plots of each section that the dataset has anything for."""
    streams = [Plot(each.name, each.lengths, each.limit, _stream_notes(each)) for each in contents.streams]
    groups = [
        Plot(each.name, each.sizes, None, [f"takes {each.takes or 'all'}", *_share_note(each.short, "have fewer")])
        for each in contents.groups
    ]
    values = [Plot(_title(each), each.values, None, _share_note(each.missing, "missing")) for each in contents.values]
    classes = [Plot(_title(each), None, None, _class_notes(each)) for each in contents.classes]
    sections = [
        ("Lengths", "tokens, before any cut", streams),
        ("Groups", "members a record", groups),
        ("Values", "", values),
        ("Classes", "with their numbers", classes),
    ]
    return [(title, subtitle, own) for title, subtitle, own in sections if own]


def _title(stats: ValueStats | ClassCounts) -> str:
    return stats.name if stats.take is None else f"{stats.name}: {stats.take}"


def _stream_notes(stream: StreamStats) -> list[str]:
    if stream.custom:
        return ["by the field's lengths(), after any cut"]
    notes = ["no limit" if stream.limit is None else f"limit {stream.limit:,}"]
    if stream.cut.count:
        lost = percent(stream.cut_tokens, stream.tokens + stream.cut_tokens)
        notes.append(f"{percent(stream.cut.count, stream.cut.of)} of rows cut, {lost} of tokens")
    if stream.supervised_tokens is not None:
        notes.append(f"{percent(stream.supervised_tokens, stream.tokens)} supervised")
    for answer, count in Counter(stream.answers).most_common(4):
        notes.append(f"{answer.strip()} {percent(count, stream.cut.of)}")
    return notes


def _class_notes(classes: ClassCounts) -> list[str]:
    total = sum(classes.counts.values())
    counts = list(classes.counts.items())
    notes = [f"{index} {name} ({percent(count, total)})" for index, (name, count) in enumerate(counts[:_MANY_CLASSES])]
    if len(counts) > _MANY_CLASSES:
        notes.append(f"and {len(counts) - _MANY_CLASSES:,} more")
    return notes


def _share_note(found: Count, words: str) -> list[str]:
    return [f"{percent(found.count, found.of)} {words}"] if found.count else []
