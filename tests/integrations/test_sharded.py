"""The Trainer under FSDP, on two CPU ranks."""

import pytest

torch = pytest.importorskip("torch")

from architectures import assert_equal
from tiny import after_one_step, language_model, language_spec, sequences, torchrun

pytestmark = pytest.mark.newest


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    torchrun("sharded.py", folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("way", ["plain", "compact", "in parts", "at labels"])
def test_a_step_is_that_of_one_process(ranks, way):
    for rank in ranks:
        torch.testing.assert_close(rank[way], after_one_step(sequences(5)))


def test_compact_serves_a_model_that_the_trainer_shards(ranks):
    assert all(rank["served"] > 0 for rank in ranks)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_ranks_stay_in_step_whatever_their_batches_hold(ranks, kind):
    for rank in ranks:
        actual, expected, savings = rank[kind]
        assert_equal(actual, expected, tolerance=2e-3)
        assert "runs flat.\nComputed" in savings


def test_one_rank_may_have_an_image_while_the_other_is_served(ranks):
    for actual, expected, _ in (rank["image"] for rank in ranks):
        assert actual == pytest.approx(expected, abs=1e-4)
    assert [rank["image"][2] for rank in ranks] == [16, 0]


def test_every_rank_gets_all_predictions(ranks):
    model, batch = language_model(), language_spec().collate(sequences(5))
    torch.nn.utils.vector_to_parameters(ranks[0]["compact"], model.parameters())
    real = batch["attention_mask"].bool()
    for rank in ranks:
        torch.testing.assert_close(torch.as_tensor(rank["predicted"])[real], model(**batch).logits[real])
