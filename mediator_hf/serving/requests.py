"""The bodies of the three endpoints, each read as a prompt and the settings that it chose."""

import reprlib
from typing import Annotated, Any, ClassVar, Self

from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from mediator_hf.runtime.errors import OptionError

from .settings import (
    MAX_TOKEN_LIST,
    Bias,
    Count,
    Length,
    Seed,
    Settings,
    Share,
    StopStrings,
    Temperature,
)

MAX_MESSAGES = 4096
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
# Dividing by less than this overflows, and would pick the best token anyway.
GREEDY_BELOW = 1e-5


class UnknownFieldError(OptionError):
    """The body has a field that neither OpenAI's API nor this server knows."""


def _text_of(content: Any) -> Any:
    """The model reads only text, so other parts are left out."""
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and "type" in part for part in content):
        raise ValueError("each part must be an object with a type")
    texts = [part.get("text") for part in content if part["type"] in TEXT_PARTS]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("each text part must have a string as its text")
    return " ".join(texts)


Text = Annotated[str, BeforeValidator(_text_of)]


def _arguments_of(value: Any) -> Any:
    """A model may have written anything there, and its client sends that back."""
    try:
        return from_json(value or "{}") if isinstance(value, str) else value
    except ValueError:
        return value


class Function(BaseModel):
    name: str
    # Chat templates expect the arguments themselves, where the API has them as JSON.
    arguments: Annotated[Any, BeforeValidator(_arguments_of)]


class ToolCall(BaseModel):
    id: str | None = None
    type: str = "function"
    function: Function


class Message(BaseModel):
    role: str
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _nest(cls, calls: Any) -> Any:
        if not isinstance(calls, list):
            return calls
        return [
            {"function": call, **call} if isinstance(call, dict) else call for call in calls
        ] or None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What the endpoints share."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Those of these fields that are not declared here are accepted, and have no effect.
    openai_fields: ClassVar[Any]

    model: str | None = None
    route: str | dict[str, float] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    generation_config: Settings = Settings()
    max_tokens: Length | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    seed: Seed | None = None
    frequency_penalty: Annotated[float, Field(gt=-1, le=100)] | None = None
    logit_bias: Annotated[dict[Count, Bias], Field(max_length=MAX_TOKEN_LIST)] | None = None
    stop: StopStrings | None = None
    include_stop_str_in_output: bool = True

    @field_validator("generation_config", mode="before")
    @classmethod
    def _from_string(cls, text: Any) -> Any:
        try:
            settings = from_json(text or "{}")
        except (TypeError, ValueError):
            settings = None
        if not isinstance(settings, dict):
            raise ValueError("must be a string that holds a JSON object")
        return settings

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            raise OptionError(_first_fault(error)) from error
        if unknown := sorted({*(body.model_extra or ())} - {*cls.openai_fields.__annotations__}):
            raise UnknownFieldError(f"Unexpected fields in the request: {reprlib.repr(unknown)}")
        return body

    @property
    def length(self) -> int | None:
        return self.max_tokens

    def settings(self) -> dict[str, Any]:
        """The arguments of generate() that this request sets. Its fields outrank its config."""
        chosen = self.generation_config.chosen()
        penalty, biases = self.frequency_penalty, self.logit_bias or {}
        fields = {
            "route": self.route,
            "max_new_tokens": self.length,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": self.seed,
            "repetition_penalty": None if penalty is None else 1.0 + penalty,
            "sequence_bias": [([token], bias) for token, bias in biases.items()] or None,
            "stop_strings": self.stop,
        }
        chosen |= {name: value for name, value in fields.items() if value is not None}
        if "sequence_bias" in chosen:
            # In a list, some versions of transformers refuse the token 0.
            chosen["sequence_bias"] = {tuple(ids): bias for ids, bias in chosen["sequence_bias"]}
        if chosen.get("temperature", 1.0) < GREEDY_BELOW:
            chosen |= {"do_sample": False, "temperature": 1.0}
        elif self.temperature is not None:
            chosen.setdefault("do_sample", True)
        return chosen


def _first_fault(error: ValidationError) -> str:
    fault = error.errors(include_url=False)[0]
    place = ".".join(str(part)[:64] for part in fault["loc"])
    if not place:
        return f"The request must be a JSON object: {fault['msg']}."
    if fault["type"] == "extra_forbidden":
        return f"{place}: A request cannot set this."
    return f"{place}: {fault['msg'].removeprefix('Value error, ')}."


class CompletionBody(Body):
    openai_fields = completion_create_params.CompletionCreateParamsStreaming

    prompt: str
    suffix: str | None = None


class ConversationBody(Body):
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("tools")
    @classmethod
    def _nest(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Chat templates know a tool in the form that chat completions give it."""
        return [
            tool
            if "function" in tool
            else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
            for tool in tools or ()
        ] or None

    def conversation(self) -> list[Message]:
        raise NotImplementedError


class ChatBody(ConversationBody):
    openai_fields = chat_create_params.CompletionCreateParamsStreaming

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Length | None = None

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def conversation(self) -> list[Message]:
        return self.messages


def _as_messages(items: Any) -> Any:
    """The Responses API lists calls, their results and reasoning as items beside the messages."""
    if not isinstance(items, list):
        return [{"role": "user", "content": items}]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError("each item must be an object")
    if items and items[0].get("type") in (*TEXT_PARTS, "input_image", "input_file"):
        return [{"role": "user", "content": items}]
    messages: list[dict[str, Any]] = []
    reasoning = None
    for item in items:
        kind = item.get("type")
        if "role" in item:
            messages.append({"role": item["role"], "content": item.get("content")})
        elif kind == "reasoning":
            reasoning = _text_of(item.get("content"))
            continue
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = {"id": item.get("call_id"), "function": item}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool", **result})
        else:
            raise ValueError(f"an item of the type {reprlib.repr(kind)} is not supported")
        if reasoning and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"], reasoning = reasoning, None
    return messages


class ResponseBody(ConversationBody):
    openai_fields = response_create_params.ResponseCreateParamsStreaming

    input: Annotated[
        list[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_messages)
    ]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    parallel_tool_calls: bool | None = None
    previous_response_id: str | None = None

    @field_validator("previous_response_id")
    @classmethod
    def _refuse_history(cls, earlier: str | None) -> None:
        if earlier:
            raise ValueError("the server keeps no conversations, so send the whole one as input")

    @property
    def length(self) -> int | None:
        return self.max_output_tokens or self.max_tokens

    def conversation(self) -> list[Message]:
        if not self.instructions:
            return self.input
        rest = self.input[1:] if self.input[0].role == "system" else self.input
        return [Message(role="system", content=self.instructions), *rest]
