import pytest

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")

import transformers
from lengths import loader
from support import BERT, SMOL, tokenizer, unpadded

import plait
from plait.integrations import Trainer, to_datasets

CHATS = [
    {
        "messages": [{"role": "user", "content": "Owls? " * number}, {"role": "assistant", "content": "Yes. " * number}]
        * 2
    }
    for number in range(1, 6)
]


@pytest.mark.parametrize("options", [{}, {"layout": "packed"}, {"padding_side": "left", "width": 128}, {"shift": True}])
def test_rows_are_unpadded_with_their_labels_whatever_the_layout(options):
    batch = plait.recipes.chat(SMOL).collate(CHATS)
    spec = plait.Spec({"chat": plait.Chat("messages", SMOL, **options)}, main="chat")
    with pytest.warns(UserWarning, match="Skipped"):
        data = plait.prepare([{"messages": 3}, *CHATS], spec, on_error="skip")
    assert to_datasets(data).to_dict() == {"input_ids": unpadded(batch), "labels": unpadded(batch, "labels")}


def test_shifted_labels_among_the_outputs_are_unshifted_and_those_that_came_shifted_are_refused():
    outputs = {key: key for key in ("input_ids", "attention_mask", "shift_labels")}
    spec = plait.Spec({"text": plait.Text("{text}", SMOL, supervise=True, shift=True)}, outputs=outputs)
    [row] = to_datasets(plait.prepare([{"text": "Owls hunt at night."}], spec))
    assert row["labels"][1:] == row["input_ids"][1:]
    ready = plait.Spec({"text": plait.Tokens("ids", aligned={"shift_labels": "next"})})
    with pytest.raises(plait.SpecError, match="a second time"):
        to_datasets(plait.prepare([{"ids": [1, 2], "next": [2, 3]}], ready))


def test_values_come_along_and_several_streams_are_refused():
    data = plait.prepare(
        [{"text": "a", "label": 1}, {"text": "b c", "label": 0}], plait.recipes.text(BERT, label="label")
    )
    rows = to_datasets(data.with_values({"teacher": [[1.0, 2.0], [3.0, 4.0]]}))
    assert rows[1] == {"input_ids": [101, 1038, 1039, 102], "token_type_ids": [0] * 4, "labels": 0, "teacher": [3, 4]}
    with pytest.raises(plait.SpecError, match="one stream"):
        to_datasets(plait.prepare([{"query": "a", "pos": "b"}], plait.recipes.retrieval(BERT)))


def test_a_mix_gives_an_epochs_rows_in_the_loaders_order():
    data = plait.prepare(CHATS, plait.recipes.chat(SMOL))
    mixed = plait.mix({"a": data.select([0, 1]), "b": data.select([2, 3, 4])}, weights={"a": 3, "b": 1}, size=8)
    batches = loader(mixed, batch_size=8, seed=5)
    batches.set_epoch(1)
    assert to_datasets(mixed, epoch=1, seed=5).to_dict()["input_ids"] == unpadded(next(iter(batches)))


def test_trls_trainer_has_plaits_loss_on_them(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, initializer_range=1.0, **sizes))
    data, quiet = plait.prepare(CHATS, plait.recipes.chat(SMOL)), {"use_cpu": True, "report_to": []}
    ours = Trainer(model, transformers.TrainingArguments(tmp_path, **quiet)).evaluate(data)["eval_loss"]
    config = trl.SFTConfig(str(tmp_path), max_length=None, max_steps=1, bf16=False, save_strategy="no", **quiet)
    theirs = trl.SFTTrainer(model, config, train_dataset=to_datasets(data), processing_class=tokenizer(SMOL))
    assert theirs.train().training_loss == pytest.approx(ours, rel=1e-4)


@pytest.mark.parametrize("shift", [False, True])
def test_values_for_each_label_stand_at_their_labels(shift):
    data = plait.prepare(CHATS, plait.Spec({"chat": plait.Chat("messages", SMOL, shift=shift, layout="packed")}))
    key = "shift_labels" if shift else "labels"
    outputs = plait.collect(loader(data, batch_size=2), lambda batch: batch[key], per="label")
    for row in to_datasets(data.with_values({"teacher": outputs}, per="label")):
        assert row["teacher"] == [max(label, 0) for label in row["labels"]]
