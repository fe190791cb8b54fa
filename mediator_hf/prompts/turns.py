"""Read a conversation in any of the usual spellings as turns with `role` and `content`."""

from collections.abc import Iterator, Mapping
from typing import Any

from mediator_hf.runtime.errors import DataError

from .columns import (
    fold,
    folded,
    is_blank,
    json_of,
    listed,
    parsed,
    plain_copy,
    text_of,
)
from .parts import Parts, is_parts, is_text_part, is_typed_parts, read_parts
from .tool_calls import (
    CALL_PARTS,
    ID_KEYS,
    RESULT_PARTS,
    Turn,
    calls_of,
    first_of,
    part_of,
)

Messages = tuple[Turn, ...]

MAX_TURNS = 10_000
ROLE_NAMES = {
    "system": "system system_prompt",
    "developer": "developer",
    "user": "user human prompter customer client patient student usr question prompt input "
    "instruction query",
    "assistant": "assistant gpt chatgpt model bot chatbot ai agent bing bard asst answer "
    "response output reply completion",
    "tool_call": "tool_call tool_calls function_call",
    "tool": "tool function observation ipython tool_response tool_result tool_results "
    "function_response function_result",
}
ROLES = {name: role for role, names in ROLE_NAMES.items() for name in names.split()}
ROLE_KEYS = ("role", "from", "speaker", "author", "sender", "type")
CONTENT_KEYS = ("content", "value", "text", "message", "utterance", "parts")
CALL_KEYS = ("tool_calls", "toolcalls", "tool_call", "function_call")
# Chat templates read these. Other fields, such as times, would make equal conversations differ.
KEPT_KEYS = (
    *("name", "reasoning_content", "reasoning", "thinking", "tool_plan", "tool_responses"),
    *("tools", "functions", "function_calls"),
)
SHAPE = "each turn of a conversation needs role and content, or from and value"


def _result(fields: Mapping[str, Any]) -> Turn:
    """Return a tool's turn. A tool may answer with any JSON, where other turns have text."""
    content = first_of(fields, (*CONTENT_KEYS, "output", "response", "result"))
    if content is None or isinstance(content, str):
        text = text_of(content or "", "content")
    elif is_parts(content) and content and all(map(is_text_part, content)):
        text = read_parts(content).text
    else:
        text = json_of(content, "content")
    named = {"tool_call_id": first_of(fields, ID_KEYS), "name": fields.get("name")}
    kept = {key: text_of(value, key) for key, value in named.items() if not is_blank(value)}
    return {"role": "tool", "content": text} | kept


def _results(fields: Mapping[str, Any]) -> list[Turn]:
    """Return a tool's turn, or one turn for each result that it holds as a part."""
    content = first_of(fields, CONTENT_KEYS)
    is_list = is_parts(content) and all(isinstance(part, Mapping) for part in content)
    inner = [part_of(part, RESULT_PARTS) for part in content] if is_list else []
    if not inner or not all(inner):
        return [_result(fields)]
    return [_result(fields) | _result(result or {}) for result in inner]


def _spoken(role: str, fields: Mapping[str, Any]) -> Iterator[Turn]:
    """Yield the turn of anyone but a tool, after any results of calls that its parts hold."""
    content, parts = first_of(fields, CONTENT_KEYS), Parts()
    if role == "tool_call":
        role = "assistant"
        if is_typed_parts(content):
            content = read_parts(content).text
        if isinstance(parsed(content), list | Mapping):
            content, parts.calls = None, calls_of(content)
    content = [content] if isinstance(content, Mapping) else content
    if is_parts(content):
        parts = read_parts(content)
        content = parts.text
    results = [_result(result) for result in parts.results]
    given = next((fields[key] for key in CALL_KEYS if not is_blank(fields.get(key))), None)
    # Some libraries write a call both among the parts and beside them.
    calls = parts.calls if given is None else calls_of(given)
    turn: Turn = {"role": role, "content": "" if content is None else text_of(content, "content")}
    for key in KEPT_KEYS:
        if not is_blank(fields.get(key)):
            turn[key] = plain_copy(fields[key], key)
    if parts.reasoning:
        turn.setdefault("reasoning_content", parts.reasoning)
    yield from results
    if turn["content"] or calls or not results:
        yield turn | ({"tool_calls": calls} if calls else {})


def _turns(given: object) -> Iterator[Turn]:
    """Yield the turns in one stored turn, which may hold an exchange or several results."""
    if isinstance(given, list | tuple) and len(given) == 2:
        first, second = given
        is_role = isinstance(first, str) and first in ("system", "user", "human", "assistant", "ai")
        given = {first: second} if is_role else {"user": first, "assistant": second}
    if not isinstance(given, Mapping):
        raise DataError(SHAPE)
    fields = folded(given)
    if "role" not in fields and fields.get("type") == "reasoning":
        return
    if "role" not in fields and fields.get("type") in CALL_PARTS:
        yield {"role": "assistant", "content": "", "tool_calls": calls_of(given)}
    elif "role" not in fields and fields.get("type") in RESULT_PARTS:
        yield _result(given)
    elif (name := first_of(fields, ROLE_KEYS)) not in (None, ""):
        name = name.get("role") if isinstance(name, Mapping) else name
        role = fold(text_of(name, "role"))
        if (role := ROLES.get(role, role)) == "tool":
            yield from _results(fields)
        elif fields.keys() & {*CONTENT_KEYS, *CALL_KEYS}:
            yield from _spoken(role, fields)
        else:
            raise DataError(SHAPE)
    elif speakers := [(ROLES[key], text) for key, text in fields.items() if key in ROLES]:
        for role, text in sorted(speakers, key=lambda speaker: list(ROLE_NAMES).index(speaker[0])):
            if not is_blank(text):
                yield from _turns({"role": role, "value": text})
    else:
        raise DataError(SHAPE)


def _with_calls_joined(turns: Iterator[Turn]) -> list[Turn]:
    """Join calls that are stored one to a turn, since they were made together."""
    joined: list[Turn] = []
    for count, turn in enumerate(turns, 1):
        if count > MAX_TURNS:
            raise DataError(f"the conversation has more than {MAX_TURNS:,} turns")
        is_bare_call = "tool_calls" in turn and not turn["content"]
        if is_bare_call and joined and joined[-1]["role"] == turn["role"]:
            joined[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])
        else:
            joined.append(turn)
    return joined


def _guessed_roles(turns: list[Turn]) -> dict[str, str]:
    """Return a role for each unknown name in a conversation between two: the one that is left."""
    roles = dict.fromkeys(turn["role"] for turn in turns)
    speakers = [role for role in roles if role not in ("system", "developer", "tool")]
    unknown = [role for role in speakers if role not in ROLES]
    if len(speakers) > 2 and "user" not in speakers:
        raise DataError(f"none of the roles {listed(speakers)} is known as the user's")
    # What comes before the user's first turn may be a template's own role, such as a document.
    if len(speakers) > 2 or "user" in speakers[1:]:
        return {}
    left = [role for role in ("user", "assistant") if role not in speakers]
    return dict(zip(unknown, left, strict=False))


def messages_of(value: object, column: str, guessed: dict[str, str] | None = None) -> Messages:
    """Return the turns in a cell. `guessed` is told which role each unknown name was given."""
    if isinstance(given := parsed(value), str):
        raise DataError(f"{column!r} must hold a list of turns, written as JSON")
    if isinstance(given, Mapping):
        columns = folded(given)
        if _holds_lists(columns):
            if len({len(cells) for cells in columns.values()}) > 1:
                raise DataError(f"the lists under {column!r} differ in length")
            rows = zip(*columns.values(), strict=True)
            given = [dict(zip(columns, row, strict=True)) for row in rows]
    if not isinstance(given, list | tuple):
        raise DataError(f"{column!r} must hold a list of turns")
    if is_typed_parts(given):
        given = [{"role": "user", "content": given}]
    turns = _with_calls_joined(turn for stored in given for turn in _turns(stored))
    roles = _guessed_roles(turns)
    if guessed is not None:
        guessed |= roles
    return tuple(turn | {"role": roles.get(turn["role"], turn["role"])} for turn in turns)


def is_turns(value: object) -> bool:
    """Return whether a cell is a list of turns, under a name that does not say so."""
    value = parsed(value)
    first = value[0] if isinstance(value, list) and value else value
    names = {fold(key) for key in first} if isinstance(first, Mapping) else set()
    is_list = isinstance(value, list) or (bool(names) and _holds_lists(first))
    return is_list and bool(names & {"role", "from", "speaker"} and names & {*CONTENT_KEYS})


def _holds_lists(columns: Mapping[str, Any]) -> bool:
    return all(isinstance(cells, list) for cells in columns.values())
