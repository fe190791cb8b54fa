"""Read the body of each of the three endpoints as a prompt and the settings that it chose."""

import reprlib
from collections import defaultdict
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Self

from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.structured.form import AnswerForm, Schema

from .errors import RequestError
from .fields import FieldFault, Fields, Json
from .formats import FlatFormat, Format, answer_form, named_tool
from .messages import Message, Tool, among, items_as_messages
from .settings import (
    GREEDY_BELOW,
    MAX_TOKEN_LIST,
    SAMPLING_ONLY,
    Bias,
    Count,
    Length,
    Penalty,
    Seed,
    Settings,
    Share,
    StopStrings,
    Temperature,
)

MAX_MESSAGES, MAX_ANSWERS, MAX_TOP_LOGPROBS = 4096, 128, 20
LOGPROBS = "message.output_text.logprobs"

AdditivePenalty = Annotated[float, Field(ge=-2, le=2)]
AnswerCount = Annotated[int, Field(ge=1, le=MAX_ANSWERS)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class StreamOptions(Fields):
    """A request's `stream_options`."""

    neutral: ClassVar = {"include_obfuscation": [False]}

    include_usage: bool | None = None


class Body(Fields):
    """The fields that the endpoints share.

    `openai_fields` is the openai package's type for an endpoint. A field of it that the body does
    not declare is refused as unsupported, and any other field as unknown. `prompt_field` and
    `format_field` name the fields that hold the prompt and the answer's format.
    """

    openai_fields: ClassVar[Any]
    prompt_field: ClassVar[str]
    format_field: ClassVar[str] = "response_format"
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
    # To vLLM's clients, -1 means no limit.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Penalty | None = None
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
            raise _first_fault(error) from error

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def answer_count(self) -> int:
        """How many answers each prompt gets."""
        return 1

    @property
    def logprob_count(self) -> int | None:
        """How many of the likeliest tokens to list at each position, or None for no scores."""
        raise NotImplementedError

    def by_prompt(self) -> list[Self]:
        """Return a request for each of this one's prompts."""
        return [self]

    def answer_form(self) -> AnswerForm | None:
        """Return the form that the answer must have, or None if it is free."""
        return answer_form(self.format_field, self._content_schema(), [], None, False)

    def _content_schema(self) -> Schema | None:
        raise NotImplementedError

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
            "max_new_tokens": min((n for n in self._lengths() if n is not None), default=None),
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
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
        elif any(fields[name] is not None for name in SAMPLING_ONLY & fields.keys()):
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


def revision_in(content: bytes) -> str | None:
    """Return the revision in the body of a request to /reload, which may be empty."""
    try:
        return ReloadBody.model_validate(json_object(content or b"{}")).revision
    except ValidationError as error:
        raise _first_fault(error) from error


class ReloadBody(Fields):
    """A request to /reload."""

    revision: Annotated[str, Field(min_length=1)] | None = None


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_url=False)[0]
    path = [str(part)[:64] for part in fault["loc"]]
    place, message = ".".join(path), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        message = "A request cannot set this"
    if isinstance(cause := fault.get("ctx", {}).get("error"), FieldFault):
        path.append(cause.name)
    code = "missing_required_parameter" if fault["type"] == "missing" else "invalid_value"
    # pydantic puts the members of a union in the path too.
    param = ".".join(takewhile(lambda part: part.isidentifier() or part.isdigit(), path))
    return RequestError(f"{place}: {message}." if place else f"{message}.", param or None, code)


def _prompts(given: Any) -> list[str | list[int]]:
    """Return a completion's `prompt` as a list of texts, or of lists of token ids."""

    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(t) is int and 0 <= t < 2**31 for t in value)

    if isinstance(given, str) or is_ids(given):
        return [given]
    if isinstance(given, list) and all(isinstance(each, str) or is_ids(each) for each in given):
        return given
    raise ValueError("must be a text, a list of token ids, or a list of either")


def _none_if_false(count: Any) -> Any:
    """A `logprobs` of 0 asks for scores, and to pydantic false is 0."""
    return None if count is False else count


class ChoicesBody(Body):
    """The fields of a request whose reply lists `choices`, `n` of them for each prompt."""

    n: AnswerCount | None = None
    response_format: Format | None = None

    @property
    def answer_count(self) -> int:
        return self.n or 1

    def _content_schema(self) -> Schema | None:
        return None if self.response_format is None else self.response_format.content


class CompletionBody(ChoicesBody):
    """A request to /v1/completions."""

    openai_fields = completion_create_params.CompletionCreateParamsStreaming
    neutral: ClassVar = {"best_of": [1]}
    prompt_field = "prompt"

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Annotated[TopCount | None, BeforeValidator(_none_if_false)] = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _check_echo_and_suffix(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise FieldFault("max_tokens", "max_tokens: it can be 0 only with `echo`")
        if self.suffix and (self.echo or any(isinstance(each, list) for each in self.prompt)):
            raise FieldFault("suffix", "suffix: it cannot be used with `echo` or token ids")
        return self

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)

    @property
    def logprob_count(self) -> int | None:
        return self.logprobs

    def by_prompt(self) -> list[Self]:
        return [self.model_copy(update={"prompt": [prompt]}) for prompt in self.prompt]


class ConversationBody(Body):
    """The fields of a request whose prompt is written by a chat template."""

    neutral: ClassVar = {
        "store": [False],
        "service_tier": ["auto", "default"],
        "prompt_cache_retention": ["in_memory"],
        "prompt_cache_options": [{}, {"mode": "implicit"}],
    }

    tools: list[Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    top_logprobs: TopCount | None = None

    @field_validator("tool_choice")
    @classmethod
    def _check_choice(cls, choice: Any, info: ValidationInfo) -> Any:
        names = [tool["function"]["name"] for tool in info.data.get("tools") or ()]
        if (name := named_tool(choice)) is not None and name not in names:
            raise ValueError(f"{reprlib.repr(name)} is not among the `tools`")
        if choice == "required" and not names:
            raise ValueError('"required" needs `tools`')
        return choice

    @model_validator(mode="after")
    def _check_prefill(self) -> Self:
        if not self.continue_final_message:
            return self
        last, fault = self.conversation()[-1], None
        if self.add_generation_prompt:
            fault = "it cannot be used with `add_generation_prompt`"
        elif last.role != "assistant" or last.tool_calls:
            fault = "the last message must be the assistant's, with no calls"
        elif form := self.answer_form():
            fault = f"a message that has begun cannot be held to the schema in `{form.param}`"
        if fault:
            raise FieldFault("continue_final_message", f"continue_final_message: {fault}")
        return self

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and self.logprob_count is None:
            raise FieldFault("top_logprobs", "top_logprobs: it needs `logprobs` to be true")
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        """The tools that the model is told of."""
        return None if self.tool_choice == "none" else self.tools or None

    def conversation(self) -> list[Message]:
        """Return the request's turns in order, with any instructions first."""
        raise NotImplementedError

    def answer_form(self) -> AnswerForm | None:
        content, tools = self._content_schema(), self.offered_tools or []
        several_calls = self.parallel_tool_calls is not False
        return answer_form(self.format_field, content, tools, self.tool_choice, several_calls)


class ChatBody(ConversationBody, ChoicesBody):
    """A request to /v1/chat/completions."""

    openai_fields = chat_create_params.CompletionCreateParamsStreaming
    neutral: ClassVar = ConversationBody.neutral | {
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none", "auto"],
    }
    prompt_field = "messages"

    messages: Messages
    max_completion_tokens: Length | None = None
    logprobs: bool | None = None

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None

    def _lengths(self) -> list[int | None]:
        return [self.max_completion_tokens, self.max_tokens]

    def conversation(self) -> list[Message]:
        return self.messages


class TextOptions(Fields):
    """A Responses request's `text`."""

    neutral: ClassVar = {"verbosity": ["medium"]}

    format: FlatFormat | None = None


class ReasoningOptions(Fields):
    """A Responses request's `reasoning`, which may only ask for the defaults."""

    neutral: ClassVar = {"context": ["auto"], "mode": ["standard"]}


class ResponseBody(ConversationBody):
    """A request to /v1/responses."""

    openai_fields = response_create_params.ResponseCreateParamsStreaming
    neutral: ClassVar = ConversationBody.neutral | {
        "background": [False],
        "context_management": [[]],
        "truncation": ["disabled"],
    }
    prompt_field, format_field = "input", "text.format"

    input: Annotated[Messages, BeforeValidator(items_as_messages)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    include: list[Annotated[str, among(LOGPROBS)]] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    previous_response_id: Any = None
    stored_conversation: Any = Field(None, alias="conversation")

    @field_validator("previous_response_id", "stored_conversation")
    @classmethod
    def _refuse_history(cls, earlier: Any) -> None:
        if earlier:
            raise ValueError("the server keeps no conversations, so send the whole one as input")

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs or 0 if self.include or self.top_logprobs else None

    def _content_schema(self) -> Schema | None:
        return self.text.format.content if self.text and self.text.format else None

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
