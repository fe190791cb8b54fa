"""A folder of merged models and their scores, named by content so that any run can resume."""

from dataclasses import astuple
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mediator_hf.checkpoints.sources import locate
from mediator_hf.merging.merge import merge
from mediator_hf.options import load_options
from mediator_hf.recipe_table import recipe_class
from mediator_hf.runtime.errors import OutputError

from .evaluator import Evaluator
from .models import fingerprint, load_model
from .results import Evaluation
from .tasks import digest


class Entry(BaseModel):
    """`size` is the weight files against the base's."""

    size: float
    tokens_per_second: float | None = None
    evaluation: Evaluation


def write_json(path: Path, content: BaseModel) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(content.model_dump_json(), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


def weight_bytes(location: str) -> int:
    source = locate(location)
    return sum(source.sizes[name] for name in source.weight_files())


class ResultCache:
    def __init__(self, folder: Path, base: str) -> None:
        self.folder, self.base = folder, base

    def build(self, **options: Any) -> Path:
        """The result of `merge(**options)`, made now unless it is there."""
        options["base"] = self.base
        chosen = load_options(**options)
        chosen = recipe_class(chosen.recipe).resolve(chosen)
        models = [self.base, *chosen.experts.values(), *filter(None, [chosen.encoder])]
        key = digest(
            chosen.model_dump(exclude={"base", "experts", "prompts"}),
            [*chosen.experts, *map(fingerprint, models)],
            {name: list(map(astuple, own)) for name, own in chosen.load_prompts().items()},
        )
        out = self.folder / "models" / f"{chosen.recipe}-{key[:12]}"
        if not out.exists():
            merge(out=out, **options)
        return out

    def measure(
        self, evaluator: Evaluator, model: str | Path, timed: bool = True, **config: Any
    ) -> Entry:
        """Score a model, with `config` set on it, unless its scores are there."""
        location = str(model)
        key = digest(fingerprint(location), evaluator.identity, timed, config)
        path = self.folder / "scores" / f"{key}.json"
        if not path.exists():
            evaluator.prepare()
            loaded = load_model(location, evaluator.settings)
            loaded.model.config.update(config)
            entry = Entry(
                # An adapter is no use without its base.
                size=weight_bytes(location) / weight_bytes(self.base) + locate(location).is_adapter,
                evaluation=evaluator.score(loaded),
                tokens_per_second=evaluator.speed(loaded) if timed else None,
            )
            write_json(path, entry)
        return Entry.model_validate_json(path.read_bytes())
