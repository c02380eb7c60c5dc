"""Planning by distinct tokens, on an agent's trajectories with a row for each turn, beside TRL's batcher.

python benchmarks/rollouts.py --data tau_airline.jsonl
"""

import argparse
import copy
import time
from collections import defaultdict
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from steps.trees import smollm
from steps.ways import SMOLLM
from timing import print_table, race
from transformers import AutoModelForCausalLM
from trl.trainer.async_grpo_trainer import TokenBudgetBatcher

import plait
from plait._core.trie import TokenTrie

SPEC = plait.recipes.rollouts()


def prepare_chats(path, turns):
    template = (files("trl") / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    spec = plait.recipes.chat(SMOLLM, chat_template=template, turns=turns, max_length=32_768, keep=["task_id"])
    return plait.prepare(plait.Source(path, drop=["reward"]), spec)


def as_rollouts(data):
    """Return each row in the form that TRL's batcher takes."""
    rollouts = []
    for batch in plait.Loader(data, batch_size=1, shuffle=False, return_tensors="np"):
        mask = (batch["labels"][0] != -100).astype(np.int8)
        rollouts.append(
            {"input_ids": batch["input_ids"][0], "completion_mask": mask, "group_id": batch.info.raw["task_id"][0]}
        )
    return rollouts


def count_distinct(rows):
    """Count as `compact` does, which is not the planner's code."""
    return len(TokenTrie.of(plait.Ragged.of(rows), "prefixes"))


def computed(batch):
    return count_distinct(
        [row[mask == 1] for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    )


def epochs(data, budget, fewest):
    for name, options in {
        "padded": {},
        "distinct": {"count": "distinct"},
        "distinct, a task together": {"count": "distinct", "together": "task_id"},
    }.items():
        costs = [computed(batch) for batch in plait.Loader(data, max_tokens=budget, return_tensors="np", **options)]
        assert max(costs) <= budget
        yield name, len(costs), f"{sum(costs):,}", f"{sum(costs) / fewest:.3f}"


def plan_with_trl(rollouts, ranks, budget):
    """Return the steps. The batcher never yields its last one, so samples that fill a row each push that out."""
    pushers = [
        {"input_ids": np.full(budget, 10**6 + rank), "completion_mask": np.zeros(budget, np.int8), "group_id": None}
        for rank in range(ranks)
    ]
    steps = TokenBudgetBatcher(
        [*rollouts, *pushers, pushers[0] | {"input_ids": np.full(budget, 10**7)}], ranks, budget, defaultdict(list)
    )
    steps = [[row for row in step if row.samples and None not in row.groups] for step in steps]
    return [step for step in steps if step]


def plans(rollouts, ranks, budget, rounds):
    def share(rank):
        return plait.micro_batches(rollouts, SPEC, max_tokens=budget, rank=rank, world_size=ranks, return_tensors="np")

    theirs, ours = plan_with_trl(rollouts, ranks, budget), list(zip(*map(share, range(ranks)), strict=True))
    assert sum(len(row.samples) for step in theirs for row in step) == len(rollouts)
    assert sorted(place for step in ours for batch in step for place in batch.info.records) == list(
        range(len(rollouts))
    )
    costs = {
        "TRL": [[len(row.tokens) for row in step] for step in theirs],
        "plait": [list(map(computed, step)) for step in ours],
    }
    assert all(max(step) <= budget for steps in costs.values() for step in steps)
    slowest = {name: sum(map(max, steps)) for name, steps in costs.items()}
    seconds = race({"TRL": lambda: plan_with_trl(rollouts, ranks, budget), "plait": lambda: share(0)}, rounds)
    for name, tokens in slowest.items():
        fewer, faster = slowest["TRL"] / tokens, seconds["TRL"] / seconds[name]
        yield name, len(costs[name]), f"{tokens:,}", f"{fewer:.2f}", f"{seconds[name]:.3f}", f"{faster:.1f}"


def update(model, rollouts, spec, **options):
    """Return the seconds from the rollouts to their gradient, the tokens computed, and that gradient."""
    model.zero_grad()
    before, start = plait.savings(model).computed, time.perf_counter()
    for batch in plait.micro_batches(rollouts, spec, **options):
        (-plait.ops.label_log_probs(model, batch.main).sum() / batch.info.targets).backward()
    seconds = time.perf_counter() - start
    return (
        seconds,
        plait.savings(model).computed - before,
        torch.cat([each.grad.flatten() for each in model.parameters()]),
    )


def updates(rollouts, trajectories, layers, budget):
    model = smollm(AutoModelForCausalLM, layers)
    sharing, apart = plait.compact(copy.deepcopy(model)), plait.compact(model, share=False)
    packed = {"spec": plait.recipes.rollouts(layout="packed"), "count": "padded", "max_tokens": budget}
    for each in (sharing, apart):
        update(each, rollouts[:1], **packed)  # to warm up
    ways = {
        "A row for each turn, packed": update(apart, rollouts, **packed),
        "A row for each trajectory, packed": update(apart, trajectories, **packed),
        "A row for each turn, by distinct tokens": update(sharing, rollouts, SPEC, max_tokens=budget),
    }
    (_, _, expected), _, (fastest, _, actual) = ways.values()
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    for name, (seconds, tokens, _) in ways.items():
        yield name, f"{tokens:,}", f"{seconds:.1f}", f"{seconds / fastest:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with `task_id`, `reward` and `messages`")
    parser.add_argument("--budget", type=int, default=32_768)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", type=int, nargs="*", default=[15, 16, 36], help="those of the update that is run")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()

    data = prepare_chats(args.data, "split")
    rollouts = as_rollouts(data)
    fewest = count_distinct([each["input_ids"] for each in rollouts])
    print(f"{len(rollouts):,} rows, {sum(len(each['input_ids']) for each in rollouts):,} tokens, {fewest:,} distinct\n")
    print_table(
        ["A shuffled epoch", "Batches", "Tokens computed", "Times the fewest"], epochs(data, args.budget, fewest)
    )
    print()
    header = ["One update", "Steps", "Tokens on the slowest rank", "Times fewer", "Seconds", "Times faster"]
    print_table(header, plans(rollouts, args.ranks, args.budget, args.rounds))
    if args.tasks:
        trajectories = as_rollouts(prepare_chats(args.data, "whole"))
        chosen = [[row for row in rows if row["group_id"] in args.tasks] for rows in (rollouts, trajectories)]
        print()
        ways = updates(*chosen, args.layers, args.budget)
        print_table(["Forward and backward", "Tokens computed", "Seconds", "Times as long"], ways)


if __name__ == "__main__":
    main()
