"""Define the generation settings that a request may choose, with their limits."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from transformers import GenerationConfig

MAX_STOP_STRINGS, MAX_STOP_LENGTH, MAX_BEAMS, MAX_TOKEN_LIST = 64, 256, 16, 4096
# Dividing by less than this overflows, and would pick the best token anyway.
GREEDY_BELOW = 1e-5


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _only_row(route: Any) -> Any:
    return route[0] if isinstance(route, list) and len(route) == 1 else route


Count = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=1e-3, le=1e3)]
Bias = Annotated[float, Field(ge=-1e30, le=1e30)]
Temperature = Annotated[float, Field(ge=0)]
Length = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Beams = Annotated[int, Field(ge=1, le=MAX_BEAMS)]
Ngram = Annotated[int, Field(ge=0, le=64)]
Phrase = Annotated[list[Count], Field(min_length=1, max_length=64)]
Tokens = Annotated[list[Count], Field(max_length=MAX_TOKEN_LIST), BeforeValidator(_listed)]
# -1 is the usual way to ask for no end token.
EndTokens = Annotated[
    list[Annotated[int, Field(ge=-1, lt=2**31)]],
    Field(max_length=MAX_TOKEN_LIST),
    BeforeValidator(_listed),
]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(_listed),
]

# No value of these changes the tokens that generate() writes after a prompt.
IGNORED = (
    *("use_cache", "max_cache_len", "compile_config", "disable_compile", "low_memory"),
    *("prefill_chunk_size", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("transformers_version", "_from_model_config"),
)
# These do nothing in greedy decoding.
SAMPLING_ONLY = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"}
SAMPLING_ONLY |= {"epsilon_cutoff", "eta_cutoff"}
# These do nothing without beams.
BEAMS_ONLY = {"length_penalty", "early_stopping", "renormalize_logits"}
# The values at which settings do nothing.
NEUTRAL: dict[str, Any] = GenerationConfig._get_default_generation_params() | {
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "renormalize_logits": False,
    "token_healing": False,
    "is_assistant": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_logits": False,
}


class Strict(BaseModel):
    """An object that refuses unknown fields, and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Watermark(Strict):
    """The fields of transformers' WatermarkingConfig."""

    greenlist_ratio: Share = 0.25
    bias: Bias = 2.0
    hashing_key: Seed = 15485863
    seeding_scheme: Literal["lefthash", "selfhash"] = "lefthash"
    context_width: Ngram = 1


class Settings(Strict):
    """The arguments of generate() that a request's `generation_config` may hold.

    Any other could run code or take all the memory.
    """

    route: Annotated[str | dict[str, float] | None, BeforeValidator(_only_row)] = None
    seed: Seed | None = None
    max_new_tokens: Length | None = None
    max_length: Length | None = None
    min_new_tokens: Count | None = None
    min_length: Count | None = None
    max_time: Annotated[float, Field(gt=0)] | None = None
    stop_strings: StopStrings | None = None
    eos_token_id: EndTokens | None = None

    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: Count | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    top_h: Share | None = None
    typical_p: Share | None = None
    epsilon_cutoff: Share | None = None
    eta_cutoff: Share | None = None

    repetition_penalty: Penalty | None = None
    encoder_repetition_penalty: Penalty | None = None
    no_repeat_ngram_size: Ngram | None = None
    encoder_no_repeat_ngram_size: Ngram | None = None
    sequence_bias: Annotated[list[tuple[Phrase, Bias]], Field(max_length=MAX_TOKEN_LIST)] = []
    bad_words_ids: Annotated[list[Phrase], Field(max_length=MAX_TOKEN_LIST)] = []
    suppress_tokens: Tokens = []
    begin_suppress_tokens: Tokens = []
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Tokens = []
    exponential_decay_length_penalty: tuple[Count, Penalty] | None = None
    renormalize_logits: bool | None = None
    remove_invalid_values: bool | None = None
    guidance_scale: Bias | None = None
    watermarking_config: Watermark | None = None

    num_beams: Beams | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] | None = None
    early_stopping: bool | Literal["never"] | None = None
    prompt_lookup_num_tokens: Ngram | None = None
    max_matching_ngram_size: Ngram | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, given: Any) -> Any:
        """Drop the entries that ask for nothing, of which a whole GenerationConfig has many."""
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in IGNORED
            if name in cls.model_fields or value != NEUTRAL.get(name)
        }

    def chosen(self) -> dict[str, Any]:
        """Return what the request set. An empty list counts, since it lifts the expert's list."""
        return self.model_dump(include=self.model_fields_set)


def token_ids(settings: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yield each token id that will index the scores, after the setting that names it."""
    for phrase in settings.get("sequence_bias", ()):
        yield from (("logit_bias or sequence_bias", token) for token in phrase)
    for phrase in settings.get("bad_words_ids", ()):
        yield from (("bad_words_ids", token) for token in phrase)
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        yield from ((name, token) for token in _listed(settings.get(name, [])))
