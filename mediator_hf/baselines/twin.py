"""Twin-Merging (Lu et al., 2024): shared knowledge, plus each expert's own at a low rank."""

from torch import Tensor

from mediator_hf.job.context import Job
from mediator_hf.repository.report import Report

from .low_rank import LowRank
from .static import task_arithmetic

SCALE, RANK_SHARE = 0.3, 0.1


class Twin(LowRank):
    def centre(self, name: str) -> Tensor:
        return task_arithmetic(self.job, name, self.job.options.scale or SCALE)

    def rank(self, full_rank: int) -> int:
        return max(1, int(RANK_SHARE * full_rank))

    def router_layers(self) -> int:
        return len(self.job.layout.layers)


def build(job: Job, report: Report) -> None:
    if "top_k" not in job.options.model_fields_set:
        job.options = job.options.model_copy(update={"top_k": len(job.pool.experts)})
    Twin.build(job, report)
