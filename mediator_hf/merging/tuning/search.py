"""Find the mixes that are worth judging, from the loss of a task's learning rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mediator_hf.progress import part, track
from mediator_hf.runtime.routes import BASE_NAME

from .learning import COARSE_RATES, FINE_RATES, learnt_mix, step_batches
from .measuring import Measurer, Mix
from .options import TuneOptions
from .task import Row, Task, first_rows

# Plain candidates are compared on this many tokens, and on no fewer rows than this.
PROBE_TOKENS, PROBE_ROWS = 400, 3
# Among more experts than this, a gradient picks those that are tried alone.
MOST_TRIED = 6
SCALES = (0.7, 1.3)
# This many more experts than a mix may keep take part in the first steps.
SPARE_EXPERTS = 2
RANKING_STEPS = 2


def probe_rows(task: Task) -> list[Row]:
    return first_rows(task.learning, PROBE_TOKENS, PROBE_ROWS)


def even_shares(experts: Sequence[str], total: float) -> dict[str, float]:
    """Divide `total` among the experts, to two significant digits."""
    return {name: float(f"{total / len(experts):.2g}") for name in experts}


@dataclass
class Search:
    """The search for one task. `nearest` is the expert that leads most of its rows so far."""

    measurer: Measurer
    task: Task
    options: TuneOptions
    nearest: str

    @cached_property
    def has_expert(self) -> bool:
        """Whether the topic is a fine-tune's, which then leads every mix and keeps its manner."""
        topic = self.task.topic
        return topic != BASE_NAME and topic in self.measurer.config.expert_names

    @cached_property
    def experts(self) -> list[str]:
        """The experts that may have a coefficient."""
        barred = {*self.options.without} - {self.task.topic} | {BASE_NAME}
        return [name for name in self.measurer.config.expert_names if name not in barred]

    def finalists(self) -> list[Mix]:
        """Return the learnt mix, and then the best plain one if that is another."""
        with part(0, 0.25):
            plain = self._best_plain_mix()
        if not self.options.steps:
            return [plain]
        with part(0.25, 1):
            experts = self._with_most_promising(plain, self.options.max_experts + SPARE_EXPERTS)
            rates, rows = FINE_RATES if self.has_expert else COARSE_RATES, self.task.learning
            learnt = learnt_mix(self.measurer, plain, experts, rows, self.options, rates)
        return [learnt] if learnt == plain else [learnt, plain]

    def _even(self, experts: Sequence[str], total: float = 1.0) -> Mix:
        """Return the mix that shares `total` among some experts, of which the first may lead."""
        lead = self.task.topic if self.has_expert else [*experts, BASE_NAME][0]
        return {"lead": lead, "coefficients": even_shares(experts, total)}

    def _loss(self, mix: Mix) -> float:
        return self.measurer.loss(mix, probe_rows(self.task))

    def _best_plain_mix(self) -> Mix:
        """Try experts alone, the best of them rescaled, their average and the base."""
        first = self.task.topic if self.has_expert else self.nearest
        known = [first] if first in self.experts else []
        # The base alone has not learnt to answer at all, so its gradient would favour everyone.
        origin = self._even(known if self.has_expert else [*dict.fromkeys(known + self.experts)])
        tried = self._with_most_promising(origin, MOST_TRIED, known)
        with part(0, 0.6):
            losses = {name: self._loss(self._even([name])) for name in track(tried)}
        ranked = sorted(losses, key=losses.__getitem__)
        rescaled = known if self.has_expert else ranked[:1]
        mixes = [self._even(ranked[:1]), *(self._even(rescaled, scale) for scale in SCALES)]
        mixes.append(self._even(ranked[: self.options.max_experts]))
        if not self.has_expert and BASE_NAME in self.measurer.config.expert_names:
            mixes.append(self._even([]))
        with part(0.6, 1):
            return min(track(mixes), key=self._loss)

    def _with_most_promising(
        self, mix: Mix, count: int, known: Sequence[str] | None = None
    ) -> list[str]:
        """Return `count` experts: the `known` ones, and those that lower the mix's loss fastest.

        By default, the known ones are those of the mix.
        """
        known = list(mix["coefficients"] if known is None else known)
        others = [name for name in self.experts if name not in known]
        if len(known) + len(others) > count:
            batches = step_batches(self.task.learning, RANKING_STEPS, self.options.seed + 1)
            slopes = [self.measurer.gradient(mix, rows, others).sum(0).tolist() for rows in batches]
            by_name = dict(zip(others, map(sum, zip(*slopes, strict=True)), strict=True))
            others.sort(key=by_name.__getitem__)
        return [*known, *others][:count]
