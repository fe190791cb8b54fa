"""A merged repository on disk, read one tensor at a time."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.model.architecture import Architecture
from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.tokenizers.info import load_tokenizer
from mediator_hf.checkpoints.weights.full_checkpoint import FullWeights
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.options import BASE_NAME
from mediator_hf.repository.reader import CARRIED_FILES, MergedRepository
from mediator_hf.repository.report.report import RECIPE_FILE, REPORT_FILE, Report
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.experts import blended
from mediator_hf.runtime.routers import Router

from .verification import check_intact, check_present

CENTRE, ROUTER = "backbone.", "router."


class StoredWeights:
    """The centre and the deltas of a folder that has its config and weights, if nothing else."""

    def __init__(self, merged: MergedRepository) -> None:
        self.merged = merged

    @cached_property
    def config(self) -> MediatorConfig:
        return self.merged.config()

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture(self.config.text_config)

    @property
    def tied(self) -> bool:
        return not any(alias in self.config.tensor_names for alias in self.architecture.aliases)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        # Some embeddings have more rows than the config's vocabulary.
        return self.architecture.shapes(self.architecture.rows, self.tied)

    @property
    def weight_bytes(self) -> int:
        source = self.merged.source
        return sum(source.sizes[name] for name in source.weight_files())

    @cached_property
    def shards(self) -> list[Path]:
        return self.merged.source.fetch_weights()

    @cached_property
    def tensors(self) -> TensorFiles:
        return TensorFiles(self.shards)

    @cached_property
    def _centre(self) -> FullWeights:
        # A model that transformers has saved again has the names of a stock checkpoint.
        return FullWeights(_Under(self.tensors, CENTRE), self.architecture, self.tied)

    def centre(self, name: str) -> Tensor:
        return self._centre.read(name)

    def delta(self, member: str, name: str) -> Delta | None:
        """None if the member uses the centre's tensor, as all do for a buffer."""
        if name not in self.config.tensor_names:
            return None
        expert, index = self.config.expert_names.index(member), self.config.tensor_names.index(name)
        if (spec := self.config.deltas[expert][index]) is None:
            return None
        with reading(f"the delta of {member} for {name}", RepositoryError):
            files = _Under(self.tensors, f"experts.{expert}.{index}.")
            fields = {key: files.read(key) for key in files.headers}
            if not fields:
                raise LookupError("it is missing")
            return Delta.from_spec(spec, self.shapes[name], **fields)


class MergedTensors(StoredWeights):
    """The small files are read at once, and the weights when first needed."""

    def __init__(self, model: str | Path, trust_remote_code: bool = False) -> None:
        self.trust_remote_code = trust_remote_code
        super().__init__(merged := MergedRepository(model))
        self.name, self.folder = merged.name, merged.source.folder
        merged.check_unquantized()
        saved_report = merged.json(REPORT_FILE)
        check_present(merged)
        merged.fetch([*CARRIED_FILES, RECIPE_FILE])
        with reading(REPORT_FILE, RepositoryError):
            self.report = Report.model_validate(saved_report)
        with reading(RECIPE_FILE, RepositoryError):
            self.recipe: dict[str, Any] = yaml.safe_load((self.folder / RECIPE_FILE).read_bytes())
            self.recipe["experts"] = dict(self.recipe["experts"])
        self.generation = merged.json("generation_config.json")
        self.templates = merged.expert_templates()

    def check_intact(self) -> None:
        """Reads every file, so call it after the quick checks."""
        check_intact(self.merged)
        # An earlier release's tokenizer has no checksum, and an edit may have broken any.
        if self.trust_remote_code or "auto_map" not in self.merged.json("tokenizer_config.json"):
            _ = self.tokenizer

    @cached_property
    def config(self) -> MediatorConfig:
        config = self.merged.config()
        experts = {name for name in config.expert_names if name != BASE_NAME}
        if not experts == {e.name for e in self.report.experts} == set(self.recipe["experts"]):
            raise RepositoryError(
                f"{self.name}: config.json, {REPORT_FILE} and {RECIPE_FILE} name different experts"
            )
        return config

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = load_tokenizer(
            self.merged.source, self.config.text_config, self.trust_remote_code
        )
        if tokenizer is None:
            raise RepositoryError(f"{self.name} has no tokenizer files")
        return tokenizer

    @property
    def stores_forms(self) -> bool:
        return self.config.format_version > 1

    def router(self) -> Router | None:
        if (settings := self.config.router) is None:
            return None
        with reading("the router", RepositoryError):
            router = Router.kinds[settings["kind"]](settings, self.config.hidden_size)
            files = _Under(self.tensors, ROUTER)
            router.load_state_dict({key: files.read(key) for key in files.headers})
        return router


@dataclass(kw_only=True, eq=False)
class StoredRoute(Checkpoint):
    """The weights that a member answers with; without one, the centre."""

    source: MergedTensors = field(repr=False)
    member: str | None = None
    expert: str | None = None

    def read(self, name: str) -> Tensor:
        centre = self.source.centre(name)
        expert = self.expert or self.member
        delta = None if expert is None else self.source.delta(expert, name)
        return centre if delta is None else blended(centre, [(delta, 1.0)])


class _Under(TensorFiles):
    """The tensors whose keys start with a prefix, under the rest of their keys."""

    def __init__(self, files: TensorFiles, prefix: str) -> None:
        self.files, self.prefix = files, prefix
        self.headers = {
            key.removeprefix(prefix): header
            for key, header in files.headers.items()
            if key.startswith(prefix)
        }

    def read(self, key: str) -> Tensor:
        return self.files.read(self.prefix + key)
