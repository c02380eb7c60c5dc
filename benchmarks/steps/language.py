"""Causal language models: preference pairs, completions of one prompt, multiple choice and plain fine-tuning."""

import copy
import itertools
import json
import tempfile

import datasets
import torch
import trl
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait import Group, Slot, Spec, Take, Text, Value, ops, recipes
from steps.ways import DEVICE, DISTILGPT2, GPT2, SMOLLM, Way, batches, compacted, load

BETA = 0.1  # TRL's default


def articles(data, count):
    with (data / "ranking/summeval.jsonl").open(encoding="utf-8") as lines:
        return list(map(json.loads, itertools.islice(lines, count)))


def own_loss(model, stream):
    return model(**stream | {"use_cache": False}).loss


def loss_at_labels(model, stream):
    return -ops.label_log_probs(model, stream).sum() / (stream["labels"][:, 1:] != -100).sum()


def trls_dpo(model, reference, pairs, processing_class):
    """The step of TRL's DPOTrainer on one batch of all the pairs."""
    options = {"use_cpu": DEVICE.type == "cpu", "bf16": False, "gradient_checkpointing": False, "max_length": None}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.DPOTrainer(
            model,
            reference,
            trl.DPOConfig(folder, beta=BETA, report_to=[], **options),
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=processing_class,
        )
    batch = {key: value.to(DEVICE) for key, value in trainer.data_collator(list(trainer.train_dataset)).items()}
    return Way(model.train(), trainer.compute_loss, [batch])


def preference(data):
    """The best and the worst summary of two articles. Every way also runs the reference model."""
    pairs = []
    for record in articles(data, 2):
        worst, *_, best = sorted(record["candidates"], key=lambda candidate: candidate["scores"]["relevance"])
        prompt = f"{record['article']}\n\nSummary:"
        pairs.append({"prompt": prompt, "chosen": f" {best['text']}", "rejected": f" {worst['text']}"})

    def trls_way(model, reference):
        return trls_dpo(model, reference, pairs, AutoTokenizer.from_pretrained(SMOLLM))

    def loss(model, batch):
        labels = batch["input_ids"].where(batch["completion_mask"].bool(), -100)
        stream = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}
        with torch.no_grad():
            before = ops.label_log_probs(reference, stream).sum(1)
        chosen, rejected = (ops.label_log_probs(model, stream).sum(1) - before).chunk(2)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean()

    model = load(AutoModelForCausalLM, SMOLLM)
    reference, theirs = compacted(model), trls_way(copy.deepcopy(model), copy.deepcopy(model))
    return {
        "TRL": theirs,
        "TRL with compact": trls_way(compacted(model), compacted(model)),
        "compact, label_log_probs": Way(compacted(model), loss, theirs.batches),
    }


def completions_of_an_article(data):
    text = Text("{article}\n\nSummary: {text}", SMOLLM, slots={"text": Slot(supervise=True)})
    [record] = articles(data, 1)
    source = [{"article": record["article"], "summaries": [candidate["text"] for candidate in record["candidates"]]}]
    [batch] = batches(source, Spec({"summaries": Group([Take("summaries", 8)], {"text": text})}), 1, 1)
    return batch["summaries"]["text"]


def completions(data):
    return language_ways(load(AutoModelForCausalLM, SMOLLM), [completions_of_an_article(data)])


def fine_tuning(data):
    def made(layout):
        spec = recipes.chat(SMOLLM, layout=layout)
        return [batch.main for batch in batches(data / "chat/alpaca.json", spec, 4, 1)]

    model, packed = load(AutoModelForCausalLM, SMOLLM), made("packed")
    return language_ways(model, made("padded")) | {"compact, packed": Way(compacted(model), own_loss, packed)}


def no_waste(data):
    """Rows of one length, with nothing shared and every token a label."""
    spec = Spec({"text": Text("{article}", DISTILGPT2, max_length=256, supervise=True)})
    streams = [batch.main for batch in batches(data / "ranking/summeval.jsonl", spec, 4, 1)]
    return language_ways(load(AutoModelForCausalLM, DISTILGPT2), streams)


def language_ways(model, streams):
    return {
        "padded": Way(model, own_loss, streams),
        "compact": Way(compacted(model), own_loss, streams),
        "compact, label_log_probs": Way(compacted(model), loss_at_labels, streams),
    }


def questions(data, batch_size, count):
    text = Text("{prompt} {text}", GPT2, slots={"text": Slot(supervise=True)})
    spec = Spec({"options": Group([Take("choices")], {"text": text}), "label": Value("label", "int64")})
    return batches(data / "choices/truthfulqa_mc1.jsonl", spec, batch_size, count)


@torch.no_grad()
def scores_at_labels(model, batch):
    return ops.label_log_probs(model, batch["options"]["text"]).sum(1)


def multiple_choice(data):
    @torch.no_grad()
    def scores(model, batch):
        stream = batch["options"]["text"]
        logits = model(stream["input_ids"], attention_mask=stream["attention_mask"], use_cache=False).logits
        return ops.sequence_scores(logits, stream, length_penalty=0)

    model, padded = load(AutoModelForCausalLM, GPT2), questions(data, 8, 1)
    return {
        "padded": Way(model, scores, padded),
        "compact, label_log_probs": Way(compacted(model), scores_at_labels, padded),
    }


def print_accuracy(data):
    """GPT-2 on all of TruthfulQA. The published figure is 186 of 817."""
    model, right = plait.compact(load(AutoModelForCausalLM, GPT2)), []
    for batch in questions(data, 32, None):
        scores, _ = ops.regroup(scores_at_labels(model, batch), batch["options"], fill=-torch.inf)
        right += (scores.argmax(1) == batch["label"]).tolist()
    print(f"{sum(right)} of {len(right)} right.\n{plait.savings(model)}")
