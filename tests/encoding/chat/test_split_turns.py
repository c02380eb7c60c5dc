import warnings

import pytest
from support import SMOL, plain, tokenizer, unpadded

import plait

# As Qwen3's does, it shows only the reasoning that follows the last question.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [
    message
    for n in range(3)
    for message in (
        {"role": "user", "content": f"question {n}"},
        {"role": "assistant", "content": f"answer {n}", "reasoning_content": f"thought {n}"},
    )
]


def chat(**options):
    return plait.recipes.chat(SMOL, chat_template=FORGETFUL, **options)


def test_each_turn_is_a_row_as_the_model_saw_it_then():
    with warnings.catch_warnings(action="error"):
        data = plait.prepare(
            [{"messages": CHAT}, {"prompt": "a", "completion": " b"}, {"messages": CHAT}], chat(turns="split")
        )
    tok, batch = tokenizer(SMOL), data[2]
    for n, (ids, labels) in enumerate(zip(unpadded(batch), unpadded(batch, "labels"), strict=True)):
        assert tok.decode(ids) == tok.apply_chat_template(CHAT[: 2 * n + 2], chat_template=FORGETFUL, tokenize=False)
        assert tok.decode([id for id in labels if id != -100]) == f"<think>thought {n}</think>answer {n}<|im_end|>"
    assert batch.info.windows.tolist() == [0, 1, 2]
    assert (len(data), len(plait.Loader(data, batch_size=1))) == (3, 7)


def test_the_error_on_dropped_reasoning_names_the_cure():
    with pytest.raises(plait.RecordError, match=r"messages\[1\].*reasoning.*turns='split'"):
        plait.prepare([{"messages": CHAT}], chat())


def test_a_turn_that_is_switched_off_has_no_row_and_each_row_is_cut_by_itself():
    messages = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:], CHAT[0]]
    batch = chat(turns="split", max_length=40).collate([{"messages": messages}], return_tensors="np")
    prefixes = [{"messages": messages[:4]}, {"messages": messages[:6]}]
    assert plain(batch) == plain(chat(supervise="last", max_length=40).collate(prefixes, return_tensors="np"))


def test_inference_has_one_row_a_record():
    batch = chat(turns="split").for_inference().collate([{"messages": CHAT}], return_tensors="np")
    last = unpadded(chat(turns="split").collate([{"messages": CHAT}], return_tensors="np"))[-1]
    [prompt] = unpadded(batch)
    assert prompt == last[: len(prompt)]


def test_a_fault_in_one_turn_is_its_records():
    long = [*CHAT[:2], CHAT[2], {"role": "assistant", "content": "owl " * 99}]
    records = [{"messages": long}, {"messages": CHAT[:1]}, {"messages": CHAT[:2]}]
    with pytest.warns(UserWarning, match="Skipped 2 of 3"):
        data = plait.prepare(records, chat(turns="split", max_length=50), on_error="skip")
    assert data.summary.reasons == {"too long": 1, "no answer": 1}
    assert [batch.info.records.tolist() for batch in plait.Loader(data, batch_size=9, return_tensors="np")] == [[2]]


def test_split_turns_leave_no_choice_of_what_is_supervised():
    with pytest.raises(plait.SpecError, match="Leave out supervise='all'"):
        chat(turns="split", supervise="all")
