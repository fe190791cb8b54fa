"""Tune one topic: measure it as it is, find finalists, and judge them on the held-out rows."""

from collections import Counter
from dataclasses import dataclass, field

from mediator_hf.notes import Note
from mediator_hf.progress import part, track
from mediator_hf.repository.report.topic_report import TopicReport, mix_in_words
from mediator_hf.runtime.routes import BASE_NAME, Route, mix_route, topic_route
from mediator_hf.scoring.scores import Score

from .cost import finalists_within_reach, judging_share
from .measuring import Fit, Measurer, Mix
from .options import TuneOptions
from .search import Search
from .task import Task
from .verdict import Results, Verdict, has_drifted, verdict

# A model seldom writes a response of this many tokens word for word, unless it has seen it.
LONG_RESPONSE = 16
MEMORISED_SHARE = 0.25
# With fewer held-out rows than this, a true gain is more often missed than kept.
FEW_ROWS = 40
LOW_REACH = 0.8


@dataclass
class Outcome:
    """What tuning a topic came to. It has an `entry` for the report only if a mix is kept."""

    entry: TopicReport | None = None
    notes: list[Note] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)


class Judge:
    """Holds a task, and the routes that its rows take before tuning."""

    def __init__(self, measurer: Measurer, task: Task, options: TuneOptions) -> None:
        self.measurer, self.task, self.options = measurer, task, options
        self.config, self.topic, self.outcome = measurer.config, task.topic, Outcome()
        self.is_new = self.topic not in self.config.topic_names
        self.routed = measurer.routes(task.rows) if self.config.router else None

    def run(self) -> Outcome:
        task, share = self.task, judging_share(self.task, self.options)
        with part(0, share):
            earlier = self._earlier_route()
            before = self._results(earlier)
        self._notice_memorised_rows(earlier)
        if before.score and before.score.value == 100:
            return self._unchanged(
                f"it answers all {len(task.marked)} held-out rows rightly already. If an expert "
                "was trained on them, give others"
            )
        with part(share, 1 - share):
            finalists = self._finalists(earlier)
        if not finalists:
            return self._unchanged("no other mix did better on the rows that it learnt from")
        with part(1 - share, 1):
            results = [self._results(mix_route(m, self.config), before) for m in track(finalists)]
        verdicts = [verdict(before, after, task.metric, len(finalists)) for after in results]
        mix, best = max(
            zip(finalists, verdicts, strict=True), key=lambda pair: (pair[1].is_win, pair[1].gains)
        )
        if not best.is_win:
            return self._unchanged(self._why_not(mix, best))
        return self._kept(mix, best, len(finalists))

    def _earlier_route(self) -> Route:
        """Return the topic's route, or for a new topic the route of each held-out row."""
        if self.is_new and self.routed:
            return self.routed.select(range(len(self.task.learning), len(self.routed)))
        return topic_route(self.topic, self.config)

    def _fits(self, route: Route) -> dict[str, Fit]:
        rows = self.task.held_out
        fits = self.measurer.fits(route, rows)
        return {row.key: fit for row, fit in zip(rows, fits, strict=True)}

    def _results(self, route: Route, rival: Results | None = None) -> Results:
        """Measure a route. One that has drifted from its `rival` is not worth marking."""
        task = self.task
        with part(0, 0.3 if task.marked else 1):
            fits = self._fits(route)
        loss = Score(rows={key: (fit.nats, fit.tokens) for key, fit in fits.items()})
        if not task.marked or (rival and has_drifted(rival.loss, loss)):
            return Results(loss)
        if len(route) > 1:
            route = route.select([n for n, row in enumerate(task.held_out) if row.metric])
        verbatim = {key for key, fit in fits.items() if fit.is_verbatim}
        with part(0.3, 1):
            marks = self.measurer.marks(route, task.marked, verbatim, task.max_new_tokens)
        rows = {key: (100.0 * mark, 1.0) for key, mark in marks.items()}
        return Results(loss, Score(rows=rows, is_share=True))

    def _finalists(self, earlier: Route) -> list[Mix]:
        leaders = self.routed.leaders[: len(self.task.learning)] if self.routed else earlier.leaders
        [(nearest, _)] = Counter(leaders).most_common(1)
        found = Search(self.measurer, self.task, self.options, nearest).finalists()
        changes = [
            mix
            for mix in found
            if mix_route(mix, self.config).repeated(len(earlier)).distance(earlier)
        ]
        return changes[: finalists_within_reach(self.task, self.measurer.model.num_parameters())]

    def _notice_memorised_rows(self, earlier: Route) -> None:
        fits = self._fits(earlier).values()
        count = sum(fit.is_verbatim and fit.tokens > LONG_RESPONSE for fit in fits)
        if count >= MEMORISED_SHARE * len(fits):
            text = (
                f"the rows for {self.topic} look memorised: before tuning, the model wrote {count} "
                f"of {len(fits)} responses word for word. If an expert was trained on them, they "
                "say little about new prompts, so tune again on others."
            )
            self.outcome.warnings.append(Note(text, "memorised", [self.topic]))

    def _why_not(self, mix: Mix, best: Verdict) -> str:
        words = mix_in_words(mix["coefficients"])
        cause = f"no mix clearly won. The best, {words}, changed {best.score or best.loss}"
        if best.score:
            cause += f", and {best.loss}"
        if len(self.task.held_out) < FEW_ROWS:
            cause += ". So few rows can show only a large gain; give 100 or more"
        return cause

    def _unchanged(self, cause: str) -> Outcome:
        state = "was not made a topic" if self.is_new else "stays as it was"
        self.outcome.notes.append(Note(f"{self.topic} {state}: {cause}.", "untuned", [self.topic]))
        return self.outcome

    def _kept(self, mix: Mix, best: Verdict, finalists: int) -> Outcome:
        if self.is_new:
            rival = "the routes that its rows took before"
        elif self.config.is_tuned(self.topic):
            rival = "its earlier mix"
        else:
            rival = "the untuned fallback" if self.topic == BASE_NAME else "its expert alone"
        self.outcome.entry = TopicReport(
            **mix,
            rival=rival,
            learning_rows=len(self.task.learning),
            finalists=finalists,
            loss=best.loss,
            score=best.score,
        )
        if self.routed and not self.is_new:
            self._notice_low_reach(self.routed)
        return self.outcome

    def _notice_low_reach(self, routed: Route) -> None:
        reached = routed.topics.count(self.topic)
        if self.topic == BASE_NAME and routed.reasons:
            # A sole stand-in has had the fallback's prompts so far, and will keep only its own.
            reached = sum(reason.fell_back for reason in routed.reasons)
        if (share := reached / len(routed)) < LOW_REACH:
            text = (
                f"the router sends only {share:.0%} of the rows for {self.topic} to that topic, "
                "and the others do not get its mix. Teach it with `mediator refit --corrections`."
            )
            self.outcome.warnings.append(Note(text, "low_reach", [self.topic]))
