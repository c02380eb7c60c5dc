"""The columns beside a chat's messages, as providers and their training files name them."""

from __future__ import annotations

from typing import Any

from plait._core.errors import Fault
from plait._input.adapters.aliases import find
from plait._input.adapters.turns import as_turns, completed, said, use_repeats
from plait._input.messages.messages import IN_PROMPT
from plait._input.messages.roles import role_of
from plait._input.messages.tools import from_json_text
from plait._input.records import Adapted
from plait._input.unread import is_filled

SYSTEM = ("system", "system_prompt", "systemInstruction", "system_instruction")
TOOLS = ("functions", "toolConfig")
RESPONSES = ("instructions", "previous_response_id", "reasoning")


def responses_turns(adapted: Adapted) -> list[Any] | None:
    """OpenAI's Responses: `instructions`, an `input`, and the `output` that answers it. None for any other record."""
    record = adapted.source
    asked, answered = as_turns(record.get("input")), as_turns(record.get("output"))
    if record.get("instruction") is not None or record.get("input") is None:
        return None
    if not any(map(role_of, [*(asked or ()), *(answered or ())])) and record.get("instructions") is None:
        return None
    if is_filled(record.get("previous_response_id")):
        problem = "the chat goes on from an earlier response, which the record does not hold"
        cure = "Put its items into 'input' with map=, and leave this out with Source(drop=['previous_response_id'])"
        raise Fault("missing history", "previous_response_id", problem, cure)
    adapted.used.update(("instructions", "input", "output"))
    if isinstance(record.get("reasoning"), dict):  # the request's settings, such as its effort
        adapted.used.add("reasoning")
    instructions = record.get("instructions")
    prompt = as_turns(instructions) or ([said("system", instructions)] if is_filled(instructions) else [])
    prompt += [said("user", record["input"])] if asked is None else asked
    if not is_filled(record.get("output")):
        return prompt
    return completed(prompt, [said("assistant", record["output"])] if answered is None else answered)


def with_system(adapted: Adapted, turns: list[Any]) -> list[Any]:
    """A column such as `system` opens a conversation that has no system message of its own there."""
    name = next((name for name in SYSTEM if is_filled(adapted.source.get(name))), None)
    if name is None or not turns:
        return turns
    if role_of(turns[0]) == "system":
        use_repeats(adapted, turns[:1], (name,))
        return turns
    adapted.used.add(name)
    opening = [said("system", _instruction(adapted.source[name]))]
    return completed(opening, turns) if isinstance(turns[0], dict) and IN_PROMPT in turns[0] else [*opening, *turns]


def _instruction(system: Any) -> Any:
    """Gemini's is a message, each of whose parts is a paragraph."""
    if not (isinstance(system, dict) and "parts" in system):
        return system
    parts = system["parts"] if isinstance(system["parts"], list) else [system["parts"]]
    return [each for part in parts for each in ({"text": "\n\n"}, part)][1:]


def take_tools(adapted: Adapted) -> None:
    """From OpenAI's older `functions`, or Bedrock's `toolConfig`. Gemini's `toolConfig` holds no tools."""
    record = adapted.source
    name, tools = find(record, TOOLS)
    if name == "toolConfig" and isinstance(config := from_json_text(tools, name), dict):
        tools = config.get("tools")
        if not tools:
            adapted.used.add(name)
    if is_filled(tools) and not is_filled(record.get("tools")):
        adapted["tools"], adapted.names["tools"] = tools, name
        adapted.used.add(name)
