"""The steps that every routed recipe goes through, and the parts that it chooses."""

import copy
from abc import abstractmethod
from typing import ClassVar

from transformers import GenerationConfig

from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import FidelityScorer
from mediator_hf.notes import Note
from mediator_hf.repository.report import Report
from mediator_hf.repository.shards import finish_shards
from mediator_hf.repository.writer import save_config_and_code
from mediator_hf.routing.fitting import FittedRouter

from .recipe import Recipe


class RoutedRecipe(Recipe):
    distributed = True
    conflict_measure: ClassVar[str | None] = None
    # What to advise when an expert's fidelity is low.
    remedy: ClassVar[str] = "The auto recipe usually keeps more."

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.writer, self.scorer = job.repository_writer(), FidelityScorer(job)
        self.conflicts: list[float] | None = None

    @abstractmethod
    def write_centre(self) -> None:
        """Write the centre, and any deltas that need nothing else."""

    @abstractmethod
    def fit_router(self) -> FittedRouter: ...

    def write_deltas(self, router_bytes: int) -> None:
        """Write the deltas that depend on the finished centre."""

    def run(self, report: Report) -> None:
        job, writer = self.job, self.writer
        with job.timed("centre"):
            self.write_centre()
        router, temperature = None, 1.0
        if job.samples:
            with job.timed("router"):
                fitted = self.fit_router()
                writer.write_router(fitted.router)
            router, temperature, report.router = fitted.router, fitted.temperature, fitted.report
            report.warnings += fitted.warnings
        else:
            text = "With no prompts there is no router: pass route= to generate."
            report.notes.append(Note(text, "no_router"))
        with job.timed("deltas"):
            self.write_deltas(report.router.bytes if report.router else 0)
        with job.timed("fidelity"):
            report.conflict_measure = self.conflict_measure
            report.layers = writer.layer_reports(self.conflicts)
            writer.describe_members([*report.experts, report.base])
            report.record_fidelities(self.scorer.fidelities(writer), self.remedy)

        def finish() -> None:
            finish_shards(job.folder)
            options = job.options
            settings = {"top_k": options.top_k, "temperature": options.temperature or temperature}
            config = writer.config(router, fallback=job.fallback, **settings)
            save_config_and_code(config, job.folder)

        job.distributed.on_main_process(finish)

    def generation_config(self) -> GenerationConfig:
        config = copy.deepcopy(super().generation_config())
        # The base's end tokens count only if it is a member.
        ends = {token for member in self.job.members.values() for token in member.end_tokens}
        config.eos_token_id = sorted(ends) or None
        return config
