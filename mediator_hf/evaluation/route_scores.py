"""Score a merged model's router on a file of labelled prompts and conversations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from mediator_hf.notes import one_line
from mediator_hf.options import BASE_NAME
from mediator_hf.prompts import encode
from mediator_hf.prompts.encoding import check_rows
from mediator_hf.prompts.labelled import LABEL_COLUMNS, LabelledExample, read_labelled
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.report.router_report import Rate
from mediator_hf.runtime.errors import DataError, RouteError
from mediator_hf.runtime.routers import fallback_name
from mediator_hf.runtime.routes import Reason, Route

SHOWN_ROWS = 40


@dataclass(frozen=True)
class LabelledPrompt:
    """This is a row of the file, at `place`. `expert` is its label, if it has one."""

    place: str
    ids: list[int]
    expert: str | None
    kind: str | None


@dataclass(frozen=True)
class RoutedPrompt:
    """This is a row with its result. `expert` is its label, and `right` is None without one."""

    place: str
    expert: str | None
    kind: str | None
    reason: Reason
    right: bool | None


@dataclass
class RouteScores:
    """These are the results of all the rows. Their text form is what `mediator route` prints."""

    rows: list[RoutedPrompt]

    def rate(self, kind: str | None = None) -> Rate:
        """Return how many of the labelled rows, or of those of one kind, were routed rightly."""
        marks = [row.right for row in self.rows if kind in (None, row.kind)]
        return Rate(marks.count(True), len(marks) - marks.count(None))

    def __str__(self) -> str:
        kinds = [kind for kind in dict.fromkeys(row.kind for row in self.rows) if kind]
        rates = [("all", self.rate()), *((one_line(kind, 40), self.rate(kind)) for kind in kinds)]
        headers = ("kind", "right leader (95% interval)")
        scores = tabulate([(k, str(rate)) for k, rate in rates], headers, disable_numparse=True)
        tables = [scores, self._confusion()] if self.rate().total else []
        return "\n\n".join(filter(None, [*tables, self._listing(), self.unscored]))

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

    def _confusion(self) -> str:
        counts = Counter((row.expert, row.reason.leader) for row in self.rows if row.expert)
        labels = list(dict.fromkeys(label for label, _ in counts))
        leaders = sorted({leader for _, leader in counts})
        rows = [[label, *(counts[label, leader] for leader in leaders)] for label in labels]
        return tabulate(
            rows, ["labelled", *(f"to {leader}" for leader in leaders)], disable_numparse=[0]
        )

    def _listing(self) -> str:
        """List the rows that went wrong, and those that have no label."""
        listed = [row for row in self.rows if not row.right]
        lines = []
        for row in listed[:SHOWN_ROWS]:
            reason, label = row.reason, f", not {row.expert}" if row.expert else ""
            verb = "fell back to" if reason.fell_back else "went to"
            lines.append(one_line(f"{row.place.rpartition(', ')[2]} {verb} {reason.leader}{label}"))
            lines += [f"  read  {one_line(reason.read, 150)}", f"  why   {one_line(reason.why)}"]
        if len(listed) > SHOWN_ROWS:
            lines.append(f"and {len(listed) - SHOWN_ROWS} more, which --json lists")
        return "\n".join(lines)


def _encoded(row: LabelledExample, tokenizer: Any, rows: int) -> LabelledPrompt:
    try:
        ids = encode(replace(row.example), tokenizer).prompt
        check_rows(ids, tokenizer, rows, "its prompt")
    except DataError as error:
        raise DataError(f"{row.place}: {error}") from error
    return LabelledPrompt(row.place, ids, row.expert, row.kind)


def reason_for(model: Any, route: Route, ids: list[int], tokenizer: Any) -> Reason:
    """Return the reason for a route of one row, or work it out if the router gives none."""
    if route.reasons:
        return route.reasons[0]
    assert route.probabilities is not None
    [leader] = route.leaders
    has_prompts = leader in model.router.experts
    why = f"its probability is {float(route.probabilities.max()):.2f}"
    read = tokenizer.decode(model.router.tokens(ids), skip_special_tokens=True).strip()
    return Reason(leader, read, -1, not has_prompts, why if has_prompts else "no expert is close")


def score_prompts(model: Any, tokenizer: Any, prompts: Sequence[LabelledPrompt]) -> RouteScores:
    """Route each prompt with a loaded model, and compare its leader with its label."""
    # A router that never falls back names a fallback only because one must be named.
    fallback = None if model.config.router.get("confidence") == 0 else fallback_name(model.config)
    rows = []
    for prompt in tqdm(prompts, "Routing", leave=False, disable=None):
        route = model.route(torch.tensor([prompt.ids], device=model.device))
        reason = reason_for(model, route, prompt.ids, tokenizer)
        wanted = fallback if prompt.expert == BASE_NAME else prompt.expert
        right = None if prompt.expert is None else wanted == reason.leader
        rows.append(RoutedPrompt(prompt.place, prompt.expert, prompt.kind, reason, right))
    return RouteScores(rows)


def with_router(model: str | Path) -> MergedRepository:
    """Open a merged repository, and refuse it if it has no router."""
    merged = MergedRepository(model)
    if merged.config().router is None:
        raise RouteError(f"{model} has no router; `mediator refit` gives it one")
    return merged


def score_routes(model: str | Path, file: str | Path, *, chat: bool = False) -> RouteScores:
    """Route every row of `file`. A row's `expert` is its label, and `base` stands for none."""
    merged = with_router(model)
    tokenizer, config = merged.tokenizer(), merged.config()
    rows = config.text_config.get_text_config().vocab_size
    prompts = [_encoded(r, tokenizer, rows) for r in read_labelled(file, config.expert_names, chat)]
    return score_prompts(merged.load(), tokenizer, prompts)
