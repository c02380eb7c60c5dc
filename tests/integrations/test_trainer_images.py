"""Trainers on chats with images, against plain steps on the whole batch."""

import copy

import pytest

torch = pytest.importorskip("torch")

import tiny
import transformers
import vision
from architectures import assert_equal
from tiny_models import loss_and_gradients
from vision import chat

import plait
from plait import recipes
from plait.integrations import Trainer, to_datasets

pytestmark = pytest.mark.newest

RECORDS = [chat(), chat(answer="None."), chat(0), chat(1, 2), chat(0, answer="Some tiles."), chat(2)]


def prepared(family, records=RECORDS, **options):
    return plait.prepare(records, recipes.chat(vision.processor(family), **options))


def after_steps(family, *batches):
    """Return the weights after a plain step on each list of records, at the Trainer's falling rate."""
    model, spec = vision.model(family), recipes.chat(vision.processor(family))
    for step, records in enumerate(batches):
        model.zero_grad()
        model(**spec.collate(records)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1 * (1 - step / len(batches))).step()
    return tiny.weights(model)


def trainer(model, data, folder, arguments=None, **options):
    defaults = {"max_steps": 1, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    return Trainer(model, tiny.arguments(folder, **defaults | (arguments or {})), train_dataset=data, **options)


@pytest.mark.parametrize(
    ("family", "layout", "change"),
    [
        ("qwen2_5_vl", "packed", plait.compact),
        ("gemma3", "packed", plait.compact),
        ("smolvlm", "packed", lambda model: model),
        ("qwen3_vl", "padded", lambda model: model),
    ],
)
def test_an_update_and_an_evaluation_are_those_of_one_plain_batch(family, layout, change, tmp_path):
    model, data = change(vision.model(family)), prepared(family, layout=layout)
    assert layout == "padded" or plait.check_packing(model, data.spec)
    run = trainer(model, data, tmp_path, {"gradient_accumulation_steps": 3})
    expected = vision.model(family)(**recipes.chat(vision.processor(family)).collate(RECORDS)).loss.item()
    assert run.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    run.train()
    torch.testing.assert_close(tiny.weights(model), after_steps(family, RECORDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_plain_model_that_would_misread_a_pack_is_refused_also_after_packs_of_text(family, tmp_path):
    model, data = vision.model(family), prepared(family, layout="packed")
    check = plait.check_packing(model, data.spec)
    assert not check
    assert "plait.compact(model)" in str(check)
    with pytest.raises(plait.Error, match="cannot take a pack with images"):
        trainer(model, data, tmp_path, {"max_steps": 3}).train()


def test_a_run_resumes_and_saves_a_processor_that_gives_its_batches(tmp_path):
    data, arguments = prepared("llava_next"), {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (trainer(vision.model("llava_next"), data, tmp_path, arguments) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert tiny.weights(resumed.model).equal(tiny.weights(whole.model))
    saved = transformers.AutoProcessor.from_pretrained(tmp_path / "checkpoint-2")
    expected = dict(data.spec.collate(RECORDS))
    for spec in (recipes.chat(saved), plait.Spec.from_pretrained(tmp_path / "checkpoint-2")):
        torch.testing.assert_close(dict(spec.collate(RECORDS)), expected)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "smolvlm"])
def test_the_processor_is_saved_beside_a_tokenizer_too(family, tmp_path):
    own = vision.processor(family)
    trainer(vision.model(family), prepared(family), tmp_path, processing_class=own.tokenizer).save_model()
    saved = type(own.image_processor).from_pretrained(tmp_path)
    assert saved.size == own.image_processor.size
    assert (tmp_path / "chat_template.jinja").read_text(encoding="utf-8") == own.chat_template


def test_a_processor_with_other_settings_than_the_datas_is_refused(tmp_path):
    data, other = prepared("smolvlm"), copy.deepcopy(vision.processor("smolvlm"))
    trainer(vision.model("smolvlm"), data, tmp_path, processing_class=other)
    other.image_processor.do_image_splitting = False
    with pytest.raises(plait.Error, match="prepared with do_image_splitting=True"):
        trainer(vision.model("smolvlm"), data, tmp_path, processing_class=other)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_predictions_are_generated_from_the_images(family, tmp_path):
    model, data = vision.model(family), prepared(family)
    args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, predict_with_generate=True, report_to=[])
    predicted = Trainer(model, args).predict(data, max_new_tokens=3).predictions
    for record, actual in zip(RECORDS, predicted, strict=True):
        prompt = data.spec.for_inference().collate([record])
        assert actual.tolist() == model.generate(**prompt.main, max_new_tokens=3)[0, -3:].tolist()


def test_ranks_that_differ_in_their_images_stay_in_step_or_are_refused(tmp_path):
    tiny.torchrun("images.py", tmp_path)
    ranks = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in (0, 1)]
    under_ddp = after_steps("qwen3_vl", [chat(0), chat()], [chat(), chat(1)])
    under_fsdp = after_steps("qwen3_vl", [chat(0), chat(0, answer="Tiles."), chat(1), chat(2)])
    for found in ranks:
        torch.testing.assert_close(found["ddp"], under_ddp, atol=1e-4, rtol=0)
        torch.testing.assert_close(found["fsdp"], under_fsdp, atol=1e-4, rtol=0)
        assert found["ddp refusal"].startswith("2 of 4 records have no image. Under DDP")
        assert found["fsdp refusal"].startswith("2 of 4 records have no image. Under FSDP")
        assert not found["savings"].unchanged
    assert sorted(found["savings"].computed_images for found in ranks) == [1, 2]


def test_trls_dpo_computes_a_pairs_image_once(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    answers = {name: [{"role": "assistant", "content": name}] for name in ("chosen", "rejected")}
    prompt = [{"role": "user", "content": "What?"}]
    pairs = [{"prompt": prompt, "images": [vision.picture(60, 30, seed)], **answers} for seed in range(2)]
    outcomes = []
    for change in (plait.compact, lambda model: model):
        model = change(vision.model("smolvlm"))
        args = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, max_length=None, report_to=[])
        options = {"train_dataset": datasets.Dataset.from_list(pairs), "processing_class": vision.processor("smolvlm")}
        run = trl.DPOTrainer(model, vision.model("smolvlm", rms_norm_eps=0.1), args, **options)
        loss = run.compute_loss(model.train(), run.data_collator(list(run.train_dataset)))
        outcomes.append(loss_and_gradients(model, loss))
        if change is plait.compact:
            savings = plait.savings(model)
    assert_equal(*outcomes, tolerance=1e-3)
    assert savings.computed_images <= savings.images / 2
    assert savings.computed < 0.6 * savings.tokens


def test_other_libraries_get_no_data_without_its_images():
    data = prepared("llava")
    with pytest.raises(plait.SpecError, match="cannot give images"):
        to_datasets(data)
    assert len(to_datasets(data.select([0, 1]))) == 2

    pytest.importorskip("sentence_transformers")
    from plait.integrations.sentence_transformers import Collator

    fields = {"image": plait.Image("image", vision.processor("llava")), "text": plait.Tokens("ids")}
    with_image_field = plait.Spec(fields).collate([{"image": vision.png(20, 20), "ids": [5, 6]}])
    for batch in (data.spec.collate(RECORDS), with_image_field):
        with pytest.raises(plait.SpecError, match="images would be left out"):
            Collator()(batch)


def test_records_of_a_group_are_known_to_have_images():
    from plait.integrations._images import have_images

    answers = {name: [{"role": "assistant", "content": name}] for name in ("chosen", "rejected")}
    pairs = [{"prompt": each["messages"][:1], "images": each["images"], **answers} for each in RECORDS]
    data = plait.prepare(pairs, recipes.preference(vision.processor("llava")))
    assert have_images(data.select([3, 1, 2])._records).tolist() == [True, False, True]
