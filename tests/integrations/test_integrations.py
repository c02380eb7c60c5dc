import random
import subprocess
import sys
from functools import partial

import pytest
import transformers

torch = pytest.importorskip("torch")
st = pytest.importorskip("sentence_transformers")

import datasets
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, skip_first_batches
from lengths import loader, numbers
from sentence_transformers.sentence_transformer import losses, modules
from support import BERT, sentence, tokenizer
from tiny import weights

import plait
from plait.integrations.sentence_transformers import Collator, Records, Sampler, skip_padding


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.BertConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.5,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer(BERT).save_pretrained(folder)
    return lambda: st.SentenceTransformer(modules=[modules.Transformer(str(folder)), modules.Pooling(8)], device="cpu")


def triples(count, negatives=2):
    rng = random.Random(0)
    return [
        {
            "query": f"{number} {sentence(rng)}",
            "pos": [sentence(rng, 2, 40)],
            "neg": [sentence(rng, 2, 40) for _ in range(negatives)],
            "pos_scores": [3.0],
            "neg_scores": [rng.random() for _ in range(negatives)],
        }
        for number in range(count)
    ]


def retrieval(folder, rows, **options):
    return plait.prepare(rows, plait.recipes.retrieval(BERT, **{"group_size": 3, **options}), out=folder / "store")


def trainer_for(folder, model, dataset, collator=None, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    descent = {"optim": "sgd", "learning_rate": 0.01, "num_train_epochs": 1}
    args = st.SentenceTransformerTrainingArguments(str(folder), **{**quiet, **descent, **options})
    loss = losses.MultipleNegativesRankingLoss(model)
    return st.SentenceTransformerTrainer(model, args, dataset, dataset, loss=loss, data_collator=collator)


class Watching(Collator):
    seen = ()

    def __call__(self, batch):
        self.seen = [*self.seen, (batch.info.records.tolist(), batch["passages"]["key"].tolist())]
        return super().__call__(batch)


def test_importing_the_integrations_loads_no_trainer():
    code = "import sys, plait.integrations; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_step_equals_the_librarys_own_on_the_same_texts(tmp_path, new_model):
    rows = triples(8)
    texts = [{"a": row["query"], "b": row["pos"][0], "c": row["neg"][0], "d": row["neg"][1]} for row in rows]
    theirs = trainer_for(tmp_path, new_model(), datasets.Dataset.from_list(texts))
    records = Records(retrieval(tmp_path, rows))
    ours = trainer_for(tmp_path, skip_padding(new_model()), records, Collator(), batch_sampler=Sampler)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-5)
    ours.train(), theirs.train()
    torch.testing.assert_close(weights(ours.model), weights(theirs.model))
    assert not torch.equal(weights(ours.model), weights(new_model()))


def test_the_trainer_gets_the_loaders_batches_and_members_in_every_epoch_and_on_resuming(tmp_path, new_model):
    data = retrieval(tmp_path, triples(10, negatives=6))
    options = {"batch_sampler": Sampler, "per_device_train_batch_size": 4, "num_train_epochs": 2}
    whole = trainer_for(
        tmp_path, new_model(), Records(data), Watching(), save_strategy="steps", save_steps=4, **options
    )
    whole.train()
    batching = loader(data, batch_size=4, seed=42)
    expected = [(each.info.records.tolist(), each["passages"]["key"].tolist()) for _ in range(2) for each in batching]
    assert whole.data_collator.seen[-6:] == expected
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    resumed = trainer_for(tmp_path, new_model(), Records(data), Collator(), **options, **workers)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_the_epoch_reaches_a_sampler_that_is_sharded_and_resumed(tmp_path):
    data = retrieval(tmp_path, triples(12))
    records = Records(data)
    sharded = BatchSamplerShard(Sampler(records, batch_size=2), num_processes=2, process_index=1, even_batches=False)
    resumed = skip_first_batches(DataLoaderShard(records, batch_sampler=sharded, collate_fn=lambda batch: batch), 1)
    resumed.set_epoch(3)
    batching = loader(data, batch_size=2, rank=1, world_size=2)
    batching.set_epoch(3)
    assert numbers(resumed) == numbers(batching)[1:]


def test_no_record_is_lost_when_a_later_epoch_has_more_batches(tmp_path, new_model):
    data, budget = retrieval(tmp_path, triples(40, negatives=6)), {"max_tokens": 400, "group_by_length": False}

    def grows(batching):
        return len(numbers(batching)) < len(numbers(batching))

    seed = next(seed for seed in range(100) if grows(loader(data, seed=seed, **budget)))
    sampler = partial(Sampler, epochs=2, **budget)
    trainer = trainer_for(
        tmp_path, new_model(), Records(data), Watching(), batch_sampler=sampler, num_train_epochs=2, seed=seed
    )
    trainer.train()
    assert sorted(number for batch, _ in trainer.data_collator.seen for number in batch) == sorted([*range(40)] * 2)
    with pytest.raises(plait.SpecError, match="epochs="):
        Sampler(Records(data), batch_size=8, **budget)


def test_teacher_scores_become_the_label(tmp_path):
    rows = triples(2)
    flat = Collator()(plait.recipes.retrieval(BERT, group_size=3, pick="first").collate(rows))
    torch.testing.assert_close(flat["label"], torch.tensor([row["pos_scores"] + row["neg_scores"] for row in rows]))


def test_a_field_whose_name_starts_anothers_stays_a_column_of_its_own(tmp_path, new_model):
    spec = plait.Spec({"doc": plait.Tokens("a"), "doc_neg": plait.Tokens("b"), "label": plait.Value("y", "float32")})
    flat = Collator()(spec.collate([{"a": [1], "b": [2, 3], "y": 0.5}]))
    columns, label = trainer_for(tmp_path, new_model(), None).collect_features(flat)
    assert [column["input_ids"].tolist() for column in columns] == [[[1]], [[2, 3]]]
    assert [sorted(column) for column in columns] == [["attention_mask", "input_ids"]] * 2
    assert label.tolist() == [0.5]


def test_groups_of_unequal_size_are_refused_with_the_cure():
    batch = plait.recipes.retrieval(BERT, group_size=3, pick="first").collate(triples(1) + triples(1, negatives=1))
    with pytest.raises(plait.SpecError, match='short="repeat"'):
        Collator()(batch)


def test_skipping_padding_gives_the_same_embeddings_from_fewer_tokens(new_model):
    texts, computed, vectors = [row["pos"][0] for row in triples(24)], [], []
    for model in (new_model(), skip_padding(new_model(), parts=4)):
        computed.append(0)
        embeddings = model[0].auto_model.embeddings.word_embeddings
        embeddings.register_forward_pre_hook(lambda _, ids: computed.append(computed.pop() + ids[0].numel()))
        vectors.append(model.encode(texts, convert_to_tensor=True))
    torch.testing.assert_close(*vectors)
    assert computed[1] < 0.75 * computed[0]
