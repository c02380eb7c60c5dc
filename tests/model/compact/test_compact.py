"""A compacted model gives the plain call's outputs and gradients."""

import pytest

torch = pytest.importorskip("torch")

from architectures import (
    HAS_FLAT_ROUTE,
    PAD,
    as_padded,
    assert_equal,
    batch_for,
    build,
    outcome,
    random_rows,
    twins,
    without_labels,
)
from tiny_models import loss_and_gradients

import plait

needs_flat_route = pytest.mark.skipif(not HAS_FLAT_ROUTE, reason="This transformers has no interface for attention.")

FLAT = {
    "CausalLM": "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3_text phi3 olmo2 cohere2 granite "
    "gpt_oss gpt2 gpt_neox opt gemma4_text",
    "MaskedLM": "bert roberta xlm-roberta electra distilbert albert modernbert",
}
IN_PARTS = {"CausalLM": "bloom", "MaskedLM": "mpnet deberta-v2", "Seq2SeqLM": "t5 bart"}
ARCHITECTURES = [
    (kind, head, route)
    for route, heads in (("flat", FLAT), ("parts", IN_PARTS))
    for head, kinds in heads.items()
    for kind in kinds.split()
]


def distinct_prefixes(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


@pytest.mark.parametrize(("kind", "head", "route"), ARCHITECTURES)
def test_outputs_and_gradients_are_the_plain_calls(kind, head, route):
    compact, plain = twins(kind, head)
    for left in (False, True):
        batch = batch_for(plain, left=left)
        assert_equal(outcome(compact, batch), outcome(plain, batch))
    savings = plait.savings(compact)
    assert set(savings.routes.values()) == {route if HAS_FLAT_ROUTE else "parts"}
    assert savings.computed < savings.tokens
    # There the first column sees no token within its window.
    assert sum(savings.unchanged.values()) == (kind == "modernbert")


@pytest.mark.newest
def test_a_model_that_mixes_tokens_outside_attention_and_the_cache_runs_in_parts():
    options = {"num_hidden_layers": 3, "lru_width": 32}
    compact, plain = plait.compact(build("recurrent_gemma", **options)), build("recurrent_gemma", **options)
    for left in (False, True):
        batch = batch_for(plain, left=left)
        assert_equal(outcome(compact, batch), outcome(plain, batch))
    assert set(plait.savings(compact).routes.values()) == {"parts"}


@needs_flat_route
@pytest.mark.parametrize("seed", range(12))
def test_each_distinct_token_is_computed_once(seed):
    compact, plain = twins("mistral" if seed % 2 else "llama")
    rows = random_rows(seed, count=3 + 4 * seed, longest=(300, 40, 8)[seed % 3])
    batch, seen = as_padded(rows), []
    mlp, forward = compact.model.layers[0].mlp, compact.model.layers[0].mlp.forward
    mlp.forward = lambda states: seen.append(states.shape[:2]) or forward(states)
    assert_equal(outcome(compact, batch), outcome(plain, batch))
    savings = plait.savings(compact)
    assert seen[-1] == (1, distinct_prefixes(rows))  # the earlier calls are the proof's
    assert (savings.tokens, savings.computed) == (batch["input_ids"].numel(), distinct_prefixes(rows))


@pytest.mark.parametrize(("kind", "head"), [("gemma2", "CausalLM"), ("roberta", "MaskedLM"), ("mpnet", "MaskedLM")])
def test_masked_tokens_within_a_row_and_the_padding_id_as_a_token_change_nothing(kind, head):
    compact, plain = twins(kind, head)
    batch = batch_for(plain)
    batch["attention_mask"][::2, 2], batch["labels"][::2, 2:4], batch["input_ids"][::3, 1] = 0, -100, PAD
    assert_equal(outcome(compact, batch), outcome(plain, batch))
    assert not plait.savings(compact).unchanged


@pytest.mark.parametrize(
    ("kind", "head", "first"),
    [
        ("llama", "CausalLM", 0),
        ("gemma2", "CausalLM", 0),
        ("gpt2", "CausalLM", 0),
        ("distilbert", "MaskedLM", 0),
        ("modernbert", "MaskedLM", 0),
        ("roberta", "MaskedLM", 2),
        ("deberta-v2", "MaskedLM", 0),
    ],
)
@pytest.mark.newest
def test_a_pack_gives_what_its_records_give_padded(kind, head, first):
    compact, plain = twins(kind, head)
    rows = random_rows()
    field = plait.Tokens("ids", aligned={"labels": "labels"}, layout="packed", first_position=first)
    pack = plait.Spec({"text": field}).collate([{"ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]).main
    output = compact(**pack)
    actual = loss_and_gradients(compact, output.loss) | {"logits": output.logits[0].detach()}
    assert_equal(actual, outcome(plain, as_padded(rows)))


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("roberta", "MaskedLM"), ("t5", "Seq2SeqLM")])
def test_embeddings_lose_their_padding_and_keep_a_gradient_each(kind, head):
    results, models = [], twins(kind, head)
    for model in models:
        batch = batch_for(model)
        embeddings = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
        results.append(outcome(model, batch | {"inputs_embeds": embeddings}) | {"embeddings": embeddings.grad})
    assert_equal(*results)
    assert plait.savings(models[0]).computed < plait.savings(models[0]).tokens


@pytest.mark.parametrize("key", ["token_type_ids", "position_ids"])
@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("gpt2", "CausalLM")])
def test_equal_ids_of_other_types_or_positions_are_not_shared(kind, head, key):
    compact, plain = twins(kind, head)
    batch = as_padded([random_rows()[0]] * 4 + [[7, 8, 9]])
    batch[key] = (torch.arange(batch["input_ids"].shape[1]) > torch.tensor([[2], [2], [4], [99], [1]])).long()
    assert_equal(outcome(compact, batch), outcome(plain, batch))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", ["bert", "albert", "roberta", "llama", "deberta-v2"])
def test_a_classifier_reads_the_same_token(kind, left):
    compact, plain = twins(kind, "SequenceClassification")
    batch = batch_for(plain, left=left) | {"labels": torch.arange(10) % 2}
    assert_equal(outcome(compact, batch), outcome(plain, batch))


def test_hidden_states_and_tuples_keep_their_shapes():
    compact, plain = twins("bert", "")
    batch = without_labels(batch_for(plain))
    with torch.no_grad():
        (_, *actual), (_, *expected) = (
            model(*batch.values(), output_hidden_states=True, return_dict=False) for model in (compact, plain)
        )
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.stack(actual[1])[:, real], torch.stack(expected[1])[:, real], atol=1e-4, rtol=0)
    assert not plait.savings(compact).unchanged


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_hidden_states_have_the_plain_calls_gradients(kind):
    def gradient(model):
        output = model(**batch_for(model), output_hidden_states=True)
        return torch.autograd.grad(output.loss, output.hidden_states[1])[0]

    torch.testing.assert_close(*map(gradient, twins(kind)))


@pytest.mark.newest
def test_a_packs_hidden_states_have_their_gradients_and_it_is_served():
    compact, plain = twins("distilbert", "")
    rows = [[5, 6, 7], [5, 6, 7], [8, 9]]

    def gradient(output):
        return torch.autograd.grad(output.last_hidden_state.sin().sum(), output.hidden_states[1])[0][0]

    pack = plait.Spec({"text": plait.Tokens("ids", layout="packed")}).collate([{"ids": row} for row in rows]).main
    alone = [gradient(plain(torch.tensor([row]), output_hidden_states=True)) for row in rows]
    torch.testing.assert_close(gradient(compact(**pack, output_hidden_states=True)), torch.cat(alone))


def test_the_balancing_loss_counts_a_shared_token_in_each_row():
    compact, plain = twins("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    assert_equal(outcome(compact, batch_for(plain)), outcome(plain, batch_for(plain)))
    assert not plait.savings(compact).unchanged


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_a_classifier_gives_the_same_for_a_row_that_is_all_padding(kind):
    compact, plain = twins(kind, "SequenceClassification")
    batch = batch_for(plain) | {"labels": torch.arange(10) % 2}
    batch["attention_mask"][3] = 0
    assert_equal(outcome(compact, batch), outcome(plain, batch))


def test_a_first_column_that_sees_no_token_in_its_window_gives_the_same():
    compact, plain = twins("modernbert", "SequenceClassification", attn_implementation="eager")
    batch = batch_for(plain, left=True) | {"labels": torch.arange(10) % 2}
    assert_equal(outcome(compact, batch), outcome(plain, batch))


@pytest.mark.parametrize("method", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_sees_the_batchs_own_shape(method):
    model, shapes = twins("llama")[0], []
    getattr(model.model.layers[0].mlp, method)(lambda _, *gradients: shapes.append(gradients[-1][0].shape[:2]))
    model(**batch_for(model)).loss.backward()
    assert shapes == [batch_for(model)["input_ids"].shape]


def test_the_soft_cap_on_attention_is_applied():
    compact, plain = twins("gemma2", attn_logit_softcapping=0.1, attn_implementation="eager")
    assert_equal(outcome(compact, batch_for(plain)), outcome(plain, batch_for(plain)))


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_autocast_costs_no_more_precision_than_in_the_plain_call(kind, head):
    compact, plain = twins(kind, head)
    batch, real = without_labels(batch_for(plain)), batch_for(plain)["attention_mask"].bool()
    exact = plain(**batch).logits[real]
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = compact(**batch).logits[real], plain(**batch).logits[real]
    actual.sum().backward()
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() < 1.5 * (expected - exact).norm()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["gemma2", "mistral"])
def test_checkpointed_layers_keep_each_calls_own_blocks(kind, reentrant):
    results = []
    for model in twins(kind):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = model(**batch_for(model)).loss + model(**batch_for(model, seed=5, left=True)).loss
        results.append(loss_and_gradients(model, loss))
    assert_equal(*results)


@pytest.mark.parametrize(("share", "shares"), [(None, False), (False, False), (True, True)])
def test_equal_rows_get_their_own_dropout_unless_told_to_share(share, shares):
    model, _ = twins("bert", "", share=share)
    batch = without_labels(as_padded([random_rows()[0]] * 12 + [[5, 6, 7]]))
    first, second = model.train()(**batch).pooler_output[:2]
    assert torch.equal(first, second) == shares


def test_the_first_label_of_a_left_padded_row_is_read_as_the_plain_call_reads_it():
    compact, plain = twins("gpt2")
    batch = batch_for(plain, left=True)
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    assert_equal(outcome(compact, batch), outcome(plain, batch))
    assert plait.savings(compact).unchanged == {"the head reads outputs at padding": 1}


def test_positions_that_scale_with_the_width_are_not_trimmed():
    compact, plain = twins("llama", max_position_embeddings=16, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    batch = {key: value[1:] for key, value in as_padded([[9] * 90, *random_rows()]).items()}
    assert_equal(outcome(compact, batch), outcome(plain, batch))


@pytest.mark.newest
@pytest.mark.parametrize(("window", "is_compacted"), [(400, True), (16, False)])
def test_doge_goes_through_unchanged_once_it_chooses_among_its_keys(window, is_compacted):
    """Equal tokens tie, and the padding on the left then decides which of them are kept."""
    compact, plain = twins("doge", keep_window_size=window, sliding_window=None)
    batch = batch_for(plain, left=True)
    assert_equal(outcome(compact, batch), outcome(plain, batch))
    savings = plait.savings(compact)
    assert (savings.computed < savings.tokens) == is_compacted
    assert savings.unchanged == ({} if is_compacted else {"its attention chooses its keys among all the columns": 1})


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("cause", ["embeddings", "another padding id"])
def test_a_classifier_that_misses_the_last_token_reads_the_same_padding(kind, cause):
    results = []
    for model in twins(kind, "SequenceClassification", pad_token_id=PAD + (cause != "embeddings")):
        batch = batch_for(model) | {"labels": torch.arange(10) % 2}
        if cause == "embeddings":
            batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
        results.append(outcome(model, batch))
    assert_equal(*results)


def test_positions_with_a_gap_are_no_pack():
    inputs = {"input_ids": torch.arange(5, 13)[None], "position_ids": torch.tensor([[0, 1, 2, 3, 20, 21, 22, 23]])}
    assert torch.equal(*(model(**inputs).logits for model in twins("llama")))


def test_a_hook_inside_the_backbone_sees_the_batchs_own_shape():
    def steer(_module, _args, output):
        return output + (torch.arange(output.shape[1]) == output.shape[1] - 1)[:, None]

    models = twins("llama")
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(steer)
    assert_equal(*(outcome(model, batch_for(model, left=True)) for model in models))


@pytest.mark.newest
@pytest.mark.parametrize("key", ["seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("kind", ["distilbert", "deberta-v2"])
def test_a_pack_of_several_rows_is_kept_apart_or_refused(kind, key):
    compact, plain = twins(kind, "")
    ids = torch.arange(5, 21).view(2, 8)
    bounds = {"seq_idx": torch.tensor([[0] * 3 + [1] * 5, [2] * 8]), "cu_seq_lens_q": torch.tensor([0, 3, 8, 16, 16])}
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], list(range(8))])
    pack = {"input_ids": ids, "position_ids": positions, "token_type_ids": ids * 0}
    alone = torch.cat([plain(row[None])[0][0] for row in ids.flatten().split([3, 5, 8])])
    torch.testing.assert_close(compact(**pack, **{key: bounds[key]})[0].flatten(0, 1), alone, atol=1e-4, rtol=0)
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        compact(**pack, **{key: bounds[key]}, output_attentions=True)
