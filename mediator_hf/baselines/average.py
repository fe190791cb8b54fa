"""Average the fine-tunes into one stock checkpoint."""

from functools import partial

from mediator_hf.repository.report.report import Report

from .static import StaticRecipe, expert_mean, write_static


class Average(StaticRecipe):
    """Each tensor is the mean of the experts' tensors."""

    def run(self, report: Report) -> None:
        write_static(self.job, partial(expert_mean, self.job))
