"""Decide which generation settings a merge keeps for each expert, and which once for all."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import GenerationConfig

from mediator_hf.checkpoints.input_model import BASE
from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS

# An expert keeps these settings too, but generate() cannot vary them within a batch.
WHOLE_BATCH_SETTINGS = (
    *("num_beams", "length_penalty", "early_stopping", "min_length", "min_new_tokens"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "renormalize_logits"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
)
# These change how an answer is computed or returned but not its tokens, or are merged elsewhere.
_IGNORED = re.compile(
    r"_.*|transformers_version|(pad|bos|eos|decoder_start)_token_id|.*cache.*|output_.*|.*compile.*"
    r"|return_dict_in_generate|.*assistant.*|target_lookbehind|prompt_lookup_num_tokens|use_mtp"
    r"|max_matching_ngram_size|speculation_type|continuous_batching_config|low_memory"
    r"|prefill_chunk_size"
)
_LIMITS = ("max_length", "max_new_tokens")
# With these, a plain call to generate() would fail or return another number of rows.
_NEVER_ADOPTED = ("stop_strings", "token_healing", "num_return_sequences")
# These say how much the caller wants, and change no token of an answer.
_AMOUNTS = (*_LIMITS, "max_time", "num_return_sequences")
_HOLD_TOKEN_IDS = re.compile(r".*(_ids?|suppress_tokens)|sequence_bias")


def other_settings(config: GenerationConfig) -> dict[str, Any]:
    """Return what a config sets beyond the sampling settings, which every expert keeps."""
    neutral = GenerationConfig._get_default_generation_params()
    return {
        name: value
        for name in vars(GenerationConfig())
        if name not in SAMPLING_DEFAULTS and not _IGNORED.fullmatch(name)
        if (value := getattr(config, name, None)) not in (None, [], neutral.get(name))
    }


def expert_settings(config: GenerationConfig, same_ids: bool) -> dict[str, Any]:
    """Return the settings that are stored with one expert.

    Those that hold token ids are kept only with `same_ids`, when the merge has moved none of its
    ids.
    """
    usual = {name: getattr(config, name) for name in SAMPLING_DEFAULTS}
    return {name: value for name, value in usual.items() if value is not None} | {
        name: value
        for name, value in other_settings(config).items()
        if name in WHOLE_BATCH_SETTINGS and (same_ids or not _HOLD_TOKEN_IDS.fullmatch(name))
    }


def agreed_settings(
    base: GenerationConfig, experts: Collection[GenerationConfig], same_ids: bool
) -> GenerationConfig:
    """Return a copy of the base's config, with whatever all the experts set otherwise but alike."""
    shared, by_expert = copy.deepcopy(base), [other_settings(config) for config in experts]
    if not by_expert:
        return shared
    # The merge's do_sample may end up as any input's, and the config must be valid with each.
    modes = {bool(config.do_sample) for config in (base, *experts)}
    names = {name for settings in (other_settings(base), *by_expert) for name in settings}
    # The others are judged against num_beams.
    for name in sorted(names, key=lambda name: (name != "num_beams", name)):
        value = by_expert[0].get(name)
        if any(settings.get(name) != value for settings in by_expert):
            if name not in WHOLE_BATCH_SETTINGS:
                continue
            # Each keeps such a setting for itself, and a shared value would outrank theirs.
            value = None
        if value is None and name in _LIMITS:
            continue
        has_moved_ids = not same_ids and _HOLD_TOKEN_IDS.fullmatch(name)
        if value is not None and (name in _NEVER_ADOPTED or has_moved_ids):
            continue
        if all(_is_valid(other_settings(shared) | {name: value}, mode) for mode in modes):
            setattr(shared, name, copy.deepcopy(value))
    return shared


def _is_valid(settings: dict[str, Any], do_sample: bool) -> bool:
    trial = GenerationConfig()
    vars(trial).update(settings, do_sample=do_sample)
    try:
        trial.validate(strict=True)
    except ValueError:
        return False
    return True


def settings_notes(configs: Mapping[str, GenerationConfig]) -> list[Note]:
    """Return what the experts lose even if no token id moves, which needs no weights to tell."""
    experts = {name: config for name, config in configs.items() if name != BASE}
    shared = agreed_settings(configs[BASE], experts.values(), same_ids=True)
    return [
        note
        for name, config in experts.items()
        for note in lost_settings(shared, name, config, expert_settings(config, same_ids=True))
    ]


def lost_settings(
    shared: GenerationConfig, expert: str, config: GenerationConfig, stored: Mapping[str, Any]
) -> list[Note]:
    """Return a note on the settings of an expert's `config` that the merge cannot keep.

    The merge keeps those in `shared`, and those that are `stored` with the expert.
    """
    wanted = other_settings(config)
    kept = {name: stored[name] for name in stored if name in wanted} | other_settings(shared)
    lost = [
        name
        for name in sorted(wanted.keys() | kept.keys())
        if wanted.get(name) != kept.get(name) and (name in wanted or name not in _LIMITS)
    ]
    if not lost:
        return []
    listed = ", ".join(f"{name}={one_line(repr(wanted.get(name)), 60)}" for name in lost)
    text = (
        f"Alone, {expert} generates with {listed}. A merged model cannot keep that for one "
        "expert, so its callers must pass it to generate()."
    )
    kind = "length_limit" if set(lost) <= set(_AMOUNTS) else "generation_settings"
    return [Note(text, kind, [expert])]
