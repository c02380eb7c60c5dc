from itertools import accumulate

import pytest

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from lengths import loader, numbers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_module import QUIET, LanguageModule
from tiny import language_data, weights

import plait


def fit(data, checkpoint=None, callbacks=()):
    module = LanguageModule(data)
    trainer = lightning.Trainer(
        max_epochs=3,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[*callbacks],
        enable_checkpointing=bool(callbacks),
        **QUIET,
    )
    trainer.fit(module, ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("when", [{"every_n_epochs": 1}, {"every_n_train_steps": 1}])
def test_lightning_trains_on_every_batch_and_resumes_from_its_checkpoints(tmp_path, when):
    data = language_data(tmp_path, 14)
    batching = loader(data, max_tokens=40, group_by_length=False)
    epochs = [numbers(batching) for _ in range(3)]
    assert len(epochs[0]) < max(map(len, epochs))
    whole = fit(data, callbacks=[ModelCheckpoint(tmp_path / "saved", save_top_k=-1, **when)])
    assert whole.seen == [(number, batch) for number, epoch in enumerate(epochs) for batch in epoch]
    for checkpoint in (tmp_path / "saved").iterdir():
        step = torch.load(checkpoint)["global_step"]
        if "every_n_train_steps" in when and step in accumulate(map(len, epochs)):
            continue  # Lightning compares such a step with the next epoch's length; the manual warns of it
        resumed = fit(data, checkpoint)
        assert resumed.seen == whole.seen[step:], checkpoint.name
        assert torch.equal(weights(resumed), weights(whole))


def test_lightning_may_not_cut_a_longer_epoch_short(tmp_path):
    class Plain(LanguageModule):
        def on_train_epoch_end(self):
            pass

    trainer = lightning.Trainer(max_epochs=4, enable_checkpointing=False, **QUIET)
    with pytest.raises(plait.Error, match="reload_dataloaders_every_n_epochs=1"):
        trainer.fit(Plain(language_data(tmp_path, 14)))


def test_a_loader_passed_straight_to_fit_resumes_after_a_whole_epoch(tmp_path):
    class Plain(LanguageModule):
        def on_train_epoch_end(self):
            pass

    data, seen = language_data(tmp_path, 6), []
    for epochs in (1, 2):
        module, saving = Plain(data), ModelCheckpoint(tmp_path / "saved", filename="last")
        checkpoint = tmp_path / "saved" / "last.ckpt" if seen else None
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[saving], **QUIET)
        module.train_dataloader = lambda: plait.Loader(data, batch_size=2)
        trainer.fit(module, ckpt_path=checkpoint)
        seen += [batch for _, batch in module.seen]
    batching = loader(data, batch_size=2)
    assert seen == numbers(batching) + numbers(batching)


def test_under_true_bfloat16_a_batch_keeps_its_info_and_its_scores():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            seen.append((batch.info.records.tolist(), batch["g"]["score"].tolist()))
            return self.layer(batch["features"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    members = plait.Group(plait.Take("m"), {"text": plait.Tokens("ids"), "score": plait.Value("score", "float32")})
    rows = [{"m": [{"ids": [1], "score": 1000.25 + number}]} for number in range(2)]
    data, seen = plait.prepare(rows, plait.Spec({"g": members})).with_values({"features": [[1.0, 2.0]] * 2}), []
    trainer = lightning.Trainer(max_epochs=1, precision="bf16-true", enable_checkpointing=False, **QUIET)
    trainer.fit(Module(), plait.Loader(data, batch_size=1, shuffle=False))
    assert seen == [([0], [1000.25]), ([1], [1001.25])]


def test_a_batch_that_is_rebuilt_keeps_its_info_only_with_the_same_rows(tmp_path):
    batch = language_data(tmp_path, 4)[3]
    [as_under_ddp] = torch.distributed.utils._recursive_to(batch, torch.device("cpu"), False)
    assert as_under_ddp.info.records.tolist() == [3]
    assert not hasattr(plait.Batch({key: value.flip(0) for key, value in batch.items()}), "info")
    total = torch.compile(lambda batch: sum(value.sum() for _, value in batch.items()), fullgraph=True, backend="eager")
    assert total(batch) == sum(value.sum() for value in batch.values())


def test_lightning_validates_and_predicts_with_a_loader(tmp_path):
    class Module(LanguageModule):
        def validation_step(self, batch):
            validated.extend(batch.info.records.tolist())

        def predict_step(self, batch):
            return batch.info.records.tolist()

    data, validated = language_data(tmp_path, 5), []
    trainer = lightning.Trainer(enable_checkpointing=False, **QUIET)
    trainer.validate(Module(data), plait.Loader(data, batch_size=2, shuffle=False), verbose=False)
    assert validated == [0, 1, 2, 3, 4]
    assert trainer.predict(Module(data), plait.Loader(data, batch_size=2, shuffle=False)) == [[0, 1], [2, 3], [4]]


class Streaming(LanguageModule):
    def train_dataloader(self):
        return plait.Loader(self.data, batch_size=2).for_steps(5)

    def on_train_epoch_end(self):
        pass


def streaming_mix(folder):
    named = {str(count): plait.load(language_data(folder, count).path, streaming=True) for count in (6, 14)}
    return plait.mix(named, weights={0: {"6": 1, "14": 0}, 7: {"6": 1, "14": 3}})


def test_lightning_streams_for_a_number_of_steps_and_resumes_from_any_of_them(tmp_path):
    data, plain_loop = streaming_mix(tmp_path), []
    for batch in plait.Loader(data, batch_size=2).for_steps(15):
        plain_loop.append(batch["input_ids"][:, 0].tolist())

    def fit_streaming(checkpoint=None, **options):
        module = Streaming(data)
        lightning.Trainer(max_epochs=3, **options, **QUIET).fit(module, ckpt_path=checkpoint)
        return [batch for _, batch in module.seen]

    saving = ModelCheckpoint(tmp_path / "saved", save_top_k=-1, every_n_train_steps=1)
    assert fit_streaming(callbacks=[saving]) == plain_loop
    for checkpoint in (tmp_path / "saved").iterdir():
        step, resumed = torch.load(checkpoint)["global_step"], fit_streaming(checkpoint, enable_checkpointing=False)
        assert resumed == plain_loop[step:], checkpoint.name


def test_lightning_may_not_read_ahead_of_a_streaming_loaders_state(tmp_path):
    module = Streaming(data := streaming_mix(tmp_path))
    module.train_dataloader = lambda: plait.Loader(data, batch_size=2)
    with pytest.raises(plait.Error, match=r"loader\.for_steps"):
        lightning.Trainer(max_steps=5, enable_checkpointing=False, **QUIET).fit(module)
    assert not module.seen
