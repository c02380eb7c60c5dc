"""Constrained answers: their loss, their scores and their generation, all from the sparse `choices`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait._core.padding import IGNORED
from plait._model.forwards import TokenPositions
from plait.ops._logits import reduce_logits
from plait.ops._streams import Stream, is_packed, require_no_images, size_mask, starts_of, sum_into, widened

Choices = Mapping[str, Tensor]
TokenIds = tuple[int, ...]


def allowed_log_probs(logits: Tensor, choices: Choices) -> Tensor:
    """Return the log-probability [A] of each id in `choices["allowed"]`, among the ids allowed at its position."""
    position = torch.repeat_interleave(choices["allowed_sizes"])
    return _normalised(logits[choices["row"][position], choices["col"][position], choices["allowed"]], choices)


def answer_log_probs(logits: Tensor, choices: Choices) -> Tensor:
    """Return the log-probability [B] of each record's right answer among the allowed ones; 0 where it has none.

    The constrained loss is `-ops.answer_log_probs(logits, batch["choices"]).mean()`.
    """
    by_position = _of_targets(allowed_log_probs(logits, choices), choices)
    return sum_into(by_position, torch.repeat_interleave(choices["sizes"]), len(choices["sizes"]))


def target_log_probs(
    model: Callable[..., Any], inputs: Stream, choices: Choices, width: int, temperature: float
) -> Tensor:
    """Return the right id's log-probability at each of the choices' positions, from the logits there alone."""
    position = torch.repeat_interleave(choices["allowed_sizes"])

    def allowed(logits: Tensor, chunk: slice) -> tuple[Tensor]:
        own = position - chunk.start
        inside = (own >= 0) & (own < len(logits))
        return (logits[own[inside], choices["allowed"][inside]],)

    [logits] = reduce_logits(model, inputs, TokenPositions(choices["row"], choices["col"], width), allowed)["logits"]
    return _of_targets(_normalised(widened(logits) / temperature, choices), choices)


def choice_scores(model: Callable[..., Any], stream: Stream, choices: Choices) -> Tensor:
    """Return the log-probability [B, K] of every choice among those allowed, for a causal or encoder-decoder model.

        predictions = ops.choice_scores(model, batch.main, batch["choices"]).argmax(1)

    A token that is the only one allowed costs nothing, so choices that differ in their first token take one call of
    `model`. Others take a call for each deepest fork of the trie, and share one pass of the encoder. An answer that
    the stream already holds is left out.
    """
    require_no_images(stream, "choice_scores", "Give each choice a row, and score those with ops.label_log_probs")
    answers = _answers(choices)
    forks = {prefix: following for prefix, following in _trie(answers).items() if len(following) > 1}
    above_a_fork = {prefix[:depth] for prefix in forks for depth in range(len(prefix))}
    rows = torch.arange(len(choices["sizes"]), device=choices["sizes"].device)
    if not len(rows) or not forks:
        return torch.zeros(len(rows), len(answers), device=rows.device)

    side = "decoder_" if "decoder_input_ids" in stream else ""
    prompts, lengths = _prompts(stream, choices, side)
    source = {key: stream[key] for key in ("input_ids", "attention_mask")} if side else {}
    steps: dict[TokenIds, Tensor] = {}  # the log-probability of a prefix's last token, given the rest
    for path in sorted(forks.keys() - above_a_fork):
        ids = torch.cat([prompts, prompts.new_zeros(len(rows), len(path))], 1)
        path_columns = lengths[:, None] + torch.arange(len(path), device=rows.device)
        ids[rows[:, None], path_columns] = ids.new_tensor(path)
        mask = size_mask(lengths + len(path)).long()
        depths = [depth for depth in range(len(path) + 1) if path[:depth] in forks]
        tokens = sorted({token for depth in depths for token in forks[path[:depth]]})
        columns = (ids.new_tensor(depths)[:, None] + lengths - 1).flatten()
        inputs = {**source, f"{side}input_ids": ids, f"{side}attention_mask": mask}
        output = reduce_logits(
            model, inputs, TokenPositions(rows.repeat(len(depths)), columns, ids.shape[1]), partial(_of_tokens, tokens)
        )
        if (encoded := output.get("encoder_last_hidden_state")) is not None:
            source = {"encoder_outputs": (encoded,), "attention_mask": stream["attention_mask"]}
        for depth, logits in zip(depths, widened(output["logits"][0]).split(len(rows)), strict=True):
            following = forks.pop(path[:depth])
            allowed = logits[:, [bisect_left(tokens, token) for token in following]]
            for token, step in zip(following, allowed.log_softmax(1).unbind(1), strict=True):
                steps[(*path[:depth], token)] = step
    taken = [[steps[ids[:depth]] for depth in range(1, len(ids) + 1) if ids[:depth] in steps] for ids in answers]
    return torch.stack([torch.stack(terms).sum(0) for terms in taken], 1)


def prefix_allowed_tokens_fn(choices: Choices, *, eos_token_id: int) -> Callable[[int, Tensor], list[int]]:
    """Return the argument of that name for one call of `generate`, greedy, sampled or with beams.

    It allows the choices' tokens, and after a whole choice `eos_token_id`.
    """
    trie = _trie(_answers(choices))
    start = None

    def allowed(_row: int, ids: Tensor) -> list[int]:
        nonlocal start
        if start is None:  # only the first call shows where answers start: `generate` may add a start token
            start = len(ids)
        return trie.get(tuple(ids[start:].tolist()), [eos_token_id])

    return allowed


def _normalised(logits: Tensor, choices: Choices) -> Tensor:
    """Turn one logit for each allowed id into a log-probability among the ids allowed at its position."""
    sizes, logits = choices["allowed_sizes"], widened(logits)
    position = torch.repeat_interleave(sizes)
    peaks = logits.new_zeros(len(sizes)).scatter_reduce(0, position, logits.detach(), "amax", include_self=False)
    logits = logits - peaks[position]
    return logits - sum_into(logits.exp(), position, len(sizes))[position].log()


def _of_targets(log_probs: Tensor, choices: Choices) -> Tensor:
    """Pick from one value for each allowed id the right id's value at each position, or 0 if there is none."""
    position = torch.repeat_interleave(choices["allowed_sizes"])
    right = choices["allowed"] == choices["target"][position]
    return sum_into(log_probs.where(right, 0), position, len(choices["allowed_sizes"]))


def _of_tokens(tokens: list[int], logits: Tensor, _chosen: slice) -> tuple[Tensor]:
    return (logits[:, tokens],)


def _answers(choices: Choices) -> list[TokenIds]:
    return [tuple(token for token in ids if token != IGNORED) for ids in choices["ids"].tolist()]


def _trie(answers: list[TokenIds]) -> dict[TokenIds, list[int]]:
    """Return the tokens that may follow each prefix."""
    following: dict[TokenIds, set[int]] = {}
    for ids in answers:
        for depth, token in enumerate(ids):
            following.setdefault(ids[:depth], set()).add(token)
    return {prefix: sorted(tokens) for prefix, tokens in following.items()}


def _prompts(stream: Stream, choices: Choices, side: str) -> tuple[Tensor, Tensor]:
    """Return each record's tokens before its answer, padded on the right, and how many they are."""
    first = starts_of(choices["sizes"])
    row, last = choices["row"][first], choices["col"][first]
    if is_packed(stream):
        start = (stream["seq_idx"][row] == stream["seq_idx"][row, last][:, None]).long().argmax(1)
    else:
        start = stream[f"{side}attention_mask"].long().argmax(1)[row]
    lengths = last - start + 1
    columns = start[:, None] + torch.arange(int(lengths.max()), device=start.device)
    return stream[f"{side}input_ids"][row[:, None], columns.minimum(last[:, None])], lengths
