"""Take one expert from its checkpoint to its deltas. Each slow step is cached, and so resumes."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from mediator_hf.checkpoints.model.streaming import streamed_model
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
from .finished_centre import FinishedCentre
from .planning.planner import Candidate
from .planning.rescaling import NO_CORRECTION, ScaleCorrection
from .planning.survey import Survey

# A trial runs on this share of the calibration tokens.
TRIAL_SHARE = 0.125
# Below this, per token, a divergence is mostly the rounding of the calibration.
SMALLEST_DIVERGENCE = 1e-3
# Pricing takes about as long as calibrating on this many tokens.
PRICING_TOKENS = 1500

# This holds the chosen candidate, by tensor.
Choice = Mapping[str, Candidate]
# This sets how far a tensor is fitted.
Limits = Callable[[ExpertTensor], Pricing]


class Calibrated(NamedTuple):
    """This names the `tensors` that have a sensitivity, and gives KL(expert || centre) a token."""

    tensors: set[str]
    divergence: float


@dataclass
class ExpertCompressor:
    """This surveys, calibrates, prices and encodes the tensors of one expert.

    With a `calibration_source`, it uses that expert's sensitivities and measures none itself.
    """

    job: Job
    name: str
    centre: FinishedCentre
    calibration_source: "ExpertCompressor | None" = None

    def __post_init__(self) -> None:
        self.indices = {name: index for index, name in enumerate(self.job.layout.parts)}
        # A search for a fidelity may price several times, and each round is cached apart.
        self.round = 0

    def _cache_key(self, kind: str, tensor: str) -> str:
        return f"{self.name}.{self.indices[tensor]}.{kind}"

    def tensor(self, name: str) -> ExpertTensor:
        """Return one of the expert's tensors. Nothing is read or measured until it is used."""

        def sensitivity() -> Sensitivity:
            if self.can_calibrate and name in self.calibrated.tensors:
                return self.job.cache.get(
                    (self.calibration_source or self)._cache_key("sensitivity", name)
                )
            return Sensitivity.even(self.job.pool.shapes[name])

        checkpoint = self.job.experts[self.name]
        return ExpertTensor(self.job, checkpoint, name, self.centre, sensitivity)

    @cached_property
    def survey(self) -> Survey:
        tensors = map(self.tensor, self.indices)
        return self.job.cache.get_or_compute(f"{self.name}.survey", lambda: Survey.of(tensors))

    @property
    def can_calibrate(self) -> bool:
        """Return whether any expert has prompts. If so, everyday ones stand in for the rest."""
        return bool(self.job.samples or self.job.stand_ins)

    @property
    def has_prompts(self) -> bool:
        """Return whether this expert has prompts, or public ones chosen for its description."""
        return self.name in self.job.samples or self.name in self.job.stand_ins

    def _effort_at(self, distance: float) -> Effort:
        pool, is_base = self.job.pool, self.name == BASE_NAME
        parameters = pool.model_bytes // pool.dtype.itemsize
        return Effort.of(self.job.options, pool.config, parameters, distance, is_base)

    @cached_property
    def effort(self) -> Effort:
        return self._effort_at(self.survey.distance)

    def cost_at(self, distance: float) -> float:
        """Return the work of calibrating and pricing, in tokens, at this distance."""
        if self.calibration_source or not self.can_calibrate:
            return PRICING_TOKENS
        return self._effort_at(distance).tokens + PRICING_TOKENS

    @property
    def cost(self) -> float:
        return self.cost_at(self.survey.distance)

    @cached_property
    def samples(self) -> tuple[list[Sample], list[Sample]]:
        """Return the samples to calibrate on, and those to try a plan on."""
        trial = measuring_tokens(self.job.options, TRIAL_SHARE) if self.has_prompts else 0
        write = partial(calibration_samples, self.job, self.name, self.effort.tokens, trial)
        return self.job.cache.get_or_compute(f"{self.name}.samples", write)

    @cached_property
    def calibrated(self) -> Calibrated:
        if self.calibration_source:
            return self.calibration_source.calibrated
        return self.job.cache.get_or_compute(f"{self.name}.calibration", self._calibrate)

    def _calibrate(self) -> Calibrated:
        """Measure each tensor's sensitivity, and put it in the cache."""
        job, found, wanted = self.job, set[str](), set(self.survey.exact)
        public_rows = public_row_factors(job, self.name, self.effort.tokens, wanted)

        def keep(name: str, sensitivity: Sensitivity) -> None:
            sensitivity = replace(sensitivity, rows=public_rows.get(name, sensitivity.rows))
            job.cache.put(self._cache_key("sensitivity", name), sensitivity.to("cpu"))
            found.add(name)

        batches, dtype = packed_batches(job, self.samples[0]), job.quick_dtype
        model, centre = (
            streamed_model(job.pool.config, read, job.device, linear_dtype=dtype, short_rows=True)
            for read in (job.experts[self.name].read, self.centre.read)
        )
        with tempfile.TemporaryDirectory(dir=job.scratch) as sums:
            calibration = Calibration(model, wanted, self.effort, keep, Path(sums))
            divergence = calibration.run(batches, job.options.seed, centre, dtype)
        return Calibrated(found, max(divergence, SMALLEST_DIVERGENCE))

    def candidates(self, limits: Limits) -> dict[str, list[Candidate]]:
        """Return the ways to store each tensor in which the expert differs from the centre."""
        calibrating = 1 - PRICING_TOKENS / self.cost
        with part(0, calibrating, f"Calibrating {self.name}"):
            calibrated, divergence = self.calibrated if self.can_calibrate else (set(), 1.0)
        job, names = self.job, list(self.survey.exact)
        sizes = [job.pool.shapes[name].numel() for name in names]
        with part(calibrating, 1):
            candidates = {
                name: self._priced(limits, name)
                for name in track(names, f"Compressing {self.name}", sizes)
            }
        for name in names:
            if name in calibrated and job.layout.parts[name] == "embeddings":
                candidates[name] = [
                    replace(candidate, error=candidate.error**2 / divergence, additive=True)
                    for candidate in candidates[name]
                ]
        return candidates

    def _priced(self, limits: Limits, name: str) -> list[Candidate]:
        key = self._cache_key(f"priced-{self.round}", name)
        return self.job.cache.get_or_compute(key, lambda: price(limits(self.tensor(name))))[0]

    def delta(self, name: str, candidate: Candidate, correction: ScaleCorrection) -> Delta:
        """Build the delta that a candidate stands for, with its scale corrected."""
        encoder, cache = encoder_of(candidate), self.job.cache
        encode = partial(encoder.encode, self.tensor(name), candidate)
        if encoder.fits_when_chosen:
            key = self._cache_key(f"{candidate.encoding}-{candidate.setting}", name)
            delta = cache.get_or_compute(key, lambda: encode({}))
        elif candidate.encoding in EXACT:
            delta = encode({})
        else:
            _, fitted = cache.get(self._cache_key(f"priced-{self.round}", name))
            delta = encode(fitted[candidate.encoding])
        return encoder.corrected(delta, NO_CORRECTION if candidate.additive else correction)

    def deltas(self, chosen: Choice, correction: ScaleCorrection) -> Iterator[tuple[str, Delta]]:
        """Yield the name and the delta of each tensor for which the plan stores one."""
        names = [name for name, candidate in chosen.items() if candidate.encoding]
        for name in track(names, costs=[self.job.pool.shapes[name].numel() for name in names]):
            yield name, self.delta(name, chosen[name], correction)

    def fit(self, chosen: Choice) -> None:
        """Fit now what would otherwise be fitted on first use."""
        late = {
            name: candidate
            for name, candidate in chosen.items()
            if candidate.encoding and encoder_of(candidate).fits_when_chosen
        }
        for _ in self.deltas(late, NO_CORRECTION):
            pass
