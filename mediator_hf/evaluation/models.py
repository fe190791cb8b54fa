"""Load any causal language model, or adapter, together with its tokenizer."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import mediator_hf.baselines.registration
import mediator_hf.registration  # noqa: F401
from mediator_hf.checkpoints import (
    Checkpoint,
    InputMetadata,
    Pool,
    meta_model,
    open_pool,
    read_metadata,
)
from mediator_hf.checkpoints.sources import Source, locate
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.options import BASE_NAME
from mediator_hf.prompts import Example, Sample, encode
from mediator_hf.repository.reader import MergedSource
from mediator_hf.runtime.errors import CheckpointError, MediatorError

from .settings import Settings


@dataclass
class LoadedModel:
    """This is a model under test, with its tokenizer."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    @property
    def routes(self) -> bool:
        return self.model.config.model_type == "mediator"

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """The tokens that have a logit."""
        size = self.model.config.get_text_config().vocab_size
        return {text: index for text, index in self.tokenizer.get_vocab().items() if index < size}

    @property
    def context(self) -> int:
        config = self.model.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) or 1 << 30

    def fitted(self, prompt: list[int], following: int) -> list[int]:
        """Keep a prompt's first token, and as much of its end as leaves room for `following`."""
        excess = len(prompt) + following - self.context
        return prompt if excess <= 0 else prompt[:1] + prompt[1 + excess :]

    def sample(self, example: Example, template: str | None, most: int | None) -> Sample:
        """Return ids that fit the context. The response has at most `most`, and no end token."""
        rows = self.model.config.get_text_config().vocab_size
        sample = encode(example, self.tokenizer, template, rows=rows)
        room = max(self.context // 2, self.context - len(sample.prompt))
        response = sample.response[:most][:room]
        return Sample(self.fitted(sample.prompt, len(response)), response)


def load_checkpoint(pool: Pool, checkpoint: Checkpoint, settings: Settings) -> LoadedModel:
    """Load one of a pool's models, in the pool's vocabulary."""
    model = meta_model(pool.config)
    dtype = getattr(torch, settings.dtype)
    parameters = dict(model.named_parameters())
    tensors = {
        name: checkpoint.read(name).to(dtype) if name in parameters else checkpoint.read(name)
        for name in pool.shapes
    }
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()
    model.generation_config.eos_token_id = checkpoint.end_tokens or None
    return LoadedModel(model.to(settings.device), pool.tokenizer)


def input_metadata(settings: Settings, models: dict[str, str]) -> InputMetadata:
    """Read the metadata of models, given as locations by name, and of their parents.

    `adapter_base` gives an adapter's parent as "base", as an expert's name, or as a location.
    """
    models, parents = dict(models), {}
    for name in [*models]:
        if (parent := settings.adapter_base.get(name)) is not None:
            location = settings.experts.get(parent, parent)
            parents[name] = next((key for key in models if models[key] == location), parent)
            if parents[name] not in (*models, BASE_NAME):
                parents[name] = f"the parent of {name}"
                models[parents[name]] = location
    trust = settings.trust_remote_code
    return read_metadata(settings.base, models, trust_remote_code=trust, adapter_base=parents)


def _name_of(location: str, settings: Settings) -> str:
    return next((name for name, place in settings.experts.items() if place == location), "model")


def _load_as_merged(location: str, settings: Settings, is_adapter: bool) -> LoadedModel:
    """Load an input that AutoModelForCausalLM cannot load as it was saved."""
    name = _name_of(location, settings)
    settings = settings if is_adapter else settings.model_copy(update={"base": location})
    pool = open_pool(input_metadata(settings, {name: location}), allow_distant=True)
    return load_checkpoint(pool, pool.experts[name], settings)


def locate_model(location: str, with_code: bool = False) -> Source:
    """Find a model. The weights of a merge include its experts' and its router's files."""
    source = locate(location, with_code=with_code)
    if "config.json" in source.sizes and source.json("config.json").get("model_type") == "mediator":
        return MergedSource(**vars(source))
    return source


def load_model(location: str, settings: Settings) -> LoadedModel:
    """Load a merge, a stock model or an adapter from a folder or the Hub."""
    trust = settings.trust_remote_code
    source = locate_model(location, with_code=trust)
    stored = source.json("config.json") if "config.json" in source.sizes else {}
    has_tower = "vision_config" in stored or "audio_config" in stored
    if source.is_adapter or (
        stored.get("model_type") != "mediator" and (source.has_adapter or has_tower)
    ):
        return _load_as_merged(location, settings, source.is_adapter)
    source.fetch_weights()
    try:
        model, info = AutoModelForCausalLM.from_pretrained(
            source.folder, dtype=settings.dtype, trust_remote_code=trust, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trust)
    except MediatorError:
        raise
    except Exception as error:  # Each layer under from_pretrained has errors of its own.
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"cannot load {location}: {cause}") from error
    if missing := sorted(info["missing_keys"]):
        with suppress(CheckpointError):  # A training wrapper may have renamed them.
            return _load_as_merged(location, settings, is_adapter=False)
        raise CheckpointError(f"{location} lacks {len(missing)} tensors, such as {missing[0]}")
    return LoadedModel(model.to(settings.device), tokenizer)


def model_files(location: str, settings: Settings) -> list[WatchedFiles]:
    """Return the files of a model and, if it is an adapter, of the models that it builds on."""
    source = locate_model(location)
    if source.is_adapter:
        return input_metadata(settings, {_name_of(location, settings): location}).files
    return [WatchedFiles(location, source)]


def fingerprint(location: str) -> str:
    """Return a text that changes whenever the contents of the model's files do."""
    return WatchedFiles(location, locate_model(location)).identity()
