"""Save a merged model as a whole repository, without figures that no longer hold for it."""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_import_files

from .errors import OptionError, OutputError
from .files import (
    CARD,
    CONFIG,
    DESCRIPTION_FILES,
    ENTRY,
    EXPERT_SHARD,
    GENERATION_CONFIG,
    ID_KEY,
    INDEX,
    LICENCE_FILES,
    NO_DELTAS,
    PICTURES,
    REPORT,
    SHARDS,
    SIDE_FILES,
    WEIGHT_FILES,
    WEIGHTS,
    content_id,
    copy_files,
    find_files,
    shard_metadata,
)
from .loading import SET_ASIDE, LoadedFromRepository, centre_alone
from .publishing import check_coming_push, create_repository, earlier_files, upload
from .router_files import router_file, router_files

QUANTIZED = "This copy is quantised, so no figure that was measured on the merge holds for it."
CHANGED = (
    "This copy's weights were changed, so no figure that was measured on the merge holds for it."
)
# The kind that each of the two has among the report's notes.
NOTE_KINDS = {QUANTIZED: "quantized", CHANGED: "changed_weights"}
MEASURED_SECTIONS = ("Warnings", "Tuned topics", "Layers", "Router")
# The other fields of the router's report count where prompts went.
ROUTER_DESCRIPTION = ("kind", "bytes", "encoder", "fallback", "examples")
COMMIT_OPTIONS = ("commit_message", "commit_description", "create_pr", "revision", "token")


def card_without_figures(card: str, note: str) -> str:
    """Return the card with `note` under its title, and without what the merge measured."""
    introduction, *sections = re.split(r"(?m)^(?=## )", card)
    introduction = re.sub(r"(?m)^(The weights take .*\n|> This copy.*\n\n?)", "", introduction)
    kept = [re.sub(r"(?m)^# .*", rf"\g<0>\n\n> {note}", introduction, count=1)]
    for section in sections:
        title = section.partition("\n")[0].removeprefix("## ").strip()
        if title == "Experts":
            # The name, the source and the licence are the first three columns.
            section = re.sub(r"(?m)^((?:\|(?:\\.|[^|\\\n])*){3}\|).*", r"\1", section)
            section = re.sub(r"(?m)^(Fidelity is |!\[)(.+\n)+\n?", "", section)
        elif title == "Recipe":
            section = "".join(section.rpartition("```\n")[:2]) or section
        if title not in MEASURED_SECTIONS:
            kept.append(section)
    return "".join(kept)


def report_without_figures(report: dict[str, Any], note: str, size: int) -> dict[str, Any]:
    """Return the report with `note` as a warning, and without what the merge measured."""
    details = [entry for entry in report.get("details", ()) if entry["kind"] == "licences"]
    details.append({"text": note, "kind": NOTE_KINDS[note], "experts": []})
    if router := report.get("router"):
        router = {name: router[name] for name in ROUTER_DESCRIPTION if name in router}
        router["confusion"] = {}
    return report | {
        "base": report["base"] | {"fidelity": None},
        "experts": [expert | {"fidelity": None} for expert in report["experts"]],
        "layers": [layer | {"conflict": None} for layer in report.get("layers", ())],
        "conflict_measure": None,
        "total_bytes": size,
        "router": router,
        "topics": {},
        "notes": [],
        "warnings": [entry["text"] for entry in details],
        "details": details,
    }


def drop_figures(folder: Path, note: str) -> None:
    """Rewrite the card and the report in `folder`, which then say why with `note`."""
    for name in PICTURES:
        (folder / name).unlink(missing_ok=True)
    if (card := folder / CARD).exists():
        text = card_without_figures(card.read_text(encoding="utf-8"), note)
        card.write_text(text, encoding="utf-8")
    if (path := folder / REPORT).exists():
        size = sum((folder / name).stat().st_size for name in find_files(WEIGHT_FILES, folder))
        report = report_without_figures(json.loads(path.read_bytes()), note, size)
        path.write_text(json.dumps(report, indent=1), encoding="utf-8")


def save_shard(tensors: Mapping[str, Tensor], folder: Path, name: str, **metadata: str) -> str:
    """Write a weight file that holds its id, and return the id. It replaces any {} in `name`."""
    shard_id = content_id(sorted(tensors.items()))
    # The file that this one replaces may be mapped into memory, so it must not be written into.
    partial = folder / ".partial.safetensors"
    try:
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, partial, metadata | {ID_KEY: shard_id})
        shutil.copymode(folder / CONFIG, partial)
        partial.replace(folder / name.format(shard_id))
    finally:
        partial.unlink(missing_ok=True)
    return shard_id


class SavedAsRepository(LoadedFromRepository):
    """The part of the merged model that saves and pushes it."""

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "50GB",
        *,
        allow_private_inputs: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Save a whole repository: the code, tokenizer, card, licence and recipe come along.

        `max_shard_size` is for the centre. Each expert and the router have one file. As in
        transformers, the `kwargs` of a push go to create_commit(), or else to create_repo().
        """
        if kwargs.pop("variant", None) or kwargs.pop("distributed_checkpoint", False):
            raise OptionError("A merged model has no variants and no distributed checkpoints.")
        folder = Path(save_directory)
        saves_here = getattr(self, "should_save_on_this_rank", bool)(is_main_process)
        options = {name: kwargs.pop(name) for name in COMMIT_OPTIONS if name in kwargs}
        formats = {name: kwargs.pop(name) for name in [*kwargs] if name.startswith("save_")}
        repo_id = kwargs.pop("repo_id", folder.name)
        # With an adapter loaded, transformers saves only that.
        is_adapter = getattr(self, "_hf_peft_config_loaded", False)
        is_cast = saves_here and not is_adapter and self.experts.check_files()
        if saves_here and push_to_hub:
            self._check_side_files("Nothing was pushed.")
            source = None if allow_private_inputs else self.source_folder
            repo_id = create_repository(source, repo_id, options.get("token"), **kwargs)
        tensors = self.state_dict() | dict(state_dict or {}) if saves_here else {}
        # These come first, since saving overwrites what they read.
        note = self._stale_note(tensors, is_cast) if saves_here else None
        present = find_files(["*", *SIDE_FILES], folder) if saves_here else []
        earlier = earlier_files(present, folder.joinpath, whole=self._has_side_files)
        if state_dict is not None:
            state_dict = {k: v for k, v in state_dict.items() if k.split(".")[0] not in SET_ASIDE}
        with centre_alone(self):
            super().save_pretrained(
                folder, is_main_process, state_dict, max_shard_size=max_shard_size, **formats
            )
        if not saves_here or not folder.is_dir():
            return None
        names = [] if is_adapter else self._save_shards(folder, tensors)
        names += self._copy_side_files(folder, note, repo_id if push_to_hub else None)
        if is_adapter:
            names += find_files(["adapter_*", GENERATION_CONFIG], folder)
        else:
            names = self._finish_copy(folder, names, earlier)
        if push_to_hub:
            return upload(folder, names, repo_id, **options)
        self._check_side_files(f"The weights are saved in {folder}.")
        pusher = check_coming_push(self)
        if getattr(getattr(pusher, "args", None), "push_to_hub", False):
            # A Trainer uploads its output folder, to which it copies only a checkpoint's centre.
            others = {*names} - {*find_files([CONFIG, WEIGHTS, SHARDS, INDEX], folder)}
            copy_files(others, folder, Path(pusher.args.output_dir))
        return None

    def push_to_hub(self, repo_id: str, *, tags: Any = None, **kwargs: Any) -> Any:
        """Upload a whole repository in one commit. It takes the arguments of save_pretrained().

        A merge of a private or gated model goes public only with `allow_private_inputs=True`.
        The merge's card keeps the tags that it has, so `tags` does nothing.
        """
        with tempfile.TemporaryDirectory() as folder:
            return self.save_pretrained(folder, push_to_hub=True, repo_id=repo_id, **kwargs)

    @property
    def _has_side_files(self) -> bool:
        source = self.source_folder
        return source is not None and (source / REPORT).exists() and not self.download_failure

    def _check_side_files(self, outcome: str) -> None:
        if self.download_failure:
            raise OutputError(
                f"{outcome} The model's tokenizer, card, report and licence were not all "
                f"downloaded when it was loaded: {self.download_failure}"
            )

    def _stale_note(self, tensors: Mapping[str, Tensor], experts_are_cast: bool) -> str | None:
        """Return why the merge's figures do not hold for these weights, if they do not."""
        if getattr(self.config, "quantization_config", None):
            return QUANTIZED
        if experts_are_cast:
            return CHANGED
        if self.source_folder is None:
            return None
        pairs = (pair for path in self.centre_files for pair in load_file(path).items())
        centre = ((key, stored) for key, stored in pairs if key.startswith("backbone."))
        try:
            for key, stored in chain(centre, self._stored_tensors()):
                # An offloaded tensor cannot have been trained.
                if not tensors[key].is_meta and not torch.equal(tensors[key].cpu(), stored):
                    return CHANGED
        except (KeyError, OSError):
            return CHANGED
        return None

    def _save_shards(self, folder: Path, tensors: Mapping[str, Tensor]) -> list[str]:
        """Add the experts, the router and the ids to the centre that transformers has saved.

        Return the names of the weight files and the configs.
        """
        # transformers removes an earlier save's shards, but not its one file or its index.
        centre = find_files([SHARDS], folder) or [WEIGHTS]
        config = copy.deepcopy(self.config)
        config.shard_ids = [
            save_shard(load_file(folder / name), folder, name, **shard_metadata(folder / name))
            for name in centre
        ]
        names = [WEIGHTS] if centre == [WEIGHTS] else [*centre, INDEX]
        keys = () if self.router is None else self.router.state_dict()
        for name in router_files(config.router):
            router = {key: tensors[f"router.{key}"] for key in keys if router_file(key) == name}
            config.shard_ids.append(save_shard(router, folder, name))
            names.append(name)
        # A cast or load_state_dict() may have changed the deltas, and so their ids.
        ids = {}
        for expert_id in dict.fromkeys(self.experts.ids):
            ids[expert_id] = NO_DELTAS
            if stored := self.experts.tensors_to_save(expert_id, tensors):
                ids[expert_id] = save_shard(stored, folder, EXPERT_SHARD)
                names.append(EXPERT_SHARD.format(ids[expert_id]))
        config.experts = [replace(expert, id=ids[expert.id]) for expert in config.experts]
        config.has_checksums = False
        config.save_pretrained(folder)
        for name in set(find_files(WEIGHT_FILES, folder)) - set(names):
            (folder / name).unlink()
        if folder.resolve() == self.source_folder:
            self.stored_ids, self.centre_files = ids, [folder.resolve() / name for name in centre]
            if self._is_paged:
                self.experts.files.stored_ids = ids
        return [*names, CONFIG, GENERATION_CONFIG]

    def _copy_side_files(self, folder: Path, note: str | None, repo_id: str | None) -> list[str]:
        """Copy them from the source, and return the names of those that this save has written."""
        if self.source_folder is None:
            return []
        # A caller who pushes may have put a tokenizer here first, unless it is an earlier merge's.
        overwrite = repo_id is None or (folder / REPORT).exists()
        copy_files(DESCRIPTION_FILES, self.source_folder, folder)
        names = copy_files(SIDE_FILES, self.source_folder, folder, overwrite)
        if note:
            drop_figures(folder, note)
        if repo_id and (card := folder / CARD).exists():
            text = card.read_text(encoding="utf-8")
            card.write_text(text.replace('"path/to/this-model"', f'"{repo_id}"'), encoding="utf-8")
        return [name for name in names if (folder / name).exists()]

    def _finish_copy(self, folder: Path, names: list[str], earlier: set[str]) -> list[str]:
        """Delete the `earlier` files that this save has not written, and return all that it has."""
        code = get_relative_import_files(folder / ENTRY)
        names = [*names, ENTRY, *(Path(file).name for file in code)]
        # A licence may be the owner's.
        for name in earlier - {*names, *find_files(LICENCE_FILES, folder)}:
            (folder / name).unlink(missing_ok=True)
        return names
