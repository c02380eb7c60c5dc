"""One chat, and one preference pair, as each provider stores it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SMOL, tokenizer
from templates import all_of, assistant, chat_tokenizer, rows_of, system, tool, user

import plait
from plait import recipes

SCHEMA = tool()["function"]
PARAMETERS = SCHEMA["parameters"]
NAMED = {"name": "weather", "description": SCHEMA["description"]}
TOWNS, RESULTS = {"call00001": "Oban", "call00002": "Wick"}, {"call00002": '{"mm": 0}', "call00001": '{"mm": 3}'}

OPENAI = {
    "tools": [tool()],
    "messages": [
        system("Be brief."),
        user("Rain?"),
        assistant(
            "Wait.",
            reasoning_content="Hm.",
            tool_calls=[
                {"id": id, "type": "function", "function": {"name": "weather", "arguments": {"town": town}}}
                for id, town in TOWNS.items()
            ],
        ),
        *({"role": "tool", "content": RESULTS[id], "name": "weather", "tool_call_id": id} for id in TOWNS),
        assistant("In Oban."),
    ],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [NAMED | {"input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        user([{"type": "text", "text": "Rain?"}]),
        assistant(
            [
                {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
                {"type": "redacted_thinking", "data": "c2VjcmV0"},
                {"type": "text", "text": "Wait."},
                *({"type": "tool_use", "id": id, "name": "weather", "input": {"town": t}} for id, t in TOWNS.items()),
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in RESULTS.items()]),
        assistant([{"type": "text", "text": "In Oban."}]),
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", **SCHEMA}],
    "input": [
        user([{"type": "input_text", "text": "Rain?"}]),
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        assistant([{"type": "output_text", "text": "Wait.", "annotations": []}], type="message", phase="commentary"),
        *(
            {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps({"town": town})}
            for id, town in TOWNS.items()
        ),
        *({"type": "function_call_output", "call_id": id, "output": text} for id, text in RESULTS.items()),
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "c2VjcmV0"},
        assistant([{"type": "output_text", "text": "In Oban."}], type="message", status="completed"),
    ],
}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
    "tools": [
        {
            "functionDeclarations": [
                json.loads(json.dumps(SCHEMA).replace("object", "OBJECT").replace("string", "STRING"))
            ]
        }
    ],
    "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    "contents": [
        {"role": "user", "parts": [{"text": "Rain?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hm.", "thought": True},
                {"text": "Wait.", "thoughtSignature": "c2ln"},
                *({"functionCall": {"id": id, "name": "weather", "args": {"town": t}}} for id, t in TOWNS.items()),
            ],
        },
        {
            "parts": [
                {"functionResponse": {"id": id, "name": "weather", "response": json.loads(text)}}
                for id, text in RESULTS.items()
            ]
        },
        {"role": "model", "parts": [{"text": "In Oban."}]},
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": PARAMETERS}}}]},
    "messages": [
        user([{"text": "Rain?"}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                {"text": "Wait."},
                *({"toolUse": {"toolUseId": id, "name": "weather", "input": {"town": t}}} for id, t in TOWNS.items()),
            ]
        ),
        user([{"toolResult": {"toolUseId": id, "content": [{"json": json.loads(t)}]}} for id, t in RESULTS.items()]),
        assistant([{"text": "In Oban."}]),
    ],
}
SWIFT = {
    "system_prompt": "Be brief.",
    "tools": json.dumps([tool()]),
    "messages": [
        user("Rain?"),
        assistant("<think>\nHm.\n</think>\n\nWait."),
        *(
            {"role": "tool_call", "content": json.dumps({"name": "weather", "arguments": {"town": town}})}
            for town in TOWNS.values()
        ),
        *({"role": "tool_response", "content": RESULTS[id]} for id in TOWNS),
        assistant("In Oban.", loss=True),
    ],
}
HARMONY = OPENAI | {
    "messages": [
        *OPENAI["messages"][:2],
        assistant("Hm.", channel="analysis"),
        assistant("Wait.", channel="commentary"),
        *(
            assistant(json.dumps({"town": town}), channel="commentary", recipient="functions.weather")
            for town in TOWNS.values()
        ),
        *OPENAI["messages"][3:5],
        assistant("In Oban.", channel="final"),
    ]
}
PROVIDERS = {"Anthropic": ANTHROPIC, "Responses": RESPONSES, "Gemini": GEMINI, "Bedrock": BEDROCK}


def rows(source, name=None, **options):
    tok = chat_tokenizer(name) if name else tokenizer(SMOL)
    return rows_of(tok, all_of([source] if isinstance(source, dict) else source, recipes.chat(tok, **options))[0])


@pytest.mark.newest
@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gemma4", "qwen3_5_think"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_providers_chat_gives_the_row_of_its_messages(provider, name):
    assert rows(PROVIDERS[provider], name) == rows(OPENAI, name)


@pytest.mark.newest
@pytest.mark.parametrize("record", [SWIFT, HARMONY], ids=["ms-swift", "Harmony"])
def test_calls_in_messages_of_their_own_join_their_turn(record):
    assert rows(record, "qwen3") == rows(OPENAI, "qwen3")


@pytest.mark.newest
@pytest.mark.parametrize("provider", ["Anthropic", "Gemini", "Bedrock"])
def test_a_providers_chats_come_out_of_arrow_as_they_went_in(provider, tmp_path):
    records = [PROVIDERS[provider], json.loads(json.dumps(PROVIDERS[provider]).replace("town", "port"))]
    pq.write_table(table := pa.Table.from_pylist(records), path := tmp_path / "chats.parquet")
    assert rows(path, "qwen3") == rows(table.to_pylist(), "qwen3") == rows(records, "qwen3")


@pytest.mark.newest
def test_a_chat_field_reads_a_providers_messages_without_a_recipe():
    tok, record = chat_tokenizer("qwen3"), {key: ANTHROPIC[key] for key in ("messages", "tools")}
    batch, _ = all_of([record], plait.Spec({"chat": plait.Chat("messages", tok)}))
    assert rows_of(tok, batch) == rows(record, "qwen3")


@pytest.mark.parametrize(
    "record",
    [
        {"system": "S", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"system": "S", "history": [["a", "b"]], "query": "c", "response": "d"},
        {"system": "S", "messages": [user("a"), assistant(None, refusal="b"), user("c"), assistant("d")]},
        {
            "messages": [
                system("S"),
                user("a"),
                assistant([{"type": "refusal", "refusal": "b"}]),
                user("c"),
                assistant("d"),
            ]
        },
    ],
)
def test_more_ways_to_hold_two_exchanges(record):
    assert rows(record) == rows({"messages": [system("S"), user("a"), assistant("b"), user("c"), assistant("d")]})


def test_a_response_is_learnt_and_its_input_is_the_prompt():
    output = [assistant([{"type": "output_text", "text": "d"}], type="message")]
    asked = [user("a"), assistant("b"), user("c")]
    assert rows({"input": asked, "output": output}) == rows({"prompt": asked, "completion": "d"})
    assert rows({"input": "c", "output": output}) == rows({"messages": [user("c"), assistant("d")]})
    with pytest.raises(plait.RecordError, match="goes on from an earlier response"):
        rows({"input": "c", "output": output, "previous_response_id": "resp_1"})


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        (
            user([{"type": "image", "source": {"type": "url", "url": "owl.png"}}, {"type": "text", "text": "a"}]),
            "image",
        ),
        (user([{"type": "input_file", "file_id": "file_1"}]), "input_file"),
        (user([{"document": {"name": "owls", "source": {}}}, {"text": "a"}]), "document"),
        ({"role": "user", "parts": [{"fileData": {"fileUri": "owl.png"}}, {"text": "a"}]}, "fileData"),
        (user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "document"}]}]), "document"),
        ({"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}, "image"),
        (assistant([{"type": "server_tool_use", "name": "web_search", "input": {}}]), "server_tool_use"),
        ({"type": "web_search_call", "id": "ws_1"}, "web_search_call"),
    ],
)
def test_a_block_that_no_text_can_stand_for_is_refused(turn, kind):
    with pytest.raises(plait.RecordError, match=rf"messages\[1\].*{kind}"):
        rows({"messages": [user("a"), turn, assistant("b")]})


@pytest.mark.newest
def test_the_items_of_one_turn_must_agree_on_whether_it_is_learnt():
    def flagged(text, call):
        question, said, first, *rest = SWIFT["messages"]
        return SWIFT | {"messages": [question, said | text, first | call, *rest]}

    assert rows(flagged({"loss": False}, {"loss": False}), "qwen3")[0][1] == rows(SWIFT, "qwen3")[0][1][1:]
    for record in (flagged({"loss": False}, {}), flagged({}, {"loss_scale": 0})):
        with pytest.raises(plait.RecordError, match="whole or not at all"):
            rows(record, "qwen3")


@pytest.mark.newest
def test_reasoning_that_leads_to_no_answer_is_refused():
    with pytest.raises(plait.RecordError, match="broken off"):
        rows(RESPONSES | {"input": RESPONSES["input"][:2]}, "qwen3")


def pair(record, inference=False):
    spec = recipes.preference(tokenizer(SMOL))
    batch, _ = all_of([record] if isinstance(record, dict) else record, spec.for_inference() if inference else spec)
    return rows_of(tokenizer(SMOL), batch["pair"]["text"])


ASKED = [user("a"), assistant("b"), user("Tree?")]
PAIR = {"prompt": ASKED, "chosen": "Oak.", "rejected": "Cod."}


def scored(*scores):
    completions = [{"role": "model", "parts": [{"text": text}]} for text in ("Cod.", "Oak.")]
    return {
        "contents": [{"role": turn["role"], "parts": [{"text": turn["content"]}]} for turn in ASKED],
        "completions": [{"score": score, "completion": one} for score, one in zip(scores, completions, strict=True)],
    }


def candidates(**labels):
    own = [{"content": [{"text": f"{text}."}], "preferenceLabel": label} for text, label in labels.items()]
    return {"messages": [*ASKED, {"role": "assistant", "candidates": own}]}


@pytest.mark.parametrize(
    "record",
    [
        {
            "input": {"messages": ASKED},
            "preferred_output": [assistant("Oak.")],
            "non_preferred_output": [assistant("Cod.")],
        },
        {"messages": [*ASKED, assistant("Oak.")], "rejected_response": "Cod."},
        {"messages": [*ASKED, assistant("Oak.")], "rejected_messages": [*ASKED, assistant("Cod.")]},
        scored(0, 1),
        candidates(Cod="non-preferred", Oak="preferred"),
        PAIR | {"score_chosen": 8, "score_rejected": 3.5, "margin": 0},
    ],
)
def test_a_providers_pair_gives_the_same_sides(record):
    assert pair(record) == pair(PAIR)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PAIR | {"score_chosen": 3, "score_rejected": 8}, "not the better.*drop="),
        (PAIR | {"chosen_rating": "4", "rejected_rating": "4"}, "not the better.*drop="),
        (PAIR | {"margin": -1}, "not the better.*drop="),
        (PAIR | {"rejected": "Oak."}, "the same as the chosen"),
        ({"prompt": "Tree?", "chosen": " Oak.", "rejected": " Oak."}, "the same as the chosen"),
        (PAIR | {"winner": "rejected"}, "'winner'.*keep="),
        (scored(1, 1), "the same score"),
    ],
)
def test_a_pair_whose_chosen_side_may_not_be_the_better_is_scored_but_not_learnt(record, message):
    with pytest.raises(plait.RecordError, match=message):
        pair(record)
    assert len(pair(record, inference=True)) == 2


def test_a_pairs_scores_are_read_from_parquet(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([PAIR | {"chosen_score": 1, "rejected_score": 2}]), path := tmp_path / "a.parquet"
    )
    with pytest.raises(plait.RecordError, match="not the better"):
        pair(path)
    assert pair(plait.Source(path, drop=["chosen_score", "rejected_score"])) == pair(PAIR)


@pytest.mark.parametrize(
    ("record", "copy"),
    [
        (
            {"messages": [user("Owls hunt. When?"), assistant("At night.")]},
            {"context": "Owls hunt.", "question": "When?"},
        ),
        ({"prompt": "Owls hunt. When?", "completion": " At night."}, {"source_document": "Owls hunt."}),
    ],
)
def test_a_column_that_only_repeats_part_of_the_prompt_is_no_loss(record, copy):
    assert rows(record | copy) == rows(record)


@pytest.mark.parametrize(
    "end", [{"finishReason": "SAFETY"}, {"stopReason": "max_tokens"}, {"finish_reason": "length"}, {"status": "failed"}]
)
def test_an_answer_that_was_broken_off_is_not_learnt_wherever_that_is_said(end):
    spec, whole = recipes.chat(tokenizer(SMOL)), {"messages": [user("a"), assistant("The")]}
    for record in (whole | end, {"messages": [user("a"), assistant("The", **end)]}):
        with pytest.raises(plait.RecordError, match="broken off"):
            plait.prepare([record], spec)
        assert len(plait.prepare([record], spec.for_inference())) == 1
    assert len(plait.prepare([whole | dict.fromkeys(end, "stop")], spec)) == 1


@pytest.mark.newest
def test_results_without_ids_follow_the_order_of_their_calls_by_name():
    def chat(*names):
        calls = [{"functionCall": {"name": name, "args": {}}} for name in ("tide", "now")]
        results = [{"functionResponse": {"name": name, "response": {"of": name}}} for name in names]
        turns = [[{"text": "a"}], calls, results, [{"text": "b"}]]
        roles = ["user", "model"] * 2
        record = {"contents": [{"role": role, "parts": parts} for role, parts in zip(roles, turns, strict=True)]}
        return all_of([record], recipes.chat(chat_tokenizer("qwen3")))[0]["input_ids"].tolist()

    assert chat("now", "tide") == chat("tide", "now")


def test_a_responses_settings_are_no_reasoning():
    record = {"input": "a", "output": [assistant("b")], "reasoning": {"effort": "low"}, "status": "completed"}
    assert len(plait.prepare([record], recipes.chat(tokenizer(SMOL)))) == 1


def test_only_the_rejected_side_of_a_pair_may_be_broken_off():
    whole, broken = [assistant("b")], [assistant("The", finish_reason="length")]
    spec = recipes.preference(tokenizer(SMOL))
    assert len(plait.prepare([{"prompt": [user("a")], "chosen": whole, "rejected": broken}], spec)) == 1
    with pytest.raises(plait.RecordError, match="broken off"):
        plait.prepare([{"prompt": [user("a")], "chosen": broken, "rejected": whole}], spec)
