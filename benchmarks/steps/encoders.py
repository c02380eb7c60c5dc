"""Encoders: retrievers, and a classifier of short sentences."""

import copy
from functools import partial

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch.nn import functional as F
from transformers import AutoModel, AutoModelForSequenceClassification

import plait
from plait import ops, recipes
from steps.ways import DEVICE, MINILM, Way, batches, compacted, load

SCALE = 20.0  # sentence-transformers' default


def embed(model, /, **stream):
    return F.normalize(ops.pool(model(**stream).last_hidden_state, stream), dim=-1)


def embed_in_parts(model, /, **stream):
    return ops.apply(partial(embed, model), stream)


def embed_checkpointed(model, /, *, max_tokens, **stream):
    return ops.apply(partial(embed, model), stream, max_tokens=max_tokens, checkpoint=True)


def in_batch_loss(model, batch, embed=embed):
    scores = embed(model, **batch["query"]) @ embed(model, **batch["passages"]["text"]).T
    return F.cross_entropy(SCALE * scores, ops.in_batch_targets(batch["passages"])[0])


def sentence_transformers(model, loss_class, limit, texts):
    """Its own loss on its own batch. `texts` has, for each batch, each query with its passages."""
    peer = SentenceTransformer(MINILM, device=str(DEVICE)).eval()
    peer.max_seq_length, peer[0].model = limit, copy.deepcopy(model)
    loss = loss_class(peer)
    columns = [[peer.preprocess(list(column)).to(DEVICE) for column in zip(*rows, strict=True)] for rows in texts]
    return Way(peer[0].model, lambda _, batch: loss([dict(column) for column in batch], None), columns)


def retrieval(data, *, file, limit, batch_size, count):
    def made(**options):
        limits = {"query_max_length": limit, "passage_max_length": limit}
        spec = recipes.retrieval(MINILM, group_size=16, pick="first", **limits, **options)
        return batches(data / "retrieval" / file, spec, batch_size, count)

    model, padded = load(AutoModel, MINILM), made(keep=("query", "pos", "neg"))
    texts = [
        [(query, pos[0], *neg[:15]) for query, pos, neg in zip(raw["query"], raw["pos"], raw["neg"], strict=True)]
        for raw in (batch.info.raw for batch in padded)
    ]
    return {
        "padded": Way(model, in_batch_loss, padded),
        "sentence-transformers": sentence_transformers(model, losses.MultipleNegativesRankingLoss, limit, texts),
        "ops.apply": Way(model, partial(in_batch_loss, embed=embed_in_parts), padded),
        "compact": Way(compacted(model), in_batch_loss, padded),
        "compact, packed": Way(compacted(model), in_batch_loss, made(layout="packed")),
    }


def short_sentences(data):
    def scores(model, /, **stream):
        return model(**stream).logits

    def loss(model, batch):
        return model(**batch).loss

    def loss_in_parts(model, batch):
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        return F.cross_entropy(ops.apply(partial(scores, model), inputs), batch["labels"])

    source = plait.Source(data / "glue/cola_train.tsv", columns=["source", "label", "mark", "text"])
    model = load(AutoModelForSequenceClassification, MINILM)
    padded = batches(source, recipes.text(MINILM, label="label"), 32, 8)
    return {
        "padded": Way(model, loss, padded),
        "ops.apply": Way(model, loss_in_parts, padded),
        "compact": Way(compacted(model), loss, padded),
    }


def large_batch(data):
    """With two of MiniLM's layers, since all six take minutes a round."""

    def pair(record):
        return {"query": record["question"], "pos": record["ctxs"][0]["text"]}

    model = load(AutoModel, MINILM, num_hidden_layers=2)
    spec = recipes.retrieval(MINILM, group_size=1, query_max_length=256, passage_max_length=256, keep=("query", "pos"))
    [batch] = batches(plait.Source(data / "retrieval/nq_open_oracle.jsonl", map=pair), spec, 1024, 1)
    texts = [list(zip(batch.info.raw["query"], batch.info.raw["pos"], strict=True))]
    cached = partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=32)
    loss = partial(in_batch_loss, embed=partial(embed_checkpointed, max_tokens=4096))
    return {
        "sentence-transformers, cached": sentence_transformers(model, cached, 256, texts),
        "ops.apply, checkpointed": Way(model, loss, [batch]),
    }
