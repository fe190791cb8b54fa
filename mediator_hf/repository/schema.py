"""Check every field of a config.json that no tensor's shape vouches for."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mediator_hf.checkpoints.model.generation_settings import WHOLE_BATCH_SETTINGS
from mediator_hf.options import BASE_NAME, NAME
from mediator_hf.runtime.configuration_mediator import (
    SAMPLING_DEFAULTS,
    is_blend,
)
from mediator_hf.runtime.errors import RepositoryError


def _distinct(values: list[Any]) -> list[Any]:
    if not 0 < len(set(values)) == len(values):
        raise ValueError("it must have at least one entry, and no name twice")
    return values


def _in_vocabulary(token: int, info: ValidationInfo) -> int:
    if info.context and token >= info.context["vocabulary_size"]:
        raise ValueError(f"the vocabulary has no token {token}")
    return token


Names = Annotated[list[str], AfterValidator(_distinct)]
Token = Annotated[NonNegativeInt, AfterValidator(_in_vocabulary)]
TokenRun = Annotated[list[Token], Field(min_length=1)]
SamplingValue = bool | FiniteFloat | None


class Strict(BaseModel):
    # Building the validators can wait until a model is opened.
    model_config = ConfigDict(strict=True, defer_build=True)


class PromptForm(Strict, extra="forbid"):
    chat: bool
    chat_template: str | None
    wrapper: Annotated[str, Field(pattern=r"\{prompt\}")] | None

    @model_validator(mode="after")
    def _has_a_template(self) -> Self:
        if not self.chat and self.chat_template is None:
            raise ValueError("a form that is not a chat needs a chat_template")
        return self


class Expert(Strict):
    name: str
    end_tokens: list[NonNegativeInt]
    unknown_tokens: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]]
    prompt_form: PromptForm | None
    sampling: dict[str, SamplingValue]

    @field_validator("unknown_tokens")
    @classmethod
    def _lie_in_the_vocabulary(cls, spans: list[list[int]], info: ValidationInfo) -> Any:
        for span in spans:
            _in_vocabulary(max(span) - 1, info)
        return spans

    @field_validator("sampling", mode="before")
    @classmethod
    def _has_known_names(cls, sampling: Any) -> Any:
        """Return the settings whose values must be numbers. The others have many shapes."""
        if not isinstance(sampling, dict):
            return sampling
        if unknown := sampling.keys() - {*SAMPLING_DEFAULTS, *WHOLE_BATCH_SETTINGS}:
            raise ValueError(f"{min(unknown)} is not a setting that an expert keeps")
        return {name: value for name, value in sampling.items() if name in SAMPLING_DEFAULTS}


class Profile(Strict, extra="forbid"):
    name: str
    prompts: NonNegativeInt
    usual_margin: FiniteFloat
    general: bool
    description: str | None = None
    system_digests: list[Annotated[str, Field(pattern="^[0-9a-f]+(-[0-9a-f]+)?$")]]
    system_signature: Annotated[str, Field(pattern="^[0-9a-f]+$")] | None = None


class Topic(Profile):
    centroids: NonNegativeInt
    pinned: NonNegativeInt
    edition: Annotated[int, Field(ge=0, lt=2**32)] = 0
    languages: list[Annotated[float, Field(ge=0, le=1)]]
    rivals: dict[str, FiniteFloat] = {}

    @model_validator(mode="after")
    def _has_its_rows(self) -> Self:
        if not self.centroids + self.pinned or (self.description is not None and not self.pinned):
            raise ValueError("a topic needs a stored direction, and so does its description")
        return self


class Finder(Strict):
    buckets: PositiveInt
    width: PositiveInt
    languages: PositiveInt


class TrainedRouter(Strict):
    topics: Annotated[list[Topic], Field(min_length=1)]
    boilerplate: list[str]
    finder: Finder
    second_state: FiniteFloat
    whitening: FiniteFloat


class TopicOfFormat2(Profile):
    lengths: Annotated[list[FiniteFloat], Field(min_length=1)]
    offset: FiniteFloat


class TopicRouter(Strict):
    topics: list[TopicOfFormat2]
    boilerplate: list[str]
    rule: dict[str, FiniteFloat]


class CentreReader(Strict):
    """The fields of a router that reads a prompt with the centre's first layers."""

    layers: PositiveInt
    window: PositiveInt
    lead: list[Token]


class Frame(Strict):
    openings: list[TokenRun]
    closings: list[TokenRun]


class TokenRouter(CentreReader):
    experts: Names
    frames: list[Frame]
    padding: list[NonNegativeInt]


class RouterKind(Strict):
    kind: str


class Mix(Strict, extra="forbid"):
    lead: str
    coefficients: dict[str, FiniteFloat | list[FiniteFloat]]


class Config(Strict):
    tensor_names: Names
    irregular_tensors: list[str] = []
    shard_ids: list[str] = []
    experts: list[Expert]
    shared_sampling: dict[Literal[tuple(SAMPLING_DEFAULTS)], SamplingValue]  # type: ignore[valid-type]
    fallback_blend: Any = None
    mixes: dict[Annotated[str, Field(pattern=f"^{NAME.pattern}$")], Mix] | None = None
    router: RouterKind | None = None

    @field_validator("experts")
    @classmethod
    def _have_distinct_names(cls, experts: list[Expert]) -> list[Expert]:
        _distinct([expert.name for expert in experts])
        return experts

    @field_validator("fallback_blend")
    @classmethod
    def _names_experts(cls, blend: Any, info: ValidationInfo) -> Any:
        names = [expert.name for expert in info.data.get("experts", ())]
        if blend is not None and not is_blend(blend, names):
            raise ValueError("it must give experts' names weights from 0 up that are not all 0")
        return blend

    @field_validator("mixes")
    @classmethod
    def _fit_the_model(cls, mixes: dict[str, Mix] | None, info: ValidationInfo) -> Any:
        names = {expert.name for expert in info.data.get("experts", ())}
        entries = (info.context or {})["layers"] + 1
        for topic, mix in (mixes or {}).items():
            if mix.lead not in names or not mix.coefficients.keys() <= names - {BASE_NAME}:
                raise ValueError(f"the mix of {topic} names an expert that it cannot have")
            if any(isinstance(c, list) and len(c) != entries for c in mix.coefficients.values()):
                raise ValueError(f"a list in the mix of {topic} must have {entries} numbers")
        return mixes


def check_config(saved: dict[str, Any], vocabulary_size: int, layers: int) -> None:
    """Raise an error that names the first impossible field of the config.json `saved`."""
    sizes = {"vocabulary_size": vocabulary_size, "layers": layers}

    def check(schema: type[Strict], values: Any, *place: str) -> None:
        try:
            schema.model_validate(values, context=sizes)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, (*place, *fault["loc"])))
            cause = fault["msg"].removeprefix("Value error, ")
            raise RepositoryError(f"config.json: {field} is not valid: {cause}.") from None

    check(Config, saved)
    router = saved.get("router") or {}
    is_new = (saved.get("mixes") or {}).keys() - {expert["name"] for expert in saved["experts"]}
    if is_new and router.get("kind") not in ("trained", "topic"):
        raise RepositoryError(f"config.json: mixes has {min(is_new)}, which no router reaches.")
    if router.get("kind") in ("trained", "topic"):
        check(TrainedRouter if router["kind"] == "trained" else TopicRouter, router, "router")
        if not router.get("encoder"):
            check(CentreReader, router, "router")
    elif router.get("kind") in ("mlp", "gaussian"):
        check(TokenRouter, router, "router")
