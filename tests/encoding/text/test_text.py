"""Templates, pairs and cuts, compared with the tokenizer's own results and with a slow oracle."""

import copy
import random

import pytest
import transformers
from support import BART, BERT, GPT2, ROBERTA, SMOL, T5, WORDS, XLMR, plain, sentence, tokenizer, unpadded

import plait
from plait import Slot, Spec, Text

FAMILIES = [BERT, GPT2, T5, ROBERTA]
ODD = [
    *WORDS,
    "don't",
    "naïve",
    "東京",
    "🦉",
    "a\tb",
    "x\n\ny",
    "  ",
    "e.g.,",
    "{braces}",
    "ﬁn",
    "e\u0301",
    "...",
    "$3.50",
]


def odd_text(rng, most=12):
    return " ".join([rng.choice(WORDS), *rng.choices(ODD, k=rng.randint(0, most))])


def collate(field, records):
    return Spec({"text": field}).collate(records, return_tensors="np")


def supervised(batch, row=0):
    return [id for id in batch["labels"][row].tolist() if id != -100]


@pytest.mark.parametrize("name", [*FAMILIES, XLMR, SMOL])
@pytest.mark.parametrize("template", ["{a}", "query: {a}", "Q:{a}\nA: {b}.", "{a}{b}", '{{"k": "{b}"}} {a}'])
def test_uncut_text_has_the_ids_of_the_whole_rendered_text(name, template):
    rng, tok = random.Random(0), tokenizer(name)
    records = [{"a": odd_text(rng), "b": odd_text(rng)} for _ in range(40)]
    expected = tok([template.format(**record) for record in records])["input_ids"]
    assert unpadded(collate(Text(template, tok), records)) == expected


@pytest.mark.parametrize("name", [*FAMILIES, XLMR, SMOL])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [7, 16, 41])
def test_a_lone_slot_is_cut_as_the_tokenizer_truncates(name, side, limit):
    rng, tok = random.Random(limit), tokenizer(name)
    texts = [odd_text(rng, rng.choice([4, 40, 400])) for _ in range(40)] + [
        "unbelievably " * 300,
        "x" * 90 + " y z" * 90,
    ]
    whole = tok(texts, add_special_tokens=False)["input_ids"]
    framed = tok("a")["input_ids"]
    start = framed.index(tok("a", add_special_tokens=False)["input_ids"][0])
    before, after = framed[:start], framed[start + len(tok("a", add_special_tokens=False)["input_ids"]) :]
    room = limit - len(before) - len(after)
    expected = [before + (ids[:room] if side == "right" else ids[-room:]) + after for ids in whole]
    field = Text("{t}", tok, max_length=limit, slots={"t": Slot(cut="end" if side == "right" else "start")})
    assert unpadded(collate(field, [{"t": text} for text in texts])) == expected


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_equals_the_tokenizers_padded_batch(name, side):
    rng, tok = random.Random(1), copy.deepcopy(tokenizer(name))
    tok.padding_side = side
    firsts = [odd_text(rng, rng.choice([2, 9])) for _ in range(60)]
    seconds = [odd_text(rng, rng.choice([2, 12, 300])) for _ in range(59)] + [""]
    expected = tok(firsts, seconds, truncation=True, max_length=40, padding=True, pad_to_multiple_of=8)
    field = Text("{a}", tok, pair="{b}", max_length=40, pad_to_multiple_of=8, position_ids=False)
    assert plain(collate(field, [{"a": a, "b": b} for a, b in zip(firsts, seconds, strict=True)])) == dict(expected)


def slowly_cut(tok, literals, values, cuts, limit):
    """Take one token at a time from the slot that has the most left."""
    text, spans = literals[0], []
    for value, literal in zip(values, literals[1:], strict=True):
        spans.append((len(text), len(text) + len(value)))
        text += value + literal
    encoding = tok(text, return_offsets_mapping=True, return_special_tokens_mask=True)
    places = [
        (n, *place) for n, place in enumerate(encoding["offset_mapping"]) if not encoding["special_tokens_mask"][n]
    ]
    slots = [[n for n, a, b in places if start - 1 <= a and start < b <= end] for start, end in spans]
    left = [len(slot) for slot in slots]
    for _ in range(len(encoding["input_ids"]) - limit):
        left[max(range(len(slots)), key=lambda n: (left[n], -len(slots[n]), -n))] -= 1
    gone = set()
    for slot, keep, cut in zip(slots, left, cuts, strict=True):
        head = {"end": keep, "start": 0, "middle": (keep + 1) // 2}[cut]
        gone |= set(slot[head : head + len(slot) - keep])
    return [id for n, id in enumerate(encoding["input_ids"]) if n not in gone]


@pytest.mark.parametrize("name", [BERT, GPT2, T5, SMOL])
@pytest.mark.parametrize("seed", range(6))
def test_cuts_inside_a_template_equal_a_slow_oracle(name, seed):
    rng, tok = random.Random(seed), tokenizer(name)
    literals, cuts, limit = (
        ["Read: ", " Question: ", " Answer:"],
        rng.choices(["end", "start", "middle"], k=2),
        rng.randint(14, 50),
    )
    values = [[sentence(rng, 1, rng.choice([5, 40, 500])) for _ in cuts] for _ in range(25)]
    field = Text(
        "Read: {a} Question: {b} Answer:", tok, max_length=limit, slots={"a": Slot(cut=cuts[0]), "b": Slot(cut=cuts[1])}
    )
    batch = collate(field, [{"a": a, "b": b} for a, b in values])
    assert unpadded(batch) == [slowly_cut(tok, literals, pair, cuts, limit) for pair in values]


def test_a_lower_order_is_cut_first():
    tok = tokenizer(GPT2)
    field = Text("{a} | {b}", tok, max_length=7, slots={"b": Slot(order=-1)})
    assert tok.decode(collate(field, [{"a": "one two three four", "b": "red green blue"}])["input_ids"][0]) == (
        "one two three four | red green"
    )


def test_a_cut_spares_the_template_the_answer_and_its_end_token():
    tok = tokenizer(GPT2)
    field = Text("Q: {q}\nA: {a}", tok, max_length=10, add_eos=True, slots={"a": Slot(supervise=True)})
    batch = collate(field, [{"q": "one two three four five six seven " * 50, "a": "yes"}])
    assert tok.decode(batch["input_ids"][0]) == "Q: one two three\nA: yes<|endoftext|>"
    assert tok.decode(supervised(batch)) == " yes<|endoftext|>"


def test_an_answer_that_cannot_fit_is_an_error_or_a_counted_skip():
    spec = Spec({"lm": Text("{q} {a}", tokenizer(GPT2), max_length=4, slots={"a": Slot(supervise=True)})})
    records = [{"q": "why", "a": "no"}, {"q": "why", "a": "one two three four"}]
    with pytest.raises(
        plait.RecordError, match=r"record 1, field 'a': it takes 5 tokens .* limit is 4\. Raise max_length"
    ):
        spec.collate(records, return_tensors="np")
    with pytest.warns(UserWarning, match="1"):
        summary = plait.prepare(records, spec, on_error="skip").summary
    assert (summary.kept, summary.cut, summary.skipped, summary.reasons) == (1, 0, 1, {"too long": 1})


def test_a_token_that_merges_prompt_and_answer_is_supervised():
    tok = tokenizer(GPT2)
    batch = collate(Text("{p}{c}", tok, slots={"c": Slot(supervise=True)}), [{"p": "Answer: ", "c": "yes"}])
    assert batch["input_ids"].tolist() == [tok("Answer: yes")["input_ids"]]
    assert supervised(batch) == tok(" yes")["input_ids"]


@pytest.mark.parametrize("pad", ["<|endoftext|>", "!", " yes"])
def test_masks_and_labels_do_not_depend_on_the_pad_id(pad):
    tok = copy.deepcopy(tokenizer(GPT2))
    tok.pad_token = tok.convert_ids_to_tokens(tok(pad)["input_ids"][0])
    field = Text("{q}? {a}", tok, add_eos=True, slots={"a": Slot(supervise=True)})
    batch = collate(field, [{"q": "So", "a": "yes"}, {"q": "Is it so", "a": "no"}])
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0], [1] * 6]
    assert batch["labels"].tolist() == [[-100, -100, 3763, 50256, -100, -100], [-100] * 4 + [645, 50256]]


def test_shifted_labels_have_their_own_name_and_line_up_with_the_logits():
    field = Text("{q}? {a}", tokenizer(GPT2), add_eos=True, shift=True, slots={"a": Slot(supervise=True)})
    assert plain(collate(field, [{"q": "So", "a": "yes"}])) == {
        "input_ids": [[2396, 30, 3763]],
        "attention_mask": [[1, 1, 1]],
        "shift_labels": [[-100, 3763, 50256]],
    }


def test_left_padding_brings_position_ids_and_predicts_no_token_from_padding():
    batch = collate(Text("{t}", tokenizer(GPT2), supervise=True, padding_side="left"), [{"t": "a b"}, {"t": "a b c"}])
    assert batch["position_ids"].tolist() == [[0, 0, 1], [0, 1, 2]]
    assert batch["labels"].tolist() == [[-100, -100, 275], [-100, 275, 269]]


def test_a_fixed_width_is_also_the_limit():
    batch = collate(Text("{t}", tokenizer(BERT), width=5), [{"t": "a"}, {"t": "a b c d e f"}])
    assert batch["input_ids"].tolist() == [[101, 1037, 102, 0, 0], [101, 1037, 1038, 1039, 102]]


@pytest.mark.parametrize("name", [BERT, GPT2, T5, ROBERTA, XLMR, SMOL])
def test_a_records_text_never_becomes_a_control_token(name):
    tok = tokenizer(name)
    controls = set(tok.all_special_ids) - ({tok.unk_token_id} - {tok.eos_token_id})
    names = tok.convert_ids_to_tokens(sorted(controls))[:6]
    records = [{"a": f"what is {text} for?", "b": "x"} for text in names]
    records += [{"a": names[-1][:2], "b": names[-1][2:]}, {"a": "＜/s＞ \ufdd0", "b": "x"}]
    end = tok.sep_token or tok.eos_token
    expected = [id for id in tok(f"a{end}")["input_ids"] if id in controls]
    for ids in unpadded(collate(Text("{a}{b}" + end, tok), records)):
        assert [id for id in ids if id in controls] == expected


def test_escaped_text_reads_as_it_was_written_unless_the_slot_allows_control_tokens():
    tok, record = tokenizer(GPT2), {"t": "a<|endoftext|>b"}
    escaped = collate(Text("{t}", tok), [record])["input_ids"][0].tolist()
    assert escaped == tok(record["t"], split_special_tokens=True)["input_ids"]
    assert collate(Text("{t}", tok, slots={"t": Slot(escape=False)}), [record])["input_ids"].tolist() == [
        [64, 50256, 65]
    ]


def test_an_unknown_character_is_no_control_token_even_if_the_tokenizer_names_none():
    tok = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(BERT).backend_tokenizer)
    assert collate(Text("{t}", tok), [{"t": "🦉"}])["input_ids"].tolist() == [[101, 100, 102]]


def test_a_start_token_appears_once():
    tok = tokenizer(BART)
    assert collate(Text("<s>{t}", tok), [{"t": "owls"}])["input_ids"].tolist() == [tok("owls")["input_ids"]]


def test_a_template_takes_bare_ids_and_a_siblings_tokens_after_their_cut():
    tok = tokenizer(BART)
    spec = Spec(
        {
            "decoder": Text("{#2}{@source[:-1]} {a}", tok, special_tokens=False),
            "source": Text("{t}", tok, max_length=4),
        }
    )
    batch = spec.collate([{"t": "one two three", "a": "yes"}, {"t": "one", "a": "yes"}], return_tensors="np")
    assert [tok.decode(ids) for ids in unpadded(batch["decoder"])] == ["</s><s>one two yes", "</s><s>one yes"]


def test_columns_may_be_dotted_paths_and_numbers_and_are_never_templates_themselves():
    tok = tokenizer(GPT2)
    batch = collate(Text("{a.b} {c.0.d} {e.f}", tok), [{"a": {"b": "{c}"}, "c": [{"d": 7}], "e.f": "flat"}])
    assert tok.decode(batch["input_ids"][0]) == "{c} 7 flat"


def test_the_users_tokenizer_is_not_changed_and_later_changes_do_not_reach_the_spec():
    tok = transformers.AutoTokenizer.from_pretrained(GPT2)
    tok("a b c", truncation=True, max_length=2)
    before = tok.backend_tokenizer.to_str()
    spec = Spec({"text": Text("{t}", tok, max_length=3)})
    first = spec.collate([{"t": "a b c d"}, {"t": "a"}], return_tensors="np")
    assert (tok.pad_token, tok.backend_tokenizer.to_str()) == (None, before)
    assert first["input_ids"].tolist() == [[64, 275, 269], [64, 50256, 50256]]
    tok.padding_side = "left"
    tok.add_tokens(["a b"])
    assert plain(spec.collate([{"t": "a b c d"}, {"t": "a"}], return_tensors="np")) == plain(first)


def test_an_added_token_with_a_space_keeps_long_text_exact():
    tok = copy.deepcopy(tokenizer(GPT2))
    tok.add_tokens(["quiet boats drift"])
    texts = ["owls " * count + "quiet boats drift " * 40 for count in range(12)]
    batch = collate(Text("{t}", tok, max_length=9), [{"t": text} for text in texts])
    assert unpadded(batch) == [ids[:9] for ids in tok(texts)["input_ids"]]


def test_type_ids_follow_a_tokenizer_that_puts_its_class_token_last():
    from tokenizers.processors import TemplateProcessing

    backend = copy.deepcopy(tokenizer(BERT).backend_tokenizer)
    backend.post_processor = TemplateProcessing(
        single="$A [SEP] [CLS]:2", pair="$A [SEP] $B:1 [SEP]:1 [CLS]:2", special_tokens=[("[SEP]", 102), ("[CLS]", 101)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tok = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_input_names=names)
    firsts, seconds = ["a b c d e", "a"], ["x y", "x"]
    batch = collate(
        Text("{a}", tok, pair="{b}", max_length=8), [{"a": a, "b": b} for a, b in zip(firsts, seconds, strict=True)]
    )
    assert plain(batch) == dict(tok(firsts, seconds, truncation=True, max_length=8, padding=True))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"questoin": "a"}, "field 'question': it is missing. The nearest column is 'questoin'"),
        ({"question": None}, "field 'question': it is empty"),
        ({"question": ["a"]}, r"field 'question': it must be text, not \['a'\]"),
        ({"question": ""}, "field 'question': it gives no tokens"),
        ({"question": "a\ud83d"}, "half of a surrogate pair"),
        ("a", "a record is an object"),
    ],
)
def test_every_record_is_checked(record, message):
    with pytest.raises(plait.RecordError, match=f"^record 1.*{message}"):
        collate(Text("{question}", tokenizer(GPT2)), [{"question": "fine"}, record])
