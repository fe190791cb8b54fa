"""Give the runtime's config and model what only the installed package does.

It checks every field of a config, opens earlier formats, and saves the code and checksums.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mediator_hf.runtime import configuration_mediator, modeling_mediator
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import CARD, CHECKSUMS, LICENCE_FILES, REPORT, SIDE_FILES, find_files

from .code import earlier_code_in, save_config_and_code
from .migrate import LoadsEarlierFormats, is_earlier_format, migrated_config
from .schema import check_config
from .storage.checksums import Checksum, read_checksums, write_checksums


class MediatorConfig(configuration_mediator.MediatorConfig):
    """The config of a merged model, which is of the current format whatever its file's is."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if is_earlier_format(config_dict):
            config_dict = migrated_config(config_dict)
        result = super().from_dict(config_dict, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        if hasattr(config.text_config, "get_text_config"):
            check_config(config_dict, config.text_config.get_text_config().vocab_size)
        config.check_layout()
        return result


class MediatorForCausalLM(LoadsEarlierFormats, modeling_mediator.MediatorForCausalLM):
    """A merged model, which routes each prompt to its experts."""

    config_class = MediatorConfig

    def _finish_copy(self, folder: Path, names: list[str]) -> list[str]:
        """Write this release's code and the checksums, and return all the repository's files."""
        earlier: dict[str, Checksum] = {}
        with suppress(RepositoryError):
            earlier = read_checksums(folder)
        old_code = earlier_code_in(folder, earlier)
        code = save_config_and_code(MediatorConfig.from_pretrained(folder), folder)
        for name in old_code - {*code}:
            (folder / name).unlink()
        written = {*names, *code}
        if folder.resolve() == self.source_folder:
            # Damage to files that were not written must still show. A licence may be the owner's.
            written -= {*find_files(SIDE_FILES, folder)} & earlier.keys() - {CARD, REPORT}
            written -= {*find_files(LICENCE_FILES, folder)}
        kept = {name: checksum for name, checksum in earlier.items() if (folder / name).exists()}
        write_checksums(folder, written, kept)
        return [*{*names, *written, *kept}, CHECKSUMS]
