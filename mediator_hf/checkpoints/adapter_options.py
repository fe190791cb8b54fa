"""The part of PEFT's adapter_config.json that decides what an adapter computes."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ..runtime.errors import CheckpointError
from .problems import reading

# The other initialisations (PiSSA, OLoRA, CorDA, LoftQ, ...) rewrite the base's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
# PEFT names each new variant use_NAME or NAME_config; any but these is refused unseen.
_SUPPORTED = ("use_rslora", "use_dora", "eva_config", "runtime_config")


@dataclass(frozen=True)
class AdapterOptions:
    base: str | None
    rank: int
    alpha: float
    rank_pattern: dict[re.Pattern[str], float]
    alpha_pattern: dict[re.Pattern[str], float]
    rank_stabilized: bool
    dora: bool
    modules_to_save: list[str]
    keeps_tying: bool

    def rank_of(self, module: str) -> int:
        matches = (rank for key, rank in self.rank_pattern.items() if key.match(module))
        return int(next(matches, self.rank))

    def scaling(self, module: str) -> float:
        matches = (alpha for key, alpha in self.alpha_pattern.items() if key.match(module))
        rank = self.rank_of(module)
        return next(matches, self.alpha) / (math.sqrt(rank) if self.rank_stabilized else rank)

    def saves_copy_of(self, name: str) -> bool:
        module = name.rpartition(".")[0]
        return any(module.endswith(saved) for saved in self.modules_to_save)


def parse_adapter_options(stored: dict[str, Any]) -> AdapterOptions:
    if variants := _unsupported_variants(stored):
        raise CheckpointError(
            f"adapters with {', '.join(variants)} are not supported; "
            "supply the full model that PEFT's merge_and_unload() makes of it"
        )

    def patterns(field: str) -> dict[re.Pattern[str], float]:
        entries = (stored.get(field) or {}).items()
        return {re.compile(rf"(.*\.)?({key})$"): float(value) for key, value in entries}

    with reading("adapter_config.json"):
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
        )


def _unsupported_variants(stored: dict[str, Any]) -> list[str]:
    if stored.get("peft_type") != "LORA":
        return [f"peft_type={stored.get('peft_type')}"]
    variants = [
        key
        for key, value in stored.items()
        if value
        and key not in _SUPPORTED
        and (key in _UNSUPPORTED or key.startswith("use_") or key.endswith("_config"))
    ]
    if (start := stored.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        variants.append(f"init_lora_weights={start}")
    return variants
