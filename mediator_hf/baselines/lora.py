"""Each task vector cut down to an adapter on the untouched base, and mixed by a prompt router."""

from torch import Tensor

from mediator_hf.job.context import Job
from mediator_hf.routing.mlp import LAYERS

from .low_rank import LowRank

RANK = 32


class Lora(LowRank):
    centred_on_base = True

    def centre(self, name: str) -> Tensor:
        return self.job.read(self.job.pool.base, name)

    def rank(self, full_rank: int) -> int:
        return RANK

    @classmethod
    def router_layers(cls, job: Job) -> int:
        return LAYERS
