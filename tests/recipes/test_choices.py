"""Multiple choice and reranking, which put a record's own text before each of its members."""

import random
import warnings

import numpy as np
import pytest
from support import BERT, GPT2, SMOL, T5, plain, sentence, tokenizer, unpadded

import plait
from plait import recipes

OPTIONS = ["at noon", "at night", "never"]


def collate(spec, records, **options):
    return spec.collate(records, epoch=0, return_tensors="np", **options)


def test_a_causal_row_is_the_prompt_a_space_and_the_supervised_option():
    batch = collate(recipes.multiple_choice(GPT2), [{"prompt": "Owls hunt", "choices": OPTIONS, "label": 1}])
    text, tok = batch["options"]["text"], tokenizer(GPT2)
    assert unpadded(text) == [tok(f"Owls hunt {option}").input_ids for option in OPTIONS]
    assert [tok.decode(row[row != -100]) for row in text["labels"]] == [f" {option}" for option in OPTIONS]
    assert (batch["label"].tolist(), batch["options"]["sizes"].tolist()) == ([1], [3])


@pytest.mark.parametrize(
    ("prompt", "option", "row", "learnt"),
    [
        ("Owls hunt ", "mice", "Owls hunt mice", " mice"),
        ("Owls hunt", " mice", "Owls hunt mice", " mice"),
        ("Answer:\n", "Mice", "Answer:\nMice", "Mice"),
        ("", "Owls hunt.", "<|endoftext|>Owls hunt.", "Owls hunt."),
    ],
)
def test_an_option_goes_on_from_a_prompt_of_any_ending(prompt, option, row, learnt):
    record, tok = {"prompt": prompt, "choices": [option, "no"], "label": 0}, tokenizer(GPT2)
    text = collate(recipes.multiple_choice(GPT2), [record])["options"]["text"]
    assert unpadded(text)[0] == tok(row).input_ids
    assert tok.decode([id for id in text["labels"][0, 1:] if id != -100]) == learnt


def test_an_encoders_options_are_not_cut_until_they_are_equal():
    record = {"prompt": "When?", "choices": ["only ever at noon", "only ever at night", "never", "never"], "label": 1}
    with pytest.raises(plait.RecordError, match="no difference between two of its members"):
        collate(recipes.multiple_choice(BERT, max_length=8), [record])
    collate(recipes.multiple_choice(BERT, max_length=11), [record | {"prompt": "When do owls hunt mice?"}])


@pytest.mark.parametrize(
    ("columns", "labels"), [({"choices": OPTIONS}, [1, 3]), ({"option1": "a", "option2": "b"}, [1, 0])]
)
def test_labels_that_count_from_elsewhere_stop_a_run_that_skips_bad_records(columns, labels):
    records = [{"prompt": "When?", **columns, "answer": label} for label in labels]
    with pytest.raises(plait.RecordError, match=r"record 1.*count from"):
        plait.prepare(records, recipes.multiple_choice(BERT), on_error="skip")


def test_a_long_prompt_loses_its_start_alike_for_all_options():
    record = {"prompt": "one two three four five six", "choices": OPTIONS}
    text = collate(recipes.multiple_choice(GPT2, max_length=5).for_inference(), [record])["options"]["text"]
    assert tokenizer(GPT2).batch_decode(unpadded(text)) == [f" four five six {option}" for option in OPTIONS]


def test_an_encoders_row_is_a_pair():
    spec = recipes.multiple_choice(BERT, prompt="{a} {b}")
    text = collate(spec, [{"a": "Owls", "b": "hunt", "choices": OPTIONS, "label": 0}])["options"]["text"]
    assert plain(text) == dict(tokenizer(BERT)(["Owls hunt"] * 3, OPTIONS, padding=True))


def spread(names):
    return dict(zip(names.split(), [*OPTIONS, ""], strict=False))


@pytest.mark.parametrize(
    ("columns", "choices"),
    [
        ({"endings": OPTIONS, "label": "1"}, "choices"),
        ({"choices": OPTIONS, "gold": [1]}, "choices"),
        ({"options": OPTIONS, "answer": "at night"}, "choices"),
        ({"options": dict(zip("ABC", OPTIONS, strict=True)), "answer": "B"}, "choices"),
        ({"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "2"}, "choices"),
        (
            {
                "q": {"choices": [{"text": text, "label": key} for key, text in zip("ABC", OPTIONS, strict=True)]},
                "answerKey": "B",
            },
            "q.choices",
        ),
        ({**dict(reversed(spread("ending0 ending1 ending2").items())), "label": 1}, "choices"),
        ({**spread("choice1 choice2 choice3 choice4"), "label": 1}, "choices"),
        ({**spread("A B C"), "answer": "b"}, "choices"),
        ({**spread("option1 option2 option3"), "answer": "2"}, "choices"),
        ({"choices": OPTIONS, "label": 1, "answer": "As they see well.", "question": "When"}, "choices"),
        ({**spread("reply_9 reply_10 reply_11"), "label": 1.0}, "reply"),
        ({**spread("x y z"), "label": 1}, ["x", "y", "z"]),
    ],
)
def test_choices_come_in_the_layouts_of_the_benchmarks(columns, choices):
    expected = collate(recipes.multiple_choice(BERT), [{"prompt": "When?", "choices": OPTIONS, "label": 1}])
    with warnings.catch_warnings(action="error"):
        data = plait.prepare([{"prompt": "When?", **columns}], recipes.multiple_choice(BERT, choices=choices))
    assert plain(data[0]) == plain(expected)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"choices": OPTIONS, "label": 3}, "names none of its 3 choices"),
        ({"option1": "2", "option2": "1", "answer": "1"}, "may mean the choice at place 0 or at 1"),
        ({"choices": OPTIONS, "label": 2, "answer": "at night"}, "it names 'never', but 'answer' names 'at night'"),
        ({"choices": OPTIONS, "label": 1, "answerKey": "A"}, "but 'answerKey' names 'at noon'"),
        ({"choices": {"yes": 1, "never": 0}, "label": 0}, "choices with their scores"),
        ({"choices": OPTIONS, "label": 1, "passage": "Owls hunt at night."}, "field 'passage': nothing reads"),
        ({"choices": ["B", "A"], "answer": "A"}, "may mean"),
        ({"choices": [1, 2, 3], "answer": 2}, "may mean"),
        ({"choices": ["a", ""], "label": 0}, "blank"),
        ({"choices": "['a', 'b']", "label": 0}, "list written as text"),
        ({"choices": OPTIONS}, "field 'label': it is missing"),
        ({"choices": OPTIONS, "label": 0, "prompt": None}, "field 'prompt'"),
    ],
)
def test_choices_that_could_be_misread_are_refused(columns, message):
    with pytest.raises(plait.RecordError, match=message):
        collate(recipes.multiple_choice(BERT), [{"prompt": "When?", **columns}])


@pytest.mark.parametrize(
    ("choices", "answer", "place"),
    [(["True", "False"], True, 0), (["Yes.", "No."], False, 1), ([10, 20, 30], 20, 1), (["1", "2", "0"], 2, 2)],
)
def test_a_truth_value_or_a_number_finds_its_option(choices, answer, place):
    batch = collate(recipes.multiple_choice(BERT), [{"prompt": "So?", "choices": choices, "answer": answer}])
    assert batch["label"].tolist() == [place]


QUERY = {"query": "when", "pos": [{"title": "Owl", "text": "at night"}], "neg": ["at noon", "never"]}


def test_a_cross_encoder_gets_the_pair_of_the_query_and_each_passage():
    spec = recipes.reranking(BERT, pick="first")
    expected = dict(tokenizer(BERT)(["when"] * 3, ["Owl at night", "at noon", "never"], padding=True))
    assert plain(collate(spec, [QUERY])["passages"]["text"]) == expected
    corpus = [
        {"id": "a", "title": "Owl", "text": "at night"},
        {"id": "b", "text": "at noon"},
        {"id": "c", "text": "never"},
    ]
    by_id = plait.prepare([{"query": "when", "pos": ["a"], "neg": ["b", "c"]}], spec, tables={"corpus": corpus})
    assert plain(by_id[0]["passages"]["text"]) == expected
    with pytest.raises(plait.RecordError, match="field 'query': it is missing"):
        collate(spec, [{"pos": ["a"]}])


def passages_of(records, spec, **options):
    text = plait.prepare(records, spec, **options)[0]["passages"]["text"]
    return tokenizer(BERT).batch_decode(unpadded(text), skip_special_tokens=True)


@pytest.mark.parametrize("column", ["candidates", "passages", "documents"])
def test_a_list_of_candidates_is_never_dropped_without_a_word(column):
    spec, records = recipes.reranking(BERT), [{"query": "q", column: ["a", "b", "c"], "positive": ["b"]}]
    assert passages_of(records, spec.for_inference()) == ["q a", "q b", "q c"]
    for each, source in ((spec, records), (spec.for_inference(), [records[0] | {"neg": ["d"]}])):
        with pytest.raises(plait.RecordError, match=f"field '{column}'"):
            passages_of(source, each)


def test_a_passages_own_query_is_not_its_records():
    spec, passage = recipes.reranking(BERT), {"id": "1", "text": "a", "query": "stale"}
    assert passages_of([{"query": "q", "hits": [passage]}], spec.for_inference()) == ["q a"]
    assert passages_of([{"query": "q", "pos": [passage]}], spec) == ["q a"]
    assert passages_of([{"query": "q", "pos": ["1"]}], spec, tables={"corpus": [passage]}) == ["q a"]


@pytest.mark.parametrize("answers", [["Yes.", "No."], ["Y", "N"], ["good", "bad"]])
def test_a_well_known_pair_of_answers_may_have_its_yes_first(answers):
    group = collate(recipes.reranking(SMOL, answers=answers), [QUERY])["passages"]
    assert group["choices"]["gold"].tolist() == [0, 1, 1]


@pytest.mark.parametrize("answers", [["no", "yes"], ("yes", "no")])
def test_a_language_model_answers_yes_for_a_positive(answers):
    spec = recipes.reranking(SMOL, template="{query}? {text}. Right?", answers=answers, pick="first")
    group, tok = collate(spec, [QUERY])["passages"], tokenizer(SMOL)
    texts = ["when? Owl at night. Right? yes", "when? at noon. Right? no", "when? never. Right? no"]
    assert tok.batch_decode(unpadded(group["text"])) == texts
    assert [answers[gold] for gold in group["choices"]["gold"]] == ["yes", "no", "no"]
    prompts = collate(spec.for_inference(), [{"query": "when", "candidates": [*QUERY["pos"], *QUERY["neg"]]}])
    assert unpadded(prompts["passages"]["text"]) == [row[:-1] for row in unpadded(group["text"])]
    with pytest.raises(plait.SpecError, match="causal"):
        recipes.reranking(T5, answers=answers)


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_query_over_the_budget_is_spread_and_comes_back_whole(world_size):
    rng = random.Random(0)
    records = [{"query": f"q{n}", "documents": [sentence(rng) for _ in range(n)]} for n in (2, 40, 1, 25)]
    records.append({"query": "judged", "pos": ["a"], "neg": [sentence(rng) for _ in range(30)]})
    spec = recipes.reranking(BERT).for_inference()
    data, expected = plait.prepare(records, spec), [collate(spec, [record])["passages"] for record in records]
    loaders = [
        plait.Loader(data, max_tokens=100, rank=n, world_size=world_size, return_tensors="np")
        for n in range(world_size)
    ]
    groups = [batch["passages"] for loader in loaders for batch in loader if not batch.info.filler]
    assert max(group["text"]["input_ids"].size for group in groups) <= 100
    assert sorted(row for group in groups for row in unpadded(group["text"])) == sorted(
        row for group in expected for row in unpadded(group["text"])
    )
    if world_size == 1:
        found = plait.collect(
            loaders[0], lambda batch: (unpadded(batch["passages"]["text"]), batch["passages"]["role"]), group="passages"
        )
        assert [rows for rows, _ in found] == [unpadded(group["text"]) for group in expected]
        assert all(np.array_equal(roles, group["role"]) for (_, roles), group in zip(found, expected, strict=True))
        with pytest.raises(plait.Error, match="group='passages'"):
            plait.collect(loaders[0], lambda batch: batch["passages"]["sizes"])
