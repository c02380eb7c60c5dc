"""No passage is learnt in the wrong role, and none that the record lists is passed over."""

import random

import numpy as np
import pytest
from pinned import FIXTURES
from support import BERT, GPT2, tokenizer, unpadded

import plait
from plait import Group, Spec, Take, Text, Value, recipes

CORPUS = [{"id": id, "text": text} for id, text in zip("abcd", ["oak", "cod", "oak", "tin"], strict=True)]


def prepared(columns, spec=None, **options):
    return plait.prepare([{"query": "tree", **columns}], spec or recipes.retrieval(BERT, pick="first"), **options)


def batches(data, epochs=1):
    loader = plait.Loader(data, batch_size=len(data), shuffle=False, return_tensors="np")
    return [batch for _ in range(epochs) for batch in loader]


def texts_of(data):
    [batch] = batches(data)
    return tokenizer(BERT).batch_decode(unpadded(batch["passages"]["text"]), skip_special_tokens=True)


@pytest.mark.parametrize("recipe", [recipes.retrieval, recipes.reranking])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"positive": "oak", "score": 0.1}, "field 'score': nothing reads"),
        ({"positive": "oak", "similarity": 0.1}, "field 'similarity': nothing reads"),
        ({"positive": "oak", "negative": "cod", "label": [0.5]}, "field 'label': nothing reads"),
        ({"positive": "oak", "negative": "cod", "labels": [0, 1]}, r"'positive\[0\]': it is a positive, but judged 0"),
        ({"passage": "cod", "relevance": 0}, "field 'relevance': nothing reads"),
        ({"passage": "cod", "label": -1}, "field 'label': nothing reads"),
        ({"answer": "yes", "ctxs": [{"text": "oak"}]}, "field 'answer': it would be the positive"),
        ({"pos": "oak", "hard_neg": "cod"}, "field 'hard_neg'"),
        ({"pos": "oak", "neg": ["tin"], "hard_negatives": ["cod"]}, "field 'hard_negatives'"),
        ({"pos": "oak", "candidates": ["cod"]}, "field 'candidates'"),
        ({"pos": "oak", "neg": ["tin"], "docs": ["cod"]}, "field 'docs'"),
        ({"pos": ["oak", {"text": "cod", "label": 0}]}, r"'pos\[1\]': it is a positive, but judged 0"),
        ({"pos": {"text": ["oak", "cod"], "is_selected": [1, 0]}}, r"'pos\[1\]': it is a positive"),
        ({"pos": "oak", "neg": [{"text": "elm", "relevant": "true"}]}, r"'neg\[0\]': it is a negative, but judged 1"),
        ({"pos": "oak", "neg": ["tin", {"text": "cod", "ce_score": 2}]}, r"field 'neg.ce_score'.*keep=\['neg'\]"),
        ({"pos": [{"text": "oak", "image": "oak.png"}]}, "field 'pos.image'"),
        ({"pos": [{"text": "oak", "Title": "Trees"}]}, "field 'pos.Title'"),
        ({"pos": ["D12"], "neg": [7]}, "look like ids.*Give the table with tables="),
        ({"pos": ["7067032"]}, "look like ids"),
        ({"pos": ["oak", "elm"], "scores": [2, 1]}, "rename it to 'pos_scores'"),
        ({"pos": ["oak"], "scores": [3, 2, 1]}, "it gives 2 scores for the 0 passages"),
        ({"docs": ["cod", "oak"], "scores": [0.1, 0.9]}, "its score is not the highest"),
        ({"positive": ["oak", "elm", "cod"], "scores": [1, 1, 0]}, "its score is not the highest"),
        ({"docs": ["cod", "oak"], "labels": None}, "field 'positives': it is missing"),
        ({"pos": ["oak", " "]}, r"field 'pos\[1\]': it is blank"),
        ({"pos": "oak", "query": " "}, "field 'query': it is blank"),
    ],
)
def test_a_record_whose_roles_are_in_doubt_is_refused(recipe, columns, message):
    with pytest.raises(plait.RecordError, match=message):
        prepared(columns, recipe(BERT))


@pytest.mark.parametrize(
    ("columns", "texts"),
    [
        ({"pos": [{"text": "oak", "relevance": 2}], "neg": [{"text": "elm", "relevance": 1}]}, ["oak", "elm"]),
        ({"pos": [{"text": "oak", "label": "botany", "pid": 3, "hasanswer": True}], "title": "Trees"}, ["oak"]),
        ({"positive_ctxs": [{"text": "oak", "score": 1000, "title_score": 1}], "answers": ["yes"]}, ["oak"]),
        ({"answer": ["oak", "elm"], "scores": [0.4, 0.6]}, ["oak", "elm"]),
        ({"answer": "1911"}, ["1911"]),
        ({"pos": [{"text": "1911"}], "neg": [{"text": "1912"}]}, ["1911", "1912"]),
    ],
)
def test_ordinary_records_are_not(columns, texts, recwarn):
    assert texts_of(prepared(columns)) == texts
    assert not [each for each in recwarn if each.category is UserWarning]


def test_a_list_that_is_kept_may_have_keys_that_nothing_reads():
    columns = {"pos": "oak", "neg": [{"text": "cod", "ce_score": 2}]}
    assert texts_of(prepared(columns, recipes.retrieval(BERT, keep=["neg"]))) == ["oak", "cod"]


def test_a_members_weight_is_not_passed_over_in_a_spec_of_ones_own():
    fields, records = {"text": Text("{text}", BERT)}, [{"m": [{"text": "oak"}, {"text": "cod", "weight": 0}]}]
    with pytest.raises(plait.RecordError, match=r"field 'm\.weight'"):
        plait.prepare(records, Spec({"g": Group(Take("m"), fields)}))
    fields["weight"] = Value("weight", "float32", optional=True)
    assert len(plait.prepare(records, Spec({"g": Group(Take("m"), fields)}))) == 1


@pytest.mark.parametrize("pick", ["first", "rotate", "random"])
@pytest.mark.parametrize(
    ("recipe", "name", "options"),
    [
        (recipes.retrieval, BERT, {}),
        (recipes.reranking, BERT, {}),
        (recipes.reranking, GPT2, {"answers": ["no", "yes"]}),
    ],
)
@pytest.mark.parametrize("by_id", [False, True])
def test_a_negative_that_repeats_a_positive_is_never_drawn_and_the_rest_keep_their_places(
    recipe, name, options, pick, by_id
):
    records = [{"query": "tree", "pos": ["a"], "neg": list("abcd")}, {"query": "fish", "pos": ["b"], "neg": list("ab")}]
    if not by_id:
        texts = {row["id"]: row["text"] for row in CORPUS}
        records = [each | {side: [texts[id] for id in each[side]] for side in ("pos", "neg")} for each in records]
    spec, tables = recipe(name, pick=pick, group_size=4, **options), {"corpus": CORPUS} if by_id else None
    data = plait.prepare(records, spec, tables=tables, part_records=1)
    for batch in [*batches(data, 3), spec.collate(records, epoch=0, tables=tables, return_tensors="np")]:
        places = batch.info.members["passages"].tolist()
        assert (batch["passages"]["sizes"].tolist(), sorted(places[1:3]), places[4]) == ([3, 2], [1, 3], 0)
    assert "repeats a positive" in plait.inspect(data).to_text(width=200)
    assert batches(plait.prepare(records, spec.for_inference(), tables=tables))[0]["passages"]["sizes"].tolist() == [
        5,
        3,
    ]


def test_ranks_and_counts_go_by_the_negatives_that_are_left():
    columns = {"pos": "oak", "neg": ["oak", "cod", "oak", "tin", "ant"], "neg_scores": [5, 1, 4, 3, 2]}
    spec = recipes.retrieval(BERT, pick="first", negative_ranks=(1, None))
    assert texts_of(prepared(columns, spec)) == ["oak", "tin", "ant"]
    group = Group([Take("positives"), Take("negatives", sort="-score")], spec.fields["passages"].fields)
    assert texts_of(prepared(columns, Spec({"passages": group}, adapter=spec.adapter))) == ["oak", "tin", "ant", "cod"]
    with pytest.raises(plait.RecordError, match="it has 3 of the 4 members needed"):
        prepared(columns, recipes.retrieval(BERT, group_size=5, short="error"))


def test_a_repeated_positive_stays_out_beside_a_store_of_an_earlier_release():
    old = plait.load(FIXTURES / "revision_2/retrieval")
    new = plait.prepare([{"query": "tree", "pos": "oak", "neg": ["oak"]}], old.spec)
    sizes = batches(plait.concat([old, new]))[0]["passages"]["sizes"].tolist()
    assert sizes == [*batches(old)[0]["passages"]["sizes"].tolist(), 1]


def test_a_title_never_comes_before_the_prefix():
    records = [{"query": "q", "pos": "cod"}, {"query": "q", "pos": [{"title": "Owl", "text": "hunts"}]}]
    with pytest.raises(plait.RecordError, match=r"record 1.*'passage: \{title\} \{text\}'"):
        plait.prepare(records, recipes.retrieval(BERT, passage_template="passage: {text}"), on_error="skip")
    data = plait.prepare(records, recipes.retrieval(BERT, passage_template="passage: {title} {text}"))
    assert texts_of(data) == ["passage : cod", "passage : owl hunts"]


def test_an_id_that_a_float_may_have_rounded_names_no_row():
    corpus = [{"id": 1 << 53, "text": "cod"}, {"id": (1 << 53) + 1, "text": "oak"}, {"id": 7, "text": "elm"}]
    assert texts_of(prepared({"pos": [7.0]}, tables={"corpus": corpus})) == ["elm"]
    with pytest.raises(plait.RecordError, match="no usable row"):
        prepared({"pos": [float((1 << 53) + 1)]}, tables={"corpus": corpus})


@pytest.mark.parametrize(
    ("columns", "gold"),
    [
        ({"docs": ["cod", "oak"], "labels": [0, 2], "scores": [0.5, 0.25]}, [0, 1]),
        ({"documents": ["cod", "oak"], "positive": ["oak", "elm"]}, [0, 1]),
        ({"ctxs": [{"text": "oak", "isgold": True}, {"text": "elm"}, {"text": "cod", "isgold": False}]}, [1, -1, 0]),
        ({"candidates": ["cod", "oak"]}, [-1, -1]),
    ],
)
def test_judged_candidates_keep_their_order_and_have_their_right_choice(columns, gold):
    [batch] = batches(prepared(columns, recipes.reranking(GPT2, answers=["no", "yes"]).for_inference()))
    group = batch["passages"]
    assert group["choices"]["gold"].tolist() == gold
    assert group["score"][group["score_mask"]].tolist() == columns.get("scores", [])


def test_a_run_is_reranked_as_it_is_and_trained_on_with_the_positive_that_it_missed():
    records = plait.judged_queries({"1": "tree"}, {"1": {"a": 1, "c": 1, "d": 0}}, run={"1": ["b", "c"]})
    spec, tables = recipes.reranking(GPT2, answers=["no", "yes"], pick="first"), {"corpus": CORPUS}
    [trained], [asked] = (batches(plait.prepare(records, each, tables=tables)) for each in (spec, spec.for_inference()))
    assert trained.info.ids["passages"] == ["a", "b", "d"]
    assert (asked.info.ids["passages"], asked["passages"]["choices"]["gold"].tolist()) == (["b", "c"], [0, 1])


@pytest.mark.parametrize("mark", [{"is_impossible": True}, {"answers": {"text": [], "answer_start": []}}])
def test_a_context_that_does_not_answer_its_question_is_no_positive(mark):
    record, spec = {"question": "when", "context": "Ice floats."}, recipes.retrieval(BERT)
    with pytest.raises(plait.RecordError, match=next(iter(mark))):
        plait.prepare([record | mark], spec)
    assert len(plait.prepare([record | {"answers": {"text": ["Ice"], "answer_start": [0]}}], spec)) == 1


@pytest.mark.parametrize("queries", [5, 40, 10_000])
def test_a_record_knows_the_positives_of_all_records_with_its_query(queries):
    rng = random.Random(queries)
    records = [
        {"query": f"q {rng.randrange(queries)}", "pos": [f"p {rng.randrange(30)}" for _ in range(rng.randint(1, 3))]}
        for _ in range(40)
    ]
    spec, texts = recipes.retrieval(BERT, pick="first"), [f"p {number}" for number in range(30)]
    alone = spec.collate([{"query": "q", "pos": [text]} for text in texts], return_tensors="np")
    keys = dict(zip(texts, alone["passages"]["key"].tolist(), strict=True))
    for batch in plait.Loader(plait.prepare(records, spec), batch_size=7, return_tensors="np"):
        known = batch["passages"]["positives"]
        for number, own in zip(batch.info.records, np.split(known["key"], known["sizes"].cumsum()[:-1]), strict=True):
            same_query = (each for each in records if each["query"] == records[number]["query"])
            assert sorted(own.tolist()) == sorted({keys[text] for each in same_query for text in each["pos"]})
