"""The steps that every routed recipe goes through, and the parts that it chooses."""

from collections import Counter
from typing import ClassVar

from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import FidelityScorer
from mediator_hf.options import BASE_NAME
from mediator_hf.repository.report import LayerReport, Report
from mediator_hf.repository.shards import finish_shards
from mediator_hf.repository.writer import RepositoryWriter, save_config_and_code
from mediator_hf.routing.fitting import FittedRouter

LOW_FIDELITY = 90.0


class RoutedRecipe:
    conflict_measure: ClassVar[str | None] = None
    remedy: ClassVar[str] = "The auto recipe usually keeps more."

    def __init__(self, job: Job) -> None:
        self.job, self.draft, self.judge = job, RepositoryWriter(job), FidelityScorer(job)
        self.conflicts: list[float] | None = None

    def write_centre(self) -> None:
        """Write the centre, and any deltas that need nothing else."""
        raise NotImplementedError

    def fit_router(self) -> FittedRouter:
        raise NotImplementedError

    def write_deltas(self, router_bytes: int) -> None:
        """Write the deltas that depend on the finished centre."""

    @classmethod
    def build(cls, job: Job, report: Report) -> None:
        cls(job).run(report)

    def run(self, report: Report) -> None:
        job, draft = self.job, self.draft
        # The base's end tokens count only if it is a member.
        ends = {token for member in job.members.values() for token in member.end_tokens}
        job.pool.generation_config.eos_token_id = sorted(ends) or None
        with job.timed("centre"):
            self.write_centre()
        router, temperature = None, 1.0
        if job.samples:
            with job.timed("router"):
                fitted = self.fit_router()
                draft.write_router(fitted.router)
            router, temperature, report.router = fitted.router, fitted.temperature, fitted.report
            report.warnings += fitted.warnings
        else:
            report.notes.append("With no prompts there is no router: pass route= to generate.")
        with job.timed("deltas"):
            self.write_deltas(report.router.bytes if report.router else 0)
        with job.timed("fidelity"):
            self.describe(report, self.judge.fidelities(draft))

        def finish() -> None:
            finish_shards(job.folder)
            config = draft.config(router, job.options.temperature or temperature)
            save_config_and_code(config, job.folder)

        job.distributed.on_main_process(finish)

    def describe(self, report: Report, fidelities: dict[str, float]) -> None:
        layout, written = self.job.layout, self.draft.written
        for entry in [*report.experts, *([report.base] if BASE_NAME in written else [])]:
            by_part: Counter[str] = Counter()
            for name, (_, size) in written[entry.name].items():
                by_part[layout.parts[name]] += size
            encodings = Counter(spec.split(":")[0] for spec, _ in written[entry.name].values())
            entry.bytes, entry.bytes_by_part = by_part.total(), dict(sorted(by_part.items()))
            entry.tensors_by_encoding = dict(sorted(encodings.items()))
            entry.fidelity = fidelities.get(entry.name)
            if entry.fidelity is not None and entry.fidelity < LOW_FIDELITY:
                report.warnings.append(
                    f"{entry.name} has a fidelity of only {entry.fidelity:.0f}. {self.remedy}"
                )
        report.conflict_measure = self.conflict_measure
        report.layers = [
            LayerReport(
                conflict=self.conflicts[index] if self.conflicts else None,
                bytes=sum(
                    own[name][1] for own in written.values() for name in names if name in own
                ),
            )
            for index, names in enumerate(layout.layers)
        ]
