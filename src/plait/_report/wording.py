"""The words and the excerpts that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plait._report.model import (
    ClassCounts,
    Contents,
    Count,
    Distribution,
    EpochShares,
    Line,
    RecordView,
    Run,
    RunKind,
    Work,
)

KINDS: dict[RunKind, str] = {
    "content": "record's text",
    "template": "template",
    "supervised": "supervised",
    "placeholder": "placeholder",
    "selected": "selected",
    "cut": "cut away",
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
    """A run's first and last tokens, and what stands for the rest."""

    kind: RunKind
    head: list[str]
    gap: str
    tail: list[str]


def number(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(number, value[:4]))}{', …' * (len(value) > 4)}]"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"
    return "none" if value is None else f"{value:,}" if type(value) is int else str(value)


def percent(part: float, whole: float = 1) -> str:
    """Only none is 0% and only all is 100%."""
    share = part / whole if whole else 0
    if 0 < share < 0.01:
        return f"{share:.1%}" if share >= 0.001 else "<0.1%"
    return f"{min(share, 0.99) if share < 1 else share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def examples(found: Count) -> str:
    return f"see record{'s' * (len(found.records) > 1)} {', '.join(map(str, found.records))}"


def figures(numbers: Distribution) -> dict[str, str]:
    values = {"least": numbers.least, "median": numbers.median, "95%": numbers.p95, "most": numbers.most}
    return {label: number(value) for label, value in values.items()}


def caption(line: Line) -> list[str]:
    """What to say of a row besides its stream: its member and that member's values."""
    return [*filter(None, [line.member]), *(f"{name} {number(value)}" for name, value in line.values.items())]


def unshown(record: RecordView) -> str:
    return "; ".join(f"and {counted(count, 'more row')} of {stream}" for stream, count in record.more.items())


def unread(contents: Contents) -> str:
    """The columns and keys that nothing reads and that look harmless, or nothing if there are none."""
    grave = {note.kind for note in contents.notes if note.cure}
    names = [note.kind.removeprefix("unread ") for note in contents.notes if note.kind not in grave]
    return f"Not read: {', '.join(names)}." if names else ""


def shares(work: Work) -> str:
    counts = {"real": work.tokens, "distinct": work.distinct, "labelled": work.labelled}
    return ", ".join(f"{percent(count, work.cells)} {word}" for word, count in counts.items() if count is not None)


def epoch_title(shares: EpochShares, is_last: bool) -> str:
    if not is_last:
        return f"Epoch {shares.epoch}"
    return f"From epoch {shares.epoch} on" if shares.epoch else "An epoch"


def share_rows(shares: EpochShares) -> list[list[str]]:
    """A table, with its headings first."""
    records, tokens = sum(each.records for each in shares.datasets), sum(each.tokens for each in shares.datasets)
    rows = [["dataset", "records", "share", "tokens", "share", "each record comes"]]
    for each in shares.datasets:
        counts = [f"{each.records:,}", percent(each.records, records), f"{each.tokens:,}", percent(each.tokens, tokens)]
        rows.append([each.name, *counts, "once" if each.times == 1 else f"{number(each.times)} times"])
    return rows


def excerpts(runs: list[Run], most: int | None) -> list[Excerpt]:
    """About `most` tokens of each run, and of very many runs only those at the two ends. With None, everything."""
    if most is None or len(runs) <= _MANY_RUNS:
        return [_excerpt(run, most) for run in runs]
    hidden = sum(run.count for run in runs[6:-4] if run.kind != "cut")
    return [*excerpts(runs[:6], most), Excerpt("content", [], _more(hidden), []), *excerpts(runs[-4:], most)]


def _excerpt(run: Run, most: int | None) -> Excerpt:
    if not run.tokens:
        return Excerpt(run.kind, [], counted(run.count, "cut token" if run.kind == "cut" else run.kind), [])
    if most is None or len(run.tokens) <= most + most // 4:
        head, tail = run.tokens, []
    else:
        head, tail = run.tokens[: most - most // 3], run.tokens[-(most // 3) :]
    hidden = run.count - len(head) - len(tail)
    return Excerpt(run.kind, head, _more(hidden) if hidden > 0 else "", tail)


def _more(tokens: int) -> str:
    return f"… {tokens:,} more …"


def glimpse(line: Line) -> list[Run]:
    """A row of a batch for one line of text. Its template, which every row repeats, gives way to what differs."""
    runs = []
    for run in line.runs[:_MANY_RUNS]:
        most = 4 if run.kind == "template" else 14
        if len(run.tokens) > most + 3:
            runs.append(Run(run.kind, most + 1, [*run.tokens[:most], "…"]))
        else:
            runs.append(run)
    return [run for run in runs if run.kind not in ("cut", "padding")]


def kinds_in(lines: Iterable[Line], *without: RunKind) -> list[RunKind]:
    present = {run.kind for line in lines for run in line.runs}.difference(without)
    return [kind for kind in KINDS if kind in present]


def plots(contents: Contents) -> Iterator[tuple[str, str, list[Plot]]]:
    """Each titled and subtitled set of distributions that the dataset has."""
    streams = []
    for stream in contents.streams:
        notes = ["no limit" if stream.limit is None else f"limit {stream.limit:,}"]
        if stream.cut.count:
            lost = percent(stream.cut_tokens, stream.tokens + stream.cut_tokens)
            notes.append(f"{percent(stream.cut.count, stream.cut.of)} of rows cut, {lost} of tokens")
        if stream.supervised_tokens is not None:
            notes.append(f"{percent(stream.supervised_tokens, stream.tokens)} supervised")
        common = Counter(stream.answers).most_common(4)
        notes += [f"{answer.strip()} {percent(count, stream.cut.of)}" for answer, count in common]
        streams.append(Plot(stream.name, stream.lengths, stream.limit, notes))
    groups = [
        Plot(group.name, group.sizes, None, [f"takes {group.takes or 'all'}", *_share(group.short, "have fewer")])
        for group in contents.groups
    ]
    values = [Plot(value.name, value.values, None, _share(value.missing, "missing")) for value in contents.values]
    sets = (
        ("Lengths", "tokens, before any cut", streams),
        ("Groups", "members a record", groups),
        ("Values", "", values),
        ("Classes", "with their numbers", [Plot(each.name, None, None, _classes(each)) for each in contents.classes]),
    )
    return (titled for titled in sets if titled[2])


def _classes(classes: ClassCounts) -> list[str]:
    total, counts = sum(classes.counts.values()), list(classes.counts.items())
    shown = [
        f"{number} {name} ({percent(count, total)})" for number, (name, count) in enumerate(counts[:_MANY_CLASSES])
    ]
    if len(counts) > _MANY_CLASSES:
        shown.append(f"and {len(counts) - _MANY_CLASSES:,} more")
    return shown


def _share(found: Count, words: str) -> list[str]:
    return [f"{percent(found.count, found.of)} {words}"] if found.count else []
