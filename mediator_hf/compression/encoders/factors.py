"""Store an adapter's low-rank factors as they were trained."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.runtime.deltas import Delta, Factors, factor_dtype

from .encoder import Encoder, ExpertTensor, Pricing, stored_bytes


def adapter_delta(tensor: ExpertTensor) -> Factors:
    assert tensor.factors is not None
    left, right = (factor.to(factor_dtype(tensor.dtype)) for factor in tensor.factors)
    return Factors.of(tensor.shape, left, right)


class FactorsEncoder(Encoder):
    """This offers one exact candidate for an adapter's matrix. Its setting is the rank."""

    delta_class = Factors

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        tensor = pricing.tensor
        if tensor.factors:
            rank = len(tensor.factors[1])
            size = stored_bytes(Factors, tensor.shape, rank, factor_dtype(tensor.dtype))
            yield Candidate(size, 0.0, Factors.encoding, rank, keep=True)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        return adapter_delta(tensor)
