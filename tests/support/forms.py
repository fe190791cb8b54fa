"""Forms that even a random model fills in within a few tokens, for the tests of every engine."""

import json
from typing import Annotated, Literal

import jsonschema
import openai
from pydantic import BaseModel, ConfigDict, Field

LENGTH = {"max_tokens": 200}


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid")

    item: Literal["tea", "café"]
    count: Annotated[int, Field(ge=1, le=99)]


class Order(BaseModel):
    """Places an order."""

    model_config = ConfigDict(extra="forbid")

    lines: Annotated[list[Line], Field(min_length=1, max_length=2)]
    note: Annotated[str, Field(max_length=6)] | None
    paid: bool


ORDER = {"type": "json_schema", "json_schema": {"name": "o", "schema": Order.model_json_schema()}}
TOOLS = [openai.pydantic_function_tool(Line), {"type": "function", "function": {"name": "stop"}}]


def checked_calls(message):
    """Return the names of a message's calls, after checking their arguments against TOOLS."""
    schemas = {"Line": Line.model_json_schema(), "stop": {"const": {}}}
    for call in message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    return [call.function.name for call in message.tool_calls]


def assert_forms_are_kept(client, model, messages):
    """Ask for a schema and for calls in each way that the openai package has."""
    asked = {"model": model, "messages": messages, "temperature": 1.0, "seed": 1} | LENGTH
    reply = client.chat.completions.parse(**asked, response_format=Order, n=3)
    assert all(isinstance(choice.message.parsed, Order) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1
    with client.chat.completions.stream(**asked, response_format=Order) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Order)
    reply = client.responses.parse(model=model, input=messages, text_format=Order, temperature=0)
    assert isinstance(reply.output_parsed, Order)

    named = {"type": "function", "function": {"name": "Line"}}
    [choice] = client.chat.completions.create(**asked, tools=TOOLS, tool_choice=named).choices
    assert (checked_calls(choice.message), choice.finish_reason) == (["Line"], "tool_calls")
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "n": 3}
    for choice in client.chat.completions.create(**asked, **options).choices:
        assert len(checked_calls(choice.message)) == 1 and not choice.message.content
