"""One encoder for each of the runtime's encodings."""

from collections.abc import Mapping

from torch import Tensor

from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.runtime.deltas import Factors, Int4Factors, Whole

from .encoder import Encoder, ExpertTensor, Pricing
from .factors import FactorsEncoder
from .grid import GridEncoder
from .int4 import Int4Encoder
from .sparse import SparseEncoder
from .whole import WholeEncoder

# In the order of pricing. Low-rank factors are fitted only as far as they can beat the others.
ENCODERS: dict[str, Encoder] = {
    encoder.delta_class.encoding: encoder
    for encoder in (WholeEncoder(), FactorsEncoder(), GridEncoder(), SparseEncoder(), Int4Encoder())
}
# Their candidates' setting is the rank.
LOW_RANK = (Factors.encoding, Int4Factors.encoding)
# These lose nothing, and need no calibration.
EXACT = (Factors.encoding, Whole.encoding)

# By encoding, what was fitted while pricing.
Fitted = Mapping[str, Mapping[str, Tensor]]


def encoder_of(candidate: Candidate) -> Encoder:
    if candidate.encoding not in ENCODERS:
        raise ValueError(f"no encoder for {candidate.encoding!r}; there are {', '.join(ENCODERS)}")
    return ENCODERS[candidate.encoding]


def exact_candidate(tensor: ExpertTensor) -> Candidate:
    """The cheapest way to lose nothing."""
    pricing = Pricing(tensor, 0)
    found = (own for encoding in EXACT for own in ENCODERS[encoding].candidates(pricing, {}))
    return min(found, key=lambda own: own.bytes)


def price(pricing: Pricing) -> tuple[list[Candidate], Fitted]:
    """The ways to store a delta. With a `max_rank`, only low-rank factors are fitted."""
    pricing.candidates.append(Candidate(0, pricing.sensitivity.length(pricing.squared_error)))
    fitted: dict[str, dict[str, Tensor]] = {}
    for encoding, encoder in ENCODERS.items():
        if pricing.max_rank is not None and encoding not in (Whole.encoding, *LOW_RANK):
            continue
        if encoder.takes_vectors or min(pricing.whitened.shape) > 1:
            pricing.candidates += list(encoder.candidates(pricing, fitted.setdefault(encoding, {})))
    exact = pricing.exact
    return [*(own for own in pricing.candidates if own.bytes < exact.bytes), exact], fitted
