"""Real architectures at a toy size, with seeded random weights and no dropout."""

import torch
import transformers

HIDDEN = 16
_LAYERS = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_SHARP = {"initializer_range": 0.3}  # at the usual 0.02, attention is so flat that a leak barely shows
_SIZES = {
    "bert": _LAYERS | _SHARP,
    "roberta": _LAYERS | _SHARP | {"max_position_embeddings": 514},
    "mpnet": _LAYERS | _SHARP | {"max_position_embeddings": 514},
    "deberta-v2": _LAYERS | _SHARP,
    "distilbert": {"dim": HIDDEN, "n_layers": 2, "n_heads": 2, "hidden_dim": 32} | _SHARP,
    "modernbert": _LAYERS | _SHARP | {"local_attention": 8, "pad_token_id": 0},
    "gpt2": {"n_embd": HIDDEN, "n_layer": 2, "n_head": 2} | _SHARP,
    "llama": _LAYERS | _SHARP | {"num_key_value_heads": 2},
    "bloom": {"hidden_size": HIDDEN, "n_layer": 2, "n_head": 2} | _SHARP,
    "t5": {"d_model": HIDDEN, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": {"d_model": HIDDEN, "init_std": 0.3}
    | {f"{side}_layers": 2 for side in ("encoder", "decoder")}
    | {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
    | {f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
CAUSAL, SEQ2SEQ = ("gpt2", "llama", "bloom"), ("t5", "bart")


def tiny(kind, vocab_size=100, **options):
    """An encoder, or a language model with its head."""
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, **_SIZES[kind] | options)
    torch.manual_seed(0)
    if kind in CAUSAL:
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    if kind in SEQ2SEQ:
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    return transformers.AutoModel.from_config(config).eval()


def padded(lengths, *, left=False, width=None, pad_id=1, seed=0):
    """A stream of random ids that owes nothing to plait."""
    lengths = torch.tensor(lengths, dtype=torch.int64)
    width = max(lengths.tolist(), default=0) if width is None else width
    mask = torch.arange(width) < lengths[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(5, 100, mask.shape, generator=torch.Generator().manual_seed(seed))
    stream = {"input_ids": ids.where(mask, pad_id), "attention_mask": mask.long()}
    return stream | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if left else stream


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {
        name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
