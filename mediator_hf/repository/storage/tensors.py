"""Read a merged repository on disk one tensor at a time, and copy its weights to another."""

from collections.abc import Iterable, Mapping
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
from mediator_hf.checkpoints.tokenizers.files import load_tokenizer
from mediator_hf.checkpoints.weights.full_checkpoint import FullWeights
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.options import BASE_NAME
from mediator_hf.repository import migrate
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.model import MediatorConfig
from mediator_hf.repository.reader import CARRIED_FILES, MergedRepository
from mediator_hf.repository.report.report import RECIPE_FILE, REPORT_FILE, Report
from mediator_hf.runtime.configuration_mediator import ExpertRecord
from mediator_hf.runtime.deltas import Delta, blended
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import (
    CHECKSUMS,
    CONFIG,
    EXPERT_SHARD,
    NO_DELTAS,
    content_id,
    shard_metadata,
)
from mediator_hf.runtime.router_files import router_files
from mediator_hf.runtime.routers import Router, build_router

from .carrying import link_or_copy
from .checksums import Checksum
from .shards import (
    CENTRE,
    ROUTER,
    Packer,
    centre_names,
    hashed_id,
    keys_in,
    shard_id,
    write_index,
)
from .staging import is_on_same_disk
from .verification import check_present, stored_checksums

# The one in C reads the recipe of a thousand experts ten times as fast.
SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class StoredWeights:
    """The centre and the deltas of a folder that has its config and weights, if nothing else."""

    def __init__(self, merged: MergedRepository) -> None:
        self.merged = merged
        self._experts: dict[str, TensorFiles] = {}

    @cached_property
    def config(self) -> MediatorConfig:
        return self.merged.config()

    @cached_property
    def _records(self) -> dict[str, ExpertRecord]:
        return {expert.name: expert for expert in self.config.experts}

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.config.tensor_names)}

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

    def bytes_to_write(self, out: str | Path) -> int:
        """Return the room that the weights take in an edited copy, which links to what it can."""
        source = self.merged.source
        if (
            source.hub_id
            or migrate.is_earlier_format(self._saved_config)
            or not is_on_same_disk(source.folder, out)
        ):
            return self.weight_bytes
        return sum(source.sizes[name] for name in router_files(self.config.router))

    @cached_property
    def _saved_config(self) -> dict[str, Any]:
        return self.merged.json(CONFIG)

    @cached_property
    def _checkpoint(self) -> list[Path]:
        """Fetch all weights, and return the centre's files. Earlier formats have no others."""
        source = self.merged.source
        source.fetch_weights()
        return [source.folder / name for name in source.centre_files()]

    @cached_property
    def _checkpoint_tensors(self) -> TensorFiles:
        return TensorFiles(self._checkpoint)

    @cached_property
    def _centre(self) -> FullWeights:
        # A model that transformers has saved again has the names of a stock checkpoint.
        return FullWeights(_Under(self._checkpoint_tensors, CENTRE), self.architecture, self.tied)

    def _shard(self, name: str) -> Path:
        return self._checkpoint[0].with_name(name)

    def _expert_tensors(self, name: str) -> TensorFiles:
        """Return the tensors of an expert that has deltas, under the keys `T.FIELD`."""
        if name not in self._experts:
            if migrate.is_earlier_format(self._saved_config):
                prefix = migrate.expert_prefix(self._saved_config, name)
                self._experts[name] = _Under(self._checkpoint_tensors, prefix)
            else:
                path = self._shard(EXPERT_SHARD.format(self._records[name].id))
                self._experts[name] = TensorFiles([path])
        return self._experts[name]

    def _router_tensors(self) -> TensorFiles:
        if migrate.is_earlier_format(self._saved_config):
            return _Under(self._checkpoint_tensors, ROUTER)
        return TensorFiles([self._shard(name) for name in router_files(self.config.router)])

    def centre(self, name: str) -> Tensor:
        return self._centre.read(name)

    def delta(self, expert: str, name: str) -> Delta | None:
        """Return an expert's delta for a tensor, or None if it uses the centre's tensor."""
        index = self._indices.get(name)
        if index is None or (spec := self._records[expert].deltas[index]) is None:
            return None
        with reading(f"the delta of {expert} for {name}", RepositoryError):
            files = _Under(self._expert_tensors(expert), f"{index}.")
            fields = {key: files.read(key) for key in files.headers}
            if not fields:
                raise LookupError("it is missing")
            return Delta.from_spec(spec, self.shapes[name], **fields)

    def copy_to(
        self,
        folder: Path,
        config: MediatorConfig,
        experts: Iterable[str],
        with_router: bool = False,
    ) -> None:
        """Put the centre and the named `experts` into `folder`, and their ids into `config`.

        A file that is fit for the current format is carried over as it is. Any other is repacked.
        `with_router` is only for an earlier format, since an edit writes the router itself.
        """
        packer = Packer(self._checkpoint, folder)
        config.shard_ids = self._copy_centre(packer)
        for name in experts:
            if migrate.is_earlier_format(self._saved_config):
                expert_id = packer.plan_expert(migrate.expert_prefix(self._saved_config, name))
            else:
                expert_id = self._copy_expert(name, folder)
            if expert_id != self._records[name].id:
                config.change_expert(name, id=expert_id)
        if with_router:
            config.shard_ids += packer.plan_router(ROUTER)
        packer.write(delete_parts=False)

    def carry_if_unchanged(
        self, name: str, tensors: Mapping[str, Tensor], folder: Path
    ) -> str | None:
        """Carry a weight file into `folder` if it holds just these tensors, and return its id."""
        if not (self.merged.has(name) and self.merged.has(CHECKSUMS)):
            return None
        if (found := shard_id(self._shard(name))) != content_id(sorted(tensors.items())):
            return None
        self._carry(self._shard(name), folder / name)
        return found

    @cached_property
    def _checksums(self) -> dict[str, Checksum]:
        return stored_checksums(self.merged)

    def _carry(self, path: Path, target: Path) -> None:
        # Experts with equal deltas share a file.
        if not target.exists():
            link_or_copy(path, target, self._checksums.get(path.name))

    def _copy_centre(self, packer: Packer) -> list[str]:
        """Copy the centre's files, or else have `packer` plan new ones. Return their ids."""
        files = {path: keys_in(path) for path in self._checkpoint}
        files = {
            path: keys for path, keys in files.items() if any(k.startswith(CENTRE) for k in keys)
        }
        ids = [found for path in files if (found := shard_id(path))]
        is_alone = all(key.startswith(CENTRE) for keys in files.values() for key in keys)
        if not is_alone or len(ids) < len(files):
            return packer.plan_centre(CENTRE, migrate.centre_metadata(shard_metadata(min(files))))
        names = dict(zip(centre_names(len(files)), files, strict=True))
        for name, path in names.items():
            self._carry(path, packer.folder / name)
        write_index(packer.folder, {name: files[path] for name, path in names.items()})
        return ids

    def _copy_expert(self, name: str, folder: Path) -> str:
        """Copy an expert's file, and return its id."""
        expert = self._records[name]
        if not any(expert.deltas):
            return NO_DELTAS
        path = self._shard(EXPERT_SHARD.format(expert.id))
        # Without checksums, its owner may have changed the deltas, and then the id must change.
        if self.merged.has(CHECKSUMS) or hashed_id(path) == shard_id(path) == expert.id:
            self._carry(path, folder / path.name)
            return expert.id
        packer = Packer([path], folder)
        expert_id = packer.plan_expert("")
        packer.write(delete_parts=False)
        return expert_id


class MergedTensors(StoredWeights):
    """A whole merge. Its small files are read at once, and its weights when first needed."""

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
            self.recipe: dict[str, Any] = yaml.load(
                (self.folder / RECIPE_FILE).read_bytes(), SAFE_LOADER
            )
            self.recipe["experts"] = dict(self.recipe["experts"])
        self.generation = merged.json("generation_config.json")
        self.templates = merged.expert_templates()

    def check_tokenizer(self) -> None:
        """Refuse a tokenizer that does not load, unless that needs trust which is not given."""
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
        """Return False if no expert has a prompt form although some must chat, as in format 1."""
        has_forms = any(expert.prompt_form for expert in self.config.experts)
        return has_forms or default_template(self.tokenizer) is None

    def router(self) -> Router | None:
        with reading("the router", RepositoryError):
            if (router := build_router(self.config)) is None:
                return None
            files = self._router_tensors()
            router.load_state_dict({key: files.read(key) for key in files.headers})
        return router


@dataclass(kw_only=True, eq=False)
class StoredRoute(Checkpoint):
    """The weights that an `expert` answers with, or without one the centre's."""

    source: MergedTensors = field(repr=False)
    expert: str | None = None

    def read(self, name: str) -> Tensor:
        centre = self.source.centre(name)
        delta = None if self.expert is None else self.source.delta(self.expert, name)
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
