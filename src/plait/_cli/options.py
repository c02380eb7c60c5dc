"""What the commands that read a raw file share: its reading options, its tables, and a recipe's options as flags."""

from __future__ import annotations

import inspect
import json
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import recipes
from plait._core.errors import SpecError, require_one_of, show, suggest
from plait._core.options import keywords_of
from plait._reading import Source
from plait._spec import Spec

RECIPE_FLAGS: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "epilog": "A recipe's options follow the file as flags: --group-size 16, --ratio 4,8 or --answers 0=no,1=yes.",
}

RecipeOption = Annotated[str | None, typer.Option("--recipe", help=f"One of: {', '.join(recipes.__all__)}.")]
TokenizerOption = Annotated[str | None, typer.Option("--tokenizer", help="A hub name or a folder.")]
SpecOption = Annotated[Path | None, typer.Option("--spec", help="A saved spec, in place of a recipe.")]
TableOption = Annotated[list[str] | None, typer.Option("--table", metavar="NAME=FILE", help="A table to join by id.")]
ColumnsOption = Annotated[str | None, typer.Option("--columns", metavar="A,B", help="For a file with no header.")]
EncodingOption = Annotated[str | None, typer.Option("--encoding", help="If it is not UTF-8.")]
QuotingOption = Annotated[bool | None, typer.Option("--quoting/--no-quoting", help="Whether quotes enclose cells.")]


def source_from(
    path: str, columns: str | None = None, encoding: str | None = None, quoting: bool | None = None
) -> Source:
    names = None if columns is None else [name.strip() for name in columns.split(",")]
    return Source(path, columns=names, encoding=encoding, quoting=quoting)


def tables_from(tables: Sequence[str] | None, encoding: str | None = None) -> dict[str, Source]:
    found = {}
    for table in tables or ():
        name, _, path = table.partition("=")
        if not name or not path:
            raise SpecError(f"--table takes NAME=FILE, such as corpus=passages.jsonl, not {show(table)}.")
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
    for flag, text in _pairs(flags):
        if flag not in known:
            own = ["--out", "--on-error", "--table", "--columns", "--encoding"]
            raise SpecError(f"The recipe {recipe} has no option {show(flag)}. {suggest(flag, [*known, *own])}.")
        options[known[flag]] = _parsed(flag, text, hints[known[flag]])
    parameters = inspect.signature(function).parameters
    for flag, name in known.items():
        if name in parameters and parameters[name].default is inspect.Parameter.empty and name not in options:
            raise SpecError(f"The recipe {recipe} needs {flag}.")
    return function(tokenizer, **options)


def _pairs(flags: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    words = list(flags)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise SpecError(f"{show(word)} is no flag. Give one input, and quote a pattern such as 'data/*.jsonl'.")
        flag, equals, text = word.partition("=")
        value = text if equals else words.pop(0) if words and not words[0].startswith("--") else None
        yield flag.replace("_", "-"), value


def _parsed(flag: str, text: str | None, hint: Any) -> Any:
    """By the option's type: a switch, a number, JSON, a list with commas, a mapping with `=`, or text."""
    members = typing.get_args(hint) if "Union" in type(hint).__name__ else (hint,)
    kinds = {typing.get_origin(member) or member: typing.get_args(member) for member in members}
    if bool in kinds:
        require_one_of(flag, (text or "true").lower(), ("true", "false"))
        return (text or "true").lower() == "true"
    if text is None:
        raise SpecError(f"{flag} needs a value.")
    if text == "None" and type(None) in kinds:
        return None
    if Mapping in kinds and Sequence not in kinds:
        try:
            return json.loads(text)
        except ValueError:
            raise SpecError(f"{flag} takes JSON, such as '{{\"enable_thinking\": false}}', not {show(text)}.") from None
    if float in kinds:
        try:
            return float(text)
        except ValueError:
            raise SpecError(f"{flag} takes a number, such as 0.15, not {show(text)}.") from None
    items = text.split(",")
    if str in kinds and len(items) == 1:
        return text
    if int in kinds:
        if not all(item.strip().isdecimal() for item in items) or (len(items) > 1 and Sequence not in kinds):
            raise SpecError(f"{flag} takes a whole number, not {show(text)}.")
        return int(text) if len(items) == 1 else list(map(int, items))
    if kinds.get(Sequence) == (int | None,):
        if not all(item.strip().isdecimal() or item == "None" for item in items):
            raise SpecError(f"{flag} takes whole numbers, such as 10,50, not {show(text)}.")
        return [None if item == "None" else int(item) for item in items]
    if Sequence in kinds:
        return dict(item.split("=", 1) for item in items) if all("=" in item for item in items) else items
    return text
