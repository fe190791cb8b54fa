"""Describe a merged model: the centre's stock config, the experts' records and the router."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import transformers
from packaging.version import Version

from .errors import OptionError, RepositoryError, RouteError, VersionError
from .wording import LISTED_NAMES, some

# This file is imported first, and an old transformers lacks the names that follow the check.
OLDEST_TRANSFORMERS = "5.17"
if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
    raise VersionError(
        f"This model needs transformers {OLDEST_TRANSFORMERS} or later, but "
        f"{transformers.__version__} is installed. Run `pip install -U transformers`."
    )

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig  # noqa: E402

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
    """Everything that config.json says about one expert.

    Attributes:
        name: What a route calls the expert.
        id: A hash of its stored deltas, which also names their file. Equal deltas have equal ids.
        deltas: For each of the config's `tensor_names`, "encoding:size:dtype" or None. Records
            may share this list, so it must not be changed in place.
        end_tokens: The token ids at which it stops.
        unknown_tokens: The [start, stop) ranges of ids that its vocabulary never had.
        prompt_form: The form of its training prompts, or None if that is unknown.
        sampling: The generation settings that it sets.
    """

    name: str
    id: str
    deltas: list[str | None]
    end_tokens: list[int]
    unknown_tokens: list[list[int]]
    prompt_form: Any
    sampling: dict[str, Any]


def saved_deltas(deltas: Sequence[str | None]) -> dict[str, str]:
    """Return a record's deltas as config.json has them: by spec, indices such as "1-7 9"."""
    runs: dict[str, list[list[int]]] = {}
    for index, spec in enumerate(deltas):
        if spec and index and deltas[index - 1] == spec:
            runs[spec][-1][1:] = [index]
        elif spec:
            runs.setdefault(spec, []).append([index])
    return {spec: " ".join("-".join(map(str, run)) for run in runs[spec]) for spec in runs}


@lru_cache(64)
def _listed_deltas(saved: tuple[tuple[str, str], ...], tensors: int) -> list[str | None]:
    """Undo `saved_deltas`. Adapters of one shape get the same list."""
    deltas: list[str | None] = [None] * tensors
    for spec, runs in saved:
        for run in runs.split():
            first, _, last = run.partition("-")
            indices = range(int(first), int(last or first) + 1)
            if not indices or indices.stop > tensors or any(deltas[at] for at in indices):
                raise ValueError(f"{run} repeats an index, or is not within tensor_names")
            deltas[indices.start : indices.stop] = [spec] * len(indices)
    return deltas


def _record(saved: Any, tensors: int) -> ExpertRecord:
    try:
        deltas = _listed_deltas(tuple(saved["deltas"].items()), tensors)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RepositoryError(
            f"config.json: experts has deltas that are not valid: {error}"
        ) from error
    return ExpertRecord(**saved | {"deltas": deltas})


def json_text(value: Any, indent: str = "") -> str:
    """Return indented JSON in which each item of a list, such as an expert, takes one line."""
    if not value or not isinstance(value, dict | list):
        return json.dumps(value)
    inner = f"{indent}  "
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {json_text(item, inner)}" for key, item in value.items()]
    else:
        lines = [json.dumps(item, separators=(",", ":")) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def is_blend(blend: Any, names: list[str]) -> bool:
    """Return whether `blend` maps some of `names` to weights from 0 up that are not all 0."""
    if not isinstance(blend, dict) or not blend.keys() <= set(names):
        return False
    if not all(type(weight) in (int, float) and weight >= 0 for weight in blend.values()):
        return False
    return not blend or 0 < sum(blend.values()) < math.inf


class MediatorConfig(PreTrainedConfig):
    """The config of a merged model.

    Attributes:
        text_config: The stock config of the centre.
        experts: An ExpertRecord for every name that a route can use, the fallback included.
        fallback: The expert that answers prompts which are unlike any expert's.
        tensor_names: The centre's parameters. A delta's key holds an index into this list.
        irregular_tensors: The parameters that stock code uses outside their module or across rows.
        shard_ids: The ids that the centre's and the router's weight files hold.
        has_checksums: True if the repository was written with a checksums.json.
        mixes: For each tuned topic, its `lead` expert and its `coefficients` by expert. Each is a
            number, or a list with one for each layer and a last for the tensors outside them.
        router: The router's kind and sizes, or None if the merge had no prompts.
        shared_sampling: The settings on which experts differ, as generation_config.json has them.
        fallback_blend: The weights, by name, that answer in the fallback's place, if any do.
        reformat_prompts: Let generate() put a conversation into its lead expert's form.
        top_k: How many experts a prompt may blend.
        temperature: The number that divides the router's logits before blending.
        fold_cache: How many routes to keep folded into full copies of the weights.
        fast_kernels: Multiply by packed deltas directly, where there is a kernel for it.
        deltas_on_host: Keep deltas in host memory when the model moves to an accelerator.
    """

    model_type = "mediator"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache"]

    text_config: Any = None
    format_version: int = FORMAT_VERSION
    experts: Any = ()
    fallback: str = "base"
    tensor_names: Any = ()
    irregular_tensors: Any = ()
    shard_ids: Any = ()
    has_checksums: bool = False
    mixes: Any = None
    router: Any = None
    shared_sampling: Any = None
    fallback_blend: Any = None
    reformat_prompts: bool = True
    top_k: int = 2
    temperature: float = 1.5
    fold_cache: int = 0
    fast_kernels: bool = True
    deltas_on_host: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version != FORMAT_VERSION:
            raise RepositoryError(
                f"config.json has format version {self.format_version!r}, but this code reads "
                f"version {FORMAT_VERSION}. Upgrade mediator-hf, and either import it before "
                "loading or run `mediator refresh` on the repository."
            )
        self.mixes = self.mixes or {}
        try:
            self.experts = [
                entry if isinstance(entry, ExpertRecord) else _record(entry, len(self.tensor_names))
                for entry in self.experts
            ]
        except TypeError as error:
            raise RepositoryError(f"config.json: experts is no list of records: {error}") from error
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

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        records = fields["experts"]
        return fields | {"experts": [vars(e) | {"deltas": saved_deltas(e.deltas)} for e in records]}

    def to_json_string(self, use_diff: bool = True) -> str:
        return json_text(json.loads(super().to_json_string(use_diff))) + "\n"

    def __repr__(self) -> str:
        # transformers makes this text for its log at every load, even if nothing is logged.
        if len(self.experts) <= LISTED_NAMES:
            return super().__repr__()
        return f"{type(self).__name__} of the experts {some(self.expert_names)}"

    @property
    def expert_names(self) -> list[str]:
        return [expert.name for expert in self.experts]

    @property
    def new_topics(self) -> list[str]:
        """The topics that are no expert's, and that only a mix answers."""
        return sorted(self.mixes.keys() - self.expert_names)

    @property
    def topic_names(self) -> list[str]:
        """All that a router chooses among: each expert's topic, and then the new ones."""
        return self.expert_names + self.new_topics

    def is_tuned(self, topic: str) -> bool:
        """Return whether a mix answers a topic. A `fallback_blend` outranks the fallback's."""
        return topic in self.mixes and not (topic == self.fallback and self.fallback_blend)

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
                f"{some(self.expert_names, LISTED_NAMES)}."
            )

    def check_layout(self) -> None:
        """Check what a model cannot be built without. The installed package checks every field."""
        if not isinstance(self.text_config, PreTrainedConfig):
            raise RepositoryError("config.json lacks text_config.")
        if not self.experts or not isinstance(self.shared_sampling, dict):
            raise RepositoryError("config.json lacks experts or shared_sampling.")
        if self.fallback not in self.expert_names:
            raise RepositoryError(f"config.json: the fallback {self.fallback!r} is no expert.")
        # An id becomes part of a path.
        if not all(re.fullmatch("[0-9a-f]{16}", str(expert.id)) for expert in self.experts):
            raise RepositoryError("config.json: experts must have ids of 16 hex digits.")
