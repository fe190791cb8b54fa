"""A copy of a merged repository with another list of experts."""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils import CHAT_TEMPLATE_FILE

from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION, SAMPLING_DEFAULTS
from mediator_hf.runtime.loading import TOKENIZER_FILES
from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.shard_ids import shard_id

from .report.description import write_description
from .report.exposure import EXPOSED, exposes_prompts
from .report.input_licences import LicenceFiles
from .report.licences import ENCODER_NOTICE, write_encoder_notice
from .report.report import Report
from .storage.shards import finish_shards, shard_limit, write_shards
from .storage.tensors import ROUTER, MergedTensors
from .writer import RepositoryWriter, save_config_and_code, shared_sampling

# The config's lists that have an entry for each member.
BY_MEMBER = (
    "expert_names",
    "deltas",
    "end_tokens",
    "unknown_tokens",
    "prompt_forms",
    "expert_sampling",
)


class RepositoryEdit:
    """Starts as a copy of the small files. Change them, then `write` it."""

    def __init__(self, original: MergedTensors) -> None:
        self.original = original
        self.config, self.recipe = copy.deepcopy(original.config), copy.deepcopy(original.recipe)
        self.report, self.templates = (
            original.report.model_copy(deep=True),
            dict(original.templates),
        )
        self.licences = LicenceFiles.in_folder(original.folder)
        # For a tokenizer that has none.
        self.chat_template: str | None = None
        self._replaced: set[str] = set()
        self._notices: list[str | None] = []
        # The card works this one out afresh.
        self.report.drop_notes(lambda note: note.kind == "licences")
        # The refit that gave this one also raised the recipe's budget.
        self.report.drop_notes(lambda note: note.kind == "over_budget")

    def insert(self, name: str, *entries: Any) -> None:
        """After the other experts and before the base. `entries` follow BY_MEMBER."""
        index = sum(member != BASE_NAME for member in self.config.expert_names)
        for key, entry in zip(BY_MEMBER, (name, *entries), strict=True):
            getattr(self.config, key).insert(index, entry)

    def replace(self, name: str, *entries: Any) -> None:
        """Its earlier deltas are left behind."""
        index = self.config.expert_names.index(name)
        for key, entry in zip(BY_MEMBER, (name, *entries), strict=True):
            getattr(self.config, key)[index] = entry
        self._replaced.add(name)

    def replace_encoder_notice(self, notice: str | None) -> None:
        self._notices = [notice]

    def upgrade(self) -> None:
        """To the current format. In format 1, every member samples by the shared settings."""
        if self.config.format_version == 1:
            shared = self.original.generation
            own = {name: shared[name] for name in SAMPLING_DEFAULTS if shared.get(name) is not None}
            self.config.expert_sampling = [dict(own) for _ in self.config.expert_names]
        self.config.format_version = FORMAT_VERSION

    def delete(self, name: str) -> None:
        index = self.config.expert_names.index(name)
        for key in BY_MEMBER:
            del getattr(self.config, key)[index]

    def renumbered(self, members: list[int]) -> list[int]:
        """The new indices of those of the original model's `members` that stay."""
        old, new = self.original.config.expert_names, self.config.expert_names
        return [new.index(old[member]) for member in members if old[member] in new]

    def write(self, folder: Path, router: Router | None) -> Report:
        self.write_model(folder, router)
        return self.describe(folder)

    def write_model(self, folder: Path, router: Router | None) -> None:
        """A new expert's deltas must already be in `folder`."""
        limit = shard_limit(self.report.model_bytes)
        # File by file, so that a shard of the centre alone comes out the same and uploads once.
        for number, shard in enumerate(self.original.shards):
            tensors, part = TensorFiles([shard]), f"carried-{number:05}"
            keys = {key: new for key in tensors.headers if (new := self._new_key(key))}
            if [*keys.values()] == [*tensors.headers] and shard_id(shard):
                shutil.copyfile(shard, folder / f"{part}.safetensors")
            else:
                write_shards(folder, part, ((keys[key], tensors.read(key)) for key in keys), limit)
        if router is not None:
            self.config.router = router.settings
            write_shards(folder, "router", router.state_dict(prefix=ROUTER).items())
            if self.report.router:
                self.report.router.bytes = sum(buffer.nbytes for buffer in router.buffers())
        if self.config.format_version > 1 or (router and router.kind == "topic"):
            self.upgrade()
        finish_shards(folder)
        self.original.merged.copy_files(folder, (*TOKENIZER_FILES, ENCODER_NOTICE))
        self.licences.write(folder)
        for notice in self._notices:
            write_encoder_notice(folder, notice)
        if self.chat_template:
            (folder / CHAT_TEMPLATE_FILE).write_text(self.chat_template, encoding="utf-8")
        self._write_generation_config(folder)
        save_config_and_code(self.config, folder)

    def describe(self, folder: Path) -> Report:
        write_description(folder, self.report, self.recipe, self.templates)
        # Afterwards, so that the card does not advertise it.
        if exposes_prompts(self.config.router):
            self.report.warnings.append(EXPOSED)
        return self.report

    def _new_key(self, key: str) -> str | None:
        """None for a tensor that is left behind."""
        if not key.startswith("experts."):
            return None if key.startswith(ROUTER) else key
        _, member, rest = key.split(".", 2)
        name, names = self.original.config.expert_names[int(member)], self.config.expert_names
        is_kept = name in names and name not in self._replaced
        return f"experts.{names.index(name)}.{rest}" if is_kept else None

    def _write_generation_config(self, folder: Path) -> None:
        ends = sorted({token for own in self.config.end_tokens for token in own})
        generation = self.original.generation | {"eos_token_id": ends or None}
        if self.config.format_version > 1:
            self.config.shared_sampling = shared_sampling(self.config.expert_sampling, generation)
            generation |= self.config.shared_sampling
        text = json.dumps(generation, indent=2, sort_keys=True) + "\n"
        (folder / "generation_config.json").write_text(text, encoding="utf-8")


@dataclass
class EditWriter(RepositoryWriter):
    """Writes a new expert's deltas for the centre of the repository that is being edited."""

    edit: RepositoryEdit

    def __post_init__(self) -> None:
        super().__post_init__()
        self.indices = {name: index for index, name in enumerate(self.edit.config.tensor_names)}

    def prefix(self, member: str, name: str) -> str:
        return f"experts.{self.edit.config.expert_names.index(member)}.{self.indices[name]}."

    def centre(self, name: str) -> Tensor:
        return self.edit.original.centre(name)
