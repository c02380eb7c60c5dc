"""Take gradients through `at_labels` on two ranks, under DDP and FSDP, and compare them with one process's."""

import copy
from datetime import timedelta

import torch
from architectures import as_padded, assert_equal, build
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributions import Categorical

import plait
from plait import ops


def stream_of(rows, *, labelled=True):
    stream = as_padded([[*range(5, 70), 70 + row % 7] for row in range(rows)])
    stream["advantages"] = torch.linspace(-1, 2, stream["labels"].numel()).view(rows, -1)
    return stream if labelled else stream | {"labels": torch.full_like(stream["labels"], -100)}


def objective(logits, labels, advantages):
    policy = Categorical(logits=logits)
    return policy.log_prob(labels) * advantages + policy.entropy(), logits.argmax(1)


def loss_of(model, stream):
    return ops.at_labels(model, stream, objective, advantages=stream["advantages"])[0].sum()


def sharded(model):
    for unit in (*model.model.layers, model.model.embed_tokens, [model.model.norm, model.lm_head]):
        fully_shard(unit)
    return fully_shard(model)


distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
plain = build("llama", tie_word_embeddings=False).train()
# The first rank needs its head three times. The second needs it once, and then not at all, and has a key more.
steps = [
    (stream_of(130), stream_of(3)),
    (stream_of(130), stream_of(1, labelled=False) | {"old": torch.ones(1, 66)}),
]
for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
    inner = plait.compact(copy.deepcopy(plain))
    model = wrap(inner)
    for streams in steps:
        model.zero_grad()
        plain.zero_grad()
        loss_of(model, streams[distributed.get_rank()]).backward()
        (sum(loss_of(plain, stream) for stream in streams) / 2).backward()
        actual = {name: weight.grad for name, weight in inner.named_parameters()}
        if wrap is sharded:
            actual = {name: gradient.full_tensor() for name, gradient in actual.items()}
        assert_equal(actual, {name: weight.grad for name, weight in plain.named_parameters()}, 1e-3)
    assert not plait.savings(model).unchanged
distributed.destroy_process_group()
