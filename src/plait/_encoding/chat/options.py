"""Reads and checks a `Chat` field's options: its templates, their variables, the date and `allow_dropped`."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from plait._core.arguments import require_one_of
from plait._core.errors import Fault, SpecError, show, suggest
from plait._encoding.chat.checks import DROPPABLE
from plait._encoding.chat.formatter import ChatFormatter
from plait._encoding.chat.template import ChatTemplate
from plait._encoding.text.tokenizer import Tokenizer
from plait._input.messages.messages import Message
from plait._input.messages.tools import from_json_text

VARIABLES_COLUMN = "chat_template_kwargs"
_RESERVED = ("messages", "add_generation_prompt", "strftime_now")
Templates = Mapping[str, ChatTemplate]


def templates_of(tokenizer: Tokenizer, given: str | None) -> Templates:
    """Return the "default" template and, if there is one, the "tool_use" template for chats with tools.

    `given` is a template's source, or the name of one of the tokenizer's templates. It then serves every chat.
    """
    own = tokenizer.traits.chat_template or {}
    sources = own if isinstance(own, Mapping) else {"default": own}
    if given:
        sources = {"default": sources.get(given, given)}
    named_tokens = tuple(tokenizer.traits.named_tokens.items())
    return {name: _template(sources[name], named_tokens) for name in ("default", "tool_use") if name in sources}


@lru_cache(maxsize=16)
def _template(source: str, named_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    return ChatTemplate(source, dict(named_tokens))


def checked_variables(given: object, templates: Templates) -> dict[str, Any] | None:
    """Return a copy of `template_kwargs`, and refuse a variable that no template takes."""
    if given is None or given == {}:
        return None
    try:
        variables = json.loads(json.dumps(dict(given)))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise SpecError(f"template_kwargs must map names to JSON values, not {show(given)}.") from None
    for name in variables:
        known = _variables_of(templates)
        if name == "strftime_now":
            raise SpecError("template_kwargs cannot set 'strftime_now'. Pin the day with date='2026-01-31'.")
        if name not in known or name in _RESERVED:
            cure = suggest(name, sorted(known.difference(_RESERVED)))
            raise SpecError(f"template_kwargs sets {show(name)}, which the chat template does not take. {cure}.")
    return variables


def checked_droppable(given: object) -> tuple[str, ...]:
    """Return `allow_dropped` in a fixed order, so that equal specs have one fingerprint."""
    kinds = [given] if isinstance(given, str) else given
    if not isinstance(kinds, list | tuple | set | frozenset):
        raise SpecError(f"allow_dropped lists some of {list(DROPPABLE)}, and is not {show(given)}.")
    for kind in kinds:
        require_one_of("allow_dropped", kind, DROPPABLE)
    return tuple(kind for kind in DROPPABLE if kind in kinds)


def checked_date(given: object, templates: Templates) -> str | None:
    """Return `date` as a text such as "2026-01-31", and refuse it if no template asks for the date."""
    if given is None:
        return None
    try:
        day = datetime.date.fromisoformat(given.isoformat()[:10] if isinstance(given, datetime.date) else str(given))
    except ValueError:
        raise SpecError(f"date must be a day such as '2026-01-31', not {show(given)}.") from None
    known = _variables_of(templates)
    if "strftime_now" not in known:
        dates = sorted(name for name in known if "date" in name.lower())
        cure = f"Set its variable {dates[0]!r} in template_kwargs=" if dates else "Leave it out"
        raise SpecError(f"date= has no effect, since the chat template never asks for today's date. {cure}.")
    return day.isoformat()


def read_variables(given: object, field: str) -> dict[str, Any]:
    """Read a record's own template variables. A null counts as not set, since columnar formats write it so."""
    variables = from_json_text(given, field)
    if not variables:
        return {}
    if not isinstance(variables, dict) or variables.keys() & {*_RESERVED, "tools"}:
        problem = f"it must map the template's own variables to their values, unlike {show(variables)}"
        raise Fault("wrong type", field, problem, "Correct the record")
    return {name: value for name, value in variables.items() if value is not None}


def reads_the_date(templates: Templates, variables: Mapping[str, Any]) -> bool:
    """Return whether probe chats depend on today's date. A variable such as `date_string` may prevent that."""
    question, answer = Message("user", "a"), Message("assistant", "b")
    for template in templates.values():
        if "strftime_now" not in template.source:
            continue
        undated, dated = (ChatFormatter(template, variables, day) for day in (None, datetime.date(2000, 1, 1)))
        for chat in ([question, answer], [Message("system", "c"), question, answer]):
            if any(undated.probe(chat, tools=tools) != dated.probe(chat, tools=tools) for tools in (False, True)):
                return True
    return False


def _variables_of(templates: Templates) -> frozenset[str]:
    try:
        return frozenset().union(*(template.variables for template in templates.values()))
    except Fault as fault:
        cause = fault.problem.partition(": ")[2]
        raise SpecError(f"The chat template is not valid Jinja: {cause}. Pass another with chat_template=.") from None
