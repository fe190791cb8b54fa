"""Show several models' scores side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel
from tabulate import tabulate

from mediator_hf.scoring.scores import Score, difference, mean

from .result_cache import Entry
from .results import shown
from .settings import METRICS, Metric


@dataclass
class Column:
    """A column shows a metric's mean over some tasks, less that of any model named `against`."""

    title: str
    metric: Metric
    tasks: Sequence[str]
    against: str | None = None

    def scores(self, entry: Entry) -> list[Score]:
        by_task = entry.evaluation.scores(self.metric)
        return [by_task[task] for task in self.tasks] if by_task.keys() >= set(self.tasks) else []


class Comparison(BaseModel):
    """A comparison has each model's entry. The others' differences are taken from the `leader`."""

    models: dict[str, Entry]
    leader: str

    def _cell(self, name: str, column: Column) -> str:
        scores = column.scores(self.models[name])
        if not scores or name == column.against:
            return "-"
        if column.against is None:
            return shown(mean(scores), column.metric)
        gap = difference(scores, column.scores(self.models[column.against]))
        text = shown(gap, column.metric, "+")
        return f"{text} *" if gap.excludes_zero else text

    def table(self, columns: Sequence[Column], style: str = "simple") -> str:
        entries = self.models.values()
        cells = {"model": list(self.models), "size": [f"{entry.size:.2f}x" for entry in entries]}
        if any(speeds := [entry.tokens_per_second for entry in entries]):
            cells["tokens/s"] = [f"{speed:.1f}" if speed else "-" for speed in speeds]
        for column in columns:
            cells[column.title] = [self._cell(name, column) for name in self.models]
        return tabulate(cells, "keys", tablefmt=style, disable_numparse=True)

    def text(self, by_task: bool = False) -> str:
        evaluation = self.models[self.leader].evaluation
        means = [Column(m, m, tasks) for m in METRICS if (tasks := list(evaluation.scores(m)))]
        each = [Column(f"{t} {c.metric}", c.metric, [t]) for c in means for t in c.tasks]
        first = means[0]
        gap = Column(f"{first.metric} - {self.leader}'s", first.metric, first.tasks, self.leader)
        return (
            f"{self.table([*(each if by_task else means), gap])}\n\n"
            "Brackets hold 95% intervals, and a score without a task's name is the mean over "
            "tasks.\nThe last column is paired by row; * marks an interval that leaves out zero."
        )

    def __str__(self) -> str:
        return self.text()
