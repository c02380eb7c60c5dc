"""The recipes' adapters, for specs of your own.

An adapter reads a record in any of the layouts that are common for one job, and hands the fields a fixed set of
columns. The record's other columns reach the fields as they are.

    spec = plait.Spec({"chat": plait.Chat("messages", tok)}, adapter=plait.adapters.chat())

For a layout that no adapter knows, use `plait.Source(path, rename=..., map=...)`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait._core.arguments import require_types
from plait._core.errors import SpecError, show
from plait._input.adapters import Adapter
from plait._input.adapters.base import spelling

__all__ = [
    "chat",
    "context",
    "documents",
    "extraction",
    "labels",
    "multiple_choice",
    "preference",
    "ranking",
    "reranking",
    "retrieval",
    "rollouts",
    "tagging",
]


def retrieval() -> Adapter:
    """Read queries with passages, as SimLM, FlagEmbedding, Tevatron, DPR and sentence-transformers keep them.

    The fields get `query`, and the lists `positives` and `negatives`. A passage has a `text` or an id, and may have a
    `title` and a `score`. In a table of passages, `contents` serves as `text`.
    """
    return Adapter("retrieval")


def reranking() -> Adapter:
    """Read what `retrieval` reads and, in inference, a query with a list of passages to score.

    The fields get `query`, `positives` and `negatives`, as from `retrieval`. For a list to score they get `query` and
    `candidates`, in the file's order.
    """
    return Adapter("reranking")


def ranking(*, score: str | None = "score") -> Adapter:
    """Read a text with its reference and its scored candidates, as BRIO keeps them or as plain objects.

    The fields get `source`, `reference` and the list `candidates`, whose members have a `text`.

    Args:
        score: The name under which a candidate that is written as `[text, score]` gets its score.
    """
    return _with_options("ranking", score=score)


def chat() -> Adapter:
    """Read a conversation from `messages`, `conversations`, `prompt` and `completion`, or Alpaca's columns.

    The fields get `messages`, with a `system` column as its first message, and `tools`. If `prompt` and `completion`
    are plain strings, the fields get those two instead, for `Chat(plain="{prompt}{completion}")`.
    """
    return Adapter("chat")


def context(*, apart: bool = False) -> Adapter:
    """Read a conversation with a `context`, which is a text or a list of passages.

    The fields get `context` as one text, and what `chat` gives. Alpaca's columns stay as they are, for a template.

    Args:
        apart: Whether the context has a field of its own. Each user's message then loses its first `{context}`.
    """
    return Adapter("context", {"apart": True} if apart else {})


def preference(*, paired: bool = True) -> Adapter:
    """Read a chosen and a rejected answer to one prompt.

    The fields get `chosen` and `rejected`, each a list of one member. That member has `messages`, or else a plain
    `completion` that follows the record's `prompt`.

    Args:
        paired: If False, as for KTO, a record has one answer. The fields then get what `chat` gives, with only the
            last answer learnt, and `label`, which is true for a good answer.
    """
    return Adapter("preference" if paired else "unpaired")


def multiple_choice(
    *, prompt_columns: Sequence[str] = ("prompt",), choices: str | Sequence[str] = "choices"
) -> Adapter:
    """Read a question with its options, as benchmarks such as MMLU, ARC and HellaSwag keep them.

    The fields get the list `options`, whose members have their text as `option`, and `label`: the index of the right
    option, from 0.

    Args:
        prompt_columns: The columns that the prompt shows. A record that lacks one of them is refused.
        choices: The column with the list of options, the start of numbered columns such as "ending", or their names.
    """
    choices = choices if isinstance(choices, str) else _names("choices", choices)
    return _with_options("options", choices=choices, prompt=_names("prompt_columns", prompt_columns))


def labels(answers: Mapping[Any, str], *, lower: Sequence[str] = ()) -> Adapter:
    """Turn a class label into the words that answer a prompt, as in `labels({0: "no", 1: "yes"})`.

    The fields get the answer as `label`. A label that is an answer already stays, and -1 means that there is none.

    Args:
        answers: From each label, or its name in a ClassLabel, to its answer. 1, 1.0, True and "1" are the same label.
        lower: Columns to put in lower case, with single spaces between their words.
    """
    if not isinstance(answers, Mapping) or not all(isinstance(answer, str) for answer in answers.values()):
        raise SpecError(f"answers must map labels to words, as in {{0: 'no', 1: 'yes'}}, not {show(answers)}.")
    by_label = {spelling(label): answer for label, answer in answers.items()}
    for answer in answers.values():
        by_label.setdefault(answer, answer)
    return _with_options("labels", answers=by_label, lower=_names("lower", lower))


def documents() -> Adapter:
    """Read plain text files too. The fields get each line that is not blank as `text`."""
    return Adapter("documents")


def tagging(*, words: str = "tokens", tags: str = "tags") -> Adapter:
    """Read words and their tags from lists, from a CoNLL file, or from a table with one word in each row.

    The fields get the two lists under the names that `words` and `tags` give.

    Args:
        words: The column of words. By default it may also be called `words`, `token` or `word`.
        tags: The column of tags. By default it may also have a common name such as `ner_tags` or `labels`.
    """
    return _with_options("tagging", words=words, tags=tags)


def extraction() -> Adapter:
    """Read questions whose answers are spans of a context, as flat records or in SQuAD's nested files.

    The fields get `question`, `context` and `answers`, which is empty for a question that `is_impossible`.
    """
    return Adapter("extraction")


def rollouts(*, values: Sequence[str] = ()) -> Adapter:
    """Read token ids with masks that say which to learn: `input_ids`, or `prompt_ids` and `completion_ids`.

    The fields get `input_ids`, one `loss_mask` that stands for all the record's masks, and an `attention_mask` if the
    ids may have padding. `Tokens(supervise="loss_mask")` reads all three.

    Args:
        values: Columns that may have an entry for each token of the completion. They get zeros for the prompt's.
    """
    return _with_options("rollouts", values=_names("values", values))


def _names(argument: str, columns: Sequence[str]) -> list[str]:
    if isinstance(columns, str) or not all(isinstance(column, str) for column in columns):
        raise SpecError(f"{argument} must be a list of columns' names, not {show(columns)}.")
    return list(columns)


def _with_options(name: str, **options: Any) -> Adapter:
    """Return the adapter, after the check of its options' types that loading a saved spec would make."""
    adapter = Adapter(name, options)
    try:
        require_types(adapter.built_in.adapt, options)
    except TypeError as error:
        raise SpecError(f"{error}. Give a column's name.") from None
    return adapter
