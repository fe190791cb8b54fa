"""Bring tools, calls and results from the usual spellings into the one that templates know."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mediator_hf.runtime.errors import DataError

from .columns import is_blank, parsed, plain_copy

Turn = dict[str, Any]

ID_KEYS = ("tool_call_id", "tool_use_id", "toolUseId", "call_id", "id")
ARGUMENT_KEYS = ("arguments", "args", "input", "parameters", "value")
SCHEMA_KEYS = ("parameters", "input_schema")
# A part of a turn's content has one of these as its type, or as its only key.
CALL_PARTS = ("tool_use", "tool_call", "function_call", "functionCall", "toolUse")
RESULT_PARTS = (
    *("tool_result", "function_call_output", "function_response", "functionResponse"),
    *("toolResult", "tool_response", "tool_call_response"),
)


def first_of(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the first value under these keys that is not None."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def part_of(part: Mapping[str, Any], kinds: Sequence[str]) -> Mapping[str, Any] | None:
    """Return the call or result in a part of a turn, if it is of one of these kinds."""
    inner = first_of(part, kinds)
    if isinstance(inner, Mapping):
        return inner
    return part if part.get("type") in kinds else None


def _listed(value: object, column: str) -> list[Any]:
    """Return a list of calls or tools, from one or several that may be written as JSON."""
    value = plain_copy(parsed(value), column)
    entries = value if isinstance(value, list) else [value]
    return [inner for entry in entries for inner in _unboxed(parsed(entry), column)]


def _unboxed(entry: Any, column: str) -> list[Any]:
    """Return the calls or tools under the `value` of a part, or else the entry itself."""
    if not isinstance(entry, dict) or first_of(entry, ("name", "function")) is not None:
        return [entry]
    if not isinstance(boxed := parsed(first_of(entry, ("value", "content"))), dict | list):
        return [entry]
    ids = {key: entry[key] for key in ID_KEYS if entry.get(key) is not None}
    inner = plain_copy(boxed if isinstance(boxed, list) else [boxed], column)
    return [ids | item if isinstance(item, dict) else item for item in map(parsed, inner)]


def _call(given: object) -> dict[str, Any]:
    """Return one call as transformers spells it."""
    call = given if isinstance(given, dict) else {}
    function = parsed(call.get("function"))
    function = function if isinstance(function, dict) else call
    if not isinstance(function.get("name"), str):
        raise DataError("each tool call needs the name of its function")
    # Chat templates expect the arguments themselves, where OpenAI's API has them as JSON.
    arguments = parsed(first_of(function, ARGUMENT_KEYS))
    identity = first_of(call, ID_KEYS)
    return ({} if identity is None else {"id": identity}) | {
        "type": "function",
        "function": {
            "name": function["name"],
            "arguments": {} if is_blank(arguments) else arguments,
        },
    }


def calls_of(value: object) -> list[dict[str, Any]]:
    """Read one call or several, nested under `function` or flat, and perhaps written as JSON."""
    calls = [_call(call) for call in _listed(value, "tool_calls")]
    return plain_copy(calls, "tool_calls")


def _tool(tool: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the tools that one entry declares, as transformers spells them."""
    declared = first_of(tool, ("functionDeclarations", "function_declarations"))
    for entry in declared if isinstance(declared, list) else [tool]:
        if not isinstance(entry, dict) or "function" in entry or "name" not in entry:
            yield entry
            continue
        function = {
            "parameters" if key in SCHEMA_KEYS else key: value
            for key, value in entry.items()
            if key != "type"
        }
        yield {"type": "function", "function": function}


def tools_of(value: object) -> tuple[dict[str, Any], ...]:
    """Return the tools' descriptions. Some data sets list only names, and those are left out."""
    given = [entry for entry in _listed(value, "tools") if isinstance(entry, dict)]
    return tuple(plain_copy([tool for entry in given for tool in _tool(entry)], "tools"))


def spellings(turns: Sequence[Turn]) -> Iterator[list[Turn]]:
    """Yield a conversation in each of the forms that a chat template may expect.

    Some templates want a call's arguments as JSON, or see a call only if it has no content.
    """
    yield list(turns)
    if any("tool_calls" in turn for turn in turns):
        for as_json, as_none in ((True, False), (False, True), (True, True)):
            yield [_respelt(turn, as_json, as_none) for turn in turns]


def _respelt(turn: Turn, as_json: bool, as_none: bool) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = copy.deepcopy(turn["tool_calls"])
    for function in (call["function"] for call in calls):
        if as_json and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return turn | {"tool_calls": calls, "content": turn["content"] or (None if as_none else "")}
