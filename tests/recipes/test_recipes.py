"""The layouts that each recipe reads."""

import numpy as np
import pytest
from support import BART, BERT, GPT2, SMOL, T5, plain, tokenizer, unpadded

import plait
from plait import recipes


def loaded(spec, records, **options):
    data = plait.prepare(records, spec, **options)
    return next(iter(plait.Loader(data, batch_size=len(data), shuffle=False, return_tensors="np")))


def decoded(name, stream):
    return [tokenizer(name).decode(ids) for ids in unpadded(stream)]


CORPUS = [{"id": "4", "contents": "dog"}, {"id": "0", "title": "", "contents": "owl"}, {"id": "9", "contents": "ant"}]
SIMLM = {
    "query": "who",
    "positives": {"doc_id": ["0"], "score": [3]},
    "negatives": {"doc_id": ["4", 9], "score": [2, 1]},
}


@pytest.mark.parametrize(
    ("record", "scored"),
    [
        (SIMLM, True),
        ({"query": "who", "pos": ["owl"], "neg": ["dog", "ant"], "pos_scores": [3], "neg_scores": [2, 1]}, True),
        ({"query": "who", "pos": "owl", "neg": ["dog", "ant"], "teacher_scores": [3, 2, 1]}, True),
        (
            {
                "query": "who",
                "positive_passages": [{"docid": "0", "title": "", "text": "owl"}],
                "negative_passages": [{"docid": "4", "text": "dog"}, {"docid": "9", "text": "ant"}],
            },
            False,
        ),
        ({"anchor": "who", "positive": "owl", "negative_10": "ant", "negative_2": "dog", "negative_3": ""}, False),
        ({"anchor": "who", "positive": "owl", "negative": "dog", "negative_1": "ant"}, False),
    ],
)
def test_retrieval_reads_every_layout(record, scored):
    tables = {"corpus": CORPUS} if record is SIMLM else None
    batch = loaded(recipes.retrieval(tokenizer(BERT), pick="first"), [record], tables=tables)
    passages = batch["passages"]
    assert decoded(BERT, batch["query"]) == ["[CLS] who [SEP]"]
    assert decoded(BERT, passages["text"]) == ["[CLS] owl [SEP]", "[CLS] dog [SEP]", "[CLS] ant [SEP]"]
    assert (passages["score"].tolist(), passages["score_mask"].tolist()) == (
        [3, 2, 1] if scored else [0] * 3,
        [scored] * 3,
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"query": "q", "pos": ["a"], "neg": ["b", "c"], "neg_scores": [1]},
            "field 'neg_scores': it gives 1 scores for the 2",
        ),
        (
            {"query": "q", "pos": ["a"], "neg": ["b"], "neg_scores": ["high"]},
            r"field 'neg_scores\[0\]': it must be a finite",
        ),
        ({"query": "q", "pos": ["a"], "neg": ["b", None]}, r"field 'neg\[1\]': it is empty"),
        ({"query": "q", "pos": [], "neg": ["b"]}, "field 'pos': it has 0 of the 1 members"),
        ({"query": "q", "pos": ["a"], "negs": ["b"]}, "field 'negs': .* looks like 'neg'"),
        ({"qeury": "q", "pos": ["a"]}, "The nearest column is 'qeury'"),
        ({"query": "q", "pos": '["a", "b"]'}, "looks like a list written as text"),
        (SIMLM, "Give the table with tables="),
    ],
)
def test_retrieval_names_the_users_own_column_in_an_error(record, message):
    with pytest.raises(plait.RecordError, match=message):
        plait.prepare([record], recipes.retrieval(tokenizer(BERT)))


def test_collate_takes_the_arrays_that_pandas_gives():
    record = {"query": "a", "pos": np.array(["b"]), "neg": np.array(["c", "d"]), "negative_1": "e"}
    batch = recipes.retrieval(tokenizer(BERT), pick="first").collate([record], return_tensors="np")
    assert decoded(BERT, batch["passages"]["text"]) == [f"[CLS] {text} [SEP]" for text in "bcde"]


def test_an_id_that_the_corpus_lacks_is_an_error():
    with pytest.raises(
        plait.RecordError, match=r"field 'negatives\[1\]': the table 'corpus' has no usable row with the id '9'"
    ):
        plait.prepare([SIMLM], recipes.retrieval(tokenizer(BERT)), tables={"corpus": CORPUS[:2]})


def test_a_passage_template_may_place_the_title():
    spec = recipes.retrieval(
        tokenizer(GPT2), query_template="{prompt}: {query}", passage_template="{title}|{text}", pick="first"
    )
    record = {"prompt": "find", "query": "q", "title": "no", "pos": {"title": "T", "text": "a"}, "neg": "b"}
    batch = loaded(spec, [record])
    assert (decoded(GPT2, batch["query"]), decoded(GPT2, batch["passages"]["text"])) == (["find: q"], ["T|a", "|b"])


BRIO = {
    "article": ["x"],
    "abstract": ["x"],
    "candidates": [[["x"], 0]],
    "article_untok": ["Owls hunt.", "Mice hide."],
    "abstract_untok": ["Owls", "win."],
    "candidates_untok": [[["low"], 0.25], [["mid", "one"], 0.5], [["best"], 0.75]],
}
OBJECTS = {
    "source": "Owls hunt. Mice hide.",
    "reference": "Owls win.",
    "candidates": [{"text": text, "by": {"judge": n / 4}} for n, text in enumerate(["low", "mid one", "best"], 1)],
}


@pytest.mark.parametrize(("record", "score"), [(BRIO, "score"), (OBJECTS, "by.judge")])
def test_ranking_gives_the_reference_and_then_the_best_first(record, score):
    spec = recipes.ranking(tokenizer(BART), max_candidates=2, score=score)
    batch = loaded(spec, [record])
    assert decoded(BART, batch["source"]) == ["<s>Owls hunt. Mice hide.</s>"]
    assert decoded(BART, batch["candidates"]["text"]) == ["<s>Owls win.</s>", "<s>best</s>", "<s>mid one</s>"]
    assert batch["candidates"]["score"].tolist() == [0, 0.75, 0.5]
    assert batch["candidates"]["score_mask"].tolist() == [False, True, True]
    unlabelled = {key: value for key, value in record.items() if not key.startswith(("abstract", "reference"))}
    everything = loaded(spec.for_inference(), [unlabelled])["candidates"]
    assert decoded(BART, everything["text"]) == ["<s>low</s>", "<s>mid one</s>", "<s>best</s>"]


def test_ranking_does_not_guess_a_score():
    with pytest.raises(plait.RecordError, match=r"candidates\[0\].score': it is missing.*'by.judge'"):
        loaded(recipes.ranking(tokenizer(BART)), [OBJECTS])


def test_candidates_get_a_decoder_start_where_the_tokenizer_has_none():
    batch = loaded(recipes.ranking(tokenizer(T5), max_candidates=1), [BRIO])
    assert unpadded(batch["candidates"]["text"])[1] == [0, *tokenizer(T5)("best")["input_ids"]]


@pytest.mark.parametrize(
    ("task", "record", "text"),
    [
        ("cola", {"sentence": " Owls  Hunt", "label": "1"}, ' is the text " owls hunt " grammatically correct? yes'),
        ("sst2", {"sentence": "a", "label": 0}, ' is the sentiment of text " a " positive or negative? negative'),
        (
            "mrpc",
            {"sentence1": "a", "sentence2": "b", "label": 1.0},
            ' does text1 " a " and text2 " b " have the same semantics? yes',
        ),
        (
            "qqp",
            {"question1": "a", "question2": "b", "label": "0E+00"},
            ' is question " a " and question " b " equivalent? no',
        ),
        ("mnli", {"premise": "a", "hypothesis": "b", "label": "neutral"}, ' can text1 " a " imply text2 " b "? maybe'),
        (
            "qnli",
            {"question": "a", "sentence": "b", "label": "entailment"},
            ' does " b " contain the answer to question " a "? yes',
        ),
        (
            "rte",
            {"sentence1": "a", "sentence2": "b", "label": 1, "label_name": "not_entailment"},
            ' can text1 " a " imply text2 " b "? no',
        ),
    ],
)
def test_constrained_has_ofas_prompts(task, record, text):
    batch = loaded(recipes.constrained(tokenizer(GPT2), task=task), [record])
    assert unpadded(batch) == [tokenizer(GPT2)(text + "<|endoftext|>")["input_ids"]]


def test_a_bare_number_for_an_inference_task_needs_the_users_own_map():
    tok, record = tokenizer(BART), {"premise": "a", "hypothesis": "b", "label": 2}
    with pytest.raises(plait.RecordError, match="number their labels differently"):
        loaded(recipes.constrained(tok, task="mnli"), [record])
    spec = recipes.constrained(tok, task="mnli", answers={0: "maybe", 1: "yes", 2: "no"})
    assert loaded(spec, [record])["labels"].tolist() == [[117]]


@pytest.mark.parametrize(("decoder", "kept"), [("none", slice(1)), ("src", slice(None)), ("prev_output", slice(-1))])
def test_ofas_decoder_modes(decoder, kept):
    spec = recipes.constrained(tokenizer(BART), task="cola", decoder=decoder, max_length=20)
    records = [{"sentence": "owls hunt " * 30, "label": 1}, {"sentence": "no", "label": 0}]
    batch = loaded(spec, records)
    mask = batch["decoder_attention_mask"].astype(bool)
    for row, (source, answer) in enumerate(zip(unpadded(batch), [4420, 117], strict=True)):
        assert batch["decoder_input_ids"][row][mask[row]].tolist() == source[kept]
        assert batch["labels"][row][mask[row]].tolist() == [-100] * (len(source[kept]) - 1) + [answer]
    assert batch["choices"]["col"].tolist() == (mask.sum(1) - 1).tolist()
    assert batch["choices"]["allowed"].tolist() == [117, 4420] * 2
    asked = loaded(spec.for_inference(), [{"sentence": record["sentence"], "label": -1} for record in records])
    assert plain(asked.main) == {key: value for key, value in plain(batch.main).items() if key != "labels"}


def test_own_answers_of_several_tokens_get_an_end_token_only_where_one_begins_another():
    tok, record = tokenizer(BART), {"text": "So", "label": "very good"}
    apart = loaded(recipes.constrained(tok, prompt="{text}?", answers=["bad", "very good"]), [record])
    nested = loaded(recipes.constrained(tok, prompt="{text}?", answers=["very", "very good"]), [record])
    assert (tok.decode(apart["labels"][0]), tok.decode(nested["labels"][0])) == (" very good", " very good</s>")


def test_a_constrained_batch_of_sixteen_is_small():
    batch = loaded(
        recipes.constrained(tokenizer(BART), task="cola", decoder="src"), [{"sentence": "a " * 30, "label": 1}] * 16
    )
    assert sum(array.nbytes for array in [*batch.main.values(), *batch["choices"].values()]) < 200_000


def test_compression_cuts_the_context_before_the_question():
    record = {"context": "a b c d e f g h i j", "question": "Who is it that hunts?", "answer": "Owls"}
    batch = loaded(recipes.compression(tokenizer(GPT2), ratio=2, max_length=18), [record])
    assert decoded(GPT2, batch["chunks"]["text"]) == ["a b i j"]
    assert "Question: Who is it that hunts?" in decoded(GPT2, batch)[0]


def test_rows_without_a_context_stay_in_line():
    spec = recipes.context(tokenizer(SMOL), context_tokenizer=tokenizer(BERT), context_max_length=4)
    chat = [{"from": "user", "value": "{context}Who?"}, {"from": "assistant", "value": "Owls"}]
    records = [{"conversations": chat}, {"context": "one two three", "question": "Who?", "answer": "Owls"}]
    batch = loaded(spec, [*records, {"context": "", "conversations": chat}])
    assert (batch["context"]["sizes"].tolist(), batch["context"]["owner"].tolist()) == ([0, 1, 0], [1])
    assert decoded(BERT, batch["context"]["text"]) == ["[CLS] one two [SEP]"]
    assert decoded(SMOL, batch)[1] == "Question: Who?\nAnswer: Owls<|im_end|>"
    assert "user\nWho?" in decoded(SMOL, batch)[0]


def test_a_conversational_completion_alone_is_supervised():
    tok = tokenizer(SMOL)
    prompt = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    yes, no = [{"role": "assistant", "content": "yes"}], [{"role": "assistant", "content": "no"}]
    labels = loaded(recipes.chat(tok), [{"prompt": prompt, "completion": yes}])["labels"]
    assert tok.decode(labels[labels != -100]) == "yes<|im_end|>"
    for record in (
        {"prompt": prompt, "chosen": yes, "rejected": no},
        {"prompt": "x", "chosen": prompt + yes, "rejected": prompt + no},
    ):
        labels = loaded(recipes.preference(tok), [record])["pair"]["text"]["labels"]
        assert [tok.decode(row[row != -100]) for row in labels] == ["yes<|im_end|>", "no<|im_end|>"]


@pytest.mark.parametrize("name", [T5, BART])
def test_seq2seq_equals_the_tokenizer_and_needs_no_target_in_inference(name):
    tok, sources, targets = tokenizer(name), ["one two three four five six seven", "one"], ["a", "b c d e f g h"]
    spec = recipes.seq2seq(tok, source="in", target="out", source_max_length=6, target_max_length=5)
    batch = loaded(spec, [{"in": source, "out": target} for source, target in zip(sources, targets, strict=True)])
    labels = tok(text_target=targets, truncation=True, max_length=5, padding=True, return_tensors="np")
    expected = dict(tok(sources, truncation=True, max_length=6, padding=True))
    assert plain(batch) == expected | {"labels": np.where(labels["attention_mask"], labels["input_ids"], -100).tolist()}
    asked = loaded(spec.for_inference(), [{"in": sources[0], "out": "a"}, {"in": sources[1]}])
    assert asked["input_ids"].tolist() == expected["input_ids"]
    assert (asked["labels"] != -100).any(axis=1).tolist() == [True, False]
