"""One encoder for each of the runtime's encodings."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from mediator_hf.compression.planner import Candidate
from mediator_hf.compression.rescaling import ScaleCorrection
from mediator_hf.compression.sensitivity import Sensitivity, as_matrix
from mediator_hf.runtime.deltas import Delta, Factors, Int4Factors, Whole

from .encoder import Encoder, ExpertTensor, Pricing
from .factors import FactorsEncoder
from .grid import GridEncoder
from .int4 import Int4Encoder
from .sparse import SparseEncoder
from .whole import WholeEncoder

# In the order of pricing: the exact ones bound the others, and a grid is fitted only if it can win.
ENCODERS: dict[str, Encoder] = {
    encoder.delta_class.encoding: encoder
    for encoder in (WholeEncoder(), FactorsEncoder(), Int4Encoder(), SparseEncoder(), GridEncoder())
}
# Their candidates' setting is the rank.
LOW_RANK = (Factors.encoding, Int4Factors.encoding)


def _cache_file(cache: Path, encoding: str) -> Path:
    return cache.with_name(f"{cache.name}.{encoding}")


def price(
    tensor: ExpertTensor,
    sensitivity: Sensitivity,
    most_share: float,
    cache: Path,
    max_rank: int | None = None,
) -> list[Candidate]:
    """The ways to store a delta. Nothing is fitted to more than `most_share` of the tensor's bytes.

    What was fitted waits in files whose names start with `cache`. With a `max_rank`, only
    factors up to that rank are fitted.
    """
    pricing = Pricing(tensor, tensor.difference(), sensitivity, most_share, max_rank)
    matrix = as_matrix(pricing.delta)
    squared_error = float(sensitivity.whiten(matrix).norm()) ** 2
    pricing.candidates.append(Candidate(0, sensitivity.length(squared_error)))
    for encoding, encoder in ENCODERS.items():
        if max_rank is not None and encoding not in (Whole.encoding, *LOW_RANK):
            continue
        if encoder.takes_vectors or min(matrix.shape) > 1:
            fitted: dict[str, Tensor] = {}
            pricing.candidates += list(encoder.candidates(pricing, fitted))
            if fitted:
                save_file(fitted, _cache_file(cache, encoding))
    exact = pricing.exact
    return [*(own for own in pricing.candidates if own.bytes < exact.bytes), exact]


def encode(
    tensor: ExpertTensor, candidate: Candidate, correction: ScaleCorrection, cache: Path
) -> Delta:
    if candidate.encoding not in ENCODERS:
        raise ValueError(f"no encoder for {candidate.encoding!r}; there are {', '.join(ENCODERS)}")
    encoder, file = ENCODERS[candidate.encoding], _cache_file(cache, candidate.encoding)
    delta = encoder.encode(tensor, candidate, load_file(file) if file.exists() else {})
    return encoder.corrected(delta, correction)
