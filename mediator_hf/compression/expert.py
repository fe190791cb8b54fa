"""One member's way from its checkpoint to deltas. Each slow step is a piece that resumes."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.job.batches import calibration_samples, packed_batches
from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import measuring_tokens
from mediator_hf.options import BASE_NAME
from mediator_hf.progress import part, track
from mediator_hf.prompts import Sample
from mediator_hf.runtime.deltas import Delta

from .calibration.effort import Effort
from .calibration.passes import Calibration
from .calibration.sensitivity import Sensitivity
from .calibration.token_rows import public_row_factors
from .encoders import EXACT, encoder_of, price
from .encoders.encoder import ExpertTensor, Pricing
from .planning.planner import Candidate
from .planning.rescaling import NO_CORRECTION, ScaleCorrection
from .planning.survey import Survey

# Of the calibration tokens.
TRIAL_SHARE = 0.125
# Below this, per token, a divergence is mostly the rounding of the calibration.
SMALLEST_DIVERGENCE = 1e-3
# Pricing takes about as long as calibrating on this many tokens.
PRICING_TOKENS = 1500

# By tensor, the candidate that was chosen.
Choice = Mapping[str, Candidate]
# Sets how far a tensor is fitted.
Limits = Callable[[ExpertTensor], Pricing]


@dataclass
class ExpertCompressor:
    job: Job
    name: str
    read_centre: Reader
    # Another member, whose calibration this one uses in place of its own.
    lender: "ExpertCompressor | None" = None

    def __post_init__(self) -> None:
        self.indices = {name: index for index, name in enumerate(self.job.layout.parts)}
        # Names the pieces of the latest pricing, since a search for a fidelity may price again.
        self.round = 0

    def _piece(self, kind: str, tensor: str) -> str:
        return f"{self.name}.{self.indices[tensor]}.{kind}"

    def tensor(self, name: str) -> ExpertTensor:
        def sensitivity() -> Sensitivity:
            if self.has_text and name in self.calibrated[0]:
                return self.job.pieces.get((self.lender or self)._piece("sensitivity", name))
            return Sensitivity.even(self.job.pool.shapes[name])

        checkpoint = self.job.members[self.name]
        return ExpertTensor(self.job, checkpoint, name, self.read_centre, sensitivity)

    @cached_property
    def survey(self) -> Survey:
        tensors = map(self.tensor, self.indices)
        return self.job.pieces.once(f"{self.name}.survey", lambda: Survey.of(tensors))

    @property
    def has_text(self) -> bool:
        """If any member has prompts, everyday ones stand in for the rest."""
        return bool(self.job.samples or self.job.stand_ins)

    @property
    def has_own_text(self) -> bool:
        return self.name in self.job.samples or self.name in self.job.stand_ins

    def _effort_at(self, distance: float) -> Effort:
        pool, is_base = self.job.pool, self.name == BASE_NAME
        parameters = pool.model_bytes // pool.dtype.itemsize
        return Effort.of(self.job.options, pool.config, parameters, distance, is_base)

    @cached_property
    def effort(self) -> Effort:
        return self._effort_at(self.survey.distance)

    def cost_at(self, distance: float) -> float:
        """Of calibrating and pricing, in tokens."""
        tokens = self._effort_at(distance).tokens
        return tokens * (self.has_text and not self.lender) + PRICING_TOKENS

    @property
    def cost(self) -> float:
        return self.cost_at(self.survey.distance)

    @cached_property
    def samples(self) -> tuple[list[Sample], list[Sample]]:
        """Those to calibrate on, and those to try a plan on."""
        trial = measuring_tokens(self.job.options, TRIAL_SHARE) * self.has_own_text
        write = partial(calibration_samples, self.job, self.name, self.effort.tokens, trial)
        return self.job.pieces.once(f"{self.name}.samples", write)

    @cached_property
    def calibrated(self) -> tuple[set[str], float]:
        """The tensors that have a sensitivity, and the centre's divergence from the member."""
        if self.lender:
            return self.lender.calibrated
        return self.job.pieces.once(f"{self.name}.calibration", self._calibrate)

    def _calibrate(self) -> tuple[set[str], float]:
        job, found = self.job, set[str]()
        public_rows = public_row_factors(job, self.name, self.effort.tokens)

        def keep(name: str, sensitivity: Sensitivity) -> None:
            sensitivity = replace(sensitivity, rows=public_rows.get(name, sensitivity.rows))
            job.pieces.put(self._piece("sensitivity", name), sensitivity.to("cpu"))
            found.add(name)

        batches, dtype = packed_batches(job, self.samples[0]), job.quick_dtype
        own, shared = (
            streamed_model(job.pool.config, read, job.device, linear_dtype=dtype, short_rows=True)
            for read in (job.members[self.name].read, self.read_centre)
        )
        with tempfile.TemporaryDirectory(dir=job.scratch) as sums:
            calibration = Calibration(own, set(self.survey.exact), self.effort, keep, Path(sums))
            divergence = calibration.run(batches, job.options.seed, shared, dtype)
        return found, max(divergence, SMALLEST_DIVERGENCE)

    def candidates(self, limits: Limits) -> dict[str, list[Candidate]]:
        """For each tensor in which the member differs from the centre."""
        calibrating = 1 - PRICING_TOKENS / self.cost
        with part(0, calibrating, f"Calibrating {self.name}"):
            calibrated, whole = self.calibrated if self.has_text else (set(), 1.0)
        job, names = self.job, list(self.survey.exact)
        sizes = [job.pool.shapes[name].numel() for name in names]
        with part(calibrating, 1):
            candidates = {
                name: self._priced(limits, name)
                for name in track(names, f"Compressing {self.name}", sizes)
            }
        for name, own in candidates.items():
            if name in calibrated and job.layout.parts[name] == "embeddings":
                candidates[name] = [replace(o, error=o.error**2 / whole, alone=True) for o in own]
        return candidates

    def _priced(self, limits: Limits, name: str) -> list[Candidate]:
        piece = self._piece(f"priced-{self.round}", name)
        return self.job.pieces.once(piece, lambda: price(limits(self.tensor(name))))[0]

    def delta(self, name: str, candidate: Candidate, correction: ScaleCorrection) -> Delta:
        encoder, pieces = encoder_of(candidate), self.job.pieces
        encode = partial(encoder.encode, self.tensor(name), candidate)
        if encoder.fits_when_chosen:
            piece = self._piece(f"{candidate.encoding}-{candidate.setting}", name)
            delta = pieces.once(piece, lambda: encode({}))
        elif candidate.encoding in EXACT:
            delta = encode({})
        else:
            _, fitted = pieces.get(self._piece(f"priced-{self.round}", name))
            delta = encode(fitted[candidate.encoding])
        return encoder.corrected(delta, NO_CORRECTION if candidate.alone else correction)

    def deltas(self, chosen: Choice, correction: ScaleCorrection) -> Iterator[tuple[str, Delta]]:
        names = [name for name, candidate in chosen.items() if candidate.encoding]
        for name in track(names, costs=[self.job.pool.shapes[name].numel() for name in names]):
            yield name, self.delta(name, chosen[name], correction)

    def fit(self, chosen: Choice) -> None:
        """Fit now what would otherwise be fitted on first use."""
        late = {
            n: own for n, own in chosen.items() if own.encoding and encoder_of(own).fits_when_chosen
        }
        for _ in self.deltas(late, NO_CORRECTION):
            pass
