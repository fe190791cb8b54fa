"""The mean of the fine-tunes."""

from functools import partial

from mediator_hf.repository.report.report import Report

from .static import StaticRecipe, expert_mean, write_static


class Average(StaticRecipe):
    def run(self, report: Report) -> None:
        write_static(self.job, partial(expert_mean, self.job))
