"""Keep merged models and their scores in a folder, named by content so that a run can resume."""

import shutil
from dataclasses import astuple
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mediator_hf.checkpoints.sources import locate
from mediator_hf.checkpoints.watching import ChangedInputError, WatchedFiles, unchanged
from mediator_hf.merging.merge import merge
from mediator_hf.options import BASE_NAME, ENCODER_KEY, load_options
from mediator_hf.recipe_table import recipe_class
from mediator_hf.runtime.errors import OutputError
from mediator_hf.scoring.tasks import digest

from .evaluator import Evaluator
from .models import load_model, locate_model, model_files
from .results import Evaluation


class Entry(BaseModel):
    """An entry is one model's row of a comparison. `size` is a multiple of the base's."""

    size: float
    tokens_per_second: float | None = None
    evaluation: Evaluation


def write_json(path: Path, content: BaseModel) -> None:
    """Write the file whole, or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(content.model_dump_json(), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


def weight_bytes(location: str) -> int:
    source = locate_model(location)
    return sum(source.sizes[name] for name in source.weight_files())


class ResultCache:
    """This builds and scores merges of one `base`, unless `folder` already holds the results."""

    def __init__(self, folder: Path, base: str) -> None:
        self.folder, self.base = folder, base

    def build(self, **options: Any) -> Path:
        """Return the folder of `merge(**options)`, which is made now unless it is there."""
        options["base"] = self.base
        chosen = load_options(**options)
        chosen = recipe_class(chosen.recipe).resolve(chosen)
        places = {BASE_NAME: self.base, **chosen.experts, ENCODER_KEY: chosen.encoder}
        models = [WatchedFiles(name, locate(place)) for name, place in places.items() if place]
        key = digest(
            chosen.model_dump(exclude={"base", "experts", "prompts"}),
            [(files.owner, files.identity()) for files in models],
            {name: list(map(astuple, rows)) for name, rows in chosen.load_prompts().items()},
        )
        out = self.folder / "models" / f"{chosen.recipe}-{key[:12]}"
        if not out.exists():
            try:
                with unchanged(models):
                    merge(out=out, **options)
            except ChangedInputError:
                # A change just before the merge began would leave it under the earlier key.
                shutil.rmtree(out, ignore_errors=True)
                raise
        return out

    def measure(
        self, evaluator: Evaluator, model: str | Path, timed: bool = True, **config: Any
    ) -> Entry:
        """Score a model, with `config` set on it, unless its scores are there."""
        location = str(model)
        models = model_files(location, evaluator.settings)
        size = weight_bytes(location) / weight_bytes(self.base)
        if locate(location).is_adapter:
            # An adapter is no use without its base.
            size += 1
        key = digest(
            [files.identity() for files in models], size, evaluator.identity, timed, config
        )
        path = self.folder / "scores" / f"{key}.json"
        if not path.exists():
            evaluator.prepare()
            with unchanged(models):
                loaded = load_model(location, evaluator.settings)
                loaded.model.config.update(config)
                entry = Entry(
                    size=size,
                    evaluation=evaluator.score(loaded),
                    tokens_per_second=evaluator.speed(loaded) if timed else None,
                )
            write_json(path, entry)
        return Entry.model_validate_json(path.read_bytes())
