"""Cut each task vector down to an adapter on the untouched base, and route among them."""

from torch import Tensor

from mediator_hf.job.context import Job
from mediator_hf.routing.mlp import LAYERS

from .low_rank import LowRank

RANK = 32


class Lora(LowRank):
    """Adapters of one rank, as if the experts had been trained with LoRA."""

    centred_on_base = True

    def centre(self, name: str) -> Tensor:
        return self.job.read(self.job.pool.base, name)

    def rank(self, full_rank: int) -> int:
        return RANK

    @classmethod
    def router_layers(cls, job: Job) -> int:
        return LAYERS
