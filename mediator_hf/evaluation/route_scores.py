"""Score a merged model's router on a file of labelled prompts and conversations.

`routed_rows.py` counts the results, `route_tables.py` prints them, and `route_plot.py` draws them.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mediator_hf.options import BASE_NAME
from mediator_hf.prompts.columns import LABEL_COLUMNS
from mediator_hf.prompts.labelled import (
    LabelledExample,
    LabelledSource,
    read_labelled,
    spelling_key,
)
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.report.router_report import Rate
from mediator_hf.routing.reasons import reason_for
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.errors import RouteError
from mediator_hf.runtime.routers import fallback_name
from mediator_hf.runtime.routes import Route

from . import routed_rows
from .route_tables import sections
from .routed_rows import ConfidenceBin, Pairs, RoutedPrompt

# A batch ends once it has this many rows or tokens.
BATCH_ROWS, BATCH_TOKENS = 128, 32_768


@dataclass
class RouteScores:
    """These are the results of all the `rows`, in the order of their file.

    Their text form is what `mediator route --file` prints.
    """

    rows: list[RoutedPrompt]

    def rate(self, kind: str | None = None) -> Rate:
        """Return how many of the labelled rows, or of those of one kind, were routed rightly."""
        if kind is None:
            return routed_rows.rate_of(self.rows)
        key = spelling_key(kind)
        return routed_rows.rate_of(r for r in self.rows if r.kind and spelling_key(r.kind) == key)

    def least_sure(self) -> list[RoutedPrompt]:
        """Return all the rows, from the lowest confidence to the highest."""
        return routed_rows.least_sure_first(self.rows)

    def confusions(self) -> Pairs:
        """Count the rows that went wrong by their label and their leader."""
        return routed_rows.confusions(self.rows)

    def close_calls(self) -> Pairs:
        """Count the close calls among the rows with no label, by their leader and runner-up."""
        return routed_rows.close_calls(self.rows)

    def calibration(self) -> list[ConfidenceBin]:
        """Return how often the labelled rows are right at each level of confidence."""
        return routed_rows.calibration(self.rows)

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Save a heat map of the confusions and the close calls as a PNG file."""
        from .route_plot import draw_confusions

        draw_confusions(self.rows, file)

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [*sections(self.rows), self.unscored]))

    @property
    def unscored(self) -> str:
        """A sentence on how many rows have no label, or nothing if all have one."""
        if not (count := sum(row.expert is None for row in self.rows)):
            return ""
        fields = " or ".join(f"`{name}`" for name in LABEL_COLUMNS)
        lacking = (
            "No row has a label, so nothing was scored."
            if count == len(self.rows)
            else f"Rows with no label were not scored: {count:,} of {len(self.rows):,}."
        )
        return f"{lacking} The right expert is read from a field or column named {fields}."


def reachable_fallback(config: Any) -> str | None:
    """Return the topic that is right for a row labelled "base", or None if no route is."""
    # A router that never falls back names a fallback only because one must be named.
    return None if config.router.get("confidence") == 0 else fallback_name(config)


def _runner_up(route: Route) -> tuple[str | None, float]:
    """Return the likeliest topic but the leader in a route of one row, with its probability."""
    assert route.probabilities is not None
    others = route.probabilities[0].clone()
    others[route.topic_names.index(route.topics[0])] = 0
    probability = float(others.max())
    return route.topic_names[int(others.argmax())] if probability else None, probability


def _batches(prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
    batch, tokens = [], 0
    for prompt in prompts:
        batch.append(prompt)
        tokens += len(prompt.ids)
        if len(batch) >= BATCH_ROWS or tokens >= BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _routes(model: Any, prompts: Sequence[Prompt]) -> Iterator[Route]:
    """Yield each prompt's route. A router lets no prompt of a batch affect another's."""
    with tqdm(desc="Routing", total=len(prompts), leave=False, disable=None) as progress:
        for batch in _batches(prompts):
            route = model.route_prompts(batch)
            progress.update(len(batch))
            yield from (route.select([row]) for row in range(len(batch)))


def score_prompts(
    model: Any, tokenizer: Any, rows: Sequence[LabelledExample], prompts: Sequence[Prompt]
) -> RouteScores:
    """Route the `prompts` of the `rows` with a loaded model, and compare leaders with labels."""
    fallback = reachable_fallback(model.config)
    results: list[RoutedPrompt] = []
    for row, prompt, route in zip(rows, prompts, _routes(model, prompts), strict=True):
        assert route.confidences is not None, "a router always gives them"
        reason = reason_for(model, route, prompt.ids, tokenizer)
        wanted = fallback if row.expert == BASE_NAME else row.expert
        runner_up, probability = _runner_up(route)
        results.append(
            RoutedPrompt(
                index=len(results),
                place=row.place,
                expert=row.expert,
                kind=row.kind,
                reason=reason,
                right=None if row.expert is None else wanted == reason.leader,
                confidence=route.confidences[0],
                runner_up=runner_up,
                runner_up_probability=probability,
            )
        )
    return RouteScores(results)


def with_router(model: str | Path) -> MergedRepository:
    """Open a merged repository, and refuse it if it has no router."""
    merged = MergedRepository(model)
    if merged.config().router is None:
        raise RouteError(f"{model} has no router; `mediator refit` gives it one")
    return merged


def score_routes(model: str | Path, file: LabelledSource, *, chat: bool = False) -> RouteScores:
    """Route every row of `file`, which may also be a list of rows.

    A row's `expert` is its label, and `base` stands for none. Every row is checked before the model
    is loaded.
    """
    merged = with_router(model)
    tokenizer, config = merged.tokenizer(), merged.config()
    rows = read_labelled(file, config.topic_names, chat)
    size = config.text_config.get_text_config().vocab_size
    prompts = [row.prompt(tokenizer, size) for row in rows]
    return score_prompts(merged.load(), tokenizer, rows, prompts)
