"""A report as HTML with inline SVG. It has no script and loads nothing, and its styles stay inside its own element."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from plait._core.errors import visible
from plait._report import wording
from plait._report.model import Contents, Distribution, MixContents, Run

_DOCUMENT = Markup("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>plait: {title}</title>
<body style="display: grid; grid-template-columns: 100%; min-height: 100vh; margin: 0">
{body}
</body>
</html>
""")


class Bar(NamedTuple):
    """In hundredths of the plot's width and height."""

    x: float
    width: float
    height: float
    kind: str
    title: str


def fragment(contents: Contents | MixContents, *, full: bool) -> str:
    if isinstance(contents, MixContents):
        parts = (fragment(own, full=full) for own in contents.datasets.values())
        return _template("mix.html").render(report=contents) + "".join(parts)
    return _template("page.html").render(report=contents, most=None if full else 96)


def document(contents: Contents | MixContents, *, full: bool) -> str:
    title = "a mix" if isinstance(contents, MixContents) else visible(contents.source)
    return str(_DOCUMENT.format(title=title, body=Markup(fragment(contents, full=full))))


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("plait._report", "."),
        autoescape=True,
        finalize=_visible,  # every value that the template prints passes through both
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {"words": wording, "histogram": _histogram, "position": _position, "stripes": _stripes}
    return environment.get_template(name, globals=helpers)


def _visible(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _position(numbers: Distribution, value: float) -> float:
    return round(100 * (value - numbers.edges[0]) / (numbers.edges[-1] - numbers.edges[0]), 2)


def _histogram(numbers: Distribution, limit: int | None) -> list[Bar]:
    bars, whole = [], isinstance(numbers.least, int)
    for low, high, count in zip(numbers.edges, numbers.edges[1:], numbers.counts, strict=False):
        if count:
            last = numbers.most if high == numbers.edges[-1] else high - whole
            span = " to ".join(dict.fromkeys(map(wording.number, (max(low, numbers.least), last))))
            kind = "over" if limit is not None and low > limit else "within"
            height = round(max(100 * count / max(numbers.counts), 2), 1)
            bars.append(
                Bar(_position(numbers, low), round(88 / len(numbers.counts), 2), height, kind, f"{span}: {count:,}")
            )
    return bars


def _stripes(runs: list[Run]) -> list[Bar]:
    """A row of a batch, to scale."""
    runs = [run for run in runs if run.kind != "cut"]
    stripes, x, total = [], 0.0, sum(run.count for run in runs)
    for run in runs:
        width = 100 * run.count / total
        stripes.append(Bar(round(x, 2), round(width, 2), 100, run.kind, f"{wording.KINDS[run.kind]}: {run.count:,}"))
        x += width
    return stripes
