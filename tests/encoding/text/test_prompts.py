"""The prompt at inference is the tokens before the answer's first label in training."""

import pytest
from support import BERT, GPT2, SMOL, T5, XLMR, tokenizer, unpadded
from templates import assistant, user

import plait
from plait import Group, Slot, Spec, Take, Text

ANSWERS = ["yes", "42", "é", "中文", "(a)", "-1", "😀"]


def prompts(spec, records, stream=lambda batch: batch):
    trained, asked = (stream(each.collate(records, return_tensors="np")) for each in (spec, spec.for_inference()))
    firsts = [[label != -100 for label in labels].index(True) for labels in unpadded(trained, "labels")]
    return [ids[:first] for ids, first in zip(unpadded(trained), firsts, strict=True)], unpadded(asked)


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, BERT, XLMR])
@pytest.mark.parametrize("space", [" ", "  ", "\n", " \n"])
@pytest.mark.parametrize("copies", [1, 10], ids=["few", "many"])
def test_whatever_the_answers_first_character(name, space, copies):
    spec = Spec({"lm": Text("{q} A:" + space + "{a}", tokenizer(name), slots={"a": Slot(supervise=True)})})
    records = [{"q": f"Né 中 {n}?", "a": answer} for answer in ANSWERS for n in range(copies)]
    for record, trained, asked in zip(records, *prompts(spec, records), strict=True):
        if trained != asked:  # a tokenizer that splits digits off makes one token of the two spaces before them
            assert (len(space), record["a"]) == (2, "42")
            assert "another prompt" in plait.inspect([record], spec).to_dict()["findings"][0]


def test_in_a_chat_whose_generation_prompt_ends_on_a_space():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '<|im_end|>' }}{% endfor %}"
    spec = plait.recipes.chat(tokenizer(SMOL), chat_template=template + "{{ 'assistant: ' if add_generation_prompt }}")
    trained, asked = prompts(spec, [{"messages": [user("Q"), assistant(answer)]} for answer in ANSWERS])
    assert trained == asked


def test_in_a_group_with_choices_which_then_needs_no_answer():
    text = Text("{query} {text}? {label}", tokenizer(SMOL), slots={"label": Slot(choices=["1", "yes"])})
    spec = Spec({"docs": Group(Take("docs"), {"text": text})})
    record = {"query": "q", "docs": [{"text": "a", "label": "1"}, {"text": "b c", "label": "yes"}]}
    trained, asked = prompts(spec, [record], lambda batch: batch["docs"]["text"])
    unlabelled = spec.for_inference().collate([{"query": "q", "docs": ["a", "b c"]}], return_tensors="np")["docs"]
    assert trained == asked == unpadded(unlabelled["text"])
    assert unlabelled["choices"]["gold"].tolist() == [-1, -1]
    assert tokenizer(SMOL).batch_decode(unlabelled["choices"]["ids"][:1]) == [" 1"]


@pytest.mark.parametrize(("prompt", "completion"), [("The wor", "ld"), ("Say:\n\n", " so")])
def test_inspect_says_where_an_answer_changes_the_prompts_last_token(prompt, completion):
    spec, records = plait.recipes.chat(tokenizer(GPT2)), [{"prompt": prompt, "completion": completion}]
    trained, asked = prompts(spec, records)
    assert trained != asked
    assert "inference will see another prompt" in plait.inspect(records, spec).to_dict()["findings"][0]


def test_a_shifted_streams_prompt_keeps_to_its_limit():
    spec = Spec({"lm": Text("{q} {a}", tokenizer(GPT2), slots={"a": Slot(supervise=True)}, shift=True, max_length=8)})
    assert spec.for_inference().collate([{"q": "word " * 20}], return_tensors="np")["input_ids"].shape == (1, 8)


def test_a_choice_that_takes_in_the_prompts_text_is_refused_in_inference():
    spec = Spec({"lm": Text("{q}\nA:{a}", tokenizer(GPT2), slots={"a": Slot(choices=["-1", "+1"])})})
    with pytest.raises(plait.RecordError, match="'-1' merges with the end of the prompt"):
        spec.for_inference().collate([{"q": "So?"}], return_tensors="np")


def test_an_empty_answer_does_not_teach_the_space_before_it():
    spec = Spec({"lm": Text("{q} A: {a}", tokenizer(GPT2), slots={"a": Slot(supervise=True)})})
    assert (spec.collate([{"q": "So?", "a": ""}], return_tensors="np")["labels"] == -100).all()
