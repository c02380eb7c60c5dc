"""A training step of each of the five systems, forward and backward: padded, through ops.apply, and packed.

    python benchmarks/step.py --data DATA [--case msmarco] [--sweep]

DATA holds retrieval/flag_msmarco.jsonl and flag_nq.jsonl (FlagEmbedding's examples), ranking/summeval.jsonl,
glue/cola_train.tsv and mrpc_train.tsv, and context/xquad.en.json. The models and losses are those of examples/, in
float32 with dropout off. "padded" is the batch of the system's own collator: each stream as wide as its longest row,
in one call. All ways get the same records, ready as tensors, and must give the same loss.
"""

import argparse
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import transformers
from timing import print_table, race
from torch.nn import functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import plait
from plait import recipes

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import brio
import coencoder
import extensible_tokenization
import ofa
import simlm
from common import DEVICE, questions

MINILM, GPT2, T5 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"
SWEEP = (1, 2, 3, 4, 6, 8, 12)


@dataclass
class Step:
    """One batch's loss, and what it must be if that is not the padded batch's."""

    loss: Callable
    expected: float | None = None


@dataclass
class Case:
    """`padded` and `packed` hold the same records as batches, and `peers` other libraries' steps on them."""

    model: torch.nn.Module
    loss_of: Callable
    padded: list
    packed: list = field(default_factory=list)
    peers: dict = field(default_factory=dict)


def batches(source, spec, batch_size, count):
    loader = plait.Loader(plait.prepare(source, spec), batch_size=batch_size, seed=0)
    return [batch.to(DEVICE) for batch in itertools.islice(loader, count)]


def retrieval(data, *, file, limit, batch_size, count):
    def made(**options):
        spec = recipes.retrieval(MINILM, group_size=16, passage_max_length=limit, pick="first", **options)
        return batches(data / "retrieval" / file, spec, batch_size, count)

    model, padded = AutoModel.from_pretrained(MINILM).to(DEVICE), made(keep=("query", "pos", "neg"))
    peers = {"sentence-transformers": sentence_transformers_steps(model, padded, limit)}
    return Case(model, simlm.loss_of, padded, made(layout="packed"), peers)


def sentence_transformers_steps(model, padded, limit):
    """Its own in-batch loss on its own batch, from the same texts."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    peer = SentenceTransformer(MINILM, device=str(DEVICE)).eval()
    peer.max_seq_length, peer[1].pooling_mode = limit, "cls"
    peer[0].model = model
    loss_of, steps = MultipleNegativesRankingLoss(peer, scale=1 / simlm.TEMPERATURE), []
    for batch in padded:
        raw = batch.info.raw
        rows = [
            (query, pos[0], *neg[:15]) for query, pos, neg in zip(raw["query"], raw["pos"], raw["neg"], strict=True)
        ]
        columns = [peer.preprocess(list(column)).to(DEVICE) for column in zip(*rows, strict=True)]
        with torch.no_grad():
            scores = simlm.embed(model, batch["query"]) @ simlm.embed(model, batch["passages"]["text"]).T
            expected = F.cross_entropy(scores / simlm.TEMPERATURE, 16 * torch.arange(len(rows), device=DEVICE))
        steps.append(Step(lambda columns=columns: loss_of([dict(column) for column in columns], None), expected.item()))
    return steps


def ranking(data):
    spec = recipes.ranking(T5, score="scores.relevance", source_max_length=512)
    padded = batches(data / "ranking/summeval.jsonl", spec, 1, 2)
    return Case(AutoModelForSeq2SeqLM.from_pretrained(T5), brio.loss_of, padded)


def constrained(data, *, task, columns, count):
    source = plait.Source(data / f"glue/{task}_train.tsv", columns=columns)
    padded = batches(source, recipes.constrained(T5, task=task, decoder="prev_output"), 16, count)
    return Case(AutoModelForSeq2SeqLM.from_pretrained(T5), ofa.loss_of, padded)


def with_context(data, *, system, model_class, recipe):
    source = plait.Source(data / "context/xquad.en.json", map=questions)
    model = model_class(AutoModel.from_pretrained(MINILM), AutoModelForCausalLM.from_pretrained(GPT2))
    padded, packed = (
        batches(source, recipe(GPT2, context_tokenizer=MINILM, layout=layout), 8, 2) for layout in ("padded", "packed")
    )
    return Case(model, system.loss_of, padded, packed)


CASES = {
    "msmarco": ("SimLM, MS MARCO", partial(retrieval, file="flag_msmarco.jsonl", limit=256, batch_size=5, count=2)),
    "nq": ("SimLM, NQ", partial(retrieval, file="flag_nq.jsonl", limit=144, batch_size=2, count=1)),
    "extensible": (
        "Extensible Tokenization, XQuAD",
        partial(
            with_context,
            system=extensible_tokenization,
            model_class=extensible_tokenization.Extensible,
            recipe=partial(recipes.compression, ratio=[1, 2, 4, 8]),
        ),
    ),
    "brio": ("BRIO, SummEval", ranking),
    "cola": ("OFA, CoLA", partial(constrained, task="cola", count=2, columns=["source", "label", "mark", "sentence"])),
    "mrpc": (
        "OFA, MRPC",
        partial(constrained, task="mrpc", count=1, columns=["label", "a", "b", "sentence1", "sentence2"]),
    ),
    "coencoder": (
        "CoEncoder, XQuAD",
        partial(with_context, system=coencoder, model_class=coencoder.CoEncoder, recipe=recipes.context),
    ),
}


class TokenCounter:
    """Counts the tokens that a model's encoders and decoders compute, and those that their padding masks keep."""

    def __init__(self, model):
        self.computed = self.unmasked = 0
        for module in model.modules():
            kind = type(module).__name__
            if kind in ("BertEncoder", "GPT2Model", "T5Stack"):  # sentence-transformers skips BertModel's own hooks
                module.register_forward_hook(self._count_computed)
            if kind in ("BertModel", "GPT2Model", "T5Stack"):
                module.register_forward_pre_hook(self._count_unmasked, with_kwargs=True)

    def _count_computed(self, _module, _args, output):
        self.computed += output[0].shape[:2].numel()

    def _count_unmasked(self, _module, _args, kwargs):
        if kwargs.get("attention_mask") is not None:
            self.unmasked += kwargs["attention_mask"].sum()


def measure(case, ways, rounds):
    """Each way's mean seconds a step, and the share of the tokens that it computes that are real."""
    case.loss_of(case.model, case.padded[0], 1).backward()  # a first step also pays for weights and fresh memory
    counter, losses = TokenCounter(case.model), {}
    seconds, computed, unmasked = Counter(), Counter(), Counter()

    def take(name, number):
        case.model.zero_grad()
        counter.computed = counter.unmasked = 0
        loss = ways[name][number].loss()
        loss.backward()
        losses[name] = loss.item()  # on a GPU, this waits for the backward pass too
        computed[name] += counter.computed
        unmasked[name] += int(counter.unmasked)

    for number in range(len(case.padded)):
        for name, taken in race({name: partial(take, name, number) for name in ways}, rounds=rounds).items():
            seconds[name] += taken / len(case.padded)
            expected = ways[name][number].expected
            expected = losses["padded"] if expected is None else expected
            if not math.isclose(losses[name], expected, rel_tol=1e-3, abs_tol=1e-5):
                raise SystemExit(f"{name} gives the loss {losses[name]}, not {expected}.")
    return seconds, {name: unmasked["padded"] / computed[name] for name in ways}


def steps(case, batches, parts=None):
    return [Step(partial(case.loss_of, case.model, batch, parts)) for batch in batches]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--case", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--sweep", action="store_true", help=f"time ops.apply in {SWEEP} parts instead")
    parser.add_argument("--rounds", type=int, default=1, help="time each batch this often, and take the median")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    rows = []
    for title, make in (CASES[name] for name in args.case):
        torch.manual_seed(0)
        case = make(args.data)
        case.model.to(DEVICE).eval()
        ways = {"padded": steps(case, case.padded, 1)}
        if args.sweep:
            ways |= {f"{parts} parts": steps(case, case.padded, parts) for parts in SWEEP[1:]}
        else:
            ways |= case.peers | {"ops.apply": steps(case, case.padded)}
            ways |= {"packed": steps(case, case.packed)} if case.packed else {}
        seconds, real = measure(case, ways, args.rounds)
        for name, taken in seconds.items():
            rows.append((title, name, f"{taken:.2f}", f"{seconds['padded'] / taken:.2f}", f"{real[name]:.0%}"))
    print(f"{DEVICE.type}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print_table(["Case", "Way", "Seconds a step", "Times faster than padded", "Real tokens"], rows)


if __name__ == "__main__":
    main()
