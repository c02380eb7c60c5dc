"""A chat template: rendering it, and what its source says of it."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from plait._core.errors import Fault
from plait._encoding.chat.marks import TAG_CLOSES, TAG_OPENS

_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_TESTS = ("split", "rsplit", "partition", "rpartition", "startswith", "endswith", "removeprefix", "removesuffix")
THINK_TAGS = ("<think>", "</think>")


class ChatTemplate:
    """Runs in transformers' own Jinja sandbox. `named_tokens` are the variables such as `bos_token`."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source, self._named_tokens = source, named_tokens
        self.has_tags = bool(_TAG.search(source))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None,
        variables: Mapping[str, Any],
        day: datetime.date | None,
        *,
        prompt: bool = False,
        tags: bool = False,
    ) -> str:
        """With `prompt`, the generation prompt follows. With `tags`, each `{% generation %}` block is marked."""

        def strftime_now(format: str) -> str:
            if day is None:
                problem = "the chat template prints today's date for this record alone"
                raise Fault("chat template", None, problem, "Pin it with date=")
            return day.strftime(format)

        own = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, "strftime_now": strftime_now}
        try:
            template = self._tagged if tags else self._compiled
            # As `render` does, but that merges the globals anew each time, which takes as long as a short chat.
            context = template.new_context({**self._constants, **variables, **own}, shared=True)
            return "".join(template.root_render_func(context))
        except Fault:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise _refusal(error) from None

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that it may take from outside."""
        from jinja2 import meta

        asks_the_date = "strftime_now" in self.source  # which Jinja does not list, being one of its globals
        try:
            names = meta.find_undeclared_variables(self._tree)
        except Fault:
            raise
        except Exception as error:  # Jinja works out constant expressions on the way
            raise _refusal(error) from None
        return frozenset(names).union(["strftime_now"] * asks_the_date)

    @cached_property
    def keys(self) -> frozenset[str]:
        """Every name by which it could ask a message for something."""
        from jinja2 import nodes

        texts = {node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str)}
        return frozenset(texts.union(node.attr for node in self._tree.find_all(nodes.Getattr)))

    @cached_property
    def keywords(self) -> re.Pattern[str]:
        """Finds what it looks for in a text, such as `</think>` or `/no_think`. The pattern has one group."""
        sought = {text.strip() for text in self._sought()}.union(THINK_TAGS)
        keywords = [text for text in sought if len(text) > 3 and (" " in text or not text[0].isalnum())]
        return re.compile("(" + "|".join(map(re.escape, sorted(keywords, key=lambda text: (-len(text), text)))) + ")")

    def _sought(self) -> Iterator[str]:
        from jinja2 import nodes

        operands: list[Any] = []
        for call in self._tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr in _TESTS:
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
        return _compile(_TAG.sub(lambda tag: _in_place_of(tag, ""), self.source))

    @cached_property
    def _tagged(self) -> Any:
        return _compile(_TAG.sub(lambda tag: _in_place_of(tag, TAG_CLOSES if tag[2] else TAG_OPENS), self.source))


def _in_place_of(tag: re.Match[str], mark: str) -> str:
    """A `with` block scopes names and trims white space as a `generation` block does, and costs no call."""
    if tag[2]:
        return f"{{%{tag[1]} endwith %}}{mark}{{% with %}}{{% endwith {tag[3]}%}}"
    return f"{{%{tag[1]} with %}}{{% endwith %}}{mark}{{% with {tag[3]}%}}"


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
