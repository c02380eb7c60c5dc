"""Any of transformers' architectures at a toy size, and rows on which a wrong shortcut would show."""

import copy

import pytest
import torch
import transformers
from tiny_models import loss_and_gradients

import plait

VOCABULARY, PAD, WINDOW = 120, 1, 7
HAS_FLAT_ROUTE = hasattr(getattr(transformers, "AttentionInterface", None), "get_interface")
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size",
    48: "intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size",
    8: "head_dim global_head_dim d_kv local_attention hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size mamba_d_head mamba_head_dim "
    "mamba_num_heads mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads rotary_dim "
    "num_experts num_local_experts n_routed_experts linear_num_value_heads linear_num_key_heads",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok bos_token_id",
    1: "n_groups",
    3: "eos_token_id",
    WINDOW: "sliding_window",
    400: "max_position_embeddings n_positions",
    0.2: "initializer_range init_std",  # at the usual 0.02, attention is so flat that a leak barely shows
}


def build(kind, head="CausalLM", **options):
    """Return a seeded toy model in evaluation mode. With the head "", it is a bare backbone."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}.")
    defaults = transformers.CONFIG_MAPPING[kind]().to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in defaults}
    if "use_sliding_window" in defaults:
        sizes |= {"use_sliding_window": True, "max_window_layers": 1}
    if defaults.get("is_encoder_decoder"):
        sizes["decoder_start_token_id"] = 2
    config = transformers.CONFIG_MAPPING[kind](**sizes | {"pad_token_id": PAD} | options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config).float()
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():  # a bias of zero would hide that it was left out
                weight.normal_(0, 0.1)
    return model.eval()


def twins(kind, head="CausalLM", share=None, **options):
    """Return a compacted model, and a plain model with the same weights."""
    model = build(kind, head, **options)
    return plait.compact(copy.deepcopy(model), share=share), model


def random_rows(seed=0, count=10, longest=70):
    """Return rows far longer than any window, of which many repeat an earlier row or begin as it does."""
    generator, rows = torch.Generator().manual_seed(seed), []

    def draw_below(limit):
        return int(torch.randint(limit, (), generator=generator))

    for number in range(count):
        own = torch.randint(5, 100, (3 + draw_below(longest - 3),), generator=generator).tolist()
        earlier = rows[draw_below(number)] if rows else own
        rows.append([own, earlier, (earlier[: 1 + draw_below(len(earlier))] + own)[:longest]][number % 3])
    return rows


def as_padded(rows, *, left=False):
    """Return the rows as a padded batch, with a label on each token from the third on."""
    width = max(map(len, rows))

    def padded(row, fill):
        padding = [fill] * (width - len(row))
        return padding + row if left else row + padding

    def table(rows, fill):
        return torch.tensor([padded(row, fill) for row in rows])

    return {
        "input_ids": table(rows, PAD),
        "attention_mask": table([[1] * len(row) for row in rows], 0),
        "labels": table([[-100, -100, *row[2:]][: len(row)] for row in rows], -100),
    }


def with_target(source, rows):
    target = as_padded(rows)
    return source | {
        "decoder_input_ids": target["input_ids"],
        "decoder_attention_mask": target["attention_mask"],
        "labels": target["labels"].where(target["labels"] < 0, target["labels"] + 1),
    }


def batch_for(model, *, left=False, seed=0, longest=150):
    """Return a batch that is long enough to repay a second length bucket."""
    batch = as_padded(random_rows(seed, longest=longest), left=left)
    return with_target(batch, random_rows(seed + 1, longest=longest)) if model.config.is_encoder_decoder else batch


def without_labels(batch):
    return {key: value for key, value in batch.items() if key != "labels"}


def outcome(model, batch):
    """Return the loss, its gradients, and the logits at real tokens."""
    output = model(**batch)
    mask = batch.get("decoder_attention_mask", batch["attention_mask"]).bool()
    logits = output.logits[mask] if output.logits.ndim == 3 else output.logits
    return loss_and_gradients(model, output.loss) | {"logits": logits.detach()}


def relative_difference(actual, expected):
    """Compare two outcomes as wholes, which suits half precision."""
    actual, expected = (torch.cat([each[name].float().flatten() for name in expected]) for each in (actual, expected))
    return (actual - expected).norm() / expected.norm()


def assert_equal(actual, expected, tolerance=2e-4):
    """Compare each tensor on its own scale, but for tensors that are zero apart from rounding."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(value.float().abs().mean() for value in expected.values())
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert (actual[name] - value).abs().max() <= tolerance * max(value.abs().max(), floor), name
