"""Keep what each task's expert predicts on disk, so that many models can be compared with it."""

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
from mediator_hf.scoring.likelihood import predictions
from mediator_hf.scoring.tasks import Item, digest

from .models import LoadedModel, input_metadata, load_checkpoint
from .settings import Settings


@dataclass
class ExpertReference:
    """A reference compares one model with one expert, over the tokens that both know."""

    files: dict[str, Path]
    expert_columns: Tensor
    model_columns: Tensor

    def divergences(self, key: str, predicted: Tensor) -> tuple[float, float]:
        """Return KL(expert || model) and KL(expert || base), summed over a row's response."""
        stored = load_file(self.files[key])
        if len(stored["expert"]) != len(predicted):
            raise CheckpointError(
                "fidelity needs a model that splits a response into the same tokens as its expert"
            )
        expert = stored["expert"][:, self.expert_columns]
        model = predicted.cpu()[:, self.model_columns]
        return divergence(expert, model), float(stored["base_divergence"])


class References:
    """The experts' predictions are kept in `folder`, in a file for each row of each task."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        metadata = input_metadata(settings, settings.experts)
        self.pool = open_pool(metadata, allow_distant=True)
        self.inputs = metadata.inputs
        self.vocabulary = self.pool.tokenizer.get_vocab()
        self.files: dict[str, dict[str, Path]] = {}

    def template(self, task: str) -> str | None:
        """Return the chat template of the task's expert, in which every model is asked."""
        expert = self.pool.experts.get(task)
        return expert.chat_template if expert else None

    def identity(self) -> list[object]:
        """Return a value that changes with the base, any expert, or an adapter's parent."""
        return [(name, self._identity(name)) for name in self.settings.experts]

    def _identity(self, task: str) -> list[object]:
        parents = {name: model.parent for name, model in self.inputs.items()}
        models = [self.inputs[name].files.identity() for name in (task, *lineage(task, parents))]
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
        expert = load_checkpoint(self.pool, self.pool.experts[task], self.settings)
        samples = {
            path: expert.sample(item.example, self.template(task), self.settings.response_tokens)
            for path, item in items.items()
        }
        for path, sample in tqdm(samples.items(), f"{task}: expert", leave=False, disable=None):
            (predicted,) = predictions(expert.model, sample.prompt, [sample.response])
            # This halves the files. `divergence` normalises again, which leaves an error near 1e-7.
            save_file({"expert": predicted.half().cpu()}, path.with_suffix(".expert"))
        return samples

    def _add_base(self, task: str, samples: dict[Path, Sample]) -> None:
        base = load_checkpoint(self.pool, self.pool.base, self.settings)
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
        """Return the pool's ids of the tokens that both the expert and `loaded` have, in order."""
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
        model_columns = torch.tensor([loaded.vocabulary[text] for text in known])
        return ExpertReference(self.files[task], torch.tensor(list(known.values())), model_columns)
