"""Chats, preferences and mined passages in the layouts of the peers."""

import json

import numpy as np
import pytest
from support import BERT, GPT2, SMOL, tokenizer, unpadded
from templates import all_of, assistant, rows_of, system, user

import plait
from plait import recipes

END = "<|im_end|>"


def chat(record):
    batch, notes = all_of([record], recipes.chat(tokenizer(SMOL)))
    return *rows_of(tokenizer(SMOL), batch), notes


def pair(record, name=SMOL):
    batch, notes = all_of([record], recipes.preference(tokenizer(name)))
    return rows_of(tokenizer(name), batch["pair"]["text"]), notes


def passages(record, inference=False):
    spec = recipes.retrieval(tokenizer(BERT), pick="first")
    batch, notes = all_of([record], spec.for_inference() if inference else spec)
    group = batch["passages"]
    texts = [tokenizer(BERT).decode(ids[1:-1]) for ids in unpadded(group["text"])]
    return texts, group["role"].tolist(), group["score"][group["score_mask"]].tolist(), notes


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "Name it.", "input": "", "output": "Oak."}, [user("Name it."), assistant("Oak.")]),
        (
            {"system": "S", "history": [["a", "b"]], "instruction": "Name it.", "input": "A tree.", "output": "Oak."},
            [system("S"), user("a"), assistant("b"), user("Name it.\nA tree."), assistant("Oak.")],
        ),
        ({"prompt": json.dumps([user("a")]), "completion": json.dumps([assistant("b")])}, [user("a"), assistant("b")]),
        (
            {"prompt": [system("S")], "completion": [user("a"), assistant("b")]},
            [system("S"), user("a"), assistant("b")],
        ),
        ({"prompt": [user("a")], "completion": [user("a"), assistant("b")]}, [user("a"), assistant("b")]),
        (
            {"prompt": [system("S"), user("a")], "completion": [user("a"), assistant("b")]},
            [system("S"), user("a"), assistant("b")],
        ),
        ({"prompt": "a", "messages": [user("a"), assistant("b")]}, [user("a"), assistant("b")]),
        (
            {"system": "S", "messages": json.dumps([user("a"), assistant("b")])},
            [system("S"), user("a"), assistant("b")],
        ),
    ],
)
def test_a_chats_layouts_give_the_row_of_their_messages(record, messages):
    assert chat(record) == (chat({"messages": messages})[0], {})


def test_json_that_is_no_message_stays_a_plain_completion():
    assert chat({"prompt": "As JSON:", "completion": ' [{"role": "user"}]'})[0][1] == [' [{"role": "user"}]' + END]


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"system": "S", "prompt": "a", "completion": "b"}, "system"),
        ({"system": "S", "messages": [system("Other"), user("a"), assistant("b")]}, "system"),
        ({"messages": [user("a"), assistant("b")], "completion": "Oak."}, "completion"),
        ({"messages": [user("a"), assistant("b")] * 2, "prompt": [user("a"), assistant("b"), user("a")]}, "prompt"),
        ({"instruction": "a", "context": "x", "output": "b"}, "context"),
        ({"instruction": "a", "inputs": "x", "output": "b"}, "inputs"),
        ({"instruction": "a", "question": "x", "output": "b"}, "question"),
        ({"input": "x", "prompt": "a", "completion": "b"}, "input"),
        ({"tools": [{"name": "weather"}], "prompt": "a", "completion": "b"}, "tools"),
        ({"messages": [user("a"), assistant("b")], "documents": [{"text": "x"}]}, "documents"),
        ({"messages": [user("a"), assistant("b")], "system_message": "S"}, "system_message"),
        ({"messages": [user("a"), assistant("b")], "is_correct": False}, "is_correct"),
        ({"messages": [user("a"), assistant("b")], "rejected_response": "c"}, "rejected_response"),
    ],
)
def test_a_part_of_a_chat_that_has_no_place_is_refused(record, column):
    with pytest.raises(plait.RecordError, match=rf"field '{column}'.*drop="):
        chat(record)


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Tree?"}], "chosen": {"from": "gpt", "value": "Oak."}},
        {"messages": [user("Tree?")], "chosen": "Oak."},
        {"messages": [user("Tree?"), assistant("Oak.")], "chosen": "Oak."},
        {"instruction": "Tree?", "input": "", "chosen": "Oak."},
        {
            "prompt": "Tree?",
            "chosen": [user("Tree?"), assistant("Oak.")],
            "messages": [user("Tree?"), assistant("Oak.")],
        },
        {"prompt": [user("Tree?")], "chosen": [user("Tree?"), assistant("Oak.")]},
    ],
)
def test_a_preferences_layouts_give_the_same_pair(record):
    rejected = json.loads(json.dumps(record["chosen"]).replace("Oak", "Cod"))
    expected, _ = pair({"prompt": [user("Tree?")], "chosen": [assistant("Oak.")], "rejected": [assistant("Cod.")]})
    assert pair(record | {"rejected": rejected}) == (expected, {})


def test_whole_conversations_are_supervised_from_where_they_part():
    def side(tree, question="Tree?"):
        return [user("a"), assistant("b"), user(question), assistant(tree), user("Sure?"), assistant("Yes.")]

    rows, notes = pair({"chosen": side("Oak."), "rejected": side("Cod.")})
    assert ([runs for _, runs in rows], notes) == ([["Oak." + END, "Yes." + END], ["Cod." + END, "Yes." + END]], {})
    with pytest.raises(plait.RecordError, match="the prompts differ"):
        pair({"chosen": side("Oak."), "rejected": side("Cod.", "Fish?")})


@pytest.mark.parametrize(
    ("chosen", "rejected", "answers"),
    [
        ("Q: Tree?\nA: Oak", "Q: Tree?\nA: Oat", [" Oak", " Oat"]),
        ("Q: 天空？答：蓝色", "Q: 天空？答：绿色", ["蓝色", "绿色"]),
        ("Q: Tree?\nA: An oak", "Q: Tree?\nA: An elm", [" oak", " elm"]),
        ("Q: Tree?\nA: Oak", "Q: Tree?\nA: Oak or cod", ["", " or cod"]),
    ],
)
def test_whole_strings_part_at_a_words_end(chosen, rejected, answers):
    rows, _ = pair({"chosen": chosen, "rejected": rejected}, GPT2)
    end = "<|endoftext|>"
    assert rows == [(text + end, [answer + end]) for text, answer in zip((chosen, rejected), answers, strict=True)]


def test_answers_that_start_alike_do_not_stand_in_for_a_prompt_under_another_name():
    with pytest.raises(plait.RecordError, match=r"'prompt': it is missing.*'question'"):
        pair({"question": "Tree?", "chosen": "It is an oak.", "rejected": "It is a cod."})


def test_unpaired_answers_come_with_their_label_and_only_the_last_is_supervised():
    records = [
        {"messages": [user("a"), assistant("b"), user("Tree?"), assistant("Cod."), user("No!")], "label": False},
        {"prompt": [user("Tree?")], "completion": [assistant("Oak.")], "label": "true"},
        {"instruction": "Tree?", "output": "Elm.", "kto_tag": True},
    ]
    batch, notes = all_of(records, recipes.preference(tokenizer(SMOL), paired=False))
    assert [runs for _, runs in rows_of(tokenizer(SMOL), batch)] == [[tree + END] for tree in ("Cod.", "Oak.", "Elm.")]
    assert (batch["label"].tolist(), "label" in batch.main, notes) == ([False, True, True], False, {})
    with pytest.raises(plait.RecordError, match="paired=False"):
        pair(records[0])


@pytest.mark.parametrize(
    ("base", "record"),
    [
        (recipes.preference, {"prompt": "a", "chosen": " b", "rejected": " c"}),
        (recipes.ranking, {"source": "a", "reference": "b", "candidates": [{"text": "c", "score": 1}]}),
        (recipes.retrieval, {"query": "a", "pos": "b"}),
    ],
)
def test_an_adapter_hands_on_the_columns_that_it_does_not_use(base, record):
    spec = base(tokenizer(GPT2))
    spec = plait.Spec({**spec.fields, "own": plait.Value("score", "float32")}, adapter=spec.adapter)
    batch, notes = all_of([record | {"score": 1.5}], spec)
    assert (batch["own"].tolist(), notes) == ([1.5], {})


@pytest.mark.parametrize(
    ("columns", "scores"),
    [
        ({"positive": ["tin", "oak", "cod"], "labels": [0, 1, 0]}, []),
        ({"docs": ["tin", "oak", "cod"], "labels": [False, True, False], "scores": [2, 3, 1]}, [3, 2, 1]),
        ({"answer": ["oak", "tin", "cod"], "scores": [3, 2, 1]}, [3, 2, 1]),
        ({"answer": "oak", "negative_1": "tin", "negative_2": "cod", "label": [3, 2, 1]}, [3, 2, 1]),
        ({"positive": "oak", "negative": ["tin", "cod"], "positive_score": 3, "negative_scores": [2, 1]}, [3, 2, 1]),
        ({"positive": "", "passage": "oak", "answer": "yes", "neg": ["tin", "cod"]}, []),
        ({"positive_ctxs": [{"text": "oak"}], "hard_negative_ctxs": [], "negative_ctxs": ["tin", "cod"]}, []),
    ],
)
def test_mined_negatives_stay_negatives(columns, scores):
    assert passages({"anchor": "tree", **columns}) == (["oak", "tin", "cod"], [0, 1, 1], scores, {})


def test_a_pair_labelled_0_is_a_bad_record_in_training_and_a_negative_in_inference():
    record = {"anchor": "tree", "positive": "cod", "label": 0}
    with pytest.raises(plait.RecordError, match="field 'label': the label 0 leaves the query with no positive"):
        passages(record)
    assert passages(record, inference=True) == (["cod"], [1], [], {})
    assert passages(record | {"label": 1}) == (["cod"], [0], [], {})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"positive_document_ids": ["12"], "negative_document_ids": ["7"]}, "Give the table with tables="),
        ({"positive": ["oak", "elm"], "labels": [2, 1]}, "must give 1 or 0 for each of the 2"),
        ({"positive": ["oak", "elm", "cod"], "labels": [1, 0]}, "must give 1 or 0 for each of the 3"),
    ],
)
def test_what_retrieval_would_misread_is_refused(columns, message):
    with pytest.raises(plait.RecordError, match=message):
        passages({"query": "tree", **columns})


def test_document_ids_are_looked_up_with_their_scores():
    record = {"query": "tree", "positive_document_ids": ["12"], "negative_document_ids": [7], "scores": [2, 1]}
    corpus = [{"docid": "7", "text": "cod"}, {"docid": "12", "text": "oak"}]
    batch, _ = all_of([record], recipes.retrieval(tokenizer(BERT)), tables={"corpus": corpus})
    assert [tokenizer(BERT).decode(ids[1]) for ids in unpadded(batch["passages"]["text"])] == ["oak", "cod"]
    assert batch["passages"]["score"].tolist() == [2, 1]


def test_collate_takes_numpys_arrays_and_numbers():
    spec, messages = recipes.chat(tokenizer(SMOL)), [user("a"), assistant("b")]
    batch = spec.collate([{"messages": np.array(messages, object)}], epoch=np.int64(1), return_tensors="np")
    assert rows_of(tokenizer(SMOL), batch) == [chat({"messages": messages})[0]]
