"""Scores a merged model's router on a file of labelled prompts and conversations."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from mediator_hf.options import BASE_NAME
from mediator_hf.prompts import Example, encode
from mediator_hf.prompts.example import to_example
from mediator_hf.prompts.rows import as_columns, placed_rows
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.router_report import Rate
from mediator_hf.runtime.dispatch import fallback_name
from mediator_hf.runtime.errors import DataError, RouteError
from mediator_hf.runtime.routes import Reason
from mediator_hf.validation import choice

LABEL_COLUMNS = ("expert", "label")
MAX_ROWS = 100_000
SHOWN_ROWS, SHOWN_CHARACTERS = 40, 70


@dataclass(frozen=True)
class LabelledPrompt:
    place: str
    example: Example
    expert: str | None
    kind: str | None


@dataclass(frozen=True)
class RoutedPrompt:
    """`expert` is the row's label. `right` is None if it has none."""

    place: str
    expert: str | None
    kind: str | None
    reason: Reason
    right: bool | None


def one_line(text: str, length: int = SHOWN_CHARACTERS) -> str:
    """Safe for a terminal, which would obey control characters."""
    text = "".join(own if own.isprintable() else " " for own in " ".join(text.split()))
    return text if len(text) <= length else f"{text[: length - 3]}..."


@dataclass
class RouteScores:
    rows: list[RoutedPrompt]

    def rate(self, kind: str | None = None) -> Rate:
        """Of the labelled rows, or those of one kind."""
        marks = [own.right for own in self.rows if kind in (None, own.kind)]
        return Rate(marks.count(True), len(marks) - marks.count(None))

    def __str__(self) -> str:
        kinds = [kind for kind in dict.fromkeys(own.kind for own in self.rows) if kind]
        rates = [("all", self.rate()), *((one_line(kind), self.rate(kind)) for kind in kinds)]
        headers = ("kind", "right leader (95% interval)")
        scores = tabulate([(k, str(rate)) for k, rate in rates], headers, disable_numparse=True)
        tables = [scores, self._confusion()] if self.rate().total else []
        return "\n\n".join(filter(None, [*tables, self._listing()]))

    def _confusion(self) -> str:
        counts = Counter((own.expert, own.reason.leader) for own in self.rows if own.expert)
        labels = list(dict.fromkeys(label for label, _ in counts))
        leaders = sorted({leader for _, leader in counts})
        rows = [[label, *(counts[label, leader] for leader in leaders)] for label in labels]
        return tabulate(rows, ["labelled", *(f"to {own}" for own in leaders)], disable_numparse=[0])

    def _listing(self) -> str:
        """The rows that went wrong, and those that have no label."""
        listed = [own for own in self.rows if not own.right]
        lines = []
        for own in listed[:SHOWN_ROWS]:
            reason, label = own.reason, f", not {own.expert}" if own.expert else ""
            verb = "fell back to" if reason.fell_back else "went to"
            lines.append(f"{one_line(own.place)} {verb} {reason.leader}{label}")
            lines += [f"  read  {one_line(reason.read, 150)}", f"  why   {reason.why}"]
        if len(listed) > SHOWN_ROWS:
            lines.append(f"and {len(listed) - SHOWN_ROWS} more, which --json lists")
        return "\n".join(lines)


def _cell(columns: Mapping[str, Any], names: Sequence[str]) -> str | None:
    folded = {str(name).strip().casefold(): value for name, value in columns.items()}
    cells = (str(folded[name]).strip() for name in names if folded.get(name) is not None)
    return next(filter(None, cells), None)


def read_labelled(file: str | Path, names: Sequence[str], chat: bool) -> Iterator[LabelledPrompt]:
    labels = {name.casefold(): name for name in (*names, BASE_NAME)}
    for count, (place, row) in enumerate(placed_rows(str(file), None), 1):
        if count > MAX_ROWS:
            raise DataError(f"{file} has more than {MAX_ROWS:,} rows")
        if row is None:
            continue
        columns = as_columns(place, row)
        try:
            example = to_example(columns, PromptLayout(chat=chat))
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
        label = _cell(columns, LABEL_COLUMNS)
        if label is not None and label.casefold() not in labels:
            raise DataError(f"{place}: the expert {choice(label, labels.values())}")
        if example is not None:
            expert = label and labels[label.casefold()]
            yield LabelledPrompt(place, example, expert, _cell(columns, ["kind"]))


def reason_for(model: Any, ids: list[int], tokenizer: Any) -> Reason:
    """An older router gives no reasons, so those are read from its route."""
    route = model.route(torch.tensor([ids], device=model.device))
    if route.reasons:
        return route.reasons[0]
    [leader], chance = route.leaders, float(route.probabilities.max())
    fell_back = leader == model.config.fallback == BASE_NAME
    why = "it is like no expert's prompts" if fell_back else f"its probability is {chance:.2f}"
    read = tokenizer.decode(model.router.tokens(ids), skip_special_tokens=True)
    return Reason(leader, read.strip(), -1, fell_back, why)


def score_prompts(model: Any, tokenizer: Any, prompts: Sequence[LabelledPrompt]) -> RouteScores:
    rows = []
    for own in prompts:
        reason = reason_for(model, encode(own.example, tokenizer).prompt, tokenizer)
        right = None if own.expert is None else own.expert == reason.leader
        if own.expert == BASE_NAME:
            right = reason.fell_back or reason.leader == fallback_name(model.config)
        rows.append(RoutedPrompt(own.place, own.expert, own.kind, reason, right))
    return RouteScores(rows)


def score_routes(model: str | Path, file: str | Path, *, chat: bool = False) -> RouteScores:
    """Route every row of `file`. A row's `expert` is its label, and `base` stands for none."""
    merged = MergedRepository(model)
    config, tokenizer = merged.config(), merged.tokenizer()
    if config.router is None:
        raise RouteError(f"{model} has no router; `mediator refit` gives it one")
    if not (prompts := list(read_labelled(file, config.expert_names, chat))):
        raise DataError(f"{file} holds no prompts")
    return score_prompts(merged.load(), tokenizer, prompts)
