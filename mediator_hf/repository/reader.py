"""Open a merged repository, from a folder or a Hub id with an optional @revision."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source, locate
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION
from mediator_hf.runtime.errors import CheckpointError, RepositoryError
from mediator_hf.runtime.files import (
    CONFIG,
    LICENCE_FILES,
    TOKENIZER_FILES,
    copy_files,
    expert_and_router_files,
)
from mediator_hf.runtime.paging import PagedExperts, memory_for
from mediator_hf.runtime.wording import some

from .chat_templates import TEMPLATES_FILE
from .damage import check_no_stopped_refresh
from .migrate import is_earlier_format
from .model import MediatorConfig, MediatorForCausalLM

# The side files that an edited copy or an export takes along as they are.
CARRIED_FILES = (*TOKENIZER_FILES, *LICENCE_FILES)


@contextmanager
def as_repository_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise RepositoryError(str(error)) from error


class MergedSource(Source):
    """A source whose weights also include a merge's files of experts and its router's."""

    @cached_property
    def expert_and_router_files(self) -> dict[str, str | None]:
        """The name of each such file, with its expert's id."""
        with as_repository_error():
            saved = self.json(CONFIG) if CONFIG in self.sizes else {}
        if saved.get("model_type") != MediatorConfig.model_type or is_earlier_format(saved):
            return {}
        return expert_and_router_files(MediatorConfig.from_pretrained(self.folder))

    def centre_files(self) -> list[str]:
        with as_repository_error():
            return super().weight_files()

    def weight_files(self) -> list[str]:
        others = list(self.expert_and_router_files)
        if missing := [name for name in others if name not in self.sizes]:
            raise RepositoryError(f"{self.location} is incomplete: it lacks {some(missing)}.")
        return [*self.centre_files(), *others]


class MergedRepository:
    """A folder or a Hub repository that a merge wrote. Its weights are fetched only when needed."""

    def __init__(self, model: str | Path, with_code: bool = False) -> None:
        self.name = str(model)
        with as_repository_error():
            self.source = MergedSource(**vars(locate(self.name, with_code)))
        if not self.source.hub_id:
            check_no_stopped_refresh(self.source.folder)

    def has(self, name: str) -> bool:
        return name in self.source.sizes

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the files that match, if the repository is on the Hub."""
        if hub_id := self.source.hub_id:
            with as_repository_error(), reading(hub_id):
                snapshot_download(hub_id, revision=self.source.revision, allow_patterns=[*patterns])

    def fetch_weights(self, unread: Collection[str] = ()) -> list[Path]:
        """Download any weight files that are missing, but not the `unread`. Return their paths."""
        source = self.source
        others = [name for name in source.expert_and_router_files if name not in unread]
        paths = [source.folder / name for name in (*source.centre_files(), *others)]
        if missing := [path.name for path in paths if not path.exists()]:
            self.fetch(missing)
        return paths

    def paged_files(self, expert_memory: Any = None) -> set[str]:
        """Return the experts' files that a model with this parsed `expert_memory` reads later."""
        if memory_for(self.config(), expert_memory) is None:
            return set()
        return {name for name, owner in self.source.expert_and_router_files.items() if owner}

    def download(self, name: str) -> None:
        """Download one file that must be there, if the repository is on the Hub."""
        if hub_id := self.source.hub_id:
            hf_hub_download(hub_id, name, revision=self.source.revision)

    def copy_files(self, folder: Path, patterns: Sequence[str] = CARRIED_FILES) -> None:
        self.fetch(patterns)
        copy_files(patterns, self.source.folder, folder)

    def json(self, name: str) -> dict[str, Any]:
        if not self.has(name):
            raise RepositoryError(f"{self.name} has no {name}; was it made by `mediator merge`?")
        with as_repository_error():
            with reading(name):
                self.download(name)
            return self.source.json(name)

    @property
    def is_routed(self) -> bool:
        return self.json(CONFIG).get("model_type") == MediatorConfig.model_type

    @property
    def stored_format(self) -> int:
        """Return the format version of a routed model's files."""
        return self.json(CONFIG).get("format_version", FORMAT_VERSION)

    def config(self) -> MediatorConfig:
        """Return a routed model's config in the current format, whatever its file's is."""
        if not self.is_routed:
            kind = self.json(CONFIG).get("model_type")
            raise RepositoryError(f"{self.name} is a {kind!r} model, not a routed Mediator model")
        return MediatorConfig.from_pretrained(self.source.folder)

    def check_unquantized(self) -> None:
        """Refuse a quantised copy, for work that reads the centre's weights as numbers."""
        if self.json(CONFIG).get("quantization_config"):
            raise RepositoryError(
                f"{self.name} was saved quantised, so its centre cannot be read. Use the merge "
                "that it was made from, and quantise the result."
            )

    def expert_templates(self) -> dict[str, str]:
        """Return, by expert, the chat templates that differ from the tokenizer's."""
        return self.json(TEMPLATES_FILE) if self.has(TEMPLATES_FILE) else {}

    def tokenizer(self) -> PreTrainedTokenizerBase:
        self.json("tokenizer_config.json")  # without it, transformers may make up an empty one
        # Left to itself, transformers would read the config with a class that does not know it.
        folder, config = self.source.folder, self.config()
        with as_repository_error(), reading(f"the tokenizer of {self.name}"):
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)

    def load(self) -> MediatorForCausalLM:
        """Load the model with this package's code, never the repository's."""
        self.fetch_weights(self.paged_files())
        model = MediatorForCausalLM.from_pretrained(self.source.folder)
        if isinstance(model.experts, PagedExperts):
            model.experts.files.download = self.download
        return model
