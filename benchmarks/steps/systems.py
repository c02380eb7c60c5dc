"""Four systems of examples/, each against the step that its own code takes: a padded batch, and all logits."""

import brio
import coencoder
import extensible_tokenization
import ofa
from common import questions
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import plait
from plait import ops, recipes
from steps.ways import DISTILGPT2, MINILM, T5, Way, batches, compacted, load


def ranking(data):
    def plain_loss(model, batch):
        source, owner, text = batch["source"], batch["candidates"]["owner"], batch["candidates"]["text"]
        output = model(
            encoder_outputs=(model.get_encoder()(**source).last_hidden_state[owner],),
            attention_mask=source["attention_mask"][owner],
            decoder_input_ids=text["input_ids"],
            decoder_attention_mask=text["attention_mask"],
            use_cache=False,
        )
        scores = ops.sequence_scores(output.logits, text, length_penalty=brio.LENGTH_PENALTY)
        return brio.ranking_loss(scores, batch["candidates"])

    spec = recipes.ranking(T5, score="scores.relevance", source_max_length=512)
    padded = batches(data / "ranking/summeval.jsonl", spec, 1, 2)
    return ways(load(AutoModelForSeq2SeqLM, T5), plain_loss, brio, padded)


def constrained(data, *, task, columns, count):
    def plain_loss(model, batch):
        inputs = {key: value for key, value in batch.main.items() if key != "labels"}
        return -ops.answer_log_probs(model(**inputs, use_cache=False).logits, batch["choices"]).mean()

    source = plait.Source(data / f"glue/{task}_train.tsv", columns=columns)
    padded = batches(source, recipes.constrained(T5, task=task, decoder="prev_output"), 16, count)
    return ways(load(AutoModelForSeq2SeqLM, T5), plain_loss, ofa, padded)


def extensible(data):
    spec = recipes.compression(DISTILGPT2, context_tokenizer=MINILM, ratio=[1, 2, 4, 8])
    return with_context(data, extensible_tokenization, extensible_tokenization.Extensible, spec)


def pooled(data):
    return with_context(data, coencoder, coencoder.CoEncoder, recipes.context(DISTILGPT2, context_tokenizer=MINILM))


def with_context(data, example, model_class, spec):
    def plain_loss(model, batch):
        return model.lm(**model.inputs(batch), use_cache=False).loss

    model = model_class(load(AutoModel, MINILM), load(AutoModelForCausalLM, DISTILGPT2))
    padded = batches(plait.Source(data / "context/xquad.en.json", map=questions), spec, 8, 2)
    return ways(model.to(model.lm.device).eval(), plain_loss, example, padded)


def ways(model, plain_loss, example, padded):
    return {
        "padded": Way(model, plain_loss, padded),
        "compact": Way(compacted(model), plain_loss, padded),
        "compact, label_log_probs": Way(compacted(model), example.loss_of, padded),
    }
