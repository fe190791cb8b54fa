"""Makes save_pretrained and push_to_hub write a whole repository, with ids and checksums."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from .checksums import CHECKSUMS, read_checksums, write_checksums
from .configuration_mediator import MediatorConfig
from .errors import OutputError, RepositoryError
from .loading import (
    CARD,
    GENERATION_CONFIG,
    INDEX,
    REPORT,
    SHARDS,
    SIDE_FILES,
    WEIGHTS,
    LoadedFromRepository,
    copy_files,
)
from .publishing import check_stays_private, coming_push, upload
from .shard_ids import join_shards, shard_id, shard_ids
from .stale_figures import CHANGED, QUANTIZED, drop_figures, weights_changed

PUSH_ADVICE = (
    "Push to a private repository, or pass allow_private_inputs=True if you may publish those "
    "weights."
)
CALLER_ADVICE = "Nothing was uploaded. Let a Trainer or a pipeline push only to a private one."


def name_in_card(folder: Path, repo_id: str) -> None:
    """Make the card's usage example load the repository that it is published in."""
    if (card := folder / CARD).exists():
        text = card.read_text(encoding="utf-8")
        card.write_text(text.replace('"path/to/this-model"', json.dumps(repo_id)), encoding="utf-8")


def seal(folder: Path, config: MediatorConfig, side_files: list[str]) -> list[str]:
    """Give the weights that transformers has just saved their ids, and list the model's files."""
    shards = sorted(folder.glob(SHARDS))
    if not shards and not (folder / WEIGHTS).exists():
        return side_files
    # transformers removes an earlier save's shards, but not these, and would load the stale file.
    (folder / (WEIGHTS if shards else INDEX)).unlink(missing_ok=True)
    shards = shards or [folder / WEIGHTS]
    for shard in shards:
        if shard_id(shard) is None:
            join_shards([shard], shard)
    config.shard_ids = shard_ids(shards)
    config.save_pretrained(folder)

    entry = Path(__file__).with_name("modeling_mediator.py")
    own = [Path(file).name for file in (*shards, entry, *get_relative_import_files(entry))]
    names = [*own, INDEX, "config.json", GENERATION_CONFIG, *side_files]
    names = [name for name in names if (folder / name).exists()]
    earlier = {}
    with suppress(RepositoryError):
        earlier = {k: v for k, v in read_checksums(folder).items() if (folder / k).exists()}
    write_checksums(folder, names, earlier)
    return [*names, *earlier, CHECKSUMS]


class SavedAsRepository(LoadedFromRepository):
    # Where saving finds the tokenizer, card and licence.
    source_folder: Path | None = None
    # Why they could not all be downloaded, if they could not.
    download_failure: str | None = None
    # Why the figures did not hold for the weights that were saved last, if they did not.
    stale_note: str | None = None

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        push_to_hub: bool = False,
        *args: Any,
        allow_private_inputs: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save a whole repository: the tokenizer, card, licence and recipe come along."""
        folder = Path(save_directory)
        saves_here = getattr(self, "should_save_on_this_rank", bool)(is_main_process)
        if saves_here and push_to_hub:
            self._check_push(kwargs.get("repo_id", folder.name), allow_private_inputs, kwargs)
        if saves_here:
            # Before saving, which may overwrite the weights that were loaded.
            self.stale_note = self._stale_note(state_dict)
        given = save_directory, is_main_process, state_dict, push_to_hub
        super().save_pretrained(*given, *args, **kwargs)
        # A push has been through _upload_modified_files by now.
        if not saves_here or not folder.is_dir() or push_to_hub:
            return
        side_files = self._copy_side_files(folder, overwrite=True)
        if not kwargs.get("variant"):
            self._seal(folder, side_files)
        self._check_side_files(f"The weights are saved in {folder}.")
        if push := coming_push(self):
            repo_id, token = push
            check_stays_private(self.source_folder, repo_id, None, token, CALLER_ADVICE)

    def push_to_hub(
        self, repo_id: str, *, allow_private_inputs: bool = False, **kwargs: Any
    ) -> Any:
        """A merge of a private or gated model goes public only with `allow_private_inputs`."""
        self._check_push(repo_id, allow_private_inputs, kwargs)
        return super().push_to_hub(repo_id, **kwargs)

    def _check_push(self, repo_id: str, allow_private_inputs: bool, kwargs: dict[str, Any]) -> None:
        self._check_side_files("Nothing was pushed.")
        if not allow_private_inputs:
            destination = repo_id, kwargs.get("private"), kwargs.get("token")
            check_stays_private(self.source_folder, *destination, PUSH_ADVICE)

    def _check_side_files(self, outcome: str) -> None:
        if self.download_failure:
            raise OutputError(
                f"{outcome} The model's tokenizer, card, report and licence were not all "
                f"downloaded when it was loaded: {self.download_failure}"
            )

    def _stale_note(self, state_dict: Any) -> str | None:
        """Return why the merge's figures do not hold for these weights, if they do not."""
        if getattr(self.config, "quantization_config", None):
            return QUANTIZED
        tensors = self.state_dict() if state_dict is None else state_dict
        return (
            CHANGED if self.source_folder and weights_changed(tensors, self.source_folder) else None
        )

    def _upload_modified_files(
        self, working_dir: Any, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        folder = Path(working_dir)
        if self.source_folder is not None:
            # The card is a blank that transformers has just written. The caller's own files stay.
            copy_files([CARD], self.source_folder, folder)
            name_in_card(folder, repo_id)
        names = self._seal(folder, self._copy_side_files(folder, overwrite=False))
        if CHECKSUMS not in names:
            # An adapter or a variant of the weights joins what the repository holds.
            others = {name: time for name, time in files_timestamps.items() if name not in names}
            return super()._upload_modified_files(working_dir, repo_id, others, **kwargs)
        paths = filter(Path.is_file, folder.iterdir())
        new = (
            path.name for path in paths if path.stat().st_mtime > files_timestamps.get(path.name, 0)
        )
        return upload(folder, {*names, *new}, repo_id, **kwargs)

    def _copy_side_files(self, folder: Path, overwrite: bool) -> list[str]:
        if self.source_folder is None:
            return []
        names = copy_files(SIDE_FILES, self.source_folder, folder, overwrite)
        if self.stale_note:
            drop_figures(folder, self.stale_note)
        # In its own folder, a file such as LICENSE may be the owner's.
        if folder.resolve() == self.source_folder:
            names = [CARD, REPORT] if self.stale_note else [CARD]
        return [name for name in names if (folder / name).exists()]

    def _seal(self, folder: Path, side_files: list[str]) -> list[str]:
        # With an adapter loaded, transformers saves only that.
        is_adapter = getattr(self, "_hf_peft_config_loaded", False)
        return side_files if is_adapter else seal(folder, self.config, side_files)
