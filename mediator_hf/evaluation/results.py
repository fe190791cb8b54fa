"""Show one model's scores as a table and as JSON."""

from pydantic import BaseModel
from tabulate import tabulate

from mediator_hf.scoring.scores import Interval, Score

from .settings import METRICS, Metric


def shown(interval: Interval, metric: Metric, sign: str = "") -> str:
    return f"{interval:{sign}z.3f}" if metric == "loss" else f"{interval:{sign}z.1f}"


class TaskResult(BaseModel):
    """These are one task's scores. `routes` counts the rows that went to each topic."""

    rows: int
    scores: dict[Metric, Score] = {}
    routes: dict[str, int] = {}

    def record(self, metric: Metric, row: str, above: float, below: float) -> None:
        """Record a row's numerator and denominator."""
        self.scores.setdefault(metric, Score()).rows[row] = above, below

    def mark(self, metric: Metric, row: str, right: bool) -> None:
        """Record whether a row was right, for a metric that is a percentage."""
        self.scores.setdefault(metric, Score(is_share=True)).rows[row] = 100.0 * right, 1.0

    @property
    def routing(self) -> str:
        counts = sorted(self.routes.items(), key=lambda count: -count[1])
        return ", ".join(f"{name} {count}" for name, count in counts)


class Evaluation(BaseModel):
    """These are one model's results, by task."""

    tasks: dict[str, TaskResult]

    def scores(self, metric: Metric) -> dict[str, Score]:
        """Return the score of each task that has this metric."""
        return {
            name: task.scores[metric] for name, task in self.tasks.items() if metric in task.scores
        }

    def __str__(self) -> str:
        columns = {"task": list(self.tasks), "rows": [str(t.rows) for t in self.tasks.values()]}
        for metric in METRICS:
            if scores := self.scores(metric):
                columns[metric] = [
                    shown(scores[name].interval, metric) if name in scores else "-"
                    for name in self.tasks
                ]
        if any(task.routes for task in self.tasks.values()):
            columns["routed to"] = [task.routing for task in self.tasks.values()]
        return tabulate(columns, "keys", disable_numparse=True) + "\n\nBrackets hold 95% intervals."
