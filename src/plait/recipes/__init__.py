"""Ready specs for common jobs. Each is a short function over public names, to use as it is or to copy and change.

`_text` has the recipes for plain text, `_chat` those for conversations, `_ranking` those for groups of passages,
`_choices` those that pick among answers, `_spans` those that find things in a text, and `_rollouts` the one for ready
ids. `_options` has what they share.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

from plait._core.arguments import keywords_of, suggests_options
from plait._encoding.spec import Spec
from plait.recipes import _chat, _choices, _options, _ranking, _rollouts, _spans, _text

__all__ = [
    "chat",
    "compression",
    "constrained",
    "context",
    "extraction",
    "masked_lm",
    "multiple_choice",
    "preference",
    "pretraining",
    "ranking",
    "reranking",
    "retrieval",
    "rollouts",
    "seq2seq",
    "tagging",
    "text",
]

_Recipe = TypeVar("_Recipe", bound=Callable[..., Any])


def _published(function: _Recipe) -> _Recipe:
    """Add what a user's copy of a recipe can do without: help on the shared options, and hints for misspelt ones."""
    function.__annotations__["return"] = Spec  # `plait.Spec` is not set yet while `plait` imports this package
    # A recipe imports the shared types only for the type checker, but the command line reads them at run time.
    function.__annotations__ = get_type_hints(function, localns=vars(_options))
    recipe = suggests_options(function)
    recipe.__annotations__ = function.__annotations__
    recipe.__module__ = __name__  # where pickle finds it
    shared = [f"    {name}: {_options.HELP[name]}" for name in keywords_of(function) if name in _options.HELP]
    recipe.__doc__ = "\n".join([inspect.getdoc(function) or "", *shared])
    return recipe


chat = _published(_chat.chat)
compression = _published(_chat.compression)
constrained = _published(_choices.constrained)
context = _published(_chat.context)
extraction = _published(_spans.extraction)
masked_lm = _published(_text.masked_lm)
multiple_choice = _published(_choices.multiple_choice)
preference = _published(_chat.preference)
pretraining = _published(_text.pretraining)
ranking = _published(_ranking.ranking)
reranking = _published(_ranking.reranking)
retrieval = _published(_ranking.retrieval)
rollouts = _published(_rollouts.rollouts)
seq2seq = _published(_text.seq2seq)
tagging = _published(_spans.tagging)
text = _published(_text.text)
