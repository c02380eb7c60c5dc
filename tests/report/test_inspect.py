import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from support import BERT, GPT2, SMOL, T5, sentence, tokenizer, write_jsonl

import plait
from plait import Group, Positions, Spec, Take, Text, Tokens, Value, recipes


def report(*arguments, **options):
    return json.loads(json.dumps(plait.inspect(*arguments, **options).to_dict(), allow_nan=False))


def runs(line):
    return [(run["kind"], "".join(run["tokens"]).strip() or run["count"]) for run in line["runs"]]


def queries(count, rng, words=40):
    return [
        {
            "query": f"{number} {sentence(rng, 1, 9)}",
            "pos": [f"yes {sentence(rng, 1, words)}"],
            "pos_scores": [9.5],
            "neg": [f"no {sentence(rng, 1, words)}" for _ in range(1 + number % 5)],
            "neg_scores": [-float(index) for index in range(1 + number % 5)],
        }
        for number in range(count)
    ]


@pytest.mark.parametrize("name", [BERT, GPT2, T5])
def test_template_text_and_the_cut_are_told_apart(name):
    length = len(tokenizer(name)("query: one two three end")["input_ids"])
    spec = Spec({"text": Text("query: {text} end", name, max_length=length)})
    [line] = report([{"text": "one two three four five"}], spec)["records"][0]["lines"]
    assert [kind for kind, _ in runs(line)] == ["template", "content", "cut", "template"]
    assert runs(line)[1:3] == [("content", "one two three"), ("cut", "four five")]


def test_characters_that_span_tokens_are_spelt_whole():
    [line] = report([{"text": "猫头鹰 🦉 café"}], recipes.text(GPT2))["records"][0]["lines"]
    assert runs(line) == [("content", "猫头鹰 🦉 café")]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_batch_shown_is_the_loaders_first_token_for_token(side):
    rng = random.Random(0)
    chats = [
        {"messages": [{"role": role, "content": sentence(rng)} for role in ["user", "assistant"] * rng.randint(1, 3)]}
        for _ in range(20)
    ]
    chat = plait.Chat("messages", SMOL, max_length=80, padding_side=side, pad_to_multiple_of=8)
    data = plait.prepare(chats, Spec({"chat": chat}))
    batch = next(iter(plait.Loader(data, batch_size=10, return_tensors="np")))
    shown = report(data, batch_size=10, full=True)["batch"]
    assert shown["records"] == batch.info.records.tolist()
    assert shown["streams"][0]["shape"] == list(batch["input_ids"].shape)
    for row, line in enumerate(shown["streams"][0]["lines"]):
        kept = [run for run in line["runs"] if run["kind"] != "cut"]
        kinds = np.repeat([run["kind"] for run in kept], [run["count"] for run in kept])
        real = batch["attention_mask"][row] == 1
        assert (kinds != "padding").tolist() == real.tolist()
        assert (kinds == "supervised").tolist() == (batch["labels"][row] != -100).tolist()
        text = tokenizer(SMOL).decode(batch["input_ids"][row][real], clean_up_tokenization_spaces=False)
        assert "".join(token for run in kept for token in run["tokens"]) == text


def test_members_come_with_their_index_and_score():
    passages = [{"id": "a", "text": "owls"}, {"id": "b", "text": "rivers"}, {"id": "c", "text": "boats"}]
    record = {"query": "q", "positives": {"doc_id": ["c"]}, "negatives": {"doc_id": ["a", "b"], "score": [1.5, 2.5]}}
    lines = report([record], recipes.retrieval(BERT, pick="first"), tables={"corpus": passages})["records"][0]["lines"]
    assert [(line["member"], runs(line)[1][1], line["values"]) for line in lines[1:]] == [
        ("positives[0]", "boats", {}),
        ("negatives[0]", "owls", {"score": 1.5}),
        ("negatives[1]", "rivers", {"score": 2.5}),
    ]


def test_placeholders_come_with_their_chunks_and_selected_tokens():
    record = {"context": "one two three four five six seven eight nine ten", "question": "Which?", "answer": "Ten."}
    spec = recipes.compression(GPT2, context_tokenizer=BERT, ratio=4, chunk_length=8)
    main, *chunks = report([record], spec)["records"][0]["lines"]
    assert ("placeholder", 4) in runs(main)
    selected = [[text for kind, text in runs(chunk) if kind == "selected"] for chunk in chunks]
    assert selected == [["three", "[SEP]"], ["nine", "[SEP]"]]


def test_positions_are_marked():
    spec = Spec({"text": Text("Q: {text}", BERT), "answer": Positions("span", "text")})
    [line] = report([{"text": "owls hunt at night now", "span": [10, 18]}], spec)["records"][0]["lines"]
    assert ("selected", "at night") in runs(line)


def test_allowed_answers_are_listed_and_counted():
    found = report([{"sentence": text, "label": 1} for text in "abc"], recipes.constrained(GPT2, task="cola"))
    choices = found["records"][0]["lines"][0]["choices"]
    assert [(choice["text"].strip(), choice["gold"]) for choice in choices] == [("no", False), ("yes", True)]
    assert list(found["streams"][0]["answers"].values()) == [0, 3]
    assert "no row has the answer" in found["findings"][0]


def test_lengths_groups_and_scores_equal_a_slow_count():
    records = queries(200, random.Random(0), words=24)  # what lies far past a limit is only estimated
    found = report(records, recipes.retrieval(BERT, group_size=4, passage_max_length=30))
    texts = [text for record in records for text in record["pos"] + record["neg"]]
    lengths = sorted(len(ids) for ids in tokenizer(BERT)(texts)["input_ids"])
    stream = found["streams"][1]
    assert (stream["name"], stream["limit"]) == ("passages.text", 30)
    assert (stream["cut"]["count"], stream["cut"]["of"]) == (sum(length > 30 for length in lengths), len(lengths))
    assert stream["cut_tokens"] == sum(max(length - 30, 0) for length in lengths)
    spread, edges = stream["lengths"], stream["lengths"]["edges"]
    assert (spread["least"], spread["median"], spread["most"]) == (lengths[0], lengths[399], lengths[-1])
    assert spread["counts"] == [sum(low <= n < high for n in lengths) for low, high in pairwise(edges)]
    assert 31 in edges
    negatives = found["groups"][1]
    assert (negatives["takes"], negatives["sizes"]["most"], negatives["short"]["count"]) == (3, 5, 80)
    scores = [(each["name"], each["take"], each["values"]["least"], each["values"]["most"]) for each in found["values"]]
    assert scores == [("passages.score", "positives", 9.5, 9.5), ("passages.score", "negatives", -4, 0)]


@pytest.mark.parametrize(("negative", "findings"), [(0, []), (1, ["passages.score: every value is 1."])])
def test_each_list_has_its_own_values_but_a_constant_is_one_over_all_lists(negative, findings):
    records = [{"query": q, "pos": ["a"], "pos_scores": [1], "neg": ["b"], "neg_scores": [negative]} for q in "xy"]
    found = plait.inspect(records, recipes.reranking(BERT))
    assert found.to_dict()["findings"] == findings
    for shown in (found.to_text(), found.to_html()):
        assert "passages.score: positives" in shown
        assert "passages.score: negatives" in shown
        assert "passages.score: candidates" not in shown


def test_each_list_has_its_own_classes():
    group = Group([Take("a"), Take("b")], {"kind": Value("kind", "int64", classes=["owl", "bat"])})
    found = report([{"a": [{"kind": "owl"}], "b": [{"kind": "bat"}] * 2}], Spec({"g": group}))
    assert [(each["take"], *each["counts"].values()) for each in found["classes"]] == [("a", 1, 0), ("b", 0, 2)]


def test_each_way_of_batching_has_the_padding_that_a_loader_gives():
    data = plait.prepare(queries(300, random.Random(0)), recipes.retrieval(BERT, group_size=4))
    ways = {way["way"]: way for way in report(data, batch_size=8)["batching"]}
    budget = int(ways["token budget"]["setting"].removeprefix("max_tokens="))
    settings = {
        "shuffled": {"batch_size": 8},
        "grouped by length": {"batch_size": 8, "group_by_length": True},
        "token budget": {"max_tokens": budget},
    }
    for way, options in settings.items():
        cells = Counter()
        for batch in plait.Loader(data, return_tensors="np", **options):
            for stream in (batch["query"], batch["passages"]["text"]):
                cells.update(stream["attention_mask"].ravel().tolist())
        assert ways[way]["padding"] == pytest.approx(cells[0] / cells.total())
    assert [name for name, way in ways.items() if way["recommended"]] == ["in buckets"]


@pytest.mark.parametrize("name", [SMOL, BERT])
def test_the_distinct_and_labelled_tokens_are_those_of_a_loaders_batches(name):
    rng, counts = random.Random(0), Counter()
    records = [{"q": sentence(rng, 5, 30), "a": [sentence(rng, 1, 9), "Yes.", "Yes."]} for _ in range(40)]
    text = Text("{q} {text}", name, slots={"text": plait.Slot(supervise=True)})
    data = plait.prepare(records, Spec({"answers": Group([Take("a")], {"text": text})}))
    for batch in plait.Loader(data, batch_size=8, return_tensors="np"):
        ids, mask, labels = (batch["answers"]["text"][key] for key in ("input_ids", "attention_mask", "labels"))
        rows = {tuple(row[real == 1]) for row, real in zip(ids, mask, strict=True)}
        prefixes = {row[: end + 1] for row in rows for end in range(len(row))}
        distinct = len(prefixes) if name == SMOL else sum(map(len, rows))
        counts.update(cells=ids.size, tokens=mask.sum(), distinct=distinct, labelled=(labels != -100).sum())
    found = plait.inspect(data, batch_size=8)
    assert found.to_dict()["work"] == [{"name": "answers.text", **counts}]
    for shown in (found.to_text(), found.to_html()):
        assert f"{counts['distinct'] / counts['cells']:.0%} distinct" in shown
        padding = f"{1 - counts['tokens'] / counts['cells']:.0%}"
        shared = f"{(counts['tokens'] - counts['distinct']) / counts['cells']:.0%}"
        assert f"{padding} padding, {shared} shared" in shown
        assert f"Use plait.compact(model): it skips padding, which saves {padding} " in shown
        assert f"saves another {shared}. It shares only while dropout is off" in shown
        assert "Use ops.label_log_probs for answers.text" in shown


def test_a_saving_that_is_all_from_sharing_is_promised_only_without_dropout():
    [advice] = report([{"ids": [number % 2, 5, 6]} for number in range(64)], Spec({"ids": Tokens("ids")}))[
        "work_advice"
    ]
    assert advice.startswith("Without dropout, use plait.compact(model): computing shared tokens once saves 88%")


def test_an_encoder_decoder_is_not_told_to_pack():
    ways = report([{"source": "owls hunt", "target": "at night"}], recipes.seq2seq(T5))["batching"]
    assert [way["way"] for way in ways] == ["shuffled", "grouped by length", "token budget", "in buckets"]


def test_rows_with_no_waste_get_no_advice_to_compact():
    records = [{"ids": [number, 5, 6]} for number in range(64)]
    assert report(records, Spec({"ids": Tokens("ids", aligned={"labels": "ids"})}))["work_advice"] == []


def test_the_padding_in_buckets_is_what_apply_computes():
    pytest.importorskip("torch")
    rng, cells = random.Random(0), Counter()
    data = plait.prepare([{"text": sentence(rng, 1, 60)} for _ in range(100)], recipes.text(BERT))

    def count(attention_mask, **_):
        cells.update(attention_mask.flatten().tolist())
        return attention_mask.sum(1)

    for batch in plait.Loader(data, batch_size=25):
        plait.ops.apply(count, batch.main)
    ways = {way["way"]: way["padding"] for way in report(data, batch_size=25)["batching"]}
    assert ways["in buckets"] == pytest.approx(cells[0] / cells.total())


@pytest.mark.parametrize(
    ("longest", "options", "way"),
    [(1, {}, "shuffled"), (50, {}, "token budget"), (50, {"layout": "packed", "width": 128}, "token budget")],
)
def test_the_recommended_setting_is_one_that_a_loader_takes(longest, options, way):
    rng = random.Random(0)
    records = [{"ids": [7] * rng.randint(1, longest)} for _ in range(2000)]
    data = plait.prepare(records, Spec({"ids": Tokens("ids", **options)}))
    [chosen] = [each for each in report(data)["batching"] if each["recommended"]]
    name, value = chosen["setting"].split("=")
    assert chosen["way"] == way
    assert (
        sum(len(batch.info.records) for batch in plait.Loader(data, return_tensors="np", **{name: int(value)})) == 2000
    )


def test_duplicates_are_found_whole_by_query_and_between_roles():
    records = queries(6, random.Random(0))
    records[3] = records[1]
    records[4] |= {"query": records[0]["query"]}
    records[5] |= {"neg": records[5]["pos"]}
    found = report(records, recipes.retrieval(BERT))
    counts = {each["kind"]: each["found"] for each in found["duplicates"]}
    assert counts["record"] == {"count": 1, "of": 6, "records": [1, 3]}
    assert (counts["stream"]["count"], counts["member"]["records"]) == (2, [5])
    assert len(found["findings"]) == 4
    assert "is never drawn" in found["findings"][3]


def test_a_row_without_labels_is_found():
    records = [{"ids": [5, 6], "labels": [-100, 6]}, {"ids": [5, 6, 7], "labels": [-100, -100, -100]}]
    found = report(records, Spec({"lm": Tokens("ids", aligned={"labels": "labels"})}))
    assert found["streams"][0]["unsupervised"] == {"count": 1, "of": 2, "records": [1]}
    assert "nothing is supervised in 1 of 2 rows" in found["findings"][0]


@pytest.mark.parametrize("name", [BERT, GPT2])
def test_rows_with_empty_text_are_found_with_and_without_an_answer(name):
    records = [{"sentence": text, "label": 1} for text in ("owls", "", "a")]
    for spec in (recipes.text(name, template="query: {sentence}"), recipes.constrained(GPT2, task="cola")):
        found = report(records, spec)
        assert found["streams"][0]["blank"] == {"count": 1, "of": 3, "records": [1]}
        assert "the text is empty in 1 of 3 rows" in found["findings"][0]


def test_bad_records_are_reported_with_their_line_and_no_warning(tmp_path, recwarn):
    file = write_jsonl(tmp_path / "a.jsonl", [{"txt": "owls"}, {"text": "hunt"}, {"text": ["at", "night"]}])
    found = report(file, recipes.text(BERT))
    assert not [warning for warning in recwarn if "Skipped" in str(warning.message)]
    assert (found["kept"], found["skipped"], [record["number"] for record in found["records"]]) == (1, 2, [1])
    assert [(skips["count"], "line 1" in skips["messages"][0]) for skips in found["skips"]] == [(1, True), (1, False)]
    with pytest.raises(plait.Error, match=r"Record 2 was skipped.*line 3"):
        plait.inspect(file, recipes.text(BERT), records=2)
    with pytest.raises(plait.Error, match="no record 3"):
        plait.inspect(file, recipes.text(BERT), records=[1, 3])
    with pytest.raises(plait.Error, match="needs a spec"):
        plait.inspect(file)


@pytest.mark.newest
def test_a_large_dataset_is_sampled_but_its_duplicates_are_exact():
    records = [{"ids": [number % 109_999] * (1 + (number % 109_999) % 4)} for number in range(110_000)]
    found = report(records, Spec({"ids": Tokens("ids", max_length=3)}))
    assert found["measured"] < found["kept"] + found["cut"] == 110_000
    assert found["streams"][0]["cut"]["count"] / found["measured"] == pytest.approx(0.25, abs=0.01)
    assert found["duplicates"][0]["found"] == {"count": 1, "of": 110_000, "records": [0, 109_999]}


CHAT = {"prompt": "When?", "completion": "At night."}
UNUSUAL = {
    "no stream": lambda: ([{"a": 2**63 - 1, "b": [0.5, 1]}, {"a": -(2**63), "b": [2, 3]}], values_only()),
    "no tokens": lambda: ([{"ids": []}], Spec({"ids": Tokens("ids")})),
    "empty group": lambda: ([{"a": []}], Spec({"a": Group(Take("a"), {"text": Text("{text}", BERT)})})),
    "no context": lambda: ([{"question": "a", "answer": "b"}], recipes.context(GPT2, context_tokenizer=BERT)),
    "packed": lambda: ([CHAT], recipes.chat(GPT2, layout="packed", pad_to_multiple_of=8)),
    "inference": lambda: ([CHAT], recipes.chat(GPT2).for_inference()),
    "unlabelled": lambda: ([{"sentence": "a"}], recipes.constrained(T5, task="cola", decoder="none").for_inference()),
    "pairs": lambda: ([{"prompt": "a", "chosen": " b", "rejected": " c"}], recipes.preference(GPT2)),
}


def values_only():
    return Spec({"a": Value("a", "int64"), "b": Value("b", "float16", size=2), "c": Value("c", "bool", optional=True)})


@pytest.mark.parametrize("case", UNUSUAL)
def test_unusual_datasets_show_in_every_form(case):
    found = plait.inspect(*UNUSUAL[case]())
    counts = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert not counts["skipped"]
    assert f"{counts['kept']} kept whole" in str(found)
    assert f"<b>{counts['kept']}</b>kept whole" in found.to_html()


def test_a_words_first_token_shows_its_tag():
    [record] = report([{"tokens": ["in", "Oslo"], "tags": ["O", "B-LOC"]}], recipes.tagging(BERT))["records"]
    assert runs(record["lines"][0])[1] == ("selected", "in/O oslo/B-LOC")


@pytest.mark.parametrize(("name", "is_unknown"), [(BERT, True), (GPT2, False)])
def test_text_that_the_tokenizer_does_not_know_is_found(name, is_unknown):
    findings = report([{"text": "นกฮูกล่าเหยื่อ a"}], recipes.pretraining(name, max_length=64))["findings"]
    assert any("unknown token" in finding for finding in findings) == is_unknown


@pytest.mark.parametrize(
    "prompt", [{"instruction": "a", "system": "s"}, {"prompt": [{"role": "user", "content": "a"}]}]
)
def test_an_answer_that_is_too_long_is_named_by_its_own_column(prompt):
    column = "output" if "instruction" in prompt else "completion"
    records = [prompt | {column: "owls " * 99}, prompt | {column: "owls"}]
    [skips] = report(records, recipes.chat(SMOL, max_length=64))["skips"]
    assert f"field '{column}'" in skips["messages"][0]
