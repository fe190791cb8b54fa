"""Read the body of each of the three endpoints as a prompt and the settings that it chose."""

import reprlib
from collections import defaultdict
from typing import Annotated, Any, ClassVar, Self

from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import BeforeValidator, Field, ValidationError, field_validator
from pydantic_core import from_json

from mediator_hf.runtime.errors import OptionError

from .errors import RequestError
from .fields import Fields, Json
from .messages import Message, Tool, items_as_messages
from .settings import (
    GREEDY_BELOW,
    MAX_TOKEN_LIST,
    SAMPLING_ONLY,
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

AdditivePenalty = Annotated[float, Field(ge=-2, le=2)]
Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class StreamOptions(Fields):
    """A request's `stream_options`."""

    neutral: ClassVar = {"include_obfuscation": [False]}

    include_usage: bool | None = None


class Body(Fields):
    """The fields that the endpoints share.

    `openai_fields` is the openai package's type for an endpoint. A field of it that the body does
    not declare is refused as unsupported, and any other field as unknown.
    """

    openai_fields: ClassVar[Any]
    labels = ("user", "safety_identifier", "prompt_cache_key")

    model: str | None = None
    route: str | dict[str, float] | None = None
    experts: Annotated[list[str], Field(min_length=1)] | None = None
    explain_route: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    generation_config: Settings = Settings()
    max_tokens: Length | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    seed: Seed | None = None
    frequency_penalty: AdditivePenalty | None = None
    presence_penalty: AdditivePenalty | None = None
    logit_bias: Annotated[dict[Count, Bias], Field(max_length=MAX_TOKEN_LIST)] | None = None
    stop: StopStrings | None = None
    include_stop_str_in_output: bool | None = None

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
        """Read a request's JSON. Raise OptionError, naming the first field that is at fault."""
        return cls.from_fields(json_object(content))

    @classmethod
    def from_fields(cls, fields: Json) -> Self:
        """Check the fields of a request's JSON."""
        known = {field.alias or name for name, field in cls.model_fields.items()}
        known |= cls.openai_fields.__annotations__.keys()
        if unknown := sorted(fields.keys() - known):
            message = f"Unexpected fields in the request: {reprlib.repr(unknown)}"
            raise RequestError(message, unknown[0][:64], "unknown_parameter", 422)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise OptionError(_first_fault(error)) from error

    def _lengths(self) -> list[int | None]:
        """Return the value of each field that limits the answer's length."""
        return [self.max_tokens]

    def settings(self) -> dict[str, Any]:
        """Return the settings that this request chose, under generate()'s names.

        They include OpenAI's two penalties. The request's fields outrank its generation_config.
        """
        chosen = self.generation_config.chosen()
        fields = {
            "route": self.route,
            "max_new_tokens": min(filter(None, self._lengths()), default=None),
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": self.seed,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "stop_strings": self.stop,
        }
        chosen |= {name: value for name, value in fields.items() if value is not None}
        if self.logit_bias or chosen.get("sequence_bias"):
            # In a list, some versions of transformers refuse the token 0.
            pairs = chosen.get("sequence_bias", ())
            biases = defaultdict(float, {tuple(phrase): bias for phrase, bias in pairs})
            for token, bias in (self.logit_bias or {}).items():
                biases[token,] += bias
            chosen["sequence_bias"] = dict(biases)
        if chosen.get("temperature", 1.0) < GREEDY_BELOW:
            chosen |= {"do_sample": False, "temperature": 1.0}
        elif self.temperature is not None or self.top_p is not None:
            chosen["do_sample"] = True
        elif chosen.keys() & SAMPLING_ONLY:
            chosen.setdefault("do_sample", True)
        return chosen


def json_object(content: bytes) -> Json:
    """Return the object that is a request's body, or raise OptionError."""
    try:
        fields = from_json(content)
    except ValueError as error:
        raise OptionError(f"The request must be a JSON object: {error}.") from error
    if not isinstance(fields, dict):
        raise OptionError("The request must be a JSON object.")
    return fields


def _first_fault(error: ValidationError) -> str:
    fault = error.errors(include_url=False)[0]
    place = ".".join(str(part)[:64] for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        return f"{place}: A request cannot set this."
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message}." if place else f"{message}."


class CompletionBody(Body):
    """A request to /v1/completions."""

    openai_fields = completion_create_params.CompletionCreateParamsStreaming
    neutral: ClassVar = {"n": [1], "best_of": [1], "echo": [False], "logprobs": [False]}

    prompt: str
    suffix: str | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_text(cls, prompt: Any) -> Any:
        if not isinstance(prompt, list):
            return prompt
        # LangChain sends even one prompt in a list.
        if len(prompt) == 1 and isinstance(prompt[0], str):
            return prompt[0]
        raise ValueError("a list of several texts or of token ids is not supported, so send one")


class ConversationBody(Body):
    """The fields of a request whose prompt is written by a chat template."""

    neutral: ClassVar = {
        "store": [False],
        "top_logprobs": [0],
        "service_tier": ["auto", "default"],
        "prompt_cache_retention": ["in_memory"],
        "prompt_cache_options": [{}, {"mode": "implicit"}],
    }

    tools: list[Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("tool_choice")
    @classmethod
    def _refuse_forced_calls(cls, choice: Any) -> Any:
        if choice not in (None, "auto", "none"):
            raise ValueError('only "auto" and "none" are supported')
        return choice

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        """The tools that the model is told of."""
        return None if self.tool_choice == "none" else self.tools or None

    def conversation(self) -> list[Message]:
        """Return the request's turns in order, with any instructions first."""
        raise NotImplementedError


class ChatBody(ConversationBody):
    """A request to /v1/chat/completions."""

    openai_fields = chat_create_params.CompletionCreateParamsStreaming
    neutral: ClassVar = ConversationBody.neutral | {
        "n": [1],
        "logprobs": [False],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none", "auto"],
    }

    messages: Messages
    max_completion_tokens: Length | None = None

    def _lengths(self) -> list[int | None]:
        return [self.max_completion_tokens, self.max_tokens]

    def conversation(self) -> list[Message]:
        return self.messages


class TextOptions(Fields):
    """A Responses request's `text`, which may only ask for plain text."""

    neutral: ClassVar = {"format": [{"type": "text"}], "verbosity": ["medium"]}


class ReasoningOptions(Fields):
    """A Responses request's `reasoning`, which may only ask for the defaults."""

    neutral: ClassVar = {"context": ["auto"], "mode": ["standard"]}


class ResponseBody(ConversationBody):
    """A request to /v1/responses."""

    openai_fields = response_create_params.ResponseCreateParamsStreaming
    neutral: ClassVar = ConversationBody.neutral | {
        "background": [False],
        "include": [[]],
        "context_management": [[]],
        "truncation": ["disabled"],
    }

    input: Annotated[Messages, BeforeValidator(items_as_messages)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    previous_response_id: Any = None
    stored_conversation: Any = Field(None, alias="conversation")

    @field_validator("previous_response_id", "stored_conversation")
    @classmethod
    def _refuse_history(cls, earlier: Any) -> None:
        if earlier:
            raise ValueError("the server keeps no conversations, so send the whole one as input")

    def _lengths(self) -> list[int | None]:
        return [self.max_output_tokens, self.max_tokens]

    def conversation(self) -> list[Message]:
        if not self.instructions:
            return self.input
        return [Message(role="system", content=self.instructions), *self.input]


def any_body(content: bytes) -> Body:
    """Read the body of a request to any of the three endpoints, which its prompt tells apart."""
    fields = json_object(content)
    if "messages" in fields:
        return ChatBody.from_fields(fields)
    if "input" in fields:
        return ResponseBody.from_fields(fields)
    if "prompt" in fields:
        return CompletionBody.from_fields(fields)
    raise RequestError("The request needs `messages`, `prompt` or `input`.", "messages")
