"""What a template would drop is a bad record, unless the user allows it."""

import pytest
from support import GPT2, SMOL, tokenizer
from templates import all_of, assistant, call, chat_tokenizer, result, rows_of, system, tool, user

import plait
from plait import recipes

THINKING = [user("Tree?"), assistant("Oak.", reasoning_content="Gone.")]
CALLING = assistant("Gone.", tool_calls=[call({"town": "Oban"})])
PLAIN = [user("a"), assistant("b")]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def with_parameters(parameters):
    return [{"name": "weather", "description": "Tells the weather", "parameters": parameters}]


def with_properties(**properties):
    return with_parameters({"type": "object", "properties": properties})


def rows(tok, record, spec=None, **options):
    return rows_of(tok, all_of([record], spec or recipes.chat(tok, **options))[0])


TEXT = {"type": "string", "description": "Gone."}
EITHER = {"description": "Where", "anyOf": [{"type": "object", "properties": {"town": TEXT}}, {"type": "string"}]}


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "messages", "tools", "kind", "what"),
    [
        ("qwen3", [*THINKING, *PLAIN], None, "reasoning", "reasoning"),
        ("qwen2_5", THINKING, None, "reasoning", "reasoning"),
        ("deepseek_r1_distill", [user("a"), assistant("<think>Gone.</think>Oak.")], None, "reasoning", "reasoning"),
        ("llama3_1", [user("a"), CALLING], None, "text", "text beside a tool call"),
        ("gptoss", [*PLAIN, system("Gone."), *PLAIN], None, "system", "system message"),
        ("phi4_mini", PLAIN, [tool(description="Gone.")], "schema", "the record's tools"),
        ("gemma4_v2", PLAIN, with_properties(type=TEXT), "schema", "parameter 'type' of the tool 'weather'"),
        ("gptoss", PLAIN, with_parameters({"town": TEXT}), "schema", "parameter 'town'"),
        ("gptoss", PLAIN, with_properties(place=EITHER), "schema", "parameter 'town'"),
    ],
)
def test_each_kind_is_refused_until_it_is_allowed(name, messages, tools, kind, what):
    tok, record = chat_tokenizer(name), {"messages": messages, "tools": tools}
    others = {"reasoning", "system", "text", "schema"} - {kind}
    with pytest.raises(plait.RecordError, match=rf"would drop .*{what}.*allow_dropped=\['{kind}'\]"):
        rows(tok, record, allow_dropped=others)
    [(text, runs)] = rows(tok, record, allow_dropped=[kind])
    assert runs
    assert "Gone." not in text


@pytest.mark.parametrize(
    ("shown", "lost"),
    [
        ("{{ tools[0] | tojson }}", "the tool 'tide'"),
        ("{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}", "the parameter 'town'"),
        ("{% for t in tools %}{{ t.function.name }}{{ t.function.parameters }}{% endfor %}", "the description"),
    ],
)
def test_a_name_that_only_the_chat_mentions_is_not_taken_for_the_schemas(shown, lost):
    record = {"messages": [user("The tide in this town?"), assistant("No tide.")], "tools": [tool(), tool("tide")]}
    with pytest.raises(plait.RecordError, match=lost):
        rows(tokenizer(SMOL), record, chat_template="{% if tools %}" + shown + "{% endif %}" + TURNS)


def test_an_argument_that_is_no_text_is_accounted_for():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}"
    record = {"messages": [user("a"), assistant("", tool_calls=[call({"days": 3})])]}
    with pytest.raises(plait.RecordError, match="would drop a tool call's argument 'days'"):
        rows(tokenizer(SMOL), record, chat_template=TURNS.replace("<|im_end|>", calls + "<|im_end|>"))


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "messages"),
    [("qwen3", [*THINKING, *PLAIN]), ("gptoss", [user("a"), CALLING, result("Wet."), assistant("b")])],
)
def test_what_only_the_history_loses_is_learnt_in_a_row_of_its_own(name, messages):
    tok, record = chat_tokenizer(name), {"messages": messages}
    with pytest.raises(plait.RecordError, match="turns='split'"):
        rows(tok, record)
    first, last = rows(tok, record, turns="split")
    assert ("Gone." in first[1][0], "Gone." in last[0]) == (True, False)
    assert rows(tok, record, supervise="last") == [last]


@pytest.mark.parametrize(
    ("make", "record"),
    [
        (recipes.preference, {"prompt": THINKING[:1], "chosen": THINKING[1:], "rejected": PLAIN[1:]}),
        (recipes.compression, {"context": "x", "messages": THINKING}),
        (lambda tok, **more: recipes.context(tok, context_tokenizer=tokenizer(GPT2), **more), {"messages": THINKING}),
    ],
)
def test_every_recipe_with_chats_takes_the_option_and_saves_it(make, record, tmp_path):
    with pytest.raises(plait.RecordError, match="allow_dropped"):
        make(tokenizer(SMOL)).collate([record], return_tensors="np")
    make(tokenizer(SMOL), allow_dropped="reasoning").save_pretrained(tmp_path)
    assert plait.Spec.from_pretrained(tmp_path).collate([record], return_tensors="np")


def test_the_kinds_are_checked_and_their_order_does_not_matter():
    tok = tokenizer(SMOL)
    assert recipes.chat(tok, allow_dropped=["text", "system"]) == recipes.chat(tok, allow_dropped=("system", "text"))
    assert recipes.chat(tok, allow_dropped=[]) == recipes.chat(tok)
    for wrong in (["reasonning"], True):
        with pytest.raises(plait.SpecError, match="'reasoning'"):
            recipes.chat(tok, allow_dropped=wrong)
