"""Restating plait's messages for the command line, where "pass on_error='skip'" must read "pass --on-error skip"."""

from __future__ import annotations

import ast
import json
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import plait
from plait._core.arguments import keywords_of
from plait._core.errors import visible

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_VALUE = (
    rf"""(?:{_STRING}|\[(?:{_STRING}|[^]'"])*]|\{{(?:{_STRING}|[^}}'"])*}}|True|False|None|-?\d+(?:\.\d+)?|\.\.\.)"""
)

# What a message may hold of the user's own. It is matched first, so that nothing inside it is taken for Python.
_USERS_OWN = (
    r"^(?:.*?, )?[a-z]+ \d+(?=, field |: )",  # where a record stands: "my file.jsonl, line 3"
    r"""(?<![^\s(\[{:=])['"].{27}\.\.\..{28}['"](?!\w)""",  # a text that `show` has shortened, perhaps within an escape
    rf"(?<![^\s(\[{{:=])b?{_STRING}(?!\w)",  # any other quoted text
)
_PYTHON = rf"""
    (?<![^\s`])(?:
        (?P<callee>[A-Za-z_][\w.]*)\((?P<arguments>(?:{_STRING}|[^()'"])*)\)   # Source(drop=['a'])
      | (?P<keyword>[a-z_]+)=(?P<value>{_VALUE})?                               # on_error='skip', or map=
      | (?P<name>[a-z]+(?:_[a-z]+)+ | ^[a-z]+(?=\ [a-z]))                       # max_length, or a first word: "rate is"
    )(?=[.,;:`]*(?:\s|$))
"""
_ONE_ARGUMENT = re.compile(rf"(?:path, )?(?P<keyword>[a-z_]+)=(?P<value>{_VALUE})?")


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def options_of(recipe: str) -> list[str]:
    """List a recipe's options, without its tokenizer."""
    return [name for name in keywords_of(getattr(plait.recipes, recipe)) if name != "tok"]


def takes_tokenizer(recipe: str) -> bool:
    return "tok" in keywords_of(getattr(plait.recipes, recipe))


def all_options() -> list[str]:
    return [option for recipe in plait.recipes.__all__ for option in options_of(recipe)]


@dataclass(frozen=True)
class Spelling:
    """The flags that a command has in one run, by which it restates messages.

    Attributes:
        recipe: The recipe that was chosen, if any.
        flags: The command's own flags, and those of the recipe's options.
        prepare_flags: The flags of `plait prepare`, which a cure may need though `plait inspect` lacks them.
        typed: The words of the command line. A message may repeat a path among them without quotes.
    """

    recipe: str | None
    flags: Collection[str]
    prepare_flags: Collection[str]
    typed: Collection[str]

    def reword(self, message: str) -> str:
        """Put flags in place of Python's arguments, and mark the arguments that have no flag.

        "Pass Source(drop=['id']) or map=" becomes "Pass --drop id or map= (only in Python)".
        """
        typed = [rf"(?<!\S){re.escape(word)}(?![\w=(])" for word in sorted(self.typed, key=len, reverse=True) if word]
        return re.sub("|".join([*_USERS_OWN, *typed, f"(?x:{_PYTHON})"]), self._restate, message)

    def _restate(self, match: re.Match[str]) -> str:
        if match["callee"]:
            flag = self._for_call(match["callee"], match["arguments"])
            is_python = "." in match["callee"] or match["callee"] in plait.__all__
        elif match["keyword"]:
            flag = self._for_argument(match["keyword"], match["value"])
            is_python = True
        elif match["name"]:
            flag = self._for_argument(match["name"], None)
            is_python = "_" in match["name"] and match["name"] in all_options()
        else:
            return match[0]
        if flag is None:
            return f"{match[0]} (only in Python)" if is_python else match[0]
        return flag

    def _for_call(self, callee: str, arguments: str) -> str | None:
        """Return the flags for a call of `Source` or of a recipe with one keyword, or None if there are none."""
        argument = _ONE_ARGUMENT.fullmatch(arguments)
        if argument is None:
            return None
        keyword, value = argument.groups()
        callee = callee.removeprefix("plait.")
        if callee in ("Source", f"recipes.{self.recipe}"):
            return self._for_argument(keyword, value)
        recipe = callee.removeprefix("recipes.")
        if recipe in plait.recipes.__all__ and keyword in options_of(recipe):
            return f"--recipe {recipe} {_with_value(flag_of(keyword), value)}"
        return None

    def _for_argument(self, keyword: str, value: str | None) -> str | None:
        """Return the flag for a keyword, with its value, or None if there is no such flag."""
        flag = flag_of(keyword)
        # A stream's `max_length` is a recipe's --max-length, or else its --query-max-length and the like.
        endings = (flag, flag[1:]) if "_" in keyword else (flag,)
        found = [each for each in self.flags if each.endswith(endings) or f"{each}s" == flag]  # tables= is --table
        if len(found) > 2:
            return f"the recipe's flag that ends in {flag[1:]}"
        if found:
            return _with_value(" or ".join(found), value)
        return f"`plait prepare {_with_value(flag, value)}`" if flag in self.prepare_flags else None


def _with_value(flag: str, literal: str | None) -> str:
    """Write a flag with the value of a Python literal, as one would type them in a shell."""
    try:
        value = ast.literal_eval(literal or "")
    except (SyntaxError, ValueError):  # there is no value, or only a sketch of one
        return flag
    if isinstance(value, bool):
        return flag if value else f"--no-{flag.removeprefix('--')}"
    if isinstance(value, Mapping):
        value = [f"{key}={_text(each)}" for key, each in value.items()]
    if not isinstance(value, list):
        return f"{flag} {shlex.quote(visible(_text(value)))}"
    items = list(map(_text, value))
    are_plain = all(item and item == item.strip() and "," not in item and item.isprintable() for item in items)
    return f"{flag} {shlex.quote(','.join(items) if are_plain else json.dumps(items))}"


def _text(value: object) -> str:
    return "..." if value is ... else str(value)
