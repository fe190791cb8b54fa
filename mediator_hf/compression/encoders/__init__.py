"""List the encoders, one for each of the runtime's encodings, and price a delta with them all."""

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

# They price in this order, since low-rank factors are fitted only while they beat the others.
ENCODERS: dict[str, Encoder] = {
    encoder.delta_class.encoding: encoder
    for encoder in (WholeEncoder(), FactorsEncoder(), GridEncoder(), SparseEncoder(), Int4Encoder())
}
# The setting of these encodings' candidates is the rank.
LOW_RANK = (Factors.encoding, Int4Factors.encoding)
# These lose nothing, and need no calibration.
EXACT = (Factors.encoding, Whole.encoding)

# This holds the tensors that were fitted while pricing, by encoding.
Fitted = Mapping[str, Mapping[str, Tensor]]


def encoder_of(candidate: Candidate) -> Encoder:
    if candidate.encoding not in ENCODERS:
        raise ValueError(f"no encoder for {candidate.encoding!r}; there are {', '.join(ENCODERS)}")
    return ENCODERS[candidate.encoding]


def exact_candidate(tensor: ExpertTensor) -> Candidate:
    """Return the cheapest way to store a delta with no loss."""
    pricing = Pricing(tensor, 0)
    found = (
        candidate for encoding in EXACT for candidate in ENCODERS[encoding].candidates(pricing, {})
    )
    return min(found, key=lambda candidate: candidate.bytes)


def price(pricing: Pricing) -> tuple[list[Candidate], Fitted]:
    """Return the ways to store a delta, and what was fitted to find their errors.

    The first stores nothing, and the last loses nothing. With a `max_rank`, only low-rank factors
    are fitted.
    """
    pricing.candidates.append(Candidate(0, pricing.sensitivity.length(pricing.squared_error)))
    fitted: dict[str, dict[str, Tensor]] = {}
    for encoding, encoder in ENCODERS.items():
        if pricing.max_rank is not None and encoding not in (Whole.encoding, *LOW_RANK):
            continue
        if encoder.takes_vectors or min(pricing.whitened.shape) > 1:
            pricing.candidates += list(encoder.candidates(pricing, fitted.setdefault(encoding, {})))
    exact = pricing.exact
    return [
        *(candidate for candidate in pricing.candidates if candidate.bytes < exact.bytes),
        exact,
    ], fitted
