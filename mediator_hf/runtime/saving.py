"""Makes save_pretrained and push_to_hub write a whole repository, with ids and checksums."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

from .checksums import CHECKSUMS, read_checksums, write_checksums
from .configuration_mediator import MediatorConfig
from .errors import RepositoryError
from .loading import CARD, GENERATION_CONFIG, INDEX, SIDE_FILES, WEIGHTS, copy_files
from .shard_ids import join_shards, shard_id, shard_ids

QUANTIZED = "This copy is quantised. Its sizes and fidelities are those of the merge before that."


def name_in_card(folder: Path, repo_id: str) -> None:
    """Make the card's usage example load the repository that it is published in."""
    if (card := folder / CARD).exists():
        text = card.read_text(encoding="utf-8")
        card.write_text(text.replace('"path/to/this-model"', json.dumps(repo_id)), encoding="utf-8")


def note_quantization(folder: Path, config: MediatorConfig) -> None:
    """Say under the card's title that its figures no longer hold."""
    if getattr(config, "quantization_config", None) and (card := folder / CARD).exists():
        text = card.read_text(encoding="utf-8")
        if QUANTIZED not in text:
            noted = re.sub(r"(?m)^# .*", rf"\g<0>\n\n> {QUANTIZED}", text, count=1)
            card.write_text(noted, encoding="utf-8")


def seal(folder: Path, config: MediatorConfig, side_files: list[str]) -> list[str]:
    """Give the weights that transformers has just saved their ids, and list the model's files."""
    shards = sorted(folder.glob("model-?????-of-?????.safetensors"))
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


class SavedAsRepository(PreTrainedModel):
    # Where saving finds the tokenizer, card and licence.
    source_folder: Path | None = None

    def save_pretrained(
        self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save a whole repository: the tokenizer, card, licence and recipe come along."""
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        folder = Path(save_directory)
        saves_here = getattr(self, "should_save_on_this_rank", bool)(is_main_process)
        # A push has been through _upload_modified_files by now.
        if saves_here and folder.is_dir() and not kwargs.get("push_to_hub"):
            side_files = self._copy_side_files(folder, overwrite=True)
            if not kwargs.get("variant"):
                self._seal(folder, side_files)

    def _upload_modified_files(
        self, working_dir: Any, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        folder = Path(working_dir)
        if self.source_folder is not None:
            # The card is a blank that transformers has just written. The caller's own files stay.
            copy_files([CARD], self.source_folder, folder)
            name_in_card(folder, repo_id)
        names = self._seal(folder, self._copy_side_files(folder, overwrite=False))
        # Without a timestamp, a file goes up even if an earlier save left it there.
        needed = {name.partition("/")[0] for name in names}
        others = {name: time for name, time in files_timestamps.items() if name not in needed}
        return super()._upload_modified_files(working_dir, repo_id, others, **kwargs)

    def _copy_side_files(self, folder: Path, overwrite: bool) -> list[str]:
        if self.source_folder is None:
            return []
        names = copy_files(SIDE_FILES, self.source_folder, folder, overwrite)
        note_quantization(folder, self.config)
        # In its own folder, a file such as LICENSE may be the owner's.
        return [CARD] if folder.resolve() == self.source_folder else names

    def _seal(self, folder: Path, side_files: list[str]) -> list[str]:
        # With an adapter loaded, transformers saves only that.
        is_adapter = getattr(self, "_hf_peft_config_loaded", False)
        return side_files if is_adapter else seal(folder, self.config, side_files)
