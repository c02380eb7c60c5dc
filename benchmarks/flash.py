"""Flash attention for a machine that lacks the flash-attn package.

On a GPU it is torch's own build of that kernel. On a CPU it is a slow stand-in that follows the package's documented
contract. Either way transformers' own code leads up to it, as it does for a model that was loaded with flash attention.
"""

import importlib.util
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from transformers import modeling_flash_attention_utils as utils

NAME = "flash_attention_2"


def slow_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    """All are [tokens, heads, size]. Causality and the window are aligned at the bottom right."""
    if {q.dtype, k.dtype, v.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("flash attention takes only half precision")
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    assert cu_seqlens_k.diff().max() <= max_seqlen_k
    results = []
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
            query = q[slice(*queries)].float()
            key, value = (each[slice(*keys)].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
            scores = torch.einsum("qhd,khd->hqk", query, key) * (softmax_scale or q.shape[-1] ** -0.5)
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            ahead = torch.arange(len(key)) - torch.arange(len(query))[:, None] - (len(key) - len(query))
            left, right = (len(key) if each < 0 else each for each in window_size)
            scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
            if s_aux is not None:
                scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, len(query), 1)], -1)
            weights = torch.dropout(scores.softmax(-1)[..., : len(key)], dropout_p, train=True)
            results.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(results).to(q.dtype)


def torchs_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    """It has no soft cap and no sinks."""
    window = {"window_size_left": window_size[0], "window_size_right": window_size[1]}
    bounds = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    attend = torch.ops.aten._flash_attention_forward
    return attend(q, k, v, *bounds, dropout_p, causal, False, scale=softmax_scale, **window)[0]


def _for_even_rows(varlen):
    def attend(q, k, v, **options):
        bounds = [torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * each.shape[1] for each in (q, k)]
        rows = [each.flatten(0, 1) for each in (q, k, v)]
        return varlen(*rows, *bounds, q.shape[1], k.shape[1], **options).unflatten(0, q.shape[:2])

    return attend


@contextmanager
def flash_attention(device):
    """Within this, a model may be given flash attention by `use_flash`."""
    if device.type == "cuda" and importlib.util.find_spec("flash_attn"):
        yield
        return
    varlen = torchs_varlen if device.type == "cuda" else slow_varlen
    functions = _for_even_rows(varlen), varlen, None, utils._pad_input, utils._unpad_input
    with mock.patch.multiple(utils, _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None):
        yield


def use_flash(model):
    model.config._attn_implementation = NAME
    return model
