"""Shared prefixes where they are hardest to serve: in recurrent layers, in long rows, and in an agent's many turns.

The models have a published model's widths, a few layers, SmolLM2's vocabulary and random weights.
"""

import json
from importlib.resources import files

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import plait
from plait import Spec, Tokens, recipes
from steps.language import completions_of_an_article, loss_at_labels, own_loss
from steps.ways import DEVICE, SMOLLM, Way, compacted

HYBRIDS = {
    "qwen3_5_text": {  # Qwen3.5-0.8B
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
    "lfm2": {  # LFM2-350M
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
    },
    "bamba": {  # at the widths of Granite 4.0 H 350M
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "attn_layer_indices": [2],
    },
}


def hybrid(data, kind):
    config = AutoConfig.for_model(kind, vocab_size=49152, num_hidden_layers=4, **HYBRIDS[kind])
    model, streams = AutoModelForCausalLM.from_config(config).to(DEVICE).eval(), [completions_of_an_article(data)]
    return {
        "padded": Way(model, own_loss, streams),
        "compact, label_log_probs": Way(compacted(model), loss_at_labels, streams),
    }


def smollm(auto_class, layers):
    config = AutoConfig.from_pretrained(SMOLLM, num_hidden_layers=layers, max_position_embeddings=16384)
    return auto_class.from_config(config).float().to(DEVICE).eval()


def long_rows(_data):
    """Two rows of 8,000 shared and 8,000 own tokens, without a head, which would favour compact."""
    ids = torch.randint(49152, (2, 16000), device=DEVICE)
    ids[1, :8000] = ids[0, :8000]

    def loss(model, ids):
        return model(ids, use_cache=False).last_hidden_state[..., 0].mean()

    model = smollm(AutoModel, layers=1)
    return {"plain": Way(model, loss, [ids]), "compact": Way(compacted(model), loss, [ids])}


def agent_turns(data):
    """A row for each turn of the four trials of one task, and a pack of as many tokens and labels."""
    with (data / "chat/tau_airline.jsonl").open(encoding="utf-8") as lines:
        records = [{"messages": record["messages"]} for record in map(json.loads, lines) if record["task_id"] == 1]
    template = (files("trl") / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    spec = recipes.chat(AutoTokenizer.from_pretrained(SMOLLM), chat_template=template, turns="split")
    turns = spec.collate(records).to(DEVICE).main

    model = smollm(AutoModelForCausalLM, layers=4)
    counting = compacted(model)
    with torch.no_grad():
        loss_at_labels(counting, turns)
    count, labels = plait.savings(counting).computed, int((turns["labels"] != -100).sum())
    print(f"{len(turns['labels'])} turns have {count:,} distinct tokens and {labels:,} labels.\n")

    ids = torch.randint(49152, (count,))
    learnt = ids.where(torch.arange(count) >= count - labels, -100)
    rows = [
        {"ids": row.tolist(), "labels": own.tolist()} for row, own in zip(ids.chunk(4), learnt.chunk(4), strict=True)
    ]
    pack = Spec({"text": Tokens("ids", aligned={"labels": "labels"}, layout="packed")}).collate(rows).to(DEVICE).main
    return {
        "a pack of as many tokens": Way(compacted(model), loss_at_labels, [pack], is_other_data=True),
        "compact, label_log_probs": Way(compacted(model), loss_at_labels, [turns]),
    }
