"""The command line.

commands        `plait prepare` and `plait inspect`, with the flags that say how to read a file
recipe_flags    A recipe's options as flags: their help, and the values that they take
spelling        Restates errors, warnings and cures with flags in place of Python's arguments
cache, demo     `plait cache` and `plait demo`
"""

from __future__ import annotations

import os
import sys

import typer

from plait import recipes
from plait._cli import cache, commands, demo
from plait._cli.recipe_flags import RecipeCommand
from plait._core.errors import Error, visible

app = typer.Typer(
    help="Raw text records in, exact and reproducible batches out.",
    epilog=f"Recipes: {', '.join(recipes.__all__)}. `plait prepare --recipe NAME --help` lists a recipe's options.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help, to which a recipe's options can be added, and in which "[" is only text
)
app.command()(demo.demo)
app.command(cls=RecipeCommand)(commands.prepare)
app.command(cls=RecipeCommand)(commands.inspect)
app.add_typer(cache.app, name="cache")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns of a missing torch, which no command needs
    try:
        app(prog_name="plait", max_content_width=120)
    except (Error, OSError) as error:
        message = "\n".join(map(visible, str(error).split("\n")))
        sys.exit(f"error: {message}")
