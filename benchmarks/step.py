"""A model's step, forward and backward: as it is usually taken, and with each token computed once.

    python benchmarks/step.py --data DATA [--case msmarco dpo] [--accuracy]

DATA holds retrieval/flag_msmarco.jsonl, flag_nq.jsonl and nq_open_oracle.jsonl, ranking/summeval.jsonl,
glue/cola_train.tsv and mrpc_train.tsv, context/xquad.en.json, chat/alpaca.json and tau_airline.jsonl, and
choices/truthfulqa_mc1.jsonl.
The models run in float32 with dropout off. All ways get the same records, ready as tensors. An untimed round checks
their results and gradients against the first way's, and finds their peak memory. On a CPU that needs Linux.
"""

import argparse
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
from memory import with_peak
from steps import encoders, language, systems, trees, vision
from steps.ways import DEVICE
from timing import print_table, race

COLA, MRPC = ["source", "label", "mark", "sentence"], ["label", "a", "b", "sentence1", "sentence2"]
CASES = {
    "msmarco": partial(encoders.retrieval, file="flag_msmarco.jsonl", limit=256, batch_size=5, count=1),
    "nq": partial(encoders.retrieval, file="flag_nq.jsonl", limit=144, batch_size=2, count=1),
    "cola": encoders.short_sentences,
    "large-batch": encoders.large_batch,
    "dpo": language.preference,
    "dpo-image": partial(vision.preference, count=1),
    "dpo-image-two-pairs": partial(vision.preference, count=2),
    "completions": language.completions,
    "qwen3.5": partial(trees.hybrid, kind="qwen3_5_text"),
    "lfm2": partial(trees.hybrid, kind="lfm2"),
    "bamba": partial(trees.hybrid, kind="bamba"),
    "long-rows": trees.long_rows,
    "agent": trees.agent_turns,
    "truthfulqa": language.multiple_choice,
    "alpaca": language.fine_tuning,
    "no-waste": language.no_waste,
    "extensible": systems.extensible,
    "coencoder": systems.pooled,
    "brio": systems.ranking,
    "ofa-cola": partial(systems.constrained, task="cola", count=2, columns=COLA),
    "ofa-mrpc": partial(systems.constrained, task="mrpc", count=1, columns=MRPC),
}
TOLERANCE = 1e-3


def step(way, batch):
    way.model.zero_grad()
    result = way.result(way.model, batch)
    if result.requires_grad:
        result.backward()
    return result.detach().cpu()  # on a GPU, this waits for the backward pass too


def steps(way):
    return torch.cat([step(way, batch).flatten() for batch in way.batches])


def check(name, way, expected):
    """The way's results with its last gradients, and its peak memory."""
    results, peak = with_peak(partial(steps, way), DEVICE)
    gradients = [weight.grad.flatten().cpu() for weight in way.model.parameters() if weight.grad is not None]
    found = {"results": results} | ({"gradients": torch.cat(gradients)} if gradients else {})
    way.model.zero_grad()
    for kind, values in (expected or {}).items():
        if not (difference := (found[kind] - values).norm() / values.norm()) < TOLERANCE:
            raise SystemExit(f"The {kind} of {name} differ by {difference:.2%}.")
    return found, peak


def measure(ways, rounds):
    expected, peaks = None, {}
    for name, way in ways.items():
        found, peaks[name] = check(name, way, expected)
        if expected is None and not way.is_other_data:
            expected = found
    seconds = race({name: partial(steps, way) for name, way in ways.items()}, rounds=rounds)
    baseline = next(iter(seconds.values()))
    for name, taken in seconds.items():
        yield name, f"{taken / len(ways[name].batches):.2f}", f"{baseline / taken:.2f}", f"{peaks[name]:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--case", choices=CASES, nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="time each way this often, and take the median")
    parser.add_argument("--accuracy", action="store_true", help="also score all of TruthfulQA")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()

    print(f"{DEVICE.type}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    torch.manual_seed(0)
    rows = ((case, *row) for case in args.case for row in measure(CASES[case](args.data), args.rounds))
    print_table(["Case", "Way", "Seconds a step", "Times faster", "Peak MB"], rows)
    if args.accuracy:
        language.print_accuracy(args.data)


if __name__ == "__main__":
    main()
