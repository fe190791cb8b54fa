"""The mean of the fine-tunes."""

from functools import partial

from mediator_hf.job.context import Job
from mediator_hf.repository.report import Report

from .static import expert_mean, write_static


def build(job: Job, report: Report) -> None:
    write_static(job, partial(expert_mean, job))
