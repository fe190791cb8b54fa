"""The config of a merged repository: a stock config, plus what is routed and how."""

import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from .errors import OptionError, RepositoryError, RouteError
from .versions import OLDEST_TRANSFORMERS, check_transformers  # noqa: F401

# transformers imports this file first, and an old one lacks the names below.
check_transformers()

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig  # noqa: E402

Check = Callable[[Any], bool]


def whole_number(lowest: int, highest: float = math.inf) -> Check:
    return lambda value: type(value) is int and lowest <= value <= highest


def list_of(check: Check, length: int | None = None) -> Check:
    return lambda value: (
        isinstance(value, list | tuple) and length in (None, len(value)) and all(map(check, value))
    )


def distinct(check: Check) -> Check:
    return lambda value: list_of(check)(value) and 0 < len(set(value)) == len(value)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_hex(value: Any) -> bool:
    return is_text(value) and re.fullmatch("[0-9a-f]+", value) is not None


def is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def record(**checks: Check) -> Check:
    """An object whose fields pass these checks. An absent field counts as null."""
    return lambda value: (
        isinstance(value, dict) and all(check(value.get(key)) for key, check in checks.items())
    )


def is_form(form: Any) -> bool:
    if not isinstance(form, dict) or form.keys() != {"chat_template", "wrapper", "chat"}:
        return False
    return record(
        chat=is_flag,
        chat_template=optional(is_text) if form["chat"] else is_text,
        wrapper=optional(lambda text: is_text(text) and "{prompt}" in text),
    )(form)


def is_sampling(settings: Any) -> bool:
    return isinstance(settings, dict) and all(
        (value in (None, True, False) or is_number(value))
        if name in SAMPLING_DEFAULTS
        else name in WHOLE_BATCH_SETTINGS
        for name, value in settings.items()
    )


def is_blend(blend: Any, names: Any) -> bool:
    return (
        isinstance(blend, dict)
        and all(name in names and is_number(own) and own >= 0 for name, own in blend.items())
        and (not blend or 0 < sum(blend.values()) < math.inf)
    )


is_topic = record(
    name=is_text,
    lengths=lambda lengths: list_of(is_number)(lengths) and len(lengths) > 0,
    prompts=whole_number(0),
    offset=is_number,
    usual_margin=is_number,
    general=is_flag,
    system_digests=list_of(is_text),
    system_signature=optional(is_hex),
)


def require(field: str, value: Any, check: Check, wanted: str) -> None:
    if not check(value):
        raise RepositoryError(f"config.json: {field} must be {wanted}, not {reprlib.repr(value)}.")


FORMAT_VERSION = 3

# The fields that users may override when loading.
SETTINGS = (
    "top_k",
    "temperature",
    "fallback_blend",
    "reformat_prompts",
    "fold_cache",
    "fast_kernels",
    "deltas_on_host",
)

# The generation settings that an expert keeps, with the values that transformers gives unset ones.
SAMPLING_DEFAULTS: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}

# Further settings that an expert keeps, but that generate() cannot vary within a batch.
WHOLE_BATCH_SETTINGS = (
    *("num_beams", "length_penalty", "early_stopping", "min_length", "min_new_tokens"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "renormalize_logits"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
)

# Tools look for these on the top-level config.
MIRRORED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "max_position_embeddings",
    "num_hidden_layers",
    "num_attention_heads",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


@dataclass(frozen=True)
class ExpertRecord:
    """Everything that the config says about one expert."""

    name: str
    end_tokens: list[int]
    unknown_tokens: list[list[int]]
    prompt_form: Any
    sampling: dict[str, Any]
    deltas: list[str | None]
    id: str


class MediatorConfig(PreTrainedConfig):
    """Describes the centre model, the experts' deltas and the router.

    Attributes:
        text_config: The stock config of the centre.
        expert_names: Every name that a route can use, the fallback included.
        fallback: Who answers prompts that are unlike any expert's.
        tensor_names: The centre's parameters. A delta's key holds an index into this list.
        irregular_tensors: Those that the stock code uses outside their module, or across rows.
        deltas: For each expert and tensor, "encoding:size:dtype" or None.
        shard_ids: The ids that the weight files hold, or None if an earlier release wrote them.
        router: The router's kind and sizes, or None if the merge had no prompts.
        end_tokens: For each expert, the ids at which it stops.
        unknown_tokens: For each expert, the half-open ranges of ids that it never had.
        prompt_forms: For each expert, the form of its training prompts, or None if it is unknown.
        expert_sampling: For each expert, those of its sampling settings that it sets.
        shared_sampling: The settings on which experts differ, as generation_config.json has them.
        fallback_blend: The weights, by name, that answer in the fallback's place, if any do.
        reformat_prompts: Let generate() put a conversation into its leading expert's form.
        top_k: How many experts a prompt may blend.
        temperature: Divides the router's logits before blending.
        fold_cache: How many routes to keep folded into full copies of the weights.
        fast_kernels: Multiply by packed deltas directly. On a CPU this compiles a kernel once.
        deltas_on_host: Keep deltas in host memory when the model moves to an accelerator.
    """

    model_type = "mediator"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache"]

    text_config: Any = None
    format_version: int = FORMAT_VERSION
    expert_names: Any = ()
    fallback: str = "base"
    tensor_names: Any = ()
    irregular_tensors: Any = ()
    deltas: Any = ()
    shard_ids: Any = None
    router: Any = None
    end_tokens: Any = ()
    unknown_tokens: Any = ()
    prompt_forms: Any = None
    expert_sampling: Any = None
    shared_sampling: Any = None
    fallback_blend: Any = None
    reformat_prompts: bool = True
    top_k: int = 2
    temperature: float = 1.5
    fold_cache: int = 0
    fast_kernels: bool = True
    deltas_on_host: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.format_version, int) or self.format_version > FORMAT_VERSION:
            raise RepositoryError(
                f"config.json has format version {self.format_version!r}, but this code reads up "
                f"to version {FORMAT_VERSION}. Upgrade mediator-hf."
            )
        names = self.expert_names if isinstance(self.expert_names, list | tuple) else ()
        # Format 1 has none of these.
        if self.prompt_forms is None:
            self.prompt_forms = [None for _ in names]
        if self.expert_sampling is None:
            self.expert_sampling = [{} for _ in names]
        if self.shared_sampling is None:
            self.shared_sampling = {}
        # Here it is still the file's own. check_settings() sees what a user put in its place.
        blend = optional(lambda value: is_blend(value, names))
        require("fallback_blend", self.fallback_blend, blend, "weights by names in expert_names")
        if isinstance(self.text_config, dict):
            model_type = self.text_config.get("model_type")
            if model_type not in CONFIG_MAPPING:
                raise RepositoryError(
                    f"config.json names the model type {model_type!r}, which this version of "
                    "transformers does not have. Upgrade transformers."
                )
            self.text_config = CONFIG_MAPPING[model_type](**self.text_config)
        for field in MIRRORED_FIELDS:
            if hasattr(self.text_config, field):
                kwargs[field] = getattr(self.text_config, field)
        super().__post_init__(**kwargs)

    @property
    def experts(self) -> list[ExpertRecord]:
        columns = self.end_tokens, self.unknown_tokens, self.prompt_forms, self.expert_sampling
        rows = zip(self.expert_names, *columns, self.deltas, strict=True)
        return [ExpertRecord(*row, id=f"{n:016x}") for n, row in enumerate(rows)]

    def expert(self, name: str) -> ExpertRecord:
        return self.experts[self.expert_names.index(name)]

    def change_expert(self, name: str, prompt_form: Any) -> None:
        self.prompt_forms[self.expert_names.index(name)] = prompt_form

    def _get_generation_parameters(self) -> dict[str, Any]:
        # Our top_k and temperature belong to the router, not to sampling.
        return {}

    def check_settings(self) -> None:
        """Check the fields that users override, which transformers sets after construction."""
        if type(self.top_k) is not int or self.top_k < 1:
            raise RouteError(f"top_k must be a whole number of at least 1, not {self.top_k!r}.")
        if not isinstance(self.temperature, int | float) or not 0 < self.temperature < math.inf:
            raise RouteError(f"temperature must be a number above 0, not {self.temperature!r}.")
        if not isinstance(self.fold_cache, int) or self.fold_cache < 0:
            raise OptionError(f"fold_cache must be a number of routes, not {self.fold_cache!r}.")
        for name in ("reformat_prompts", "fast_kernels", "deltas_on_host"):
            if getattr(self, name) not in (True, False):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.fallback_blend is not None and not is_blend(self.fallback_blend, self.expert_names):
            raise RouteError(
                "fallback_blend must be None, or a dict from names to weights from 0 up that are "
                f"not all 0; got {self.fallback_blend!r}. The experts are: "
                f"{', '.join(self.expert_names)}."
            )
        if self.fallback_blend and self.router and self.router.get("kind") != "topic":
            raise RouteError("This model's router cannot use fallback_blend. Run `mediator refit`.")

    def check_layout(self) -> None:
        """Check the fields that a merge wrote."""
        if not isinstance(self.text_config, PreTrainedConfig):
            raise RepositoryError("config.json lacks text_config.")
        experts, vocabulary = self.expert_names, self.text_config.get_text_config().vocab_size
        is_token = whole_number(0, vocabulary - 1)

        def for_each_expert(check: Check) -> Check:
            return list_of(check, len(experts))

        require("expert_names", experts, distinct(is_text), "a list of different names")
        require("fallback", self.fallback, lambda name: name in experts, "one of expert_names")
        require("tensor_names", self.tensor_names, distinct(is_text), "a list of different names")
        require("irregular_tensors", self.irregular_tensors, list_of(is_text), "a list of names")
        specs = list_of(lambda spec: spec is None or is_text(spec), len(self.tensor_names))
        require("deltas", self.deltas, for_each_expert(specs), "one entry per expert and tensor")
        require("shard_ids", self.shard_ids, optional(list_of(is_text)), "a list of ids")
        ends = for_each_expert(list_of(whole_number(0)))
        require("end_tokens", self.end_tokens, ends, "a list of token ids for each expert")
        spans = for_each_expert(list_of(list_of(whole_number(0, vocabulary), 2)))
        require("unknown_tokens", self.unknown_tokens, spans, "a list of ranges for each expert")
        forms = for_each_expert(optional(is_form))
        require("prompt_forms", self.prompt_forms, forms, "a form or null for each expert")
        sampling = for_each_expert(is_sampling)
        require("expert_sampling", self.expert_sampling, sampling, "settings for each expert")
        require(
            "shared_sampling",
            self.shared_sampling,
            lambda own: is_sampling(own) and own.keys() <= SAMPLING_DEFAULTS.keys(),
            "sampling settings",
        )
        if self.router is None:
            return
        require("router", self.router, lambda value: isinstance(value, dict), "an object or null")
        require("router.kind", self.router.get("kind"), is_text, "a name")
        for key, (check, wanted) in router_fields(self.router, len(experts), is_token).items():
            require(f"router.{key}", self.router.get(key), check, wanted)


def router_fields(router: dict[str, Any], experts: int, is_token: Check) -> dict[str, Any]:
    """For each field that no tensor's shape vouches for, a check and what it wants."""
    is_class = whole_number(0, experts - 1)
    reading = {
        "layers": (whole_number(1), "a number of layers"),
        "window": (whole_number(1), "a number of tokens"),
        "lead": (list_of(is_token), "a list of token ids"),
    }
    if router.get("kind") == "topic":
        return ({} if router.get("encoder") else reading) | {
            "classes": (list_of(is_class), "indices of experts"),
            "topics": (list_of(is_topic), "a list of topics"),
            "boilerplate": (list_of(is_text), "a list of digests"),
            "rule": (
                lambda rule: isinstance(rule, dict) and all(map(is_number, rule.values())),
                "numbers by name",
            ),
        }
    runs = list_of(lambda run: list_of(is_token)(run) and len(run) > 0)
    frames = list_of(record(openings=runs, closings=runs))
    return reading | {
        "classes": (distinct(is_class), "indices of experts"),
        "frames": (frames, "a list of openings and closings"),
        "padding": (list_of(whole_number(0)), "a list of token ids"),
    }
