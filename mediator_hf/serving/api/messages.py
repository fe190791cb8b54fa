"""Read messages, tools and the Responses API's items into the form that chat templates know."""

import reprlib
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    field_validator,
)
from pydantic_core import from_json

from .fields import Fields, Json

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def among(*supported: str) -> AfterValidator:
    """Return a validator that takes only these strings. Its error lists them."""

    def check(kind: str) -> str:
        if kind not in supported:
            raise ValueError(f"{reprlib.repr(kind)} is not supported, only {', '.join(supported)}")
        return kind

    return AfterValidator(check)


FunctionType = Annotated[str, among("function")]


class Part(Fields):
    """One part of a message's content. Only text is supported."""

    neutral: ClassVar = {"annotations": [[]], "logprobs": [[]]}
    # The openai package adds this to a reply, which its users then send back.
    labels = ("parsed",)

    type: Annotated[str, among(*TEXT_PARTS)]
    text: str


PARTS = TypeAdapter(list[Part])


def _text_of(content: Any) -> Any:
    """Return a message's content as one string, whether it was a string, parts or null."""
    if isinstance(content, list):
        return " ".join(part.text for part in PARTS.validate_python(content))
    return "" if content is None else content


Text = Annotated[str, BeforeValidator(_text_of)]


def _arguments_of(value: Any) -> Any:
    """Parse a call's arguments if they are JSON. A model may have written anything there."""
    try:
        return from_json(value or "{}") if isinstance(value, str) else value
    except ValueError:
        return value


class Function(Fields):
    """The name and the arguments of a call that the assistant made earlier."""

    labels = ("parsed_arguments",)

    name: str
    # Chat templates expect the arguments themselves, where the API has them as JSON.
    arguments: Annotated[Any, BeforeValidator(_arguments_of)]


class ToolCall(Fields):
    """One entry of a message's `tool_calls`."""

    labels = ("index",)

    id: str | None = None
    type: FunctionType = "function"
    function: Function


def _nested(entry: Any) -> Any:
    """Return a tool or a call in the form of chat completions, with a nested `function`."""
    if not isinstance(entry, dict) or "function" in entry:
        return entry
    outer = {name: entry[name] for name in ("id", "type") if name in entry}
    function = {name: value for name, value in entry.items() if name not in outer}
    return {"type": "function", **outer, "function": function}


class Message(Fields):
    """One turn of a conversation, with the fields that chat templates read."""

    neutral: ClassVar = {"annotations": [[]], "refusal": [""]}
    labels = ("parsed",)

    role: str
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Annotated[ToolCall, BeforeValidator(_nested)]] | None = None
    tool_call_id: str | None = None

    @field_validator("tool_calls")
    @classmethod
    def _none_if_empty(cls, calls: list[ToolCall] | None) -> list[ToolCall] | None:
        return calls or None


class FunctionDefinition(Fields):
    """The description of a function that the model may call."""

    neutral: ClassVar = {
        "async": [False],
        "defer_loading": [False],
        "allowed_callers": [["direct"]],
    }
    # transformers writes this in a function's schema, and it goes to the template like the rest.
    labels = ("return",)

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: StrictBool | None = None


class ToolDefinition(Fields):
    """One entry of a request's `tools`."""

    type: FunctionType = "function"
    function: FunctionDefinition


def _checked_tool(tool: Json) -> Json:
    """Check a tool, and return it with its fields in the client's order, as the prompt shows."""
    ToolDefinition.model_validate(tool := _nested(tool))
    return tool


Tool = Annotated[Json, AfterValidator(_checked_tool)]


class Item(Fields):
    """One entry of a Responses request's `input`. `ITEM_TYPES` has a subclass for each type."""

    labels = ("type", "id", "status", "parsed_arguments")
    neutral: ClassVar = {
        "phase": ["final_answer"],
        "summary": [[]],
        "async": [False],
        "caller": [{"type": "direct"}],
    }


class MessageItem(Item):
    """A turn of the conversation."""

    role: str
    content: Text = ""


class ReasoningItem(Item):
    """The reasoning behind the assistant's item that follows."""

    content: Text = ""


class CallItem(Item):
    """A call that the assistant made."""

    call_id: str | None = None
    name: str
    arguments: Any


class ResultItem(Item):
    """What a call returned."""

    call_id: str | None = None
    name: str | None = None
    output: Text = ""


ITEM_TYPES: dict[str, type[Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": ResultItem,
}


def _item(item: Any) -> Item:
    if not isinstance(item, dict):
        raise ValueError("each item must be an object")
    if (kind := str(item.get("type") or "message")) not in ITEM_TYPES:
        raise ValueError(f"an item of the type {reprlib.repr(kind)} is not supported")
    return ITEM_TYPES[kind].model_validate(item)


ITEMS = TypeAdapter(list[Annotated[Item, PlainValidator(_item)]])


def items_as_messages(items: Any) -> list[Json]:
    """Return a Responses request's `input` as chat messages.

    That API lists calls and reasoning as items beside the messages, where a chat has them inside
    the assistant's message.
    """
    if not isinstance(items, list):
        return [{"role": "user", "content": items}]
    if items and isinstance(items[0], dict) and items[0].get("type") in TEXT_PARTS:
        return [{"role": "user", "content": items}]
    messages: list[Json] = []
    reasoning = None
    for item in ITEMS.validate_python(items):
        if isinstance(item, ReasoningItem):
            reasoning = item.content
            continue
        if isinstance(item, MessageItem):
            messages.append({"role": item.role, "content": item.content})
        elif isinstance(item, CallItem):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif isinstance(item, ResultItem):
            result = {"tool_call_id": item.call_id, "name": item.name, "content": item.output}
            messages.append({"role": "tool", **result})
        if reasoning and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"] = reasoning
        reasoning = None
    return messages
