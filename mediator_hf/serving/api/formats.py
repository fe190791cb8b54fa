"""Read `response_format`, `tool_choice` and strict tools as the form that an answer must have."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from mediator_hf.serving.structured.form import AnswerForm, Schema

from .fields import Fields, Json
from .messages import FunctionType, among

NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class NamedSchema(Fields):
    """A format's `json_schema`. The model is not shown it."""

    labels = ("name", "description")

    given: Json = Field(alias="schema")
    strict: bool | None = None


class Format(Fields):
    """A request's `response_format`."""

    type: Annotated[str, among("text", "json_object", "json_schema")]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" needs a schema, and no other takes one')
        return self

    @property
    def content(self) -> Schema | None:
        """The schema of the answer, or None if that is plain text."""
        if self.json_schema is not None:
            return Schema(self.json_schema.given, self.json_schema.strict is False)
        return Schema({"type": "object"}) if self.type == "json_object" else None


def _with_nested_schema(given: Any) -> Any:
    if not isinstance(given, dict) or given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {n: v for n, v in given.items() if n != "type"}}


# The Responses API has the schema's fields beside the type.
FlatFormat = Annotated[Format, BeforeValidator(_with_nested_schema)]


class FunctionName(Fields):
    """The function that a `tool_choice` names."""

    name: str


class NamedChoice(Fields):
    """A `tool_choice` that names a tool, in the form of chat completions."""

    type: FunctionType
    function: FunctionName


def named_tool(choice: Any) -> str | None:
    """Return the name in a `tool_choice`, if it has one. Raise ValueError if it is no choice."""
    if choice in (None, "auto", "none", "required"):
        return None
    if not isinstance(choice, dict) or choice.get("type") != "function":
        raise ValueError('only "auto", "none", "required" and one function are supported')
    if "function" not in choice:
        choice = {"type": "function", "function": {n: v for n, v in choice.items() if n != "type"}}
    return NamedChoice.model_validate(choice).function.name


def answer_form(
    format_field: str, content: Schema | None, tools: list[Json], choice: Any, several_calls: bool
) -> AnswerForm | None:
    """Return the form of an answer with this `content` and these offered `tools`, if it has one.

    Unless the `choice` forces a call, only a strict tool is held to all of its schema.
    """
    functions = [tool["function"] for tool in tools]

    def calls(by_default_strict: bool) -> dict[str, Schema]:
        return {
            function["name"]: Schema(
                {"type": "object"} | (function.get("parameters") or NO_ARGUMENTS),
                not (by_default_strict if function.get("strict") is None else function["strict"]),
            )
            for function in functions
        }

    if (name := named_tool(choice)) is not None:
        return AnswerForm("tools", calls={name: calls(True)[name]})
    if choice == "required":
        return AnswerForm("tools", calls=calls(True), several_calls=several_calls)
    if content is not None:
        return AnswerForm(format_field, content, calls=calls(False), several_calls=several_calls)
    if any(function.get("strict") for function in functions):
        return AnswerForm("tools", free_text=True, calls=calls(False), several_calls=several_calls)
    return None
