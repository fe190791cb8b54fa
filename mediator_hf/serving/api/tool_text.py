"""Write tools, calls and results as ordinary turns, for a chat template that has none of its own.

The marks are those of Hermes and Qwen, which many models have met in training.
"""

import json
import re

from mediator_hf.serving.structured.form import CALL, END_CALL, call_head

from .fields import Json

# A template's source has this if it writes calls in the same way.
JSON_CALLS = re.compile(rf'{CALL}(\\n|\s)*\{{\\?"name')
INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n"
    f'{CALL}\n{{{{"name": <its name>, "arguments": <a JSON object>}}}}\n{END_CALL}'
)


def uses_tools(messages: list[Json], tools: list[Json] | None) -> bool:
    """Return whether a request offers tools, or has earlier calls or results."""
    return bool(tools) or any(map(is_tool_turn, messages))


def is_tool_turn(message: Json) -> bool:
    """Return whether a message has calls, or is the result of one."""
    return message["role"] == "tool" or "tool_calls" in message


def with_tools_as_text(messages: list[Json], tools: list[Json] | None, role: str) -> list[Json]:
    """Return the conversation with no tool turns. The first turn of `role` describes the tools."""
    turns: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":
                text = f"{turns.pop()['content']}\n{text}"
            turns.append({"role": "user", "content": text})
        else:
            turn = dict(message)
            written = [turn["content"], *map(_call_text, turn.pop("tool_calls", ()))]
            turns.append(turn | {"content": "\n".join(filter(None, written))})
    if tools:
        functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = INSTRUCTIONS.format(tools="\n".join(functions))
        if (first := next((turn for turn in turns if turn["role"] == role), None)) is None:
            turns.insert(0, {"role": role, "content": text})
        else:
            parts = [first["content"], text] if role == "system" else [text, first["content"]]
            first["content"] = "\n\n".join(parts)
    return turns


def _call_text(call: Json) -> str:
    arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
    return f"{CALL}{call_head(call['function']['name'])}{arguments}}}\n{END_CALL}"
