"""Read the part of PEFT's adapter_config.json that decides what an adapter computes."""

import math
import re
from dataclasses import dataclass
from typing import Any

from mediator_hf.checkpoints.problems import reading
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.wrappers import PLAIN_INITIALISATIONS, UNSUPPORTED_LORA_OPTIONS

# PEFT names each new variant use_NAME or NAME_config; any but these is refused unseen. An
# initialisation's config does nothing unless init_lora_weights selects it.
_SUPPORTED = (
    "use_rslora",
    "use_dora",
    "runtime_config",
    *(f"{start}_config" for start in ("eva", "loftq", "corda", "astra", "lora_ga")),
)


@dataclass(frozen=True)
class AdapterOptions:
    """This holds an adapter's settings. `base` is the model that it claims to be trained on."""

    base: str | None
    rank: int
    alpha: float
    rank_pattern: dict[re.Pattern[str], float]
    alpha_pattern: dict[re.Pattern[str], float]
    rank_stabilized: bool
    dora: bool
    modules_to_save: list[str]
    keeps_tying: bool
    target_parameters: list[str]
    trained_tokens: dict[str, list[int]]  # by the end of a module's name; "" stands for any

    def rank_of(self, module: str) -> int:
        matches = (rank for key, rank in self.rank_pattern.items() if key.match(module))
        return int(next(matches, self.rank))

    def scaling(self, module: str) -> float:
        """Return the number by which PEFT multiplies the product of a module's factors."""
        matches = (alpha for key, alpha in self.alpha_pattern.items() if key.match(module))
        rank = self.rank_of(module)
        return next(matches, self.alpha) / (math.sqrt(rank) if self.rank_stabilized else rank)

    def targets(self, parameter: str) -> bool:
        """Return whether PEFT's `target_parameters` option names this parameter."""
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters)

    def tokens_of(self, module: str) -> list[int]:
        """Return the ids of a module's trained rows. An unlisted, tied head has the embedding's."""
        listed = (tokens for end, tokens in self.trained_tokens.items() if module.endswith(end))
        return next(listed, next(iter(self.trained_tokens.values()), []))

    def saves_copy_of(self, name: str) -> bool:
        """Return whether a tensor belongs to one of the `modules_to_save`."""
        module = name.rpartition(".")[0]
        return any(module.endswith(saved) for saved in self.modules_to_save)


def parse_adapter_options(stored: dict[str, Any]) -> AdapterOptions:
    """Read the contents of adapter_config.json, and refuse what we cannot compute exactly."""
    if variants := _unsupported_variants(stored):
        raise CheckpointError(
            f"adapters with {', '.join(variants)} are not supported; "
            "supply the full model that PEFT's merge_and_unload() makes of it"
        )

    def patterns(field: str) -> dict[re.Pattern[str], float]:
        entries = (stored.get(field) or {}).items()
        return {re.compile(rf"(.*\.)?({key})$"): float(value) for key, value in entries}

    with reading("adapter_config.json"):
        tokens = stored.get("trainable_token_indices") or stored.get("token_indices") or {}
        tokens = tokens if isinstance(tokens, dict) else {"": tokens}
        if any(int(index) < 0 for indices in tokens.values() for index in indices):
            raise CheckpointError("its trainable token indices include a negative one")
        ranks = [int(stored.get("r", 8)), *(stored.get("rank_pattern") or {}).values()]
        if min(map(int, ranks)) < 1:
            raise CheckpointError("its config has a rank below 1")
        return AdapterOptions(
            base=str(stored.get("base_model_name_or_path") or "") or None,
            rank=int(stored.get("r", 8)),
            alpha=float(stored.get("lora_alpha", 8)),
            rank_pattern=patterns("rank_pattern"),
            alpha_pattern=patterns("alpha_pattern"),
            rank_stabilized=bool(stored.get("use_rslora")),
            dora=bool(stored.get("use_dora")),
            modules_to_save=list(stored.get("modules_to_save") or []),
            keeps_tying=bool(stored.get("ensure_weight_tying")),
            target_parameters=[str(name) for name in stored.get("target_parameters") or []],
            trained_tokens={end: list(map(int, indices)) for end, indices in tokens.items()},
        )


def _unsupported_variants(stored: dict[str, Any]) -> list[str]:
    if stored.get("peft_type") not in ("LORA", "TRAINABLE_TOKENS"):
        return [f"peft_type={stored.get('peft_type')}"]
    variants = [
        key
        for key, value in stored.items()
        if value
        and key not in _SUPPORTED
        and (key in UNSUPPORTED_LORA_OPTIONS or key.startswith("use_") or key.endswith("_config"))
    ]
    if str(start := stored.get("init_lora_weights", True)).lower() not in PLAIN_INITIALISATIONS:
        variants.append(f"init_lora_weights={start}")
    return variants
