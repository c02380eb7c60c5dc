import random

import pytest

torch = pytest.importorskip("torch")

import tiny
from architectures import HAS_FLAT_ROUTE
from trees import grown

import plait
from plait.integrations import Trainer

pytestmark = [pytest.mark.newest, pytest.mark.skipif(not HAS_FLAT_ROUTE, reason="compact cannot share prefixes")]

RECORDS = [{"ids": row, "task": 0} for row in grown(random.Random(0), 24)]
OPTIONS = {"max_tokens": 70, "count": "distinct", "together": "task"}


def trainer(model, folder, arguments=None, **options):
    data = plait.prepare(RECORDS, plait.Spec(tiny.language_spec().fields, main="text", keep=["task"]))
    args = tiny.arguments(folder, max_steps=1, gradient_accumulation_steps=50, **arguments or {})
    return Trainer(model, args, train_dataset=data, eval_dataset=data, loader_options=OPTIONS, **options)


def test_an_update_is_that_of_one_plain_batch(tmp_path):
    model = plait.compact(tiny.language_model())
    run = trainer(model, tmp_path)
    assert max(batch["attention_mask"].sum() for batch in run.get_train_dataloader()) > 70
    plain_rows = [{"ids": record["ids"]} for record in RECORDS]
    expected = tiny.language_model()(**tiny.language_spec().collate(plain_rows)).loss.item()
    assert run.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    run.train()
    torch.testing.assert_close(tiny.weights(model), tiny.after_one_step(plain_rows))


def test_an_evaluation_that_needs_all_logits_counts_padded_tokens(tmp_path):
    run = trainer(plait.compact(tiny.language_model()), tmp_path, compute_metrics=lambda outputs: {})
    assert all(batch["input_ids"].numel() <= 70 for batch in run.get_eval_dataloader())


@pytest.mark.parametrize(
    ("make_model", "arguments", "message"),
    [
        (tiny.language_model, {}, "not compacted"),
        (lambda: plait.compact(tiny.language_model(dropout=0.1)), {}, "dropout"),
        (lambda: plait.compact(tiny.language_model()), {"label_smoothing_factor": 0.1}, "needs logits for all"),
        (lambda: plait.compact(tiny.language_model()), {"neftune_noise_alpha": 5}, "NEFTune"),
    ],
)
def test_a_run_that_would_compute_more_than_its_budget_is_refused(make_model, arguments, message, tmp_path):
    with pytest.raises(plait.Error, match=message):
        trainer(make_model(), tmp_path, arguments).train()
