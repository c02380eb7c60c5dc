"""What the commands that read a raw file share: its reading options, its tables, and a recipe's options as flags."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import recipes
from plait._cli.flags import parsed, texts_by_flag
from plait._core.arguments import keywords_of, require_one_of
from plait._core.errors import SpecError, show, suggest
from plait._encoding.spec import Spec
from plait._input.reading import Source, display_name

RECIPE_FLAGS: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "epilog": "A recipe's options follow the file as flags: --group-size 16, --keep id,url or --no-escape.",
}

RecipeOption = Annotated[str | None, typer.Option("--recipe", help=f"One of: {', '.join(recipes.__all__)}.")]
TokenizerOption = Annotated[str | None, typer.Option("--tokenizer", help="A hub name or a folder.")]
SpecOption = Annotated[Path | None, typer.Option("--spec", help="A saved spec, in place of a recipe.")]
TableOption = Annotated[list[str] | None, typer.Option("--table", metavar="NAME=FILE", help="A table to join by id.")]
ColumnsOption = Annotated[str | None, typer.Option("--columns", metavar="A,B", help="For a file with no header.")]
EncodingOption = Annotated[str | None, typer.Option("--encoding", help="If it is not UTF-8.")]
QuotingOption = Annotated[bool | None, typer.Option("--quoting/--no-quoting", help="Whether quotes enclose cells.")]
RenameOption = Annotated[
    list[str] | None, typer.Option("--rename", metavar="NEW=OLD", help="Give a column, or a dotted path, a new name.")
]
DropOption = Annotated[list[str] | None, typer.Option("--drop", metavar="A,B", help="Columns to leave out.")]


def source_from(
    path: str,
    columns: str | None,
    encoding: str | None,
    quoting: bool | None,
    rename: Sequence[str] | None,
    drop: Sequence[str] | None,
) -> Source:
    renamed: dict[str, str] = {}
    for pair in _names(rename or ()):
        new, _, old = map(str.strip, pair.partition("="))
        if not new or not old or new in renamed:
            raise SpecError(f"--rename takes NEW=OLD, once for each new name, as in query=question, not {show(pair)}.")
        renamed[new] = old
    names, dropped = None if columns is None else _names([columns]), list(dict.fromkeys(_names(drop or ())))
    return Source(path, columns=names, encoding=encoding, quoting=quoting, rename=renamed or None, drop=dropped or None)


def _names(texts: Sequence[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


def tables_from(tables: Sequence[str] | None, encoding: str | None = None) -> dict[str, Source]:
    found = {}
    for table in tables or ():
        name, _, path = table.partition("=")
        if not name or not path or "://" in name:
            raise SpecError(f"--table takes NAME=FILE, such as corpus=passages.jsonl, not {show(display_name(table))}.")
        found[name] = Source(path, encoding=encoding)
    return found


def spec_from(recipe: str | None, tokenizer: str | None, saved: Path | None, flags: Sequence[str]) -> Spec:
    if saved is not None:
        if recipe or tokenizer or flags:
            raise SpecError(
                f"A saved spec has its own tokenizer and options. Leave out {show(recipe or tokenizer or flags[0])}."
            )
        return Spec.from_pretrained(saved)
    if recipe is None or tokenizer is None:
        cure = f" {show(flags[0])} is no option of this command." if flags and recipe is None else ""
        raise SpecError(f"Give --recipe NAME and --tokenizer NAME, or --spec FOLDER.{cure}")
    require_one_of("--recipe", recipe, recipes.__all__)
    function = getattr(recipes, recipe)
    hints = typing.get_type_hints(function)
    hints |= typing.get_type_hints(typing.get_args(hints["options"])[0])
    known = {f"--{name.replace('_', '-')}": name for name in keywords_of(function)[1:]}
    options = {}
    switches = [flag for flag, name in known.items() if bool in (hints[name], *typing.get_args(hints[name]))]
    for flag, texts in texts_by_flag(flags, switches).items():
        if flag not in known:
            own = ["--out", "--on-error", "--table", "--columns", "--encoding", "--rename", "--drop"]
            raise SpecError(f"The recipe {recipe} has no option {show(flag)}. {suggest(flag, [*known, *own])}.")
        options[known[flag]] = parsed(flag, texts, hints[known[flag]])
    parameters = inspect.signature(function).parameters
    for flag, name in known.items():
        if name in parameters and parameters[name].default is inspect.Parameter.empty and name not in options:
            raise SpecError(f"The recipe {recipe} needs {flag}.")
    return function(tokenizer, **options)
