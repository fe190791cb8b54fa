"""Write a copy of a merged repository with other experts or another router."""

import copy
import json
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from transformers.utils import CHAT_TEMPLATE_FILE

from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS, ExpertRecord
from mediator_hf.runtime.files import GENERATION_CONFIG, TOKENIZER_FILES
from mediator_hf.runtime.routers import Router

from .code import save_config_and_code
from .report.description import write_description
from .report.exposure import EXPOSED, exposes_prompts
from .report.input_licences import LicenceFiles
from .report.licences import ENCODER_NOTICE, write_encoder_notice
from .report.report import Report
from .storage.shards import Packer, by_router_file, finish_merge, write_shards
from .storage.tensors import MergedTensors
from .writer import RepositoryWriter, shared_sampling


class RepositoryEdit:
    """Starts as a copy of a merge's small files. Change them, and then `write` the result.

    The result is of the current format, whatever the original's is.
    """

    def __init__(self, original: MergedTensors) -> None:
        original.check_tokenizer()
        self.original = original
        self.config = copy.deepcopy(original.config)
        self.recipe = copy.deepcopy(original.recipe)
        self.report = original.report.model_copy(deep=True)
        self.templates = dict(original.templates)
        self.licences = LicenceFiles.in_folder(original.folder)
        # A chat template for a tokenizer that has none.
        self.chat_template: str | None = None
        # The experts whose deltas are new, and are not copied.
        self._written: set[str] = set()
        self._notices: list[str | None] = []
        # The card works out the first afresh. The refit that gave the second raised the budget.
        self.report.drop_notes(lambda note: note.kind in ("licences", "over_budget"))
        # Experts keep following the settings that all share, even if a new one differs in them.
        shared = {
            name: original.generation[name]
            for name in SAMPLING_DEFAULTS.keys() - self.config.shared_sampling.keys()
            if original.generation.get(name) is not None
        }
        self.config.experts = [
            replace(e, sampling=e.sampling | shared) for e in self.config.experts
        ]

    def put(self, expert: ExpertRecord) -> None:
        """Replace the expert of that name, or else add this one after the others, before the base.

        Its deltas must be in the folder by the time of `write`, which gives it its id.
        """
        names = self.config.expert_names
        if expert.name in names:
            self.config.experts[names.index(expert.name)] = expert
        else:
            self.config.experts.insert(sum(name != BASE_NAME for name in names), expert)
        self._written.add(expert.name)

    def delete(self, name: str) -> None:
        self.config.experts.remove(self.config.expert(name))

    def replace_encoder_notice(self, notice: str | None) -> None:
        self._notices = [notice]

    def write(self, folder: Path, router: Router | None) -> Report:
        self.write_model(folder, router)
        return self.describe(folder)

    def write_model(self, folder: Path, router: Router | None) -> None:
        """Write all that the model needs to run. Unchanged weights are carried over."""
        config = self.config
        ids = finish_merge(folder, self._written)
        kept = [name for name in config.expert_names if name not in self._written]
        self.original.copy_to(folder, config, kept)
        if router is not None:
            config.router = router.settings
            config.shard_ids += self._write_router(folder, router)
            if self.report.router:
                self.report.router.bytes = sum(buffer.nbytes for buffer in router.buffers())
        for name, expert_id in ids.experts.items():
            config.change_expert(name, id=expert_id)
        self.original.merged.copy_files(folder, (*TOKENIZER_FILES, ENCODER_NOTICE))
        self.licences.write(folder)
        for notice in self._notices:
            write_encoder_notice(folder, notice)
        if self.chat_template:
            (folder / CHAT_TEMPLATE_FILE).write_text(self.chat_template, encoding="utf-8")
        self._write_generation_config(folder)
        save_config_and_code(config, folder)

    def _write_router(self, folder: Path, router: Router) -> list[str]:
        """Write those of the router's files that have changed, and return the ids of all."""
        ids = []
        for name, tensors in by_router_file(router.state_dict()).items():
            if carried := self.original.carry_if_unchanged(name, tensors, folder):
                ids.append(carried)
                continue
            packer = Packer(write_shards(folder, "part", tensors.items()), folder)
            ids += packer.plan_router("")
            packer.write(delete_parts=True)
        return ids

    def describe(self, folder: Path) -> Report:
        """Write the recipe, the report and the card of the model in `folder`."""
        write_description(folder, self.report, self.recipe, self.templates)
        # This comes afterwards, so that the card does not advertise it.
        if exposes_prompts(self.config.router):
            self.report.add_warnings(EXPOSED)
        return self.report

    def _write_generation_config(self, folder: Path) -> None:
        experts = self.config.experts
        ends = sorted({token for expert in experts for token in expert.end_tokens})
        generation = self.original.generation | {"eos_token_id": ends or None}
        self.config.shared_sampling = shared_sampling([e.sampling for e in experts], generation)
        text = json.dumps(generation | self.config.shared_sampling, indent=2, sort_keys=True) + "\n"
        (folder / GENERATION_CONFIG).write_text(text, encoding="utf-8")


@dataclass
class EditWriter(RepositoryWriter):
    """Writes a new expert's deltas for the centre of the repository that is being edited."""

    edit: RepositoryEdit

    def __post_init__(self) -> None:
        super().__post_init__()
        self.indices = {name: index for index, name in enumerate(self.edit.config.tensor_names)}

    def centre(self, name: str) -> Tensor:
        return self.edit.original.centre(name)
