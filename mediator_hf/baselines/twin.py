"""Twin-Merging (Lu et al., 2024) keeps what experts share, and the rest at a low rank."""

from torch import Tensor

from mediator_hf.job.context import Job
from mediator_hf.options import MergeOptions

from .low_rank import LowRank
from .static import task_arithmetic

SCALE, RANK_SHARE = 0.3, 0.1


class Twin(LowRank):
    """Task arithmetic as the centre, and a router that blends all the experts' remainders."""

    @classmethod
    def resolve(cls, options: MergeOptions) -> MergeOptions:
        if "top_k" not in options.model_fields_set:
            options = options.model_copy(update={"top_k": len(options.experts)})
        return super().resolve(options)

    def centre(self, name: str) -> Tensor:
        return task_arithmetic(self.job, name, self.job.options.scale or SCALE)

    def rank(self, full_rank: int) -> int:
        return max(1, int(RANK_SHARE * full_rank))

    @classmethod
    def router_layers(cls, job: Job) -> int:
        return len(job.layout.layers)
