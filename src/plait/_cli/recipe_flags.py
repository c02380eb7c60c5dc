"""A recipe's options as flags. Their names, types, defaults and help all come from the recipe's own function."""

from __future__ import annotations

import inspect
import json
import re
import shlex
import sys
import types
import typing
import warnings
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from typer.core import TyperCommand

from plait import recipes
from plait._cli.spelling import Spelling, all_options, flag_of, options_of, takes_tokenizer
from plait._core.arguments import require_one_of
from plait._core.errors import Error, SpecError, nearest, show, visible
from plait._encoding.spec import Spec
from plait._input.reading import display_name

_TYPED = "plait.typed"  # the key under which a context keeps the words of the command line


class RecipeOption(NamedTuple):
    """An option of a recipe.

    Attributes:
        kinds: The types that it takes, each with its arguments. `Sequence[str] | None` gives
            `{Sequence: (str,), NoneType: ()}`.
        default: `inspect.Parameter.empty` if the option is required, and None if it is simply unset.
    """

    name: str
    kinds: Mapping[Any, tuple[Any, ...]]
    default: Any
    help: str


def recipe_options(recipe: str) -> dict[str, RecipeOption]:
    """Return a recipe's options by their flags."""
    require_one_of("--recipe", recipe, recipes.__all__)
    function = getattr(recipes, recipe)
    hints = typing.get_type_hints(function)
    hints |= typing.get_type_hints(typing.get_args(hints["options"])[0])  # the keys of `**options: Unpack[...]`
    parameters = inspect.signature(function).parameters
    arguments = function.__doc__.partition("\nArgs:")[2]
    helps = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE))

    options = {}
    for name in options_of(recipe):
        hint = hints[name]
        members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        kinds = {typing.get_origin(member) or member: typing.get_args(member) for member in members}
        default = parameters[name].default if name in parameters else None
        options[flag_of(name)] = RecipeOption(name, kinds, default, " ".join(helps.get(name, "").split()))
    return options


class RecipeCommand(TyperCommand):
    """A command that takes a recipe's options as further flags, lists them in its help, and names flags in errors."""

    allow_extra_args = True
    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_TYPED] = list(args)  # `--help` is answered before `--recipe` is parsed
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        reword = spelling_of(ctx).reword

        def show_warning(message: Warning | str, *_: object, **__: object) -> None:
            print(f"warning: {visible(reword(str(message)))}", file=sys.stderr)

        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            try:
                return super().invoke(ctx)
            except Error as error:
                raise Error(reword(str(error))) from error

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """End the help with the chosen recipe's options, or else with the recipes."""
        spelling = spelling_of(ctx)
        if spelling.recipe is None:
            with formatter.section("Recipes"):
                formatter.write_dl([(name, _first_sentence(name)) for name in recipes.__all__])
            formatter.write_paragraph()
            formatter.write_text(f"To see a recipe's options: {ctx.command_path} --recipe NAME --help")
            return
        with formatter.section(f"The recipe {spelling.recipe}"):
            formatter.write_text(spelling.reword("\n\n".join(_paragraphs(spelling.recipe))))
        with formatter.section("Its options, which follow the file"):
            formatter.write_dl(
                [
                    (_usage(flag, option), spelling.reword(option.help) + _default_note(flag, option))
                    for flag, option in recipe_options(spelling.recipe).items()
                ]
            )


def spelling_of(context: Any) -> Spelling:
    """Return the flags that exist in this run of a `RecipeCommand`."""
    typed = [word for argument in context.meta[_TYPED] for word in _split_flag(argument)]
    recipe = dict(pairwise(typed)).get("--recipe")
    if recipe is not None:
        option_flags = list(recipe_options(recipe))
    elif "--spec" in typed:
        option_flags = []
    else:  # a store, which any recipe may have made
        option_flags = list(map(flag_of, all_options()))
    flags = dict.fromkeys([*own_flags(context.command), *option_flags])
    return Spelling(recipe, flags, own_flags(context.parent.command.commands["prepare"]), typed)


def own_flags(command: Any) -> list[str]:
    return [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]


def _split_flag(word: str) -> list[str]:
    """Split "--width=8" into its flag and its value. Any other word stays whole."""
    return word.split("=", 1) if word.startswith("--") else [word]


def _paragraphs(recipe: str) -> list[str]:
    """Return the paragraphs of a recipe's docstring that come before its options."""
    description = getattr(recipes, recipe).__doc__.partition("\nArgs:")[0]
    return [" ".join(paragraph.split()) for paragraph in description.split("\n\n")]


def _first_sentence(recipe: str) -> str:
    return _paragraphs(recipe)[0].partition(". ")[0].removesuffix(".") + "."


def _usage(flag: str, option: RecipeOption) -> str:
    """Show a flag with what it takes, as in "--pick first|rotate|random"."""
    kinds = option.kinds
    choices = "|".join(kinds.get(Literal, ()))
    if bool in kinds:
        return f"{flag} {f'[{choices}] ' if choices else ''}/ --no-{flag.removeprefix('--')}"
    if Sequence in kinds:
        return f"{flag} {'TEXT' if kinds[Sequence] == (str,) else 'INTEGER'},..."
    names = {Literal: choices, Mapping: "JSON", float: "FLOAT", int: "INTEGER"}
    return f"{flag} {next((name for kind, name in names.items() if kind in kinds), 'TEXT')}"


def _default_note(flag: str, option: RecipeOption) -> str:
    default = option.default
    if default is inspect.Parameter.empty:
        return "  [required]"
    if default in (None, ()):
        return ""
    if isinstance(default, bool):
        return f"  [default: {flag if default else '--no-' + flag.removeprefix('--')}]"
    return f"  [default: {visible(shlex.quote(str(default)))}]"


def spec_from_flags(recipe: str, tokenizer: str | None, words: Sequence[str], other_flags: Collection[str]) -> Spec:
    """Call a recipe with the options that `words` give. A misspelt flag may also be one of the `other_flags`."""
    known = recipe_options(recipe)
    if takes_tokenizer(recipe) and tokenizer is None:
        raise SpecError("Give --recipe NAME and --tokenizer NAME, or --spec FOLDER.")
    if not takes_tokenizer(recipe) and tokenizer is not None:
        raise SpecError(f"The recipe {recipe} reads token ids, and tokenizes nothing. Leave out --tokenizer.")
    switches = [flag for flag, option in known.items() if bool in option.kinds]
    options = {}
    for flag, texts in _texts_by_flag(words, switches).items():
        if flag not in known:
            close = nearest(flag, [*known, *other_flags])
            cure = f"The nearest is {show(close)}" if close else f"`--recipe {recipe} --help` lists its options"
            raise SpecError(f"The recipe {recipe} has no option {show(flag)}. {cure}.")
        options[known[flag].name] = _parse(flag, texts, known[flag].kinds)
    for flag, option in known.items():
        if option.default is inspect.Parameter.empty and option.name not in options:
            raise SpecError(f"The recipe {recipe} needs {flag}.")
    function = getattr(recipes, recipe)
    return function(**options) if tokenizer is None else function(tokenizer, **options)


def _texts_by_flag(words: Sequence[str], switches: Collection[str]) -> dict[str, list[str | None]]:
    """Return what follows each use of each flag. For one of the `switches`, `--no-escape` means `--escape false`."""
    found: dict[str, list[str | None]] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            cure = "Give one input, join a list with commas, and quote a pattern such as 'data/*.jsonl'"
            raise SpecError(f"{show(display_name(word))} is no flag. {cure}.")
        flag, equals, attached = word.partition("=")
        flag = flag.replace("_", "-")
        text = None
        if equals:
            text = attached
        elif flag.startswith("--no-") and (switch := f"--{flag.removeprefix('--no-')}") in switches:
            flag, text = switch, "false"
        elif rest and not rest[0].startswith("--"):
            text = rest.pop(0)
        found.setdefault(flag, []).append(text)
    return found


def _parse(flag: str, texts: Sequence[str | None], kinds: Mapping[Any, tuple[Any, ...]]) -> Any:
    """Convert a flag's texts to its option's type. A list's flag may be repeated, and of any other the last counts."""
    if bool in kinds:
        word = (texts[-1] or "true").lower()
        require_one_of(flag, word, ("true", "false", *kinds.get(Literal, ())))
        return {"true": True, "false": False}.get(word, word)
    given = [text for text in texts if text is not None]
    if len(given) < len(texts):
        raise SpecError(f"{flag} needs a value.")
    if given[-1] == "None" and type(None) in kinds:
        return None
    is_one_item = len(given) == 1 and "," not in given[0] and not is_json_list(given[0])
    if Sequence not in kinds or (is_one_item and (str in kinds or int in kinds)):
        return _parse_single(flag, given[-1], kinds)

    items = [item for text in given for item in split_list(flag, text)]
    if kinds[Sequence] == (int,):
        return [_whole_number(flag, item) for item in items]
    if kinds[Sequence] == (int | None,):
        return [None if item == "None" else _whole_number(flag, item) for item in items]
    if Mapping in kinds and items and all("=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    return items


def _parse_single(flag: str, text: str, kinds: Collection[Any]) -> Any:
    if Mapping in kinds:
        return _json(flag, text, '{"enable_thinking": false}')
    if float in kinds:
        try:
            return float(text)
        except ValueError:
            raise SpecError(f"{flag} takes a number, such as 0.15, not {show(text)}.") from None
    return _whole_number(flag, text) if int in kinds and str not in kinds else text


def is_json_list(text: str) -> bool:
    return text.startswith('["')


def split_list(flag: str, text: str) -> list[str]:
    """Split a list at its commas, or read it as JSON, which serves for items that hold commas."""
    if is_json_list(text):
        return list(map(str, _json(flag, text, '["no, never", "yes"]')))
    return text.split(",") if text else []


def _json(flag: str, text: str, example: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise SpecError(f"{flag} takes JSON, such as '{example}', not {show(text)}.") from None


def _whole_number(flag: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise SpecError(f"{flag} takes a whole number, not {show(text)}.")
    return int(text)
