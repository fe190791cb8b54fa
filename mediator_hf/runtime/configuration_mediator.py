"""The config of a merged repository: a stock config, plus what is routed and how."""

import math
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from .errors import OptionError, RepositoryError, RouteError

FORMAT_VERSION = 1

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
        if type(self.temperature) not in (int, float) or not 0 < self.temperature < math.inf:
            raise RouteError(f"temperature must be a number above 0, not {self.temperature!r}.")
        if not isinstance(self.fold_cache, int) or self.fold_cache < 0:
            raise OptionError(f"fold_cache must be a number of routes, not {self.fold_cache!r}.")

    def check_layout(self) -> None:
        if self.text_config is None or self.fallback not in self.expert_names:
            raise RepositoryError("config.json lacks text_config, expert_names or the fallback.")
        for field in ("deltas", "end_tokens", "unknown_tokens"):
            if len(getattr(self, field)) != len(self.expert_names):
                raise RepositoryError(f"config.json: {field} needs one entry for each expert.")
        if any(len(specs) != len(self.tensor_names) for specs in self.deltas):
            raise RepositoryError("config.json: deltas needs one entry for each tensor.")
