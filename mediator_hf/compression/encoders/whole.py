"""Store the expert's tensor itself, in place of a difference."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.runtime.deltas import Delta, Whole

from .encoder import Encoder, ExpertTensor, Pricing


class WholeEncoder(Encoder):
    """This offers one exact candidate for any tensor."""

    delta_class = Whole
    takes_vectors = True

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        yield Candidate(pricing.tensor.whole_bytes, 0.0, Whole.encoding)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        return Whole.of(tensor.checkpoint.read(tensor.name).to(tensor.dtype))
