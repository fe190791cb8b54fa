"""A copy of a merged repository with another list of experts."""

import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from mediator_hf.checkpoints.tensor_files import TensorFiles
from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.routers import Router

from .card import write_card
from .chat_templates import TEMPLATES_FILE
from .licences import licence_warning
from .report import RECIPE_FILE, REPORT_FILE, Report
from .shards import finish_shards, shard_limit, weight_bytes, write_shards
from .tensors import ROUTER, UNCHANGED_FILES, MergedTensors
from .writer import save_config_and_code

# The config's lists that have an entry for each member.
BY_MEMBER = ("expert_names", "deltas", "end_tokens", "unknown_tokens")


class RepositoryEdit:
    """Starts as a copy of the small files. Change them, then `write` it."""

    def __init__(self, stored: MergedTensors) -> None:
        self.stored = stored
        self.config, self.recipe = copy.deepcopy(stored.config), copy.deepcopy(stored.recipe)
        self.report, self.templates = stored.report.model_copy(deep=True), dict(stored.templates)
        # The card works this one out afresh.
        stale = licence_warning([self.report.base, *self.report.experts])
        self.report.warnings = [warning for warning in self.report.warnings if warning != stale]

    def insert(self, name: str, *entries: list[Any]) -> None:
        """After the other experts and before the base. `entries` follow BY_MEMBER."""
        index = sum(member != BASE_NAME for member in self.config.expert_names)
        for key, entry in zip(BY_MEMBER, (name, *entries), strict=True):
            getattr(self.config, key).insert(index, entry)

    def delete(self, name: str) -> None:
        index = self.config.expert_names.index(name)
        for key in BY_MEMBER:
            del getattr(self.config, key)[index]

    def renumbered(self, members: list[int]) -> list[int]:
        """The new indices of those of the stored model's `members` that stay."""
        old, new = self.stored.config.expert_names, self.config.expert_names
        return [new.index(old[member]) for member in members if old[member] in new]

    def write(self, folder: Path, router: Router | None) -> Report:
        """A new expert's deltas must already be in `folder`."""
        limit = shard_limit(self.report.model_bytes)
        # File by file, so that a shard of the centre alone comes out the same and uploads once.
        for number, shard in enumerate(self.stored.shards):
            write_shards(folder, f"carried-{number:05}", self._carried(shard), limit)
        if router is not None:
            self.config.router = router.settings
            write_shards(folder, "router", router.state_dict(prefix=ROUTER).items())
            if self.report.router:
                self.report.router.bytes = sum(buffer.nbytes for buffer in router.buffers())
        finish_shards(folder)
        save_config_and_code(self.config, folder)
        self._write_companions(folder)
        return self.report

    def _carried(self, shard: Path) -> Iterator[tuple[str, Tensor]]:
        tensors = TensorFiles([shard])
        for key in tensors.headers:
            if key.startswith("experts."):
                _, member, rest = key.split(".", 2)
                for index in self.renumbered([int(member)]):
                    yield f"experts.{index}.{rest}", tensors.read(key)
            elif not key.startswith(ROUTER):
                yield key, tensors.read(key)

    def _write_companions(self, folder: Path) -> None:
        def write(name: str, text: str) -> None:
            (folder / name).write_text(text, encoding="utf-8")

        source = self.stored.folder
        for path in {path for pattern in UNCHANGED_FILES for path in source.glob(pattern)}:
            if path.is_file():
                target = folder / path.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        ends = sorted({token for own in self.config.end_tokens for token in own})
        generation = self.stored.generation | {"eos_token_id": ends or None}
        write("generation_config.json", json.dumps(generation, indent=2, sort_keys=True) + "\n")
        if self.templates:
            write(TEMPLATES_FILE, json.dumps(self.templates, indent=1))
        write(RECIPE_FILE, yaml.safe_dump(self.recipe, sort_keys=False))
        self.report.total_bytes = weight_bytes(folder)
        write_card(folder, self.report)
        write(REPORT_FILE, self.report.model_dump_json(indent=1))
