"""Keep every expert whole, around the base."""

import torch
from torch import Tensor

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.options import MergeOptions
from mediator_hf.runtime.deltas import Delta, Factors, Whole

from .topic_routed import TopicRouted


def _narrowest(*factors: Tensor) -> list[Tensor]:
    """Return float32 factors in bfloat16 if that rounds none, as for an adapter saved in it."""
    narrow = [factor.bfloat16() for factor in factors]
    is_exact = all(new.float().equal(old) for new, old in zip(narrow, factors, strict=True))
    return narrow if is_exact else list(factors)


class Lossless(TopicRouted):
    """A recipe that stores an adapter's factors and a full fine-tune's tensors as they are."""

    centred_on_base = True

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        deltas = len(options.experts) - 0.9 * len(metadata.adapters_of_base)
        return deltas + cls.router_size(options, metadata)

    def write_centre(self) -> None:
        self.writer.write_centre(self.split)

    def split(self, name: str) -> tuple[Tensor, dict[str, Delta]]:
        """Return the base's tensor, and a delta for each expert that differs from it."""
        pool = self.job.pool
        base = pool.base.read(name)
        centre = base.to(pool.dtype)
        exact_centre = torch.equal(centre.float(), base.float())
        deltas: dict[str, Delta] = {}
        for expert, checkpoint in self.job.experts.items():
            if exact_centre and checkpoint.inherits(name):
                continue
            if exact_centre and (factors := checkpoint.factors(name)):
                deltas[expert] = Factors.of(centre.shape, *_narrowest(*factors))
            elif not torch.equal((tensor := checkpoint.read(name)).float(), centre.float()):
                deltas[expert] = Whole.of(tensor)
        return centre, deltas
