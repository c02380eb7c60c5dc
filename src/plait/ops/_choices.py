"""Constrained answers: their loss, their scores and their generation, all from the sparse `choices`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from plait._core.padding import IGNORED
from plait.ops._streams import Stream, is_packed, size_mask, starts_of, sum_into, widened

Choices = Mapping[str, Tensor]
Tokens = tuple[int, ...]


def allowed_log_probs(logits: Tensor, choices: Choices) -> Tensor:
    """The log-probability [A] of each id in `choices["allowed"]`, normalised over those allowed at its place."""
    sizes = choices["allowed_sizes"]
    place = torch.repeat_interleave(sizes)
    chosen = widened(logits[choices["row"][place], choices["col"][place], choices["allowed"]])
    peaks = chosen.new_zeros(len(sizes)).scatter_reduce(0, place, chosen.detach(), "amax", include_self=False)
    chosen = chosen - peaks[place]
    return chosen - sum_into(chosen.exp(), place, len(sizes))[place].log()


def answer_log_probs(logits: Tensor, choices: Choices) -> Tensor:
    """The log-probability [B] of each record's right answer among the allowed ones; 0 where it has none.

    The constrained loss is `-ops.answer_log_probs(logits, batch["choices"]).mean()`.
    """
    place = torch.repeat_interleave(choices["allowed_sizes"])
    right = choices["allowed"] == choices["target"][place]
    owner = torch.repeat_interleave(choices["sizes"])[place]
    return sum_into(allowed_log_probs(logits, choices).where(right, 0), owner, len(choices["sizes"]))


def choice_scores(model: Callable[..., Any], stream: Stream, choices: Choices) -> Tensor:
    """The log-probability [B, K] of every choice among the allowed ones, for a causal or an encoder-decoder model.

        predictions = ops.choice_scores(model, batch.main, batch["choices"]).argmax(1)

    A token that is the only one allowed costs nothing, so choices that differ in their first token take one call of
    `model`. Others take a call for each deepest fork of the trie, and share one pass of the encoder. An answer that
    the stream already holds is left out.
    """
    answers = _answers(choices)
    forks = {prefix: following for prefix, following in _trie(answers).items() if len(following) > 1}
    above_a_fork = {prefix[:depth] for prefix in forks for depth in range(len(prefix))}
    rows = torch.arange(len(choices["sizes"]), device=choices["sizes"].device)
    if not len(rows) or not forks:
        return torch.zeros(len(rows), len(answers), device=rows.device)

    side = "decoder_" if "decoder_input_ids" in stream else ""
    prompts, lengths = _prompts(stream, choices, side)
    source = {key: stream[key] for key in ("input_ids", "attention_mask") if side}
    steps: dict[Tokens, Tensor] = {}  # the log-probability of a prefix's last token, given the rest
    for path in sorted(forks.keys() - above_a_fork):
        ids = torch.cat([prompts, prompts.new_zeros(len(rows), len(path))], 1)
        places = lengths[:, None] + torch.arange(len(path), device=rows.device)
        ids[rows[:, None], places] = ids.new_tensor(path)
        mask = size_mask(lengths + len(path)).long()
        output = model(**source, **{f"{side}input_ids": ids, f"{side}attention_mask": mask})
        if (encoded := getattr(output, "encoder_last_hidden_state", None)) is not None:
            source = {"encoder_outputs": (encoded,), "attention_mask": stream["attention_mask"]}
        logits = output if isinstance(output, Tensor) else output["logits"]
        for depth in range(len(path) + 1):
            if following := forks.pop(path[:depth], None):
                chosen = logits[rows[:, None], lengths[:, None] + depth - 1, ids.new_tensor(following)]
                for token, step in zip(following, widened(chosen).log_softmax(1).unbind(1), strict=True):
                    steps[(*path[:depth], token)] = step
    taken = [[steps[ids[:depth]] for depth in range(1, len(ids) + 1) if ids[:depth] in steps] for ids in answers]
    return torch.stack([torch.stack(terms).sum(0) for terms in taken], 1)


def prefix_allowed_tokens_fn(choices: Choices, *, eos_token_id: int) -> Callable[[int, Tensor], list[int]]:
    """The argument of that name for one call of `generate`, greedy, sampled or with beams.

    It allows the choices' tokens, and after a whole choice `eos_token_id`.
    """
    trie, start = _trie(_answers(choices)), None

    def allowed(_row: int, ids: Tensor) -> list[int]:
        nonlocal start
        if start is None:  # only the first call shows where answers start: `generate` may add a start token
            start = len(ids)
        return trie.get(tuple(ids[start:].tolist()), [eos_token_id])

    return allowed


def _answers(choices: Choices) -> list[Tokens]:
    return [tuple(token for token in ids if token != IGNORED) for ids in choices["ids"].tolist()]


def _trie(answers: list[Tokens]) -> dict[Tokens, list[int]]:
    """The tokens that may follow each prefix."""
    following: dict[Tokens, set[int]] = {}
    for ids in answers:
        for depth, token in enumerate(ids):
            following.setdefault(ids[:depth], set()).add(token)
    return {prefix: sorted(tokens) for prefix, tokens in following.items()}


def _prompts(stream: Stream, choices: Choices, side: str) -> tuple[Tensor, Tensor]:
    """Each record's tokens before its answer, padded on the right, and how many they are."""
    first = starts_of(choices["sizes"])
    row, last = choices["row"][first], choices["col"][first]
    if is_packed(stream):
        start = stream["cu_seq_lens_q"].long()[stream["seq_idx"][0, last].long()]
    else:
        start = stream[f"{side}attention_mask"].long().argmax(1)[row]
    lengths = last - start + 1
    columns = start[:, None] + torch.arange(int(lengths.max()), device=start.device)
    return stream[f"{side}input_ids"][row[:, None], columns.minimum(last[:, None])], lengths
