"""Runs a chat template's Jinja, and reads from its source which variables, message keys and keywords it uses."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from plait._core.errors import Fault
from plait._encoding.chat.markers import GENERATION_END, GENERATION_START

_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_SEARCHES = ("split", "rsplit", "partition", "rpartition", "startswith", "endswith", "removeprefix", "removesuffix")
THINK_START, THINK_END = "<think>", "</think>"


class ChatTemplate:
    """A template, compiled in transformers' own Jinja sandbox. `named_tokens` are variables such as `bos_token`."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source, self._named_tokens = source, named_tokens
        self._has_generation_blocks = bool(_GENERATION_TAG.search(source))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None,
        variables: Mapping[str, Any],
        day: datetime.date | None,
        *,
        prompt: bool = False,
        mark_generation: bool = False,
    ) -> str:
        """Return what `apply_chat_template` would, on the given `day`. `prompt` is its `add_generation_prompt`.

        With `mark_generation`, each `{% generation %}` block gets markers around it.
        """

        def strftime_now(format: str) -> str:
            if day is None:
                problem = "the chat template prints today's date for this record alone"
                raise Fault("chat template", None, problem, "Pin it with date=")
            return day.strftime(format)

        chat = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, "strftime_now": strftime_now}
        try:
            template = (
                self._compiled_with_markers if mark_generation and self._has_generation_blocks else self._compiled
            )
            # Jinja's own `render` would merge the globals anew each time, which takes as long as a short chat.
            context = template.new_context({**self._constants, **variables, **chat}, shared=True)
            return "".join(template.root_render_func(context))
        except Fault:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise _refusal(error) from None

    @cached_property
    def variables(self) -> frozenset[str]:
        """The variables that the template may take from outside."""
        from jinja2 import meta

        try:
            names = meta.find_undeclared_variables(self._tree)
        except Fault:
            raise
        except Exception as error:  # Jinja works out constant expressions on the way
            raise _refusal(error) from None
        if "strftime_now" in self.source:  # Jinja does not list it, since it is one of the globals
            names.add("strftime_now")
        return frozenset(names)

    @cached_property
    def keys(self) -> frozenset[str]:
        """Every string and attribute name in the source, and so every key that it could read from a message."""
        from jinja2 import nodes

        texts = {node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str)}
        return frozenset(texts.union(node.attr for node in self._tree.find_all(nodes.Getattr)))

    @cached_property
    def keywords(self) -> re.Pattern[str]:
        """Matches what the template looks for in a text, such as `</think>` or `/no_think`. It has one group."""
        searched = {text.strip() for text in self._searched_strings()} | {THINK_START, THINK_END}
        keywords = [text for text in searched if len(text) > 3 and (" " in text or not text[0].isalnum())]
        return re.compile("(" + "|".join(map(re.escape, sorted(keywords, key=lambda text: (-len(text), text)))) + ")")

    def _searched_strings(self) -> Iterator[str]:
        """Yield each constant string that the template searches for, or compares something with."""
        from jinja2 import nodes

        operands: list[Any] = []
        for call in self._tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
                operands += call.args[:1]
        for comparison in self._tree.find_all(nodes.Compare):
            operands += [comparison.expr, *(operand.expr for operand in comparison.ops)]
        return (node.value for node in operands if isinstance(node, nodes.Const) and isinstance(node.value, str))

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return {**self._compiled.globals, "documents": None, **self._named_tokens}

    @cached_property
    def _tree(self) -> Any:
        return self._compiled.environment.parse(self.source)

    @cached_property
    def _compiled(self) -> Any:
        return _compile(_replace_generation_tags(self.source, "", ""))

    @cached_property
    def _compiled_with_markers(self) -> Any:
        return _compile(_replace_generation_tags(self.source, GENERATION_START, GENERATION_END))


def _replace_generation_tags(source: str, start_marker: str, end_marker: str) -> str:
    """Turn each `{% generation %}` block into a `{% with %}` block between two markers.

    That block scopes names and trims white space in the same way, and costs no call.
    """

    def replacement(tag: re.Match[str]) -> str:
        trim_before, is_end, trim_after = tag.groups()
        if is_end:
            return f"{{%{trim_before} endwith %}}{end_marker}{{% with %}}{{% endwith {trim_after}%}}"
        return f"{{%{trim_before} with %}}{{% endwith %}}{start_marker}{{% with {trim_after}%}}"

    return _GENERATION_TAG.sub(replacement, source)


def _compile(source: str) -> Any:
    # `apply_chat_template` would copy every message on each call, and replace the function that pins the date.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        return _compile_jinja_template(source)
    except Exception as error:
        raise _refusal(error) from None


def _refusal(error: Exception) -> Fault:
    problem = f"the chat template refuses the conversation: {str(error)[:200]!r}"
    return Fault("chat template", None, problem, "Correct the record, or pass chat_template=")
