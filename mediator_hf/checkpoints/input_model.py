"""Describe one input, as far as it is known before its weights are fetched."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from mediator_hf.runtime.errors import CheckpointError

from .adapters.options import AdapterOptions
from .problems import reading
from .sources import Source
from .tokenizers.info import TokenizerInfo
from .watching import WatchedFiles

BASE = "base"


@dataclass(frozen=True)
class InputModel:
    """This holds the configs and the tokenizer of the base or of one expert.

    `config` is that of the language model, and `saved_config` that of the whole checkpoint, with
    any vision tower. An adapter has the configs of its `parent`, the input whose weights it
    changes.
    """

    files: WatchedFiles
    config: PreTrainedConfig
    saved_config: PreTrainedConfig
    tokenizer_info: TokenizerInfo
    load_tokenizer: Callable[[], PreTrainedTokenizerBase]
    generation_config: GenerationConfig
    adapter: AdapterOptions | None = None
    parent: str = BASE

    @property
    def source(self) -> Source:
        return self.files.source


def experts_named(name: str) -> list[str]:
    """Return the experts that a note about this input depends on, which for the base is none."""
    return [] if name == BASE else [name]


def load_generation_config(source: Source, config: PreTrainedConfig) -> GenerationConfig:
    """Load an input's generation settings, from its model config if they have no file."""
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
    """Drop what transformers loads but refuses to save, such as a temperature with no sampling."""
    kept = GenerationConfig()
    # The others are judged against these two.
    for name in dict.fromkeys(("do_sample", "num_beams", *given.to_diff_dict())):
        trial = copy.copy(kept)
        setattr(trial, name, getattr(given, name))
        with suppress(ValueError):
            trial.validate(strict=True)
            kept = trial
    return kept
