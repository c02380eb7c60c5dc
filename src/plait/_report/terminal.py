"""A report as text. A user's words enter only as `Text`, which rich never reads as markup, and through `visible`."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from plait._core.errors import visible
from plait._report import wording
from plait._report.contents import BatchView, Contents, Distribution, EntryView, Line, MixContents, RecordView, Run
from plait._report.wording import KINDS, caption, counted, number, percent


class _Look(NamedTuple):
    """How a kind of token is drawn: its style, the brackets that replace the style without colour, and its bar."""

    style: str
    opening: str
    closing: str
    cell: str


_LOOKS = {
    "content": _Look("", "", "", "█"),
    "template": _Look("blue", "‹", "›", "▒"),
    "supervised": _Look("bold green underline", "⟦", "⟧", "▓"),
    "placeholder": _Look("magenta", "", "", "▚"),
    "selected": _Look("bold magenta underline", "⟨", "⟩", "█"),
    "cut": _Look("red strike", "✂{", "}", ""),
    "ignored": _Look("dim", "", "", "░"),
    "padding": _Look("dim", "", "", "·"),
}
_LEVELS = " ▁▂▃▄▅▆▇█"
_BAR_CELLS, _HISTOGRAM_CELLS = 20, 36


class Terminal:
    """Renders reports, by default with standard output's colour and width. `full` shows all of a record's tokens."""

    def __init__(self, *, colour: bool | None = None, width: int | None = None, full: bool = False) -> None:
        stdout = Console(force_jupyter=False)
        has_colour = stdout.color_system is not None and not (stdout.no_color or stdout.legacy_windows)
        self._colour = has_colour if colour is None else colour
        self._width = width or (max(stdout.width, 40) if stdout.is_terminal else 120)
        self._full = full

    def report(self, contents: Contents | MixContents) -> str:
        return self._render(self._mix(contents) if isinstance(contents, MixContents) else self._dataset(contents))

    def batch(self, batch: BatchView) -> str:
        return self._render(self._batch(batch))

    def _render(self, pieces: Iterable[RenderableType]) -> str:
        out = io.StringIO()
        console = Console(
            file=out,
            width=self._width,
            color_system="standard" if self._colour else None,
            no_color=False,
            force_jupyter=False,
            legacy_windows=False,
        )
        for piece in pieces:
            console.print(piece)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines()).strip("\n")

    def _dataset(self, contents: Contents) -> Iterator[RenderableType]:
        """Put the records first and the findings last, so that the findings are still on the screen at the end."""
        for record in contents.records:
            yield from self._record(record)
        if lines := [line for record in contents.records for line in record.lines]:
            yield _indented(self._legend(lines))
        if contents.batch:
            yield from self._batch(contents.batch)
        for title, subtitle, rows in wording.plots(contents):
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
                yield _indented(Text.assemble(_text(work.name, "cyan"), "  ", wording.work_shares(work)))
            yield from (_indented(_text(advice)) for advice in contents.work_advice)
        yield from _summary(contents)

    def _mix(self, contents: MixContents) -> Iterator[RenderableType]:
        """Show each dataset's findings and records, or in a full report all of it, and then the epochs' shares."""
        for own in contents.datasets.values():
            if self._full:
                yield from self._dataset(own)
                continue
            yield from _summary(own)
            for record in own.records:
                yield from self._record(record)
        for epoch in contents.epochs:
            batches = "a batch has one dataset" if contents.separate else "the datasets share batches"
            yield _heading(wording.epoch_title(epoch, epoch is contents.epochs[-1]), batches)
            headings, *rows = wording.epoch_table(epoch)
            table = Table.grid(padding=(0, 2))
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
            yield _indented(_text(wording.hidden_rows(record), "dim"))
        for image in record.images:
            size = _text(f"image of {wording.image_size(image)}", "dim")
            yield _indented(Text("  ").join([_text(image.name, "cyan"), size, _text(wording.image_source(image))]))
        if record.more_images:
            yield _indented(_text(wording.hidden_images(record), "dim"))
        yield from _entries(record.entries)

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
                words = self._tokens(wording.shortened(line))
                row = Text.assemble("    ", start, " ", _bar(line.runs), " ", words)
                row.truncate(self._width, overflow="ellipsis")
                yield row
            if hidden := stream.rows - len(stream.lines):
                yield Text(f"    and {counted(hidden, 'more row')}", "dim")
        kinds = wording.kinds_in((line for stream in batch.streams for line in stream.lines), "cut", "selected")
        cells = (Text(f"{_LOOKS[kind].cell} {KINDS[kind]}", _bar_style(kind)) for kind in kinds)
        if kinds:
            yield _indented(Text("   ").join(cells))
        yield from _entries(batch.entries)

    def _tokens(self, runs: list[Run], most: int | None = None, newline: str = "") -> Text:
        """Draw a row, with about `most` tokens of each run. A line break is spelt out, and followed by `newline`."""

        def spelt(tokens: list[str]) -> str:
            return f"\\n{newline}".join(map(visible, "".join(tokens).split("\n")))

        text = Text(overflow="fold")
        for kind, head, omitted, tail in wording.excerpts(runs, most):
            style, opening, closing, _ = _LOOKS[kind]
            text.append("" if self._colour else opening)
            text.append(spelt(head), style)
            if omitted:
                words = f" {omitted}" if omitted.startswith("…") else f"«{omitted}»"
                text.append(words, f"{style} not strike not underline italic")
            text.append(spelt(tail), style)
            text.append("" if self._colour else closing)
        return text

    def _legend(self, lines: Iterable[Line]) -> Text:
        kinds = wording.kinds_in(lines, "placeholder", "ignored")  # these are written out in words
        samples = (self._tokens([Run(kind, 1, [KINDS[kind]])]) for kind in kinds)
        return Text.assemble("\n", ("key: ", "dim"), Text("   ").join(samples))


def _entries(entries: list[EntryView]) -> Iterator[RenderableType]:
    """Yield a table of the arrays that the user's own fields lay out, if there are any."""
    table = Table.grid(padding=(0, 2))
    for entry in entries:
        table.add_row(
            _text(entry.name, "cyan"), _text(wording.entry_form(entry), "dim"), _text(wording.entry_values(entry))
        )
    if entries:
        yield _indented(table)


def _plot(name: str, numbers: Distribution | None, limit: int | None, notes: list[str]) -> Iterator[RenderableType]:
    yield _indented(Text.assemble(_text(name, "cyan"), "  ", _text("; ".join(notes), "dim")))
    if numbers and numbers.least == numbers.most:
        yield _indented(Text(f"always {number(numbers.most)}"), 4)
    elif numbers:
        histogram = _histogram(numbers, limit)
        histogram.pad_right(_HISTOGRAM_CELLS - len(histogram))
        yield _indented(
            histogram + "  ".join(f"{label} {value}" for label, value in wording.quantiles(numbers).items()), 4
        )


def _summary(contents: Contents) -> Iterator[RenderableType]:
    total = contents.kept + contents.cut + contents.skipped
    yield _heading(contents.source, "checksums verified" if contents.verified else "")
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
    if names := wording.unread_columns(contents):
        listing.add_row(Text("·", "dim"), _text(names, "dim"))
    yield _indented(listing)


def _batching(contents: Contents) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    for way in contents.batching:
        cells = round(way.padding * _BAR_CELLS)
        style = "bold green" if way.recommended else ""
        name = Text(f"{'→' if way.recommended else ' '} {way.way}")
        bar = "█" * cells + "·" * (_BAR_CELLS - cells)
        table.add_row(name, Text(bar), Text(percent(way.padding)), _text(way.setting), style=style)
    return table


def _bar(runs: list[Run]) -> Text:
    """Draw a row of a batch to scale, with a character for each kind of token."""
    runs = [run for run in runs if run.kind != "cut"]
    if not runs:
        return Text()
    ends = np.cumsum([run.count for run in runs])
    middles = (np.arange(_BAR_CELLS) + 0.5) * ends[-1] / _BAR_CELLS
    kinds = [runs[index].kind for index in ends.searchsorted(middles)]
    for run, end in zip(runs, ends, strict=True):
        if run.kind == "supervised":  # an answer of one token must show too
            kinds[int((end - run.count / 2) * _BAR_CELLS / ends[-1])] = run.kind
    return Text.assemble(*((_LOOKS[kind].cell, _bar_style(kind)) for kind in kinds))


def _bar_style(kind: str) -> str:
    return f"{_LOOKS[kind].style} not underline"


def _histogram(numbers: Distribution, limit: int | None) -> Text:
    """Draw a character for each bin, and a line after the last bin within the limit."""
    histogram = Text()
    tallest = max(numbers.counts)
    for edge, count in zip(numbers.edges, numbers.counts, strict=False):
        over = limit is not None and edge > limit
        if limit is not None and edge == limit + 1:
            histogram.append("│", "bold red")
        histogram.append(_LEVELS[math.ceil(count * 8 / tallest)], "red" if over else "blue")
    return histogram


def _heading(title: str, subtitle: str) -> Text:
    return Text.assemble("\n", _text(title, "bold"), "  ", _text(subtitle, "dim"))


def _indented(piece: RenderableType, by: int = 2) -> Padding:
    return Padding(piece, (0, 0, 0, by), expand=False)


def _text(words: str, style: str = "") -> Text:
    return Text(visible(words), style, overflow="fold")
