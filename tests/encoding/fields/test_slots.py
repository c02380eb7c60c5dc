"""Choices, chunks and character spans."""

import copy
import random

import numpy as np
import pytest
from support import BART, BERT, GPT2, SMOL, T5, WORDS, plain, sentence, tokenizer, unpadded

import plait
from plait import Chunks, Positions, Slot, Spec, Text

ANSWERS = ["no", "yes", "yes indeed", "unbelievably so"]


def choosing(name=GPT2, **options):
    return Spec(
        {"lm": Text("{q}\nAnswer: {a}", tokenizer(name), add_eos=True, slots={"a": Slot(choices=ANSWERS)}, **options)}
    )


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"layout": "packed"}, {"max_length": 14}])
def test_allowed_ids_equal_a_slow_walk_over_the_answers_in_context(name, options):
    rng, tok = random.Random(0), tokenizer(name)
    end = tok.eos_token_id or tok.sep_token_id
    tokens = [[*tok(f" {answer}", add_special_tokens=False)["input_ids"], end] for answer in ANSWERS]
    golds = rng.choices(range(4), k=12)
    batch = choosing(name, **options).collate(
        [{"q": sentence(rng), "a": ANSWERS[n]} for n in golds], return_tensors="np"
    )
    choices = batch["choices"]
    expected = [
        list(dict.fromkeys(other[depth] for other in tokens if other[:depth] == tokens[gold][:depth]))
        for gold in golds
        for depth in range(len(tokens[gold]))
    ]
    assert [ids.tolist() for ids in np.split(choices["allowed"], choices["allowed_sizes"].cumsum()[:-1])] == expected
    targets = [id for gold in golds for id in tokens[gold]]
    assert batch["input_ids"][choices["row"], choices["col"] + 1].tolist() == choices["target"].tolist() == targets
    assert choices["gold"].tolist() == golds


def test_a_gold_answer_outside_the_choices_is_an_error_that_names_the_record():
    with pytest.raises(plait.RecordError, match="record 1, field 'a': the answer 'maybe' is not among the choices"):
        plait.prepare([{"q": "So", "a": "no"}, {"q": "So", "a": "maybe"}], choosing())


def test_the_cut_of_a_prompt_does_not_give_its_answer_away_and_is_the_same_in_inference():
    spec, question = choosing(max_length=12), "one two three four five six seven eight"
    batch = spec.collate([{"q": question, "a": answer} for answer in ANSWERS], return_tensors="np")
    prompts = {
        tuple(ids[mask == -100])
        for ids, mask in zip(map(np.array, unpadded(batch)), map(np.array, unpadded(batch, "labels")), strict=True)
    }
    asked = spec.for_inference().collate([{"q": question}, {"q": question, "a": "yes"}], return_tensors="np")
    assert prompts == set(map(tuple, unpadded(asked)))
    assert len(prompts) == 1
    assert (asked["choices"]["gold"].tolist(), asked["choices"]["target"].tolist()) == ([-1, 1], [-100, 3763])


def test_a_choice_that_begins_another_needs_an_end_token():
    with pytest.raises(plait.SpecError, match="add_eos=True"):
        Spec({"lm": Text("Answer: {a}", tokenizer(GPT2), slots={"a": Slot(choices=ANSWERS)})})


def test_an_answer_that_merges_with_a_records_text_is_refused():
    spec = Spec({"lm": Text("{q}{a}", tokenizer(GPT2), slots={"a": Slot(choices=["!", "?"])})})
    with pytest.raises(plait.RecordError, match="merges"):
        spec.collate([{"q": "what!", "a": "!"}], return_tensors="np")


def squeezing(max_length=None, **options):
    slots = {"c": Slot(cut="middle", chunks=Chunks(tokenizer(BERT), **options)), "a": Slot(supervise=True)}
    return Spec(
        {
            "lm": Text(
                "Read this:{c} Answer me: {a}", tokenizer(GPT2), slots=slots, max_length=max_length, padding_side="left"
            )
        }
    )


def test_ten_tokens_in_chunks_of_eight_at_ratio_four():
    batch = squeezing(size=8, ratio=4).collate([{"c": "a b c d e f g h i j", "a": "yes"}], return_tensors="np")
    assert list(map(len, unpadded(batch["chunks"]["text"]))) == [8, 6]
    assert plain(batch["chunks"]["selected"]) == {"row": [0, 0, 1, 1], "col": [3, 7, 3, 5], "sizes": [2, 2]}
    assert plain(batch["placeholders"]) == {"row": [0] * 4, "col": [3, 4, 5, 6], "sizes": [4]}
    assert batch["labels"].tolist() == [[-100] * 10 + [3763]]


@pytest.mark.parametrize("seed", range(8))
def test_chunks_and_placeholders_equal_a_slow_oracle(seed):
    rng, tok = random.Random(seed), tokenizer(BERT)
    size, ratio, limit = rng.randint(3, 12), rng.randint(1, 5), rng.randint(12, 30)
    contexts = ["", *(sentence(rng, 1, 60) for _ in range(8))]
    records = [{"c": rng.choice(contexts), "a": "yes"} for _ in range(20)]

    def chunked(ids):
        chunks = [[101, *ids[start : start + size - 2], 102] for start in range(0, len(ids), size - 2)]
        return chunks, [sorted({*range(ratio - 1, len(chunk), ratio), len(chunk) - 1}) for chunk in chunks]

    data = plait.prepare(records, squeezing(limit, size=size, ratio=ratio), part_records=6)
    for batch in plait.Loader(data, batch_size=5, return_tensors="np"):
        chunks, selected, places = [], [], []
        for row, number in enumerate(batch.info.records):
            ids = tok(records[number]["c"], add_special_tokens=False)["input_ids"]
            fitting = (
                chunked(ids[: (keep + 1) // 2] + ids[len(ids) - keep // 2 :]) for keep in range(len(ids), -1, -1)
            )
            own, picks = next(fit for fit in fitting if sum(map(len, fit[1])) + 7 <= limit)
            chunks, selected, count = chunks + own, selected + picks, sum(map(len, picks))
            places += [(row, batch["input_ids"].shape[1] - 4 - count + n) for n in range(count)]
        assert unpadded(batch["chunks"]["text"]) == chunks
        assert batch["chunks"]["selected"]["col"].tolist() == [place for picks in selected for place in picks]
        assert (
            list(zip(batch["placeholders"]["row"].tolist(), batch["placeholders"]["col"].tolist(), strict=True))
            == places
        )


def test_each_record_draws_one_ratio_and_draws_it_again_in_inference():
    spec = squeezing(size=26, ratio=[1, 2, 4, 8])
    records = [{"c": f"{number} " + "a " * 21, "a": "yes"} for number in range(60)]
    sizes = spec.collate(records, return_tensors="np")["placeholders"]["sizes"].tolist()
    assert set(sizes) == {24, 12, 6, 3}
    assert spec.for_inference().collate(records, return_tensors="np")["placeholders"]["sizes"].tolist() == sizes


def test_chunks_may_select_any_positions():
    batch = squeezing(size=8, select=[0, -2]).collate([{"c": "a b c d e f g h", "a": "yes"}], return_tensors="np")
    assert batch["chunks"]["selected"]["col"].tolist() == [0, 6, 0, 2]
    assert batch["placeholders"]["sizes"].tolist() == [4]


def test_a_batch_without_chunks_keeps_its_dtypes():
    batch = squeezing().collate([{"c": "", "a": "yes"}], return_tensors="np")
    assert (batch["chunks"]["text"]["input_ids"].shape, batch["chunks"]["text"]["input_ids"].dtype) == (
        (0, 0),
        np.int64,
    )
    assert batch["placeholders"]["col"].dtype == np.int64


@pytest.mark.parametrize("name", [BERT, BART, T5])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"layout": "packed"}])
@pytest.mark.parametrize("cut", ["end", "start", "middle"])
@pytest.mark.parametrize("template", ["{c}", "text: {c}"])
def test_character_spans_follow_the_cut_and_the_layout(name, options, cut, template):
    rng, tok = random.Random(0), tokenizer(name)
    records = []
    for _ in range(30):
        before = sentence(rng, 1, 20) + " "
        context = f"{before}purple zebra {sentence(rng, 1, 20)}"
        records.append(
            {"q": sentence(rng, 1, 4), "c": context, "spans": [{"answer_start": len(before), "text": "purple zebra"}]}
        )
    text = Text("{q}", tok, pair=template, max_length=24, slots={"c": Slot(cut=cut)}, **options)
    batch = Spec({"s": text, "at": Positions("spans", "s", slot="c")}).collate(records, return_tensors="np")
    at, ids = batch["at"], batch["s"]["input_ids"]
    found = [
        tok.decode(ids[row, col : last + 1]).strip()
        for row, col, last in zip(at["row"], at["col"], at["last"], strict=True)
    ]
    assert set(found) == {"purple zebra"}
    assert len(found) == tok.decode(ids.ravel()).count("purple zebra") == at["sizes"].sum() < 30


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([4, 99], "is not within the 13 characters of 'c'"),
        ({"answer_start": [0], "text": ["two"]}, "'two' does not stand at character 0"),
        ("4-7", "a place is a character span"),
        ([8, 13], "the cut takes place 0"),
    ],
)
def test_a_faulty_span_is_refused(span, message):
    spec = Spec({"s": Text("{c}", tokenizer(BERT), max_length=4), "at": Positions("span", "s", cut="error")})
    with pytest.raises(plait.RecordError, match=message):
        spec.collate([{"c": "one two three", "span": span}], return_tensors="np")


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_many_rows_at_once_are_labelled_and_cut_as_each_is_alone(name):
    """With many rows, a byte-level tokenizer's offsets are counted from the ids."""
    rng = random.Random(0)
    pieces = [*WORDS, " ", "\n", "😀", "é", "e\u0301", "\x04", "\xad", "中文", *map(chr, range(128, 256, 7))]
    records = [{key: "x" + "".join(rng.choices(pieces, k=rng.randint(1, 9))) for key in "qa"} for _ in range(200)]
    slots = {"q": Slot(cut="middle"), "a": Slot(supervise=True, cut="start")}
    spec = Spec({"lm": Text("Q: {q}\nA:{a}", tokenizer(name), slots=slots, add_eos=True, max_length=20)})
    together = spec.collate(records, return_tensors="np")
    alone = [spec.collate([record], return_tensors="np") for record in records]
    for key in ("input_ids", "labels"):
        assert unpadded(together, key) == [batch[key][0].tolist() for batch in alone]


def test_a_tokenizer_that_truncates_on_the_left_is_followed_unless_the_slot_names_a_cut(tmp_path):
    tok, text = copy.deepcopy(tokenizer(BERT)), "owls hunt at night"
    tok.truncation_side = "left"
    for cut, oracle in ((None, tok), ("end", tokenizer(BERT))):
        Spec({"x": Text("{t}", tok, max_length=4, slots={"t": Slot(cut=cut)})}).save_pretrained(tmp_path)
        batch = Spec.from_pretrained(tmp_path).collate([{"t": text}], return_tensors="np")
        assert batch["input_ids"].tolist() == [oracle(text, truncation=True, max_length=4).input_ids]
