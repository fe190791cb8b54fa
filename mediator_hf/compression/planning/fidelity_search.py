"""Find the fewest bytes at which each expert keeps the fidelity that was asked for."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from math import log
from typing import NamedTuple

from mediator_hf.compression.compressor import BASE_PRIORITY, Compressor, Corrections, Plan
from mediator_hf.options import BASE_NAME
from mediator_hf.progress import part, stage, track

from .planner import Candidate, CandidatesByTensor, Priority
from .rescaling import NO_CORRECTION, ScaleCorrection
from .trial import Trial

# A trial's text is a sample, and so is the report's. So a loss counts as this many of its standard
# errors more, and must still come to no more than this share of what is allowed.
STANDARD_ERRORS, MARGIN = 2.0, 0.9
MOST_TRIALS = 6
# The search ends when a size that fails is within this share of one that passes.
TOLERANCE = 0.04
# Factors are first fitted for this share of one model's bytes, which grows if they run short.
FIRST_SHARE, GROWTH = 0.04, 3.0


class Attempt(NamedTuple):
    """This is one expert's plan within `size` bytes, from a `round` of pricing, and its trial."""

    size: int
    loss: float
    chosen: dict[str, Candidate]
    correction: ScaleCorrection
    round: int
    priority: Priority


def next_size(
    predicted: int, failed: Attempt | None, passed: Attempt | None, allowed: float
) -> int:
    """Return the size to try next, given the latest attempts that failed and that passed.

    Between a failure and a pass, the measured losses are a better guide than the prediction.
    """
    if failed and passed:
        share = log(failed.loss / allowed) / log(failed.loss / max(passed.loss, 1e-9))
        low = max(failed.size, 1)
        return round(low * (passed.size / low) ** min(max(share, 0.2), 0.8))
    if failed:
        return max(predicted, round(failed.size * (1 + 2 * TOLERANCE)) + 1)
    return min(predicted, round(passed.size * (1 - 2 * TOLERANCE))) if passed else predicted


def is_settled(failed: Attempt | None, passed: Attempt | None, allowed: float, most: int) -> bool:
    """Return whether another trial could save too little, or the `most` bytes have failed."""
    if passed is None:
        return failed is not None and failed.size >= most
    is_close = passed.loss > (1 - 2 * TOLERANCE) * allowed
    return is_close or passed.size * (1 - TOLERANCE) <= (failed.size if failed else 0)


class FidelitySearch(Compressor):
    """This searches for each expert's size alone. If they overrun the budget, they share it."""

    def choose(self, shares: Mapping[str, float], budget: int) -> tuple[Plan, Corrections]:
        job, names = self.job, list(shares)
        # Whatever the last points cost, they were asked for.
        self.least_gain *= self.allowed_loss(names[0]) / 10
        first = self.all_hulls(dict.fromkeys(names, self.likely_bytes(0)))
        with stage("trial"):
            results = job.distributed.map(
                lambda name: job.cache.get_or_compute(
                    f"{name}.search", lambda: self.search(name, first[name], budget)
                ),
                names,
                "Searching for the size",
            )
        found = dict(zip(names, results, strict=True))
        for name, attempt in found.items():
            # A plan's deltas come from the round that priced it.
            self.experts[name].round = attempt.round
        chosen = {name: attempt.chosen for name, attempt in found.items()}
        size = sum(attempt.size for attempt in results)
        if size > budget:
            hulls, priorities = {}, {}
            for name, attempt in found.items():
                hulls[name] = self.hulls_of_round(name, attempt.round)
                weight, loss_ratio = attempt.priority
                priorities[name] = Priority(weight / self.allowed_loss(name), loss_ratio)
            chosen = self.plan(hulls, min(budget, size), priorities)
        return chosen, {name: attempt.correction for name, attempt in found.items()}

    def can_keep(self, adapters: list[str]) -> bool:
        """Keep only small adapters, since a large one may reach the fidelity in fewer bytes."""
        is_small = self.experts[adapters[-1]].survey.exact_bytes <= self.likely_bytes(0)
        return is_small and super().can_keep(adapters)

    def allowed_loss(self, name: str) -> float:
        """Return the share of its fidelity that an expert may lose in a trial."""
        loss = MARGIN * (1 - (self.job.options.fidelity or 0) / 100)
        return loss / BASE_PRIORITY if name == BASE_NAME else loss

    def likely_bytes(self, round: int) -> float:
        """Return the bytes of one expert for which this round of pricing fits factors."""
        return FIRST_SHARE * GROWTH**round * self.job.pool.model_bytes

    def hulls_of_round(self, name: str, round: int) -> CandidatesByTensor:
        self.experts[name].round = round
        # No stage expects a second pricing, so it leaves the bar to the trials.
        with part(0, 0):
            return self.hulls(name, self.likely_bytes(round))

    def plan_alone(
        self, name: str, hulls: CandidatesByTensor, size: int, priority: Priority
    ) -> dict[str, Candidate]:
        return self.plan({name: hulls}, size, {name: priority})[name]

    def size_for(self, name: str, hulls: CandidatesByTensor, priority: Priority, most: int) -> int:
        """Return the fewest bytes whose predicted loss is allowed, to about 1%."""
        sizes = [0, *(round(most * 0.99**step) for step in range(1000, -1, -1))]

        def is_enough(size: int) -> bool:
            chosen = self.plan_alone(name, hulls, size, priority)
            return priority.loss(hulls, chosen) <= self.allowed_loss(name)

        return sizes[min(bisect_left(sizes, True, key=is_enough), len(sizes) - 1)]

    def search(self, name: str, hulls: CandidatesByTensor, budget: int) -> Attempt:
        """Try several sizes on an expert's prompts, and return the smallest plan that passes."""
        expert, allowed, priority = self.experts[name], self.allowed_loss(name), Priority()
        most = min(budget, expert.survey.exact_bytes)
        trial = Trial(expert, against_base=True) if expert.has_prompts else None
        failed: Attempt | None = None
        passed: Attempt | None = None
        # Each further trial is less likely to be needed.
        for index in track(range(MOST_TRIALS), costs=[0.6**index for index in range(MOST_TRIALS)]):
            size = self.size_for(name, hulls, priority, most)
            while size > 1.5 * self.likely_bytes(expert.round) and not passed:
                hulls = self.hulls_of_round(name, expert.round + 1)
                size = self.size_for(name, hulls, priority, most)
            size = min(next_size(size, failed, passed, allowed), most)
            chosen = self.plan_alone(name, hulls, size, priority)
            # With no prompts to try it on, the prediction is trusted.
            correction, loss = NO_CORRECTION, allowed
            if trial:
                key = f"{name}.trial-{index}"
                correction, loss, error = self.job.cache.get_or_compute(
                    key, partial(trial.run, chosen)
                )
                loss += STANDARD_ERRORS * error
            priority = Priority.measured(hulls, chosen, loss)
            found = Attempt(size, loss, chosen, correction, expert.round, priority)
            if loss > allowed:
                failed = found
            else:
                passed = found
            if is_settled(failed, passed, allowed, most):
                break
        if passed:
            return passed
        # With no trial left, it errs on the large side.
        size = min(round(self.size_for(name, hulls, priority, most) / MARGIN), most)
        return found._replace(size=size, chosen=self.plan_alone(name, hulls, size, priority))
