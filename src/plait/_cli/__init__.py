"""The command line."""

from __future__ import annotations

import os
import sys

import typer

from plait._cli import cache, demo, inspect, prepare
from plait._cli.options import RECIPE_FLAGS
from plait._core.errors import Error, visible

app = typer.Typer(
    help="Raw text records in, exact and reproducible batches out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command(**RECIPE_FLAGS)(prepare.prepare)
app.command(**RECIPE_FLAGS)(inspect.inspect)
app.add_typer(cache.app, name="cache")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns of a missing torch, which no command needs
    try:
        app(prog_name="plait")
    except (Error, OSError) as error:
        message = "\n".join(map(visible, str(error).split("\n")))
        sys.exit(f"error: {message}")
