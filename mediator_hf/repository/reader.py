"""Opens a merged repository, from a folder or a Hub id with an optional @revision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source, locate
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.errors import CheckpointError, RepositoryError
from mediator_hf.runtime.loading import LICENCE_FILES, TOKENIZER_FILES, copy_files
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .chat_templates import TEMPLATES_FILE

# The side files that an edited copy or an export takes along as they are.
CARRIED_FILES = (*TOKENIZER_FILES, *LICENCE_FILES)


@contextmanager
def as_repository_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise RepositoryError(str(error)) from error


class MergedRepository:
    """Only small files are fetched until `load`."""

    def __init__(self, model: str | Path, with_code: bool = False) -> None:
        self.name = str(model)
        with as_repository_error():
            self.source: Source = locate(self.name, with_code)

    def has(self, name: str) -> bool:
        return name in self.source.sizes

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the files that match, if the repository is on the Hub."""
        if hub_id := self.source.hub_id:
            with as_repository_error(), reading(hub_id):
                snapshot_download(hub_id, revision=self.source.revision, allow_patterns=[*patterns])

    def copy_files(self, folder: Path, patterns: Sequence[str] = CARRIED_FILES) -> None:
        self.fetch(patterns)
        copy_files(patterns, self.source.folder, folder)

    def json(self, name: str) -> dict[str, Any]:
        source = self.source
        if not self.has(name):
            raise RepositoryError(f"{self.name} has no {name}; was it made by `mediator merge`?")
        with as_repository_error():
            if source.hub_id:
                with reading(name):
                    hf_hub_download(source.hub_id, name, revision=source.revision)
            return source.json(name)

    @property
    def is_routed(self) -> bool:
        return self.json("config.json").get("model_type") == MediatorConfig.model_type

    @property
    def stored_format(self) -> int:
        return self.json("config.json").get("format_version", 1)

    def config(self) -> MediatorConfig:
        if not self.is_routed:
            kind = self.json("config.json").get("model_type")
            raise RepositoryError(f"{self.name} is a {kind!r} model, not a routed Mediator model")
        config = MediatorConfig.from_pretrained(self.source.folder)
        config.check_layout()
        return config

    def check_unquantized(self) -> None:
        """For work that reads the centre's weights as numbers."""
        if self.json("config.json").get("quantization_config"):
            raise RepositoryError(
                f"{self.name} was saved quantised, so its centre cannot be read. Use the merge "
                "that it was made from, and quantise the result."
            )

    def expert_templates(self) -> dict[str, str]:
        """By expert, the chat templates that differ from the tokenizer's."""
        return self.json(TEMPLATES_FILE) if self.has(TEMPLATES_FILE) else {}

    def tokenizer(self) -> PreTrainedTokenizerBase:
        self.json("tokenizer_config.json")  # without it, transformers may make up an empty one
        # Left to itself, transformers would read the config with a class that does not know it.
        folder, config = self.source.folder, self.config()
        with as_repository_error(), reading(f"the tokenizer of {self.name}"):
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)

    def load(self) -> MediatorForCausalLM:
        """With this package's code, never the repository's."""
        with as_repository_error():
            self.source.fetch_weights()
        return MediatorForCausalLM.from_pretrained(self.source.folder)
