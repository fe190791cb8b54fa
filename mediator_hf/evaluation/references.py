"""What each task's expert predicts, kept on disk so that any number of models can be compared."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from mediator_hf.checkpoints import open_pool
from mediator_hf.checkpoints.parents import lineage
from mediator_hf.job.fidelity import divergence
from mediator_hf.prompts import Sample
from mediator_hf.runtime.errors import CheckpointError

from .likelihood import predictions
from .models import LoadedModel, input_metadata, load_member
from .settings import Settings
from .tasks import Item, digest


@dataclass
class ExpertReference:
    """Compares one model with one expert, over the tokens that both know."""

    files: dict[str, Path]
    expert_columns: Tensor
    own_columns: Tensor

    def divergences(self, key: str, predicted: Tensor) -> tuple[float, float]:
        """KL(expert || model) and KL(expert || base), summed over a row's response."""
        stored = load_file(self.files[key])
        if len(stored["expert"]) != len(predicted):
            raise CheckpointError(
                "fidelity needs a model that splits a response into the same tokens as its expert"
            )
        expert, own = stored["expert"][:, self.expert_columns], predicted.cpu()[:, self.own_columns]
        return divergence(expert, own), float(stored["base_divergence"])


class References:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        metadata = input_metadata(settings, settings.experts)
        self.pool = open_pool(metadata, allow_distant=True)
        self.members = metadata.members
        self.vocabulary = self.pool.tokenizer.get_vocab()
        self.files: dict[str, dict[str, Path]] = {}

    def template(self, task: str) -> str | None:
        """Every model gets a conversation as the task's expert expects it."""
        expert = self.pool.experts.get(task)
        return expert.chat_template if expert else None

    def identity(self) -> list[object]:
        """Return a value that changes with the base, any expert, or an adapter's parent."""
        return [(name, self._identity(name)) for name in self.settings.experts]

    def _identity(self, task: str) -> list[object]:
        parents = {name: member.parent for name, member in self.members.items()}
        models = [self.members[name].files.identity() for name in (task, *lineage(task, parents))]
        # Other experts have a say in how the shared tokenizer splits text, and in its template.
        return [*models, self._tokenizer_digest]

    @cached_property
    def _tokenizer_digest(self) -> str:
        tokenizer = self.pool.tokenizer
        pipeline = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
        return digest(pipeline, tokenizer.chat_template)

    def prepare(self, task: str, items: dict[str, Item]) -> None:
        """Run the expert, and then the base, on the rows that the folder lacks."""
        settings = self.settings
        shared = digest(self._identity(task), sorted(self.vocabulary.items()), settings.dtype)
        files = self.files[task] = {
            key: self.folder / f"{digest(shared, key, settings.response_tokens)}.safetensors"
            for key, item in items.items()
            if item.response
        }
        missing = {path: items[key] for key, path in files.items() if not path.exists()}
        if missing:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._add_base(task, self._write_expert(task, missing))

    def _write_expert(self, task: str, items: dict[Path, Item]) -> dict[Path, Sample]:
        expert = load_member(self.pool, self.pool.experts[task], self.settings)
        samples = {
            path: expert.sample(item.example, self.template(task), self.settings.response_tokens)
            for path, item in items.items()
        }
        for path, sample in tqdm(samples.items(), f"{task}: expert", leave=False, disable=None):
            (predicted,) = predictions(expert.model, sample.prompt, [sample.response])
            # Half the disk. `divergence` normalises again, which leaves an error near 1e-7.
            save_file({"expert": predicted.half().cpu()}, path.with_suffix(".expert"))
        return samples

    def _add_base(self, task: str, samples: dict[Path, Sample]) -> None:
        base = load_member(self.pool, self.pool.base, self.settings)
        columns = torch.tensor(list(self._known(task, base).values()))
        for path, sample in tqdm(samples.items(), f"{task}: base", leave=False, disable=None):
            (predicted,) = predictions(base.model, sample.prompt, [sample.response])
            first, whole = path.with_suffix(".expert"), path.with_suffix(".partial")
            expert = load_file(first)["expert"]
            total = divergence(expert[:, columns], predicted.cpu()[:, columns])
            save_file({"expert": expert, "base_divergence": torch.tensor(total)}, whole)
            whole.replace(path)
            first.unlink()

    def _known(self, task: str, loaded: LoadedModel) -> dict[str, int]:
        """The pool's ids of the tokens that both the expert and `subject` have, in order."""
        unknown = self.pool.experts[task].unknown_tokens
        return {
            text: index
            for text, index in sorted(self.vocabulary.items(), key=lambda token: token[1])
            if text in loaded.vocabulary
            and index < self.pool.config.get_text_config().vocab_size
            and not any(start <= index < stop for start, stop in unknown)
        }

    def reference(self, task: str, loaded: LoadedModel) -> ExpertReference:
        known = self._known(task, loaded)
        own = [loaded.vocabulary[text] for text in known]
        return ExpertReference(
            self.files[task], torch.tensor(list(known.values())), torch.tensor(own)
        )
