"""A report as text. Users' words enter only as `Text`, which rich never reads as markup, and only through `visible`."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator

import numpy as np
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from plait._core.errors import visible
from plait._report.model import BatchView, Contents, Distribution, Line, MixContents, RecordView, Run
from plait._report.wording import (
    KINDS,
    caption,
    counted,
    epoch_title,
    excerpts,
    figures,
    glimpse,
    kinds_in,
    number,
    percent,
    plots,
    share_rows,
    shares,
    unread,
    unshown,
)

# For each kind: its style, the brackets that stand in for that where there is no colour, and its cell in a bar.
_LOOKS = {
    "content": ("", "", "", "█"),
    "template": ("blue", "‹", "›", "▒"),
    "supervised": ("bold green underline", "⟦", "⟧", "▓"),
    "placeholder": ("magenta", "", "", "▚"),
    "selected": ("bold magenta underline", "⟨", "⟩", "█"),
    "cut": ("red strike", "✂{", "}", ""),
    "padding": ("dim", "", "", "·"),
}
_LEVELS = " ▁▂▃▄▅▆▇█"
_BAR, _SPARK = 20, 36  # in cells


class Terminal:
    """Colour and width are by default those of standard output. `full` shows every token of the chosen records."""

    def __init__(self, *, colour: bool | None = None, width: int | None = None, full: bool = False) -> None:
        stdout = Console(force_jupyter=False)
        has_colour = stdout.color_system is not None and not (stdout.no_color or stdout.legacy_windows)
        self._colour = has_colour if colour is None else colour
        self._width, self._full = width or (max(stdout.width, 40) if stdout.is_terminal else 120), full

    def report(self, contents: Contents | MixContents) -> str:
        return self._render(self._mix(contents) if isinstance(contents, MixContents) else self._report(contents))

    def batch(self, batch: BatchView) -> str:
        return self._render(self._batch(batch))

    def _render(self, parts: Iterable[RenderableType]) -> str:
        out = io.StringIO()
        console = Console(
            file=out,
            width=self._width,
            color_system="standard" if self._colour else None,
            no_color=False,
            force_jupyter=False,
            legacy_windows=False,
        )
        for part in parts:
            console.print(part)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines()).strip("\n")

    def _report(self, contents: Contents) -> Iterator[RenderableType]:
        """The records come first and the verdict last, where it is still on the screen."""
        for record in contents.records:
            yield from self._record(record)
        if contents.records:
            yield _indented(self._legend(line for record in contents.records for line in record.lines))
        if contents.batch:
            yield from self._batch(contents.batch)
        for title, subtitle, rows in plots(contents):
            yield _heading(title, subtitle)
            for plot in rows:
                yield from _plot(*plot)
        if contents.batching:
            yield _heading("Padding", "its share of the tokens that the model computes")
            yield _indented(_batching(contents))
            yield _indented(_text(contents.advice))
        if contents.work:
            yield _heading("Tokens", "of those in a shuffled batch, padding included")
            for work in contents.work:
                yield _indented(Text.assemble(_text(work.name, "cyan"), "  ", shares(work)))
            yield from (_indented(_text(advice)) for advice in contents.work_advice)
        yield from _summary(contents)

    def _mix(self, contents: MixContents) -> Iterator[RenderableType]:
        """Of each dataset only its records and its verdict, unless the report is full."""
        for own in contents.datasets.values():
            if self._full:
                yield from self._report(own)
                continue
            yield from _summary(own)
            for record in own.records:
                yield from self._record(record)
        for epoch in contents.epochs:
            batches = "a batch has one dataset" if contents.separate else "the datasets share batches"
            yield _heading(epoch_title(epoch, epoch is contents.epochs[-1]), batches)
            table, (headings, *rows) = Table.grid(padding=(0, 2)), share_rows(epoch)
            for column in range(len(headings)):
                table.add_column(justify="right" if column else "left")
            table.add_row(*map(_text, headings), style="dim")
            for row in rows:
                table.add_row(*map(_text, row))
            yield _indented(table)

    def _record(self, record: RecordView) -> Iterator[RenderableType]:
        values = "  ".join(f"{name} {number(value)}" for name, value in record.values.items())
        yield _heading(f"Record {record.number}", values)
        for line in record.lines:
            about = "  ".join([*caption(line), counted(line.length, "token")])
            yield _indented(Text.assemble(_text(line.stream, "cyan"), "  ", _text(about, "dim")))
            yield _indented(self._tokens(line.runs, None if self._full else 48, newline="\n"), 4)
            if line.choices:
                answers = (
                    _text(f"{choice.text.strip()} ✓", "bold green") if choice.gold else _text(choice.text.strip())
                    for choice in line.choices
                )
                yield _indented(Text.assemble(("allowed: ", "dim"), Text(" | ").join(answers)), 4)
        if record.more:
            yield _indented(_text(unshown(record), "dim"))

    def _batch(self, batch: BatchView) -> Iterator[RenderableType]:
        yield _heading("A batch", counted(len(batch.records), "record"))
        for stream in batch.streams:
            about = f"{stream.shape[0]} × {stream.shape[1]}, {percent(stream.padding)} padding"
            yield _indented(Text.assemble(_text(stream.name, "cyan"), "  ", (about, "dim")))
            labels = [visible(" ".join([f"#{line.record}", *caption(line)])) for line in stream.lines]
            label_width = min(max(map(len, labels), default=0), self._width * 2 // 5)
            for label, line in zip(labels, stream.lines, strict=True):
                start = Text(label, "dim")
                start.truncate(label_width, overflow="ellipsis", pad=True)
                words = self._tokens(glimpse(line))
                row = Text.assemble("    ", start, " ", _bar(line.runs), " ", words)
                row.truncate(self._width, overflow="ellipsis")
                yield row
            if hidden := stream.rows - len(stream.lines):
                yield Text(f"    and {counted(hidden, 'more row')}", "dim")
        kinds = kinds_in((line for stream in batch.streams for line in stream.lines), "cut", "selected")
        cells = (Text(f"{_LOOKS[kind][3]} {KINDS[kind]}", _bar_style(kind)) for kind in kinds)
        yield _indented(Text("   ").join(cells))

    def _tokens(self, runs: list[Run], most: int | None = None, newline: str = "") -> Text:
        def spelt(tokens: list[str]) -> str:
            return f"\\n{newline}".join(map(visible, "".join(tokens).split("\n")))

        text = Text(overflow="fold")
        for kind, head, gap, tail in excerpts(runs, most):
            style, opening, closing, _ = _LOOKS[kind]
            text.append("" if self._colour else opening)
            text.append(spelt(head), style)
            if gap:
                text.append(f" {gap}" if gap[0] == "…" else f"«{gap}»", f"{style} not strike not underline italic")
            text.append(spelt(tail), style)
            text.append("" if self._colour else closing)
        return text

    def _legend(self, lines: Iterable[Line]) -> Text:
        samples = (self._tokens([Run(kind, 1, [KINDS[kind]])]) for kind in kinds_in(lines) if kind != "placeholder")
        return Text.assemble("\n", ("key: ", "dim"), Text("   ").join(samples))


def _plot(name: str, numbers: Distribution | None, limit: int | None, notes: list[str]) -> Iterator[RenderableType]:
    yield _indented(Text.assemble(_text(name, "cyan"), "  ", _text("; ".join(notes), "dim")))
    if numbers and numbers.least == numbers.most:
        yield _indented(Text(f"always {number(numbers.most)}"), 4)
    elif numbers:
        spark = _spark(numbers, limit)
        spark.pad_right(_SPARK - len(spark))
        yield _indented(spark + "  ".join(f"{label} {value}" for label, value in figures(numbers).items()), 4)


def _summary(contents: Contents) -> Iterator[RenderableType]:
    total = contents.kept + contents.cut + contents.skipped
    yield _heading(contents.source, "checksums verified" * contents.verified)
    counts = (
        f"{counted(total, 'record')}: {contents.kept:,} kept whole, {contents.cut:,} cut, {contents.skipped:,} skipped"
    )
    if contents.measured < total - contents.skipped:
        counts += f". Other figures are from a sample of {contents.measured:,}"
    yield _indented(Text(counts))
    listing = Table.grid(padding=(0, 1))
    for finding in contents.findings:
        listing.add_row(Text("!", "bold yellow"), _text(finding))
    for skips in contents.skips:
        listing.add_row(Text("✗", "bold red"), _text(f"{skips.count:,} skipped: {skips.reason}"))
        for message in skips.messages:
            listing.add_row("", _text(message, "dim"))
    if not listing.rows:
        listing.add_row(Text("✓", "bold green"), "No duplicates, and nothing else that needs a look.")
    if names := unread(contents):
        listing.add_row(Text("·", "dim"), _text(names, "dim"))
    yield _indented(listing)


def _batching(contents: Contents) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    for way in contents.batching:
        cells = round(way.padding * _BAR)
        style = "bold green" if way.recommended else ""
        name, bar = Text(f"{'→' if way.recommended else ' '} {way.way}"), "█" * cells + "·" * (_BAR - cells)
        table.add_row(name, Text(bar), Text(percent(way.padding)), _text(way.setting), style=style)
    return table


def _bar(runs: list[Run]) -> Text:
    runs = [run for run in runs if run.kind != "cut"]
    ends = np.cumsum([run.count for run in runs])
    middles = (np.arange(_BAR) + 0.5) * ends[-1] / _BAR if runs else []
    kinds = [runs[place].kind for place in ends.searchsorted(middles)]
    for run, end in zip(runs, ends, strict=True):
        if run.kind == "supervised":  # an answer of one token must show too
            kinds[int((end - run.count / 2) * _BAR / ends[-1])] = run.kind
    return Text.assemble(*((_LOOKS[kind][3], _bar_style(kind)) for kind in kinds))


def _bar_style(kind: str) -> str:
    return f"{_LOOKS[kind][0]} not underline"


def _spark(numbers: Distribution, limit: int | None) -> Text:
    """A bar a bin, with a line after the last bin within the limit."""
    spark, tallest = Text(), max(numbers.counts)
    for edge, count in zip(numbers.edges, numbers.counts, strict=False):
        over = limit is not None and edge > limit
        spark.append("│" * (limit is not None and edge == limit + 1), "bold red")
        spark.append(_LEVELS[-(-count * 8 // tallest)], "red" if over else "blue")
    return spark


def _heading(title: str, subtitle: str) -> Text:
    return Text.assemble("\n", _text(title, "bold"), "  ", _text(subtitle, "dim"))


def _indented(part: RenderableType, by: int = 2) -> Padding:
    return Padding(part, (0, 0, 0, by), expand=False)


def _text(words: str, style: str = "") -> Text:
    return Text(visible(words), style, overflow="fold")
