import random
import subprocess
import sys
from functools import partial
from itertools import product

import pytest
import transformers

torch = pytest.importorskip("torch")
st = pytest.importorskip("sentence_transformers")

import datasets
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, skip_first_batches
from lengths import loader, numbers
from mixes import visits
from sentence_transformers.base.modules import Router
from sentence_transformers.base.trainer import BaseTrainer
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sparse_encoder.losses import SparseMultipleNegativesRankingLoss, SpladeLoss
from support import BERT, GPT2, sentence, tokenizer
from tiny import weights

import plait
from plait.integrations.sentence_transformers import Collator, Losses, Records, Sampler, skip_padding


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
    ours.train()
    theirs.train()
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


@pytest.fixture
def shapes(tmp_path):
    pairs = plait.Spec(
        {"a": plait.Text("a: {a}", BERT), "b": plait.Text("{b}", BERT), "score": plait.Value("score", "float32")}
    )
    scored = [{"a": row["query"], "b": row["pos"][0], "score": row["neg_scores"][0]} for row in triples(10)]
    return {"triples": retrieval(tmp_path, triples(30)), "scored": plait.prepare(scored, pairs)}


def mix_trainer(folder, model, mixed, loss=None, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "batch_sampler": Sampler}
    args = st.SentenceTransformerTrainingArguments(str(folder), **quiet | options)
    loss = loss or Losses({"triples": losses.MultipleNegativesRankingLoss, "scored": losses.CoSENTLoss(model)})
    return st.SentenceTransformerTrainer(model, args, Records(mixed), loss=loss, data_collator=Collator())


def test_each_dataset_of_a_mix_gets_its_loss_and_its_batch_size(tmp_path, new_model, shapes):
    mixed = plait.mix(shapes, weights=[{"triples": 3, "scored": 1}, {"triples": 1, "scored": 1}])
    options = {
        "batch_sampler": partial(Sampler, batch_sizes={"scored": 5}, epochs=2),
        "per_device_train_batch_size": 10,
    }
    options |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
    trainer, calls = mix_trainer(tmp_path, new_model(), mixed, **options), []
    for name, loss in trainer.loss.items():
        loss.register_forward_pre_hook(
            lambda _, args, name=name: calls.append((name, len(args[0]), len(args[0][0]["input_ids"])))
        )
    trainer.train()
    assert {(name, columns) for name, columns, _ in calls} == {("triples", 4), ("scored", 2)}
    assert sum(rows for name, _, rows in calls[:6] if name == "triples") == 30
    assert sorted(calls[6:]) == [("scored", 2, 5)] * 4 + [("triples", 4, 10)] * 2
    resumed = mix_trainer(tmp_path, new_model(), mixed, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-7"))
    assert torch.equal(weights(resumed.model), weights(trainer.model))
    assert trainer.evaluate({"scored": Records(plait.mix({"scored": shapes["scored"]}))})["eval_scored_loss"] > 0


def test_sharded_by_accelerate_all_ranks_have_one_dataset_at_each_step(shapes, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    records = Records(mixed := plait.mix(shapes))
    for rank in (0, 1):
        sharded = BatchSamplerShard(
            Sampler(records, batch_size=2), num_processes=2, process_index=rank, even_batches=False
        )
        found = DataLoaderShard(records, batch_sampler=sharded, collate_fn=lambda batch: batch)
        assert visits(found) == visits(loader(mixed, batch_size=2, drop_last=True, rank=rank, world_size=2))


def test_what_a_mix_lacks_for_its_losses_is_said_before_the_first_step(tmp_path, new_model, shapes):
    alike = {"triples": shapes["triples"], "scored": shapes["triples"]}
    for data, words in [
        (plait.mix(alike), "separate=True"),
        (plait.mix({"other": shapes["scored"]}), "lacks"),
        (shapes["scored"], "name"),
    ]:
        with pytest.raises(plait.SpecError, match=words):
            mix_trainer(tmp_path, new_model(), data).train()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompts": "query: "}, "prompts would have no effect"),
        ({"batch_sampler": partial(Sampler, batch_size=3)}, "override"),
        ({"router_mapping": {"query": "query"}}, r"Pass Collator\(router_mapping="),
    ],
)
def test_an_argument_that_cannot_apply_is_refused(tmp_path, new_model, shapes, options, words):
    with pytest.raises(plait.SpecError, match=words):
        mix_trainer(tmp_path, new_model(), plait.mix(shapes), **options).get_train_dataloader()


@pytest.mark.parametrize(("negatives", "short", "words"), [(1, "keep", 'Pass short="repeat"'), (0, "repeat", "select")])
def test_groups_of_unequal_size_are_refused_before_the_first_step(tmp_path, negatives, short, words):
    data = retrieval(tmp_path, triples(50) + triples(1, negatives), short=short)
    with pytest.raises(plait.SpecError, match=f"fewer than 3 members in 1 of 51 records.*{words}"):
        Sampler(Records(data), batch_size=2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_prompt_stays_out_of_the_pool_as_in_encode(tmp_path, new_model, workers):
    model, rows, prompts = new_model().eval(), triples(3), ("represent this query: ", "passage: ")
    model[1].include_prompt = False
    data = retrieval(tmp_path, rows, query_template=prompts[0] + "{query}", passage_template=prompts[1] + "{text}")
    [batch] = plait.Loader(data, batch_size=3, shuffle=False, num_workers=workers)
    columns, _ = trainer_for(tmp_path, model, None).collect_features(Collator()(batch))
    texts = [row["query"] for row in rows], [row["pos"][0] for row in rows]
    for column, own, prompt in zip(columns, texts, prompts, strict=False):
        torch.testing.assert_close(
            model(column)["sentence_embedding"], model.encode(own, prompt=prompt, convert_to_tensor=True)
        )


@pytest.mark.parametrize("speed_up", [partial(skip_padding, parts=3), plait.compact])
@pytest.mark.parametrize("attend", [False, True])
def test_a_multi_vector_model_gives_the_same_vectors(speed_up, attend):
    def vectors(model):
        model[0].query_expansion = {"strategy": "fixed", "length": 24, "attend": attend}
        texts = [row["pos"][0][:60] + ", ." for row in triples(6)]
        return [*model.encode_query(texts), *model.encode_document(texts)]

    torch.manual_seed(0)
    model = st.MultiVectorEncoder("sentence-transformers/all-MiniLM-L6-v2")
    expected = vectors(model)
    torch.testing.assert_close(vectors(speed_up(model)), expected, atol=1e-4, rtol=0)


def test_prepared_data_is_refused_for_a_model_that_expands_its_queries(tmp_path):
    model = st.MultiVectorEncoder("sentence-transformers/all-MiniLM-L6-v2")
    model[0].query_expansion = {"strategy": "fixed", "length": 24}
    args = st.MultiVectorEncoderTrainingArguments(str(tmp_path), use_cpu=True, report_to=[], batch_sampler=Sampler)
    records = Records(retrieval(tmp_path, triples(4)))
    with pytest.raises(plait.SpecError, match="expands its queries"):
        st.MultiVectorEncoderTrainer(model, args, records, data_collator=Collator()).train()


def test_skipping_padding_serves_a_loss_that_reads_every_layer(new_model):
    def loss(model):
        columns = [model.preprocess([word * count for count in (1, 9, 3, 14)]) for word in ("a ", "b c ")]
        return losses.AdaptiveLayerLoss(model, losses.MultipleNegativesRankingLoss(model))(columns, None)

    torch.testing.assert_close(loss(skip_padding(new_model(), parts=3)), loss(new_model()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_seq_length": 8}, "cuts texts to 8 tokens"),
        ({"prompts": {"query": "query: "}, "default_prompt_name": "query"}, "with the prompt 'query: '"),
        ({"prompts": {"passage": "passage: "}}, "'passages.text' would differ from encode"),
    ],
)
def test_what_the_model_would_do_to_a_text_and_the_spec_does_not_is_refused(tmp_path, new_model, settings, message):
    model = new_model()
    for name, value in settings.items():
        setattr(model, name, value)
    trainer = trainer_for(tmp_path, model, Records(retrieval(tmp_path, triples(4))), Collator(), batch_sampler=Sampler)
    with pytest.raises(plait.SpecError, match=message):
        trainer.get_train_dataloader()


def test_a_limit_that_no_row_reaches_is_no_difference(tmp_path, new_model):
    model, data = new_model(), retrieval(tmp_path, triples(4), passage_max_length=500)
    model.max_seq_length = 128
    assert trainer_for(tmp_path, model, Records(data), Collator(), batch_sampler=Sampler).train().global_step == 1


def test_another_tokenizer_than_the_models_is_refused(tmp_path, new_model):
    data = plait.prepare(triples(4), plait.recipes.retrieval(GPT2))
    with pytest.raises(plait.SpecError, match="another tokenizer"):
        trainer_for(tmp_path, new_model(), Records(data), Collator(), batch_sampler=Sampler).train()


def test_a_saved_model_encodes_with_the_prompts_that_it_was_trained_on(tmp_path, new_model):
    data = retrieval(tmp_path, triples(4), query_template="find: {query}", passage_template="text: {text}")
    trainer = trainer_for(tmp_path, new_model(), Records(data), Collator(), batch_sampler=Sampler)
    trainer.train()
    trainer.model.save(str(tmp_path / "saved"))
    served = st.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert served.encode_query("owls").tolist() == served.encode("find: owls").tolist()
    assert served.encode_document("owls").tolist() == served.encode("text: owls").tolist()
    served.prompts["query"] = "search: "
    with pytest.raises(plait.SpecError, match="Give both one prompt"):
        trainer_for(tmp_path, served, Records(data), Collator(), batch_sampler=Sampler).train()


def test_a_routers_towers_learn_what_they_do_from_texts(tmp_path, new_model):
    def towers():
        return st.SentenceTransformer(modules=[Router.for_query_document([*new_model()], [*new_model()])], device="cpu")

    rows = triples(8, negatives=0)
    texts = datasets.Dataset.from_list([{"query": row["query"], "passages": row["pos"][0]} for row in rows])
    routes, records = {"query": "query", "passages": "document"}, Records(retrieval(tmp_path, rows))
    theirs = trainer_for(tmp_path, towers(), texts, router_mapping=routes)
    ours = trainer_for(tmp_path, towers(), records, Collator(router_mapping=routes), batch_sampler=Sampler)
    ours.train()
    theirs.train()
    torch.testing.assert_close(weights(ours.model), weights(theirs.model))
    with pytest.raises(plait.SpecError, match="'query' has no route"):
        trainer_for(tmp_path, towers(), records, Collator(), batch_sampler=Sampler).train()


def test_a_multi_vector_models_limit_for_queries_holds(tmp_path):
    model = st.MultiVectorEncoder("sentence-transformers/all-MiniLM-L6-v2")
    model[0].query_length = 4
    args = st.MultiVectorEncoderTrainingArguments(str(tmp_path), use_cpu=True, report_to=[], batch_sampler=Sampler)
    records = Records(retrieval(tmp_path, triples(4)))
    with pytest.raises(plait.SpecError, match="cuts texts to 4 tokens"):
        st.MultiVectorEncoderTrainer(model, args, records, data_collator=Collator()).train()


def saved_bert(folder, head):
    config = transformers.BertConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, num_labels=1,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.5,
    )  # fmt: skip
    torch.manual_seed(0)
    head(config).save_pretrained(folder)
    tokenizer(BERT).save_pretrained(folder)
    return str(folder)


def trainer_of_kind(kind, folder, model, dataset, *, with_sampler=True, with_collator=True, loss=None):
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
    if with_sampler:
        options["batch_sampler"] = Sampler
    args = getattr(st, f"{kind}TrainingArguments")(str(folder), **options)
    collator = Collator() if with_collator else None
    return getattr(st, f"{kind}Trainer")(model, args, dataset, loss=loss, data_collator=collator)


def test_a_cross_encoders_trainer_is_refused_with_the_cure_whatever_it_is_given(tmp_path):
    model = st.CrossEncoder(saved_bert(tmp_path, transformers.BertForSequenceClassification))
    records = Records(plait.prepare(triples(4), plait.recipes.reranking(BERT, group_size=3)))
    texts = datasets.Dataset.from_list([{"query": "owls", "passage": "They hunt.", "label": 1.0}])
    for dataset, with_sampler, with_collator in product([records, texts], [True, False], [True, False]):
        if dataset is texts and not with_sampler and not with_collator:
            continue
        pieces = {"with_sampler": with_sampler, "with_collator": with_collator}
        with pytest.raises(plait.Error, match=r"CrossEncoderTrainer cannot .*Trainer with recipes\.reranking"):
            trainer_of_kind("CrossEncoder", tmp_path, model, dataset, **pieces).train()


def test_a_trainer_that_lacks_one_of_the_three_pieces_is_told_which(tmp_path, new_model):
    records, texts = Records(retrieval(tmp_path, triples(4))), datasets.Dataset.from_list([{"a": "owls", "b": "mice"}])
    for dataset, pieces, words in [
        (records, {"with_sampler": False}, "Pass batch_sampler=Sampler"),
        (records, {"with_collator": False}, r"Pass data_collator=Collator\(\)"),
        (texts, {}, r"Pass Records\(data\)"),
        (texts, {"with_sampler": False}, r"Pass Records\(data\)"),
        ({"a": records}, {}, r"Pass Records\(plait.mix"),
    ]:
        with pytest.raises(plait.Error, match=words):
            trainer_of_kind("SentenceTransformer", tmp_path, new_model(), dataset, **pieces).train()


def test_a_sparse_encoder_learns_what_it_does_from_texts_with_its_regularizers_warm_up(tmp_path):
    def splade(model):
        return SpladeLoss(model, SparseMultipleNegativesRankingLoss(model), document_regularizer_weight=100.0)

    folder, rows = saved_bert(tmp_path, transformers.BertForMaskedLM), triples(4, negatives=0)
    texts = datasets.Dataset.from_list([{"query": row["query"], "passages": row["pos"][0]} for row in rows])
    records = Records(plait.mix({"a": retrieval(tmp_path, rows)}))
    models = [st.SparseEncoder(folder) for _ in range(2)]
    unused = {"with_sampler": False, "with_collator": False}
    theirs = trainer_of_kind("SparseEncoder", tmp_path, models[0], {"a": texts}, loss={"a": splade}, **unused)
    ours = trainer_of_kind("SparseEncoder", tmp_path, models[1], records, loss=Losses({"a": splade}))
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-4)


class TestAChangeInTheLibraryGivesAnError:
    """Patches stand in for a later release."""

    @pytest.fixture
    def trainer(self, tmp_path, new_model):
        records = Records(retrieval(tmp_path, triples(4)))
        return trainer_for(tmp_path, new_model(), records, Collator(), batch_sampler=Sampler)

    def test_a_sampler_that_is_made_elsewhere(self, trainer, monkeypatch):
        def make_sampler(self, dataset, valid_label_columns=None, generator=None, **options):
            return self.args.batch_sampler(dataset, valid_label_columns=valid_label_columns, **options)

        monkeypatch.setattr(BaseTrainer, "get_batch_sampler", make_sampler)
        with pytest.raises(plait.Error, match="the model and the arguments cannot be checked"):
            trainer.train()

    def test_a_sampler_that_is_made_with_other_keywords(self, trainer, monkeypatch):
        monkeypatch.setattr(BaseTrainer, "get_batch_sampler", lambda self, dataset, **_: Sampler(dataset, batch_size=2))
        with pytest.raises(plait.Error, match="has no valid_label_columns"):
            trainer.train()

    def test_a_setting_with_another_name(self, trainer, monkeypatch):
        monkeypatch.setattr(modules.Pooling, "__init__", lambda self, dimension, pools_prompt=True: None)
        with pytest.raises(plait.Error, match="has no include_prompt"):
            trainer.train()

    @pytest.mark.parametrize("key", ["label", "text0_task", "text0_prompt_length"])
    def test_a_key_that_is_not_read(self, trainer, monkeypatch, key):
        collect = BaseTrainer.collect_features

        def without_key(self, inputs):
            return collect(self, {name: value for name, value in inputs.items() if name != key})

        monkeypatch.setattr(BaseTrainer, "collect_features", without_key)
        with pytest.raises(plait.Error, match="cannot work with sentence-transformers"):
            trainer.train()

    def test_an_epoch_that_is_not_passed_on(self, trainer, monkeypatch):
        monkeypatch.setattr(DataLoaderShard, "set_epoch", lambda self, epoch: None)
        with pytest.raises(plait.Error, match="all epochs would be the same"):
            trainer.train()

    def test_expanded_queries_that_are_marked_otherwise(self, new_model, monkeypatch):
        model = new_model()
        model[0].query_expansion = {"strategy": "fixed", "length": 24}
        monkeypatch.setattr(modules.Transformer, "preprocess", lambda self, texts, task: {})
        with pytest.raises(plait.Error, match="without giving query_expansion_positions"):
            skip_padding(model)
