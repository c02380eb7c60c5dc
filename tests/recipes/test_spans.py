"""Tagging and extraction: from their files to batches, and from scores back to the text."""

import json
import random

import numpy as np
import pytest
from support import BERT, GPT2, ROBERTA, T5, WORDS, XLMR, plain, sentence, tokenizer, unpadded, write_jsonl

import plait
from plait import recipes

FAMILIES = [BERT, ROBERTA, XLMR, T5, GPT2]
ODD_WORDS = ["\N{OWL}", "naïve", "東京", "U.S.", "can't", "\u200b", "\ufe0f", "New York", "[SEP]", "</s>", " ", "#"]


def tagged(count, seed=0):
    rng = random.Random(seed)
    lists = [rng.choices(WORDS + ODD_WORDS, k=rng.randint(1, 40)) for _ in range(count)]
    return [{"tokens": words, "tags": list(range(len(words)))} for words in lists]


def collate(spec, records):
    return spec.collate(records, return_tensors="np")


@pytest.mark.parametrize("name", FAMILIES)
def test_offsets_spell_the_columns_own_text(name):
    rng = random.Random(0)
    records = [{"q": "why", "text": f" {sentence(rng)}  naïve,\n{sentence(rng)}"} for _ in range(20)]
    spec = plait.Spec({"x": plait.Text("Q: {q} T: {text}", name, offsets="text", padding_side="left")})
    batch = collate(spec, records)
    assert batch.main.keys() == batch.keys() - {"offsets", "word_ids"}
    for record, offsets, words in zip(records, batch["offsets"], batch["word_ids"], strict=True):
        covered = {place for start, end in offsets.tolist() for place in range(start, end)}
        assert covered == {place for place, character in enumerate(record["text"]) if not character.isspace()}
        assert (offsets[words < 0] == 0).all()
        for word in range(words.max() + 1):
            own = offsets[(words == word) & (offsets[:, 0] < offsets[:, 1])]
            assert not len(own) or len(record["text"][own.min() : own.max()].split()) == 1


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"max_length": 12, "overlap": 5}, {"max_length": 9, "layout": "packed"}])
def test_every_word_gets_one_label(name, options):
    spec = recipes.tagging(name, escape="always", **options)
    for record in tagged(12):
        labels = collate(spec, [record])["labels"]
        assert labels[labels != -100].tolist() == record["tags"]


@pytest.mark.parametrize("name", [BERT, XLMR])
def test_tags_stand_where_the_tokenizers_own_words_start(name):
    words = ["Unbelievably", "quiet", "U.S.", "owls", "(", "1984", ")"]
    encoding = tokenizer(name)(words, is_split_into_words=True)
    ids = encoding.word_ids()
    batch = collate(recipes.tagging(name), [{"tokens": words, "tags": list(range(7))}])
    assert unpadded(batch) == [encoding.input_ids]
    assert batch["labels"][0].tolist() == [
        -100 if word is None or word in ids[:n] else word for n, word in enumerate(ids)
    ]


CONLL = {
    "comments.conll": "# sent_id=1\n# text=a b\na B-X\nb O\n\n# sent_id=2\nc O\n",
    "header.tsv": "tokens\ttags\r\na\tB-X\r\nb\tO\r\n\r\nc\tO\r\n",
    "header.conll": "words\tlabels\na\tB-X\nb\tO\n\nc\tO\n",
    "two.conll": "Owls\tB-X\n#\tO\n\t\nhunt\tO\n",
    "2003.txt": "-DOCSTART- -X- -X- O\r\n\r\nOwls NN B-NP B-X\r\n# SYM O O\r\n\r\n\r\nhunt VB B-VP O",
    "marked.tsv": "\ufeff# id = 1\nOwls\tB-X\n#\tO\n\nhunt\tO\n\n",
    "ud.conllu": (
        "# text\n1-2\tOwls#" + "\t_" * 8 + "\n1\tOwls\towl\tB-X" + "\t_" * 6 + "\n2\t#\t#\tO" + "\t_" * 6
        + "\n\n1\thunt\thunt\tO" + "\t_" * 6 + "\n"
    ),
    "table.tsv": "tokens\ttags\nOwls #\tB-X O\nhunt\tO\n",
    "lines.txt": '{"words": ["Owls", "#"], "ner_tags": ["B-X", "O"]}\n{"words": ["hunt"], "ner_tags": ["O"]}\n',
}  # fmt: skip


@pytest.mark.parametrize("name", CONLL)
def test_conll_files_run_as_they_are(tmp_path, name):
    (tmp_path / name).write_bytes(CONLL[name].encode())
    data = plait.prepare(tmp_path / name, recipes.tagging(BERT))
    assert data.spec.fields["labels"].classes == ("B-X", "O")
    assert [plain(data[n]["labels"]) for n in range(len(data))] == [[[-100, 0, 1, -100]], [[-100, 1, -100]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a O\nb\n", "line 2: the line must have a cell for each"),
        ("1 a O\n2 b O\n3 c O\n", "numbers the words"),
        ("1\ta\tO\t-\n2\tb\tO\t-\n", "numbers the words"),
    ],
)
def test_a_conll_file_that_would_be_misread_is_refused(tmp_path, text, message):
    (path := tmp_path / "train.conll").write_text(text)
    with pytest.raises(plait.RecordError, match=message):
        plait.prepare(path, recipes.tagging(BERT))


def test_a_conll_files_columns_can_be_named(tmp_path):
    (path := tmp_path / "train.txt").write_text("1 a DET O\n2 b NOUN O\n3 c DET O\n")
    data = plait.prepare(
        plait.Source(path, columns=["number", "tokens", "pos", "tags"]), recipes.tagging(BERT, tags="pos")
    )
    assert plain(data[0]["labels"]) == [[-100, 0, 1, 0, -100]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "1 tags for the 2 words"),
        ({"tokens": ["a"], "tags": ["B"]}, "'B' is not among the 1 classes"),
        ({"tokens": "['a', 'b']", "tags": "['O', 'O']"}, "list written as text"),
        ({"tokens": ["a", ""], "tags": ["O", "O"]}, "word 1 has no characters"),
        ({"tokens": ["a"]}, "field 'tags': it is missing"),
    ],
)
def test_bad_tags_are_refused(record, message):
    with pytest.raises(plait.RecordError, match=message):
        collate(recipes.tagging(BERT, classes=["O"]), [record])


def test_labels_give_back_the_tags_of_words_in_an_overlap():
    pytest.importorskip("torch")
    records = tagged(10, seed=2)
    data = plait.prepare(records, recipes.tagging(BERT, max_length=12, overlap=6, offsets=True, escape="always"))
    for number, record in enumerate(records):
        rows = data[number]
        assert plait.ops.word_tags(rows["labels"], rows["offsets"], rows["word_ids"]).tolist() == record["tags"]


@pytest.mark.parametrize("name", FAMILIES)
def test_tags_lead_back_to_their_words_over_windows(name):
    pytest.importorskip("torch")
    records = tagged(10, seed=1)
    data = plait.prepare(records, recipes.tagging(name, max_length=12, overlap=4, offsets=True, escape="always"))
    rng = random.Random(0)
    outputs = plait.collect(plait.Loader(data, max_tokens=40), lambda batch: (batch["offsets"], batch["word_ids"]))
    for record, (offsets, word_ids) in zip(records, outputs, strict=True):
        assert plait.ops.word_tags(word_ids, offsets, word_ids).tolist() == record["tags"]
        word = rng.choice([n for n, each in enumerate(record["tokens"]) if each in WORDS] or [None])
        if word is not None:
            [entity] = plait.ops.entities((word_ids == word).long(), offsets, word_ids, ["O", "B-X"])
            assert " ".join(record["tokens"])[entity.start : entity.end] == record["tokens"][word]


def test_a_word_takes_the_tag_of_its_first_token_from_the_window_with_more_around_it():
    pytest.importorskip("torch")
    record = {"tokens": ["a", "b", "c", "unbelievably", "d", "e", "f"]}
    batch = recipes.tagging(BERT, max_length=10, overlap=6).for_inference().collate([record])
    rows, places = np.indices(batch["word_ids"].shape)
    tags = plait.ops.word_tags(10 * rows + places, batch["offsets"], batch["word_ids"])
    assert tags.tolist() == [1, 2, 3, 4, 25, 26, 27]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-P I-P B-P O I-L", [("Ann Lee", "P"), ("Bo", "P"), ("Oslo", "L")]),
        ("S-P B-P E-P I-P B-L", [("Ann", "P"), ("Lee Bo", "P"), ("of", "P"), ("Oslo", "L")]),
        ("LOC LOC O B I", [("Ann Lee", "LOC"), ("of Oslo", "")]),
    ],
)
def test_entities_follow_the_usual_schemes(tags, expected):
    torch = pytest.importorskip("torch")
    text, names = "Ann Lee Bo of Oslo", [*tags.split(), "O"]
    batch = recipes.tagging(ROBERTA).for_inference().collate([{"tokens": text}])
    scores = torch.nn.functional.one_hot(batch["word_ids"] % 6).float()
    found = plait.ops.entities(scores, batch["offsets"], batch["word_ids"], dict(enumerate(names)))
    assert [(text[entity.start : entity.end], entity.label) for entity in found] == expected
    assert [" ".join(text.split()[word] for word in entity.words) for entity in found] == [each for each, _ in expected]


def questions(count):
    rng, records = random.Random(0), []
    for _ in range(count):
        before, answer = sentence(rng, 1, 40), sentence(rng, 1, 2)
        answers = [{"text": answer, "answer_start": len(before) + 1}]
        records.append(
            {
                "question": sentence(rng, 1, 3),
                "context": f"{before} {answer} {sentence(rng, 1, 40)}",
                "answers": answers,
            }
        )
    return records


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_the_answer_is_in_each_window_that_holds_it_and_comes_back_as_text(name):
    torch = pytest.importorskip("torch")
    spec = recipes.extraction(name, max_length=36, overlap=12, offsets=True)
    for record in questions(15):
        batch = spec.collate([record])
        [answer] = record["answers"]
        start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
        for row, offsets in enumerate(batch["offsets"]):
            first, last = batch["start_positions"][row], batch["end_positions"][row]
            real = offsets[offsets[:, 1] > 0]
            if first:
                assert (offsets[first, 0], offsets[last, 1]) == (start, end)
            else:
                assert last == 0
                assert real[1, 0] > start or real[-1, 1] < end
        scores = (
            torch.nn.functional.one_hot(batch[f"{key}_positions"], batch["input_ids"].shape[1])
            for key in ("start", "end")
        )
        assert plait.ops.best_span(*scores, batch["offsets"])[:3] == (start, end, 2)
        assert {"start_positions", "end_positions"} <= batch.main.keys()


def test_the_best_span_is_the_one_that_a_loop_over_all_finds():
    torch = pytest.importorskip("torch")
    offsets = recipes.extraction(BERT, max_length=24, overlap=4).for_inference().collate(questions(1))["offsets"]
    for seed in range(20):
        starts, ends = torch.randn(2, *offsets.shape[:2], generator=torch.Generator().manual_seed(seed))
        best = max(
            (float(starts[row, first] + ends[row, last]), int(own[first, 0]), int(own[last, 1]))
            for row, own in enumerate(offsets)
            for first in range(len(own))
            for last in range(first, min(first + 3, len(own)))
            if own[first, 1] and own[last, 1]
        )
        span = plait.ops.best_span(starts.numpy(), ends, offsets, max_length=3)
        assert (span.score, span.start, span.end) == best
        assert span.null_score == (starts[:, 0] + ends[:, 0]).min()


def test_squad_files_run_as_they_are(tmp_path):
    flat = [record | {"id": str(number)} for number, record in enumerate(questions(3))]
    flat[1] |= {"answers": [], "is_impossible": True, "plausible_answers": flat[1]["answers"]}
    paragraphs = [
        {"context": each["context"], "qas": [{key: each[key] for key in each.keys() - {"context"}}]} for each in flat
    ]
    articles = [{"title": "A", "paragraphs": paragraphs[:2]}, {"title": "B", "paragraphs": paragraphs[2:]}]
    (tmp_path / "pretty.json").write_text(json.dumps({"version": "v2.0", "data": articles}, indent=1))
    (tmp_path / "line.json").write_text(json.dumps({"data": flat}))
    by_column = [
        each | {"answers": {key: [one[key] for one in each["answers"]] for key in ("text", "answer_start")}}
        for each in flat
    ]
    spec = recipes.extraction(BERT, keep=["id"])
    expected = collate(spec, flat)
    assert (expected["start_positions"] > 0).tolist() == [True, False, True]
    for source in (
        tmp_path / "pretty.json",
        tmp_path / "line.json",
        write_jsonl(tmp_path / "a.jsonl", articles),
        articles,
        by_column,
    ):
        data = plait.prepare(source, spec)
        [batch] = plait.Loader(data, batch_size=3, shuffle=False, return_tensors="np")
        assert (plain(batch), batch.info.raw, data.summary.notes) == (plain(expected), {"id": ["0", "1", "2"]}, {})
    flat[2]["answers"][0]["answer_start"] += 1
    (tmp_path / "line.json").write_text(json.dumps({"data": flat}))
    with pytest.raises(plait.RecordError, match=r"line 1, question 3, field 'answers'.*does not stand at"):
        plait.prepare(tmp_path / "line.json", spec)


def answers_in(batch, name):
    bounds = zip(batch["input_ids"], batch["start_positions"], batch["end_positions"], strict=True)
    return [tokenizer(name).decode(ids[first : last + 1]).strip() if first else None for ids, first, last in bounds]


def test_an_answer_that_no_row_holds_is_not_taught_as_none():
    record = {"question": "why", "context": "owl " * 30, "answers": [[0, 100]]}
    with pytest.raises(plait.RecordError, match=r"no window holds all of the answer\. Raise overlap"):
        collate(recipes.extraction(BERT, max_length=16, overlap=2), [record])
    fields = {"text": plait.Text("{context}", BERT, max_length=16), "answer": plait.Answer("answers", "text")}
    with pytest.raises(plait.RecordError, match=r"the cut takes the answer\. Raise max_length"):
        collate(plait.Spec(fields, main="text"), [record])
    assert len(collate(recipes.extraction(BERT, max_length=16, overlap=2).for_inference(), [record])["input_ids"]) > 1


def test_each_window_learns_the_first_answer_that_it_holds():
    context = "at night " + "owl " * 20 + "after dark"
    places = {"by moonlight": -1, "night": 3, "at night": 0, "at dusk": 2, "after dark": 89}
    record = {
        "question": "when",
        "context": context,
        "answers": {"text": [*places], "answer_start": [*places.values()]},
    }
    batch = collate(recipes.extraction(BERT, max_length=14, overlap=2), [record])
    assert answers_in(batch, BERT) == ["night", None, "after dark"]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_white_space_around_an_answer_or_before_its_question_costs_nothing(name):
    answers = [{"text": " at night ", "answer_start": 9}]
    record = {"question": " " * 999 + "When?", "context": "Owls hunt at night and rest.", "answers": answers}
    assert answers_in(collate(recipes.extraction(name), [record]), name) == ["at night"]


def test_a_row_for_extraction_must_be_padded_on_the_right():
    with pytest.raises(plait.SpecError, match="padded on the right"):
        recipes.extraction(BERT, padding_side="left")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answers": [{"start": 0, "end": 4, "text": "hunt"}]}, "'hunt' does not stand from character 0 to 4"),
        ({"answers": [{"answer_start": -1, "text": "prey"}]}, "'prey' does not stand at character -1"),
        ({"answers": [], "is_impossible": False}, "not impossible, yet has no answer"),
    ],
)
def test_an_answer_that_contradicts_its_record_is_refused(columns, message):
    with pytest.raises(plait.RecordError, match=message):
        collate(recipes.extraction(BERT), [{"question": "What?", "context": "Owls hunt", **columns}])
