"""One input, as far as it is known before its weights are fetched."""

import copy
from contextlib import suppress
from dataclasses import dataclass

from transformers import GenerationConfig, PreTrainedConfig

from ..runtime.errors import CheckpointError
from .adapter_options import AdapterOptions
from .problems import reading
from .sources import Source
from .tokenizer_info import TokenizerInfo

BASE = "base"


@dataclass(frozen=True)
class Member:
    source: Source
    config: PreTrainedConfig
    tokenizer_info: TokenizerInfo
    generation_config: GenerationConfig
    adapter: AdapterOptions | None = None
    parent: str = BASE  # whose weights an adapter changes


def load_generation_config(source: Source, config: PreTrainedConfig) -> GenerationConfig:
    with reading("generation_config.json"):
        if "generation_config.json" in source.sizes:
            given = GenerationConfig.from_pretrained(source.folder)
        else:
            given = GenerationConfig.from_model_config(config)
        ends = given.eos_token_id or []
        if not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
            raise CheckpointError(f"eos_token_id is {ends!r}, but must be an id or a list of ids")
        return _savable(given)


def _savable(given: GenerationConfig) -> GenerationConfig:
    """Less what transformers loads but refuses to save, such as a temperature with no sampling."""
    kept = GenerationConfig()
    # The others are judged against these two.
    for name in dict.fromkeys(("do_sample", "num_beams", *given.to_diff_dict())):
        trial = copy.copy(kept)
        setattr(trial, name, getattr(given, name))
        with suppress(ValueError):
            trial.validate(strict=True)
            kept = trial
    return kept


def licence(source: Source) -> str | None:
    stated = source.card().get("license")
    return (", ".join(map(str, stated)) if isinstance(stated, list) else str(stated or "")) or None


def agreed_base(experts: dict[str, Source]) -> str:
    """The base that the experts' own metadata names. Those that name none have no say."""
    claims = {name: claim for name, source in experts.items() if (claim := _claimed_base(source))}
    # An expert that was trained on top of another expert shares that one's base.
    roots = {
        name: claim
        for name, claim in claims.items()
        if not any(experts[other].is_named(claim) for other in claims)
    }
    if len({claim.lower() for claim in roots.values()}) == 1:
        return next(iter(roots.values()))
    if not claims:
        raise CheckpointError("no expert's metadata names its base model; pass --base")
    listed = "; ".join(f"{name} names {claim}" for name, claim in claims.items())
    raise CheckpointError(f"the experts disagree on their base model ({listed}); pass --base")


def _claimed_base(source: Source) -> str | None:
    adapter = source.json("adapter_config.json") if source.is_adapter else {}
    if claim := adapter.get("base_model_name_or_path"):
        revision = adapter.get("revision")
        return f"{claim}@{revision}" if revision else str(claim).rstrip("/")
    claim = source.card().get("base_model")
    if isinstance(claim, list) and len(claim) == 1:
        claim = claim[0]
    if not claim and "config.json" in source.sizes:
        claim = source.json("config.json").get("_name_or_path")
    if claim and isinstance(claim, str) and not source.is_named(claim):
        return claim.rstrip("/")
    return None
