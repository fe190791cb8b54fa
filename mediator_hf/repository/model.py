"""Give the runtime's config and model what only the installed package does.

It checks every field of a config, names damaged files, opens earlier formats, and saves the code
and checksums.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mediator_hf.runtime import configuration_mediator, modeling_mediator
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import CARD, CHECKSUMS, LICENCE_FILES, REPORT, SIDE_FILES, find_files

from .code import earlier_code_in, save_config_and_code
from .damage import naming_damage
from .migrate import LoadsEarlierFormats, is_earlier_format, migrated_config
from .schema import check_config
from .storage.checksums import Checksum, file_checksum, read_checksums, write_checksums


class MediatorConfig(configuration_mediator.MediatorConfig):
    """The config of a merged model, which is of the current format whatever its file's is."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if is_earlier_format(config_dict):
            config_dict = migrated_config(config_dict)
        result = super().from_dict(config_dict, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        if hasattr(config.text_config, "get_text_config"):
            vocabulary_size = config.text_config.get_text_config().vocab_size
            check_config(config_dict, vocabulary_size, getattr(config, "num_hidden_layers", 0))
        config.check_layout()
        return result

    def expert(self, name: str) -> configuration_mediator.ExpertRecord:
        return self.experts[self.expert_names.index(name)]

    def change_expert(self, name: str, **fields: Any) -> None:
        """Replace some fields of the record of the expert `name`."""
        self.experts[self.expert_names.index(name)] = replace(self.expert(name), **fields)


def _checksums_if_any(folder: Path) -> dict[str, Checksum]:
    with suppress(RepositoryError):
        return read_checksums(folder)
    return {}


class MediatorForCausalLM(LoadsEarlierFormats, modeling_mediator.MediatorForCausalLM):
    """A merged model, which routes each prompt to its experts."""

    config_class = MediatorConfig

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a model as transformers does, but refuse and name whatever is damaged."""
        with naming_damage(pretrained_model_name_or_path, kwargs):
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def _copy_side_files(self, folder: Path, note: str | None, repo_id: str | None) -> list[str]:
        """First delete an earlier merge's untouched files, which would pass for the caller's."""
        is_adapter = getattr(self, "_hf_peft_config_loaded", False)
        if self._has_side_files and self.source_folder != folder.resolve() and not is_adapter:
            checksums = _checksums_if_any(folder)
            for name in checksums.keys() & find_files(SIDE_FILES, folder):
                if file_checksum(folder / name) == checksums[name]:
                    (folder / name).unlink()
        return super()._copy_side_files(folder, note, repo_id)

    def _finish_copy(self, folder: Path, names: list[str], earlier: set[str]) -> list[str]:
        """Write this release's code and the checksums, and return all the repository's files."""
        checksums = _checksums_if_any(folder)
        old_code = earlier_code_in(folder, checksums)
        save_config_and_code(MediatorConfig.from_pretrained(folder), folder)
        names = super()._finish_copy(folder, names, (earlier | old_code) - {CHECKSUMS})
        written = {*names}
        if folder.resolve() == self.source_folder:
            # Damage to files that were not written must still show. A licence may be the owner's.
            written -= {*find_files(SIDE_FILES, folder)} & checksums.keys() - {CARD, REPORT}
            written -= {*find_files(LICENCE_FILES, folder)}
        kept = {name: stored for name, stored in checksums.items() if (folder / name).exists()}
        write_checksums(folder, written, kept)
        return [*{*names, *kept}, CHECKSUMS]
