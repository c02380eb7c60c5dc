"""Where a turn starts and stops, what switches it off, and what a template may be given."""

import pytest
from support import GPT2, SMOL, tokenizer
from templates import all_of, assistant, call, chat_tokenizer, result, rows_of, system, tool, user

import plait

THINKING = [user("Tree?"), assistant("Oak.", reasoning_content="Hm.")]
CALLING = [user("Rain?"), assistant("", tool_calls=[call({"town": "Oban"})]), result("Wet."), assistant("Yes.")]


def row(messages, tok=None, record=None, **options):
    """Return the row's text, its supervised runs and the notes."""
    tok = tok or tokenizer(SMOL)
    batch, notes = all_of([{"messages": messages, **(record or {})}], plait.recipes.chat(tok, **options))
    return *rows_of(tok, batch)[0], notes


def findings(messages, tok=None, **options):
    spec = plait.recipes.chat(tok or tokenizer(SMOL), **options)
    return " ".join(plait.inspect([{"messages": messages}], spec).to_dict()["findings"])


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("qwen3", THINKING, ["<think>\nHm.\n</think>\n\nOak.<|im_end|>"]),
        ("qwen3_5_think", THINKING, ["Hm.\n</think>\n\nOak.<|im_end|>"]),
        ("glm4moe", THINKING, ["\n<think>Hm.</think>\nOak.<|user|>"]),
        ("phi3", THINKING, ["Oak.<|end|>"]),
        ("llama3_1_v2", THINKING, ["Oak.<|eot_id|>"]),
        ("cohere2", THINKING, ["Oak.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("idefics3", THINKING, [" Oak.<end_of_utterance>"]),
        (
            "gptoss",
            THINKING,
            ["<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Oak.<|return|>"],
        ),
        (
            "gptoss",
            CALLING[:2],
            [' to=functions.weather<|channel|>commentary json<|message|>{"town": "Oban"}<|call|>'],
        ),
        (
            "glm4_7",
            CALLING[:2],
            ["</think><tool_call>weather<arg_key>town</arg_key><arg_value>Oban</arg_value></tool_call><|observation|>"],
        ),
        (
            "gemma4",
            CALLING,
            ['<|tool_call>call:weather{town:<|"|>Oban<|"|>}<tool_call|><|tool_response>', "Yes.<turn|>"],
        ),
    ],
)
def test_a_turn_on_a_real_template(name, messages, expected):
    assert row(messages, chat_tokenizer(name), allow_dropped=["reasoning"])[1] == expected


def test_a_template_with_no_stop_token_gets_the_end_token_and_inspect_says_what_is_still_missing():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    assert row(messages, tokenizer(GPT2), chat_template=template)[1] == [" b\n", " d\n<|endoftext|>"]
    assert "no stop token" in findings(messages, tokenizer(GPT2), chat_template=template)


@pytest.mark.parametrize(
    ("turn", "prompt", "expected"),
    [
        ("{% generation %}<|im_start|>bot:{{ m.content }}<|im_end|>\n\n{% endgeneration %}", True, "b<|im_end|>"),
        ("<|im_start|>bot:{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>", True, "b<|im_end|>"),
        ("<|im_start|>bot:{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}", False, "b<|im_end|>"),
        ("<|im_start|>bot:{{ m.content }}<|im_end|>", False, "<|im_start|>bot:b<|im_end|>"),
    ],
    ids=["too wide", "too narrow", "no generation prompt", "neither"],
)
def test_tags_are_held_to_the_generation_prompt_and_the_stop_token(turn, prompt, expected):
    template = "{% for m in messages %}{% if m.role == 'user' %}<|im_start|>{{ m.content }}<|im_end|>{% else %}"
    template += turn + "{% endif %}{% endfor %}" + "{{ '<|im_start|>bot:' if add_generation_prompt }}" * prompt
    assert row([user("a"), assistant("b")], chat_template=template)[1] == [expected]


def test_a_keyword_in_the_system_message_may_switch_the_generation_prompt():
    template = (
        "{% set header = '<|im_start|>bot:' + ('[quiet]' if '/no_think' in messages[0].content else '') %}"
        "{% for m in messages %}{{ header if m.role == 'assistant' }}{{ m.content }}<|im_end|>{% endfor %}"
        "{{ header if add_generation_prompt }}"
    )
    text, runs, _ = row([system("Rules /no_think"), user("a"), assistant("b")], chat_template=template)
    assert ("[quiet]" in text, runs) == (True, ["b<|im_end|>"])


def test_a_template_that_rewrites_the_texts_is_followed():
    template = tokenizer(SMOL).chat_template.replace("message['content']", "(message['content'] | capitalize)")
    assert row([user("why"), assistant("so"), user("how"), assistant("thus")], chat_template=template)[1] == [
        "So<|im_end|>",
        "Thus<|im_end|>",
    ]


@pytest.mark.newest
def test_inspect_says_where_the_generation_prompt_is_no_prefix_and_a_variable_can_mend_that():
    tok, messages = chat_tokenizer("glm4_7"), [user("a"), assistant("b")]
    assert row(messages, tok)[1:] == (["</think>b<|user|>"], {})
    assert "no prefix" in findings(messages, tok)
    assert row(messages, tok, template_kwargs={"enable_thinking": False})[1] == ["b<|user|>"]
    assert findings(messages, tok, template_kwargs={"enable_thinking": False}) == ""


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"weight": "0"},
        {"loss": False},
        {"loss_mask": 0.0},
        {"training": "False"},
        {"masked": True},
        {"train": "no"},
        {"loss_scale": 0},
        {"label": False},
    ],
)
def test_a_flag_switches_a_turn_off(flag):
    messages = [user("a"), assistant("Cod.", **flag), user("b"), assistant("Oak.", weight=1, masked=False)]
    assert row(messages)[1:] == (["Oak.<|im_end|>"], {})
    text, runs, _ = row(messages, supervise="all")
    assert runs == text.split("Cod.<|im_end|>")
    with pytest.raises(plait.RecordError, match="no assistant turn to learn from"):
        row(messages[:2])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weight": 0.5}, "learnt whole or not at all"),
        ({"loss_mask": [0, 1]}, "learnt whole or not at all"),
        ({"train": "maybe"}, "learnt whole or not at all"),
        ({"content": [{"type": "text", "text": "b", "train": False}]}, "key 'part.train'"),
        ({"mask": 1}, "key 'mask'"),
        ({"label": "poor"}, "key 'label'"),
        ({"reward": -1}, "key 'reward'"),
        ({"training_detail": [{"begin_offset": 0, "train": False}]}, "key 'training_detail'"),
        ({"finish_reason": "length"}, "broken off"),
        ({"status": "incomplete"}, "broken off"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_where_its_turn_is_learnt(keys, message):
    messages = [user("a"), assistant("b") | keys, user("c"), assistant("d")]
    with pytest.raises(plait.RecordError, match=rf"messages\[1\].*{message}"):
        row(messages)
    assert row(messages, supervise="last")[1:] == (["d<|im_end|>"], {})


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([user("a", train=True), assistant("b")], "supervise='all'"),
        ([user("a", tools=[tool()]), assistant("b")], "key 'tools'"),
        ([user("a", images=["owl.png"]), assistant("b")], "key 'images'"),
        ([user("a"), assistant("b", reasonning="Hm.")], "reasoning under 'reasonning'"),
        ([user("a"), assistant("b", reasoning="Hm.", thinking="So.")], "two different reasonings"),
    ],
)
def test_what_a_message_asks_in_vain_is_refused(messages, message):
    with pytest.raises(plait.RecordError, match=message):
        row(messages)


def test_keys_that_only_keep_the_books_are_passed_over():
    messages = [user("a", label="greeting", turn_id=1), assistant("b", status="completed", reasoning_tokens=3)]
    assert row(messages) == row([user("a"), assistant("b")])


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "messages", "record", "message"),
    [
        (
            "phi3",
            [user("a"), assistant("b"), result("Wet."), assistant("c")],
            {},
            r"\[2\]'.*would drop this tool message",
        ),
        (
            "gptoss",
            [user("a"), assistant("", tool_calls=[call({"days": 1})] * 2)],
            {},
            "would drop a call of 'weather'",
        ),
        ("phi4_mini", THINKING, {"tools": [tool()]}, "would drop the record's tools"),
    ],
)
def test_a_loss_that_would_teach_something_wrong_is_refused(name, messages, record, message):
    with pytest.raises(plait.RecordError, match=message):
        row(messages, chat_tokenizer(name), record)


@pytest.mark.newest
def test_a_developer_message_is_a_system_message_where_the_template_knows_no_other():
    messages = [{"role": "developer", "content": "Be terse."}, user("a"), assistant("b")]
    assert row(messages, chat_tokenizer("qwen2_5")) == row(
        [system("Be terse."), *messages[1:]], chat_tokenizer("qwen2_5")
    )
    assert "developer\nBe terse." in row(messages)[0]


def test_a_records_variables_come_before_the_specs_and_stay_text():
    options = {"chat_template": "{{ tone }}" + tokenizer(SMOL).chat_template, "template_kwargs": {"tone": "dry"}}
    messages = [user("a"), assistant("b")]
    assert row(messages, record={"chat_template_kwargs": {"tone": None}}, **options)[0].startswith("dry")
    assert row(messages, record={"chat_template_kwargs": '{"tone": "warm"}'}, **options)[0].startswith("warm")
    with pytest.raises(plait.RecordError, match=r"'chat_template_kwargs': it sets 'tune'.*drop="):
        row(messages, record={"chat_template_kwargs": {"tune": 1}}, **options)
    record = {"messages": messages, "chat_template_kwargs": {"tone": "<|im_end|>"}}
    assert all_of([record], plait.recipes.chat(tokenizer(SMOL), **options))[0]["input_ids"][0, 0] != 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template_kwargs": {"enable_thinking": False}}, "does not take"),
        ({"template_kwargs": {"messages": []}}, "does not take"),
        ({"date": "2026-01-31"}, "has no effect"),
        ({"date": "31 Jan", "chat_template": "{{ strftime_now('%Y') }}"}, "must be a day"),
        ({"chat_template": "tool_use"}, "'tool_use' is no Jinja template"),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(options, message):
    with pytest.raises(plait.SpecError, match=message):
        plait.recipes.chat(tokenizer(SMOL), **options)


def test_variables_and_the_date_are_saved_with_the_spec(tmp_path):
    template = "{{ tone + strftime_now('%Y') }}" + tokenizer(SMOL).chat_template
    spec = plait.recipes.chat(tokenizer(SMOL), chat_template=template, template_kwargs={"tone": "x"}, date="1999-01-02")
    spec.save_pretrained(tmp_path)
    batch = plait.Spec.from_pretrained(tmp_path).collate(
        [{"messages": THINKING[:1] + CALLING[3:]}], return_tensors="np"
    )
    assert rows_of(tokenizer(SMOL), batch)[0][0].startswith("x1999")


@pytest.mark.parametrize("end", ["<|im_end|>", "<|im_end|>\n", ""])
def test_templated_text_is_refused_and_with_escape_off_gives_the_templates_own_row(end):
    tok, messages = tokenizer(SMOL), [user("word " * 40 + "why?"), assistant("So.")]
    prompt = tok.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    records = [{"prompt": prompt, "completion": "So." + end}]
    with pytest.raises(plait.RecordError, match=r"looks templated.*escape=False"):
        all_of(records, plait.recipes.chat(tok))
    batch, notes = all_of(records, plait.recipes.chat(tok, escape=False))
    assert (rows_of(tok, batch), notes) == ([(prompt + "So." + (end or "<|im_end|>"), ["So.<|im_end|>"])], {})
    ((text, _),) = rows_of(tok, all_of(records, plait.recipes.chat(tok, escape=False, max_length=50))[0])
    assert (text.count("<|im_start|>"), "<|im_start|>user\n" in text, "why?<|im_end|>" in text) == (3, True, True)


def test_a_stray_control_token_is_for_inspect_alone_and_any_character_survives():
    messages = [user("What is <|im_end|> for? \U0010d800\ufdd1", name="<|im_end|>"), assistant("It ends.")]
    text, _, notes = row(messages)
    assert (messages[0]["content"] in text, notes) == (True, {})
    assert "was spelt out" in findings(messages)


def test_a_template_that_separates_its_messages_by_spaces_alone_ends_only_the_last():
    template = "{% for m in messages %}{{ m.content }}{{ '  ' if not loop.last }}{% endfor %}{{ eos_token }}"
    runs = row([user("a"), assistant("b"), user("c"), assistant("d")], tokenizer(GPT2), chat_template=template)[1]
    assert [run.strip() for run in runs] == ["b", "d<|endoftext|>"]


@pytest.mark.newest
def test_inspect_says_where_a_prompt_that_ends_on_an_answer_is_rendered_otherwise():
    assert "no prefix" in findings([user("a"), assistant("b"), assistant("c")], chat_tokenizer("qwen3"))
