"""Tools and their calls, as people store them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from templates import all_of, assistant, call, chat_tokenizer, result, rows_of, tool, user

import plait

pytestmark = pytest.mark.newest
ARGUMENTS = {"town": "Oban"}
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
AS_TEXT = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}


def rows(name, source):
    tok = chat_tokenizer(name)
    batch, notes = all_of(source, plait.recipes.chat(tok))
    assert notes == {}
    return rows_of(tok, batch)


def with_turn(turn, **columns):
    return {"messages": [user("Rain?"), turn, result("Wet."), assistant("Yes.")], **columns}


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "glm4moe", "deepseekv3", "qwen3_coder"])
@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[call(json.dumps(ARGUMENTS))]),
        assistant("", tool_calls=json.dumps([call(ARGUMENTS)])),
        assistant("", tool_calls=[FUNCTION]),
        assistant("", tool_calls=[{"name": "weather", "args": ARGUMENTS}]),
        assistant("", tool_calls=[{"name": "weather", "input": ARGUMENTS}]),
        assistant(None, function_call=AS_TEXT),
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "function_call", "value": json.dumps([AS_TEXT])},
    ],
)
def test_every_spelling_of_a_call_gives_the_same_row(name, turn):
    found = rows(name, [with_turn(turn)])
    assert found == rows(name, [with_turn(assistant("", tool_calls=[call(ARGUMENTS)]))])
    assert "Oban" in found[0][1][0]
    assert '\\"' not in found[0][0]


@pytest.mark.parametrize("name", ["qwen3", "mistral_large_4", "inkling"])
def test_several_calls_in_a_turn_keep_the_control_tokens_between_them(name):
    tok, turn = chat_tokenizer(name), assistant("", tool_calls=[call(ARGUMENTS), call({"town": "Wick"})])
    batch, _ = all_of([{"messages": [user("a"), turn]}], plait.recipes.chat(tok))
    assert batch["input_ids"][0].tolist() == tok.apply_chat_template([user("a"), turn], return_dict=False)
    assert [("Oban" in run, "Wick" in run) for run in rows_of(tok, batch)[0][1]] == [(True, True)]


@pytest.mark.parametrize(("name", "is_wrapped"), [("gptoss", True), ("gemma4", True), ("qwen3", False)])
def test_bare_schemas_are_wrapped_only_where_the_template_needs_that(name, is_wrapped):
    tok, messages, bare = chat_tokenizer(name), [user("a"), assistant("b")], tool()["function"]
    expected = tok.apply_chat_template(messages, tools=[tool() if is_wrapped else bare], tokenize=False)
    for columns in ({"tools": json.dumps([bare])}, {"functions": [bare]}):
        assert rows(name, [{"messages": messages, **columns}])[0][0] == expected


def records_with_unlike_tools():
    turns = [assistant("", tool_calls=[call({key: "Oban"}, key)]) for key in ("town", "port")]
    return [with_turn(turn, tools=[tool(key, key)]) for turn, key in zip(turns, ("town", "port"), strict=True)]


def test_arrows_filler_nulls_reach_no_row(tmp_path):
    import datasets

    records, path = records_with_unlike_tools(), tmp_path / "chats.parquet"
    pq.write_table(table := pa.Table.from_pylist(records), path)
    dataset = datasets.Dataset(table)
    copying = plait.Source(path, map=lambda row: {"tools": row["tools"], "messages": [{**m} for m in row["messages"]]})
    for source in (path, dataset, dataset.to_iterable_dataset(), copying):
        assert rows("qwen3", source) == rows("qwen3", records)


def test_map_still_sees_arrows_nulls(tmp_path):
    pq.write_table(pa.Table.from_pylist(records_with_unlike_tools()), path := tmp_path / "chats.parquet")
    assert rows("qwen3", plait.Source(path, map=lambda row: None if row["messages"][0]["tool_calls"] else row))


def test_a_null_that_was_written_in_json_stays(tmp_path):
    import datasets

    records = [with_turn(assistant("", tool_calls=[call({"town": None})])), with_turn(assistant("b"))]
    whole = datasets.Features({"messages": datasets.List(datasets.Json())})
    texts = dict.fromkeys(("role", "name", "tool_call_id"), datasets.Value("string"))
    inner = datasets.Features(
        {"messages": datasets.List(texts | dict.fromkeys(("content", "tool_calls"), datasets.Json()))}
    )
    expected = rows("qwen3", records)
    assert '{"town": null}' in expected[0][0]
    for number, features in enumerate((whole, inner)):
        dataset = datasets.Dataset.from_list(records, features=features)
        dataset.to_parquet(path := tmp_path / f"{number}.parquet")
        for source in (dataset, path, plait.Source(path, map=dict)):
            assert rows("qwen3", source) == expected


def test_a_stop_token_in_a_calls_keys_does_not_end_its_turn():
    tok, turn = chat_tokenizer("qwen3"), assistant("", tool_calls=[call({"a<|im_end|>b": 1})])
    batch, _ = all_of([with_turn(turn)], plait.recipes.chat(tok))
    assert rows_of(tok, batch)[0][1][0].endswith('b": 1}}\n</tool_call><|im_end|>')
    assert (batch["labels"] == tok.convert_tokens_to_ids("<|im_end|>")).sum() == 2


def test_arguments_under_an_unknown_name_are_refused():
    with pytest.raises(plait.RecordError, match=r"has no arguments, but has \['kwargs'\]"):
        rows("qwen3", [with_turn(assistant("", tool_calls=[{"name": "weather", "kwargs": ARGUMENTS}]))])


def test_reasoning_may_stand_before_the_json_of_a_function_call():
    turn = {"from": "function_call", "value": "<think>\nHm.\n</think>\n\n" + json.dumps(FUNCTION)}
    expected = rows("qwen3", [with_turn(assistant("", thinking="Hm.", tool_calls=[FUNCTION]))])
    assert rows("qwen3", [with_turn(turn)]) == expected


@pytest.mark.parametrize("data", [{"mm": 3}, 22.5, [], [{"text": "Wet.", "page": 1}, {"text": "Dry.", "page": 2}]])
def test_a_result_that_is_data_arrives_whole_as_json(data):
    record = with_turn(assistant("", tool_calls=[FUNCTION]))
    record["messages"][2]["content"] = data
    assert f"<tool_response>\n{json.dumps(data)}\n" in rows("qwen3", [record])[0][0]


def left_arrow(records):
    return pa.Table.from_pylist(records).to_pylist()


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_the_schemas_tell_the_filler_nulls_in_rows_that_have_left_arrow(name):
    records = records_with_unlike_tools()
    records[0]["tools"][0]["function"]["parameters"]["properties"]["town"] |= {"enum": ["Oban"], "default": "Oban"}
    records[1]["tools"][0]["function"]["parameters"]["properties"]["town"] = {"type": "string", "description": "Or"}
    records[1]["tools"][0]["function"]["parameters"]["properties"] = dict(
        reversed(records[1]["tools"][0]["function"]["parameters"]["properties"].items())
    )
    assert rows(name, left_arrow(records)) == rows(name, records)


@pytest.mark.parametrize("schema", [None, {"type": "string", "nullable": True}])
def test_a_null_that_may_be_arrows_or_may_be_meant_is_refused(schema):
    records = records_with_unlike_tools()
    for record in records:
        record["tools"][0]["function"]["parameters"]["properties"] = {"town": schema, "port": schema}
    with pytest.raises(plait.RecordError, match=r"'port' is null.*Dataset itself"):
        rows("qwen3", left_arrow([record if schema else {"messages": record["messages"]} for record in records]))


@pytest.mark.parametrize("arguments", ['{"town": "Ob', '"Oban"', ["Oban"], "town=Oban"])
def test_broken_arguments_are_never_learnt_but_may_be_history(arguments):
    turn = assistant("", tool_calls=[call(arguments)])
    with pytest.raises(plait.RecordError, match=r"messages\[1\].*arguments are no JSON object"):
        rows("qwen3", [with_turn(turn)])
    [(text, runs)] = rows("qwen3", [with_turn(turn | {"weight": 0})])
    assert ("Ob" in text, "Ob" in "".join(runs)) == (True, False)


@pytest.mark.parametrize(("ids", "shown"), [(("b", "a"), ["Dry.", "Wet."]), (("b", None), ["Wet.", "Dry."])])
def test_results_follow_their_calls_if_each_names_its_own(ids, shown):
    calls = [call({"town": town}) | {"id": id} for id, town in (("a", "Oban"), ("b", "Perth"))]
    results = [
        {"role": "tool", "tool_call_id": id, "content": text} for id, text in zip(ids, ("Wet.", "Dry."), strict=True)
    ]
    record = {"messages": [user("Rain?"), assistant("", tool_calls=calls), *results, assistant("Yes.")]}
    tok = chat_tokenizer("qwen3")
    text = tok.decode(all_of([record], plait.recipes.chat(tok))[0]["input_ids"][0])
    assert sorted(shown, key=text.index) == shown
