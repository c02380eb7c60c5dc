"""A report as HTML with inline SVG. It has no script and loads nothing, and its styles stay inside its own element."""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from plait._core.errors import visible
from plait._report import wording
from plait._report.contents import Contents, Distribution, MixContents, Run

_DOCUMENT = Markup("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>plait: {title}</title>
<body style="display: grid; grid-template-columns: 100%; min-height: 100vh; margin: 0">
{body}
</body>
</html>
""")


class Bar(NamedTuple):
    """A rectangle, measured in hundredths of its plot's width and height."""

    x: float
    width: float
    height: float
    kind: str
    title: str


def fragment(contents: Contents | MixContents, *, full: bool) -> str:
    """Render the report as elements to put into another page, such as a notebook."""
    if isinstance(contents, MixContents):
        datasets = (fragment(own, full=full) for own in contents.datasets.values())
        return _template("mix.html").render(report=contents) + "".join(datasets)
    return _template("page.html").render(report=contents, most=None if full else 96)


def document(contents: Contents | MixContents, *, full: bool) -> str:
    """Render the report as a whole page."""
    return str(_DOCUMENT.format(title=visible(contents.source), body=Markup(fragment(contents, full=full))))


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("plait._report", "."),
        autoescape=True,
        finalize=_visible,  # so every value that the template prints is escaped, and has no control characters
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {"words": wording, "histogram": _histogram, "position": _position, "stripes": _stripes}
    return environment.get_template(name, globals=helpers)


def _visible(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _position(numbers: Distribution, value: float) -> float:
    """Return where a value lies along a histogram, from 0 to 100."""
    return round(100 * (value - numbers.edges[0]) / (numbers.edges[-1] - numbers.edges[0]), 2)


def _histogram(numbers: Distribution, limit: int | None) -> list[Bar]:
    """Return a bar for each bin that is not empty. Its title has the bin's range and count."""
    width = round(88 / len(numbers.counts), 2)
    bars = []
    for (low, high), count in zip(pairwise(numbers.edges), numbers.counts, strict=True):
        if not count:
            continue
        if high == numbers.edges[-1]:
            high = numbers.most  # the last bin also holds the outliers
        elif isinstance(numbers.least, int):
            high -= 1
        first, last = wording.number(max(low, numbers.least)), wording.number(high)
        span = first if first == last else f"{first} to {last}"
        kind = "over" if limit is not None and low > limit else "within"
        height = round(max(100 * count / max(numbers.counts), 2), 1)
        bars.append(Bar(_position(numbers, low), width, height, kind, f"{span}: {count:,}"))
    return bars


def _stripes(runs: list[Run]) -> list[Bar]:
    """Return a bar for each run of a batch's row, to scale."""
    runs = [run for run in runs if run.kind != "cut"]
    total = sum(run.count for run in runs)
    stripes = []
    x = 0.0
    for run in runs:
        width = 100 * run.count / total
        stripes.append(Bar(round(x, 2), round(width, 2), 100, run.kind, f"{wording.KINDS[run.kind]}: {run.count:,}"))
        x += width
    return stripes
