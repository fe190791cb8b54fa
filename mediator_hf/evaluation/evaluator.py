"""Score a model on tasks."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from mediator_hf.checkpoints.watching import unchanged
from mediator_hf.devices import usable_device
from mediator_hf.job.fidelity import NEGLIGIBLE
from mediator_hf.prompts import Sample
from mediator_hf.runtime.errors import DataError, OptionError, OutputError, RouteError
from mediator_hf.runtime.routes import Route, resolve_route
from mediator_hf.scoring import programs
from mediator_hf.scoring.answers import is_right
from mediator_hf.scoring.likelihood import log_likelihood, predictions
from mediator_hf.scoring.tasks import Item, digest, read_task

from .generation import tokens_per_second, write_answers
from .models import LoadedModel, load_model, locate_model, model_files
from .references import ExpertReference, References
from .results import Evaluation, TaskResult
from .settings import Metric, Settings, load_settings


class Evaluator:
    """An evaluator holds the rows and the experts' predictions, and scores models on them."""

    def __init__(self, settings: Settings, cache: Path) -> None:
        self.settings = settings
        usable_device(settings.device)
        self.tasks = {
            name: read_task(source, settings.limit_for(name), settings.seed)
            for name, source in settings.tasks.items()
        }
        self._check_metrics()
        if settings.wants("pass@1"):
            programs.check_can_run()
            logging.getLogger(__name__).warning("Warning: %s", programs.WARNING)
        self.references = References(settings, cache) if settings.experts else None

    def _check_metrics(self) -> None:
        unused = set(self.settings.metrics or ())
        for name, items in self.tasks.items():
            possible = {metric for item in items.values() for metric in self._metrics(name, item)}
            if not possible:
                raise DataError(f"the rows of {name} allow none of the chosen metrics")
            unused -= possible
        if unused:
            raise DataError(f"no task has the columns needed for {' or '.join(sorted(unused))}")

    def _metrics(self, task: str, item: Item) -> set[Metric]:
        """Return the wanted metrics that a row has the columns for."""
        possible: dict[Metric, object] = {
            "fidelity": item.response and task in self.settings.experts,
            "loss": item.response,
            "accuracy": item.choices,
            "exact_match": item.answers,
            "pass@1": item.tests,
        }
        return {metric for metric, can in possible.items() if can and self.settings.wants(metric)}

    @cached_property
    def identity(self) -> str:
        """A digest of everything, apart from the model, that could change a score."""
        references, settings = self.references, self.settings
        return digest(
            {task: list(items) for task, items in self.tasks.items()},
            references.identity() if references else [],
            settings.model_dump(exclude={"tasks", "experts", "base", "limit", "cache"}),
        )

    def _template(self, task: str) -> str | None:
        return self.references.template(task) if self.references else None

    def prepare(self) -> None:
        """Work out the experts' predictions. Done before a model is loaded, it saves memory."""
        if self.references and self.settings.wants("fidelity"):
            for task in self.settings.experts.keys() - self.references.files.keys():
                try:
                    self.references.prepare(task, self.tasks[task])
                except OSError as error:
                    folder = self.references.folder
                    raise OutputError(f"cannot write {folder}: {error.strerror}") from error

    def score(self, model: str | Path | LoadedModel) -> Evaluation:
        if isinstance(model, LoadedModel):
            self.prepare()
            return self._score_loaded(model)
        locate_model(str(model)).weight_files()
        self.prepare()
        # transformers maps the weights from their files, so it would score a mix of two versions.
        watched = model_files(str(model), self.settings)
        for files in watched:
            files.weights()
        with unchanged(watched):
            return self._score_loaded(load_model(str(model), self.settings))

    def _score_loaded(self, loaded: LoadedModel) -> Evaluation:
        for forced in filter(None, map(self.settings.route_for, self.tasks)):
            if not loaded.routes:
                raise OptionError("route: only a Mediator model can be forced to an expert")
            resolve_route(forced, loaded.model.config, 1)
        unforced = not all(map(self.settings.route_for, self.tasks))
        if unforced and loaded.routes and loaded.model.router is None:
            raise RouteError("this model has no router; name each task's expert with --route")
        return Evaluation(tasks={task: self._score_task(loaded, task) for task in self.tasks})

    def speed(self, loaded: LoadedModel) -> float:
        """Return the tokens written in a second, on the first task's first prompt."""
        task, items = next(iter(self.tasks.items()))
        sample = loaded.sample(next(iter(items.values())).example, self._template(task), None)
        return tokens_per_second(loaded, sample.prompt, **self._forced(task))

    def _forced(self, task: str) -> dict[str, str]:
        return {"route": route} if (route := self.settings.route_for(task)) else {}

    def _score_task(self, loaded: LoadedModel, task: str) -> TaskResult:
        result, reference = TaskResult(rows=len(self.tasks[task])), None
        if self.references and task in self.references.files:
            reference = self.references.reference(task, loaded)
        to_write: dict[str, list[int]] = {}
        for key, item in tqdm(self.tasks[task].items(), task, leave=False, disable=None):
            metrics = self._metrics(task, item)
            sample = loaded.sample(
                item.example, self._template(task), self.settings.response_tokens
            )
            route = self._route(loaded, task, sample.prompt) if loaded.routes else None
            if route is not None:
                [topic] = route.topics or route.leaders
                result.routes[topic] = result.routes.get(topic, 0) + 1
            if metrics & {"exact_match", "pass@1"}:
                to_write[key] = sample.prompt
            if not metrics & {"fidelity", "loss", "accuracy"}:
                continue
            choices = item.choices if "accuracy" in metrics else ()
            predicted, chosen = _predict(loaded, sample, choices, route)
            if "loss" in metrics:
                loss = -log_likelihood(predicted, sample.response)
                result.record("loss", key, loss, len(sample.response))
            if chosen is not None:
                result.mark("accuracy", key, chosen.strip() == item.response.strip())
            if reference and "fidelity" in metrics:
                result.record("fidelity", key, *_kept(reference, key, predicted))
        self._score_written(loaded, task, to_write, result)
        return result

    def _route(self, loaded: LoadedModel, task: str, prompt: list[int]) -> Route:
        model = loaded.model
        if forced := self.settings.route_for(task):
            return resolve_route(forced, model.config, 1)
        return model.route(torch.tensor([prompt], device=model.device))

    def _score_written(
        self, loaded: LoadedModel, task: str, prompts: dict[str, list[int]], result: TaskResult
    ) -> None:
        """Let the model answer the `prompts`, which are token ids by row, and mark its answers."""
        size, most = self.settings.batch_size, self.settings.max_new_tokens
        most = min(most, loaded.context // 2)
        by_length = sorted(prompts, key=lambda key: len(prompts[key]))
        batches = [by_length[start : start + size] for start in range(0, len(by_length), size)]
        for keys in tqdm(batches, f"{task}: writing", leave=False, disable=None):
            items = [self.tasks[task][key] for key in keys]
            rows = [loaded.fitted(prompts[key], most) for key in keys]
            texts = write_answers(loaded, items, rows, max_new_tokens=most, **self._forced(task))
            for key, item, text in zip(keys, items, texts, strict=True):
                result.mark("exact_match" if item.answers else "pass@1", key, is_right(item, text))


def _predict(
    loaded: LoadedModel, sample: Sample, choices: Sequence[str], route: Route | None
) -> tuple[torch.Tensor, str | None]:
    """Return the predictions along a sample's response, and the likeliest of any `choices`."""
    rows = [loaded.tokenizer.encode(text, add_special_tokens=False) for text in choices]
    # The response is usually among the choices, and is then run only once.
    if sample.response not in rows:
        rows.append(sample.response)
    prompt = loaded.fitted(sample.prompt, max(map(len, rows)))
    predicted = predictions(loaded.model, prompt, rows, route)
    totals = dict(zip(choices, map(log_likelihood, predicted, rows), strict=False))
    return predicted[rows.index(sample.response)], max(totals, key=totals.__getitem__, default=None)


def _kept(reference: ExpertReference, key: str, predicted: torch.Tensor) -> tuple[float, float]:
    """Return a row's two terms in 100 * (1 - KL(expert || model) / KL(expert || base))."""
    missed, base = reference.divergences(key, predicted)
    noise = NEGLIGIBLE * len(predicted)
    base = max(base, noise)
    return 100 * (base - (missed if missed > noise else 0)), base


@contextmanager
def evaluator(**options: Any) -> Iterator[Evaluator]:
    """Yield an Evaluator for the options of `evaluate`. Its default cache is temporary."""
    settings = load_settings(**options)
    with tempfile.TemporaryDirectory() as temporary:
        yield Evaluator(settings, Path(settings.cache or temporary))


def evaluate(model: str | Path | LoadedModel, **options: Any) -> Evaluation:
    """Score a folder, a Hub id or a `LoadedModel`. `options` are the fields of `Settings`."""
    with evaluator(**options) as prepared:
        return prepared.score(model)
