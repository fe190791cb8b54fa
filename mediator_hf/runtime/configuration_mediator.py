"""The config of a merged repository: a stock config, plus what is routed and how."""

import math
import reprlib
from collections.abc import Callable
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from .errors import OptionError, RepositoryError, RouteError

Check = Callable[[Any], bool]


def whole_number(lowest: int, highest: float = math.inf) -> Check:
    return lambda value: type(value) is int and lowest <= value <= highest


def list_of(check: Check, length: int | None = None) -> Check:
    return lambda value: (
        isinstance(value, list | tuple) and length in (None, len(value)) and all(map(check, value))
    )


def distinct(check: Check) -> Check:
    return lambda value: list_of(check)(value) and 0 < len(set(value)) == len(value)


def require(field: str, value: Any, check: Check, wanted: str) -> None:
    if not check(value):
        raise RepositoryError(f"config.json: {field} must be {wanted}, not {reprlib.repr(value)}.")


FORMAT_VERSION = 1

# The fields that users may override when loading.
SETTINGS = ("top_k", "temperature", "fold_cache", "fast_kernels", "deltas_on_host")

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


class MediatorConfig(PreTrainedConfig):
    """Describes the centre model, the experts' deltas and the router.

    Attributes:
        text_config: The stock config of the centre.
        expert_names: Every name that a route can use, the fallback included.
        fallback: Who answers prompts that are unlike any expert's.
        tensor_names: The centre's parameters. A delta's key holds an index into this list.
        deltas: For each expert and tensor, "encoding:size:dtype" or None.
        router: The router's kind and sizes, or None if the merge had no prompts.
        end_tokens: For each expert, the ids at which it stops.
        unknown_tokens: For each expert, the half-open ranges of ids that it never had.
        top_k: How many experts a prompt may blend.
        temperature: Divides the router's logits before blending.
        fold_cache: How many routes to keep folded into full copies of the weights.
        fast_kernels: Decode with packed kernels where there are any.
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
    deltas: Any = ()
    router: Any = None
    end_tokens: Any = ()
    unknown_tokens: Any = ()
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
        for name in ("fast_kernels", "deltas_on_host"):
            if getattr(self, name) not in (True, False):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    def check_layout(self) -> None:
        """Check the fields that a merge wrote."""
        if not isinstance(self.text_config, PreTrainedConfig):
            raise RepositoryError("config.json lacks text_config.")
        experts, vocabulary = self.expert_names, self.text_config.get_text_config().vocab_size
        is_name, is_token = lambda name: isinstance(name, str), whole_number(0, vocabulary - 1)

        def for_each_expert(check: Check) -> Check:
            return list_of(check, len(experts))

        require("expert_names", experts, distinct(is_name), "a list of different names")
        require("fallback", self.fallback, lambda name: name in experts, "one of expert_names")
        require("tensor_names", self.tensor_names, distinct(is_name), "a list of different names")
        specs = list_of(lambda spec: spec is None or is_name(spec), len(self.tensor_names))
        require("deltas", self.deltas, for_each_expert(specs), "one entry per expert and tensor")
        ends = for_each_expert(list_of(whole_number(0)))
        require("end_tokens", self.end_tokens, ends, "a list of token ids for each expert")
        spans = for_each_expert(list_of(list_of(whole_number(0, vocabulary), 2)))
        require("unknown_tokens", self.unknown_tokens, spans, "a list of ranges for each expert")
        if self.router is None:
            return
        require("router", self.router, lambda value: isinstance(value, dict), "an object or null")
        runs = list_of(lambda run: list_of(is_token)(run) and len(run) > 0)

        def is_frame(frame: Any) -> bool:
            sides = ("openings", "closings")
            return isinstance(frame, dict) and all(runs(frame.get(side)) for side in sides)

        for key, check, wanted in (
            ("layers", whole_number(1), "a number of layers"),
            ("window", whole_number(1), "a number of tokens"),
            ("classes", distinct(whole_number(0, len(experts) - 1)), "indices of experts"),
            ("frames", list_of(is_frame), "a list of openings and closings"),
            ("padding", list_of(whole_number(0)), "a list of token ids"),
            ("lead", list_of(is_token), "a list of token ids"),
        ):
            require(f"router.{key}", self.router.get(key), check, wanted)
