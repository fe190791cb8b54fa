"""Record what a merge did, to be printed and saved as report.json for the card and `inspect`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    computed_field,
    field_serializer,
    model_validator,
)
from tabulate import tabulate

from mediator_hf.notes import Note, one_line, printable
from mediator_hf.repository.migrate import classified
from mediator_hf.runtime.wording import some

from .router_report import TOPIC_KINDS, Rate, RouterReport
from .topic_report import CAVEAT, TopicReport

RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "report.json"
LOW_FIDELITY = 90.0
# A table of more than the first number of experts shows the second number.
MOST_ROWS, SHOWN_ROWS = 30, 20
# The same goes for the notes of one kind.
MOST_ALIKE_NOTES, SHOWN_NOTES = 12, 5


def _on_one_line(value: object) -> object:
    return one_line(value) if isinstance(value, str) else value


# This is text from an input's card, which may hold anything.
Line = Annotated[str, BeforeValidator(_on_one_line)]


class _SavedSentences(BaseModel):
    """The lists in report.json that say which notes there are, and which of them are warnings."""

    notes: list[str] = []
    warnings: list[str] = []


class ExpertReport(BaseModel):
    """One input model: where it is from, its licence, and the size and fidelity of its deltas.

    `source` is a Hub id, never a local path. `fidelity` is measured on held-out prompts.
    `license_files` are in the merge. `license_link` is an address, or one of those.
    """

    name: str
    description: str | None = None
    source: str | None = None
    license: Line | None = None
    license_name: Line | None = None
    license_link: Line | None = None
    license_files: list[Line] = []
    bytes: int = 0
    bytes_by_part: dict[str, int] = {}
    tensors_by_encoding: dict[str, int] = {}
    fidelity: float | None = None


class LayerReport(BaseModel):
    """One decoder layer. `bytes` is what all deltas take in it, and with none it is shared."""

    conflict: float | None = None
    bytes: int = 0

    @property
    def routed(self) -> bool:
        return self.bytes > 0


def _low_fidelity(name: str, fidelity: float, wanted: float | None, remedy: str) -> Note:
    figure = f"{fidelity:g}, where {wanted:g} was asked for" if wanted else round(fidelity)
    text = f"{name} has a fidelity of only {figure}. {remedy.format(name=name)}"
    return Note(text, "low_fidelity", [name])


class Report(BaseModel):
    """The sizes, figures, notes and warnings of a merge.

    `experts` leaves out the base, whose deltas are in `base` if it is the fallback. `details` holds
    the notes and then the warnings, which `notes` and `warnings` show as plain sentences.
    `topics` has an entry for each tuned topic.
    """

    recipe: str
    base: ExpertReport
    experts: list[ExpertReport]
    model_bytes: int
    total_bytes: int = 0
    conflict_measure: str | None = None
    layers: list[LayerReport] = []
    router: RouterReport | None = None
    topics: dict[str, TopicReport] = {}
    details: list[Note] = []
    # This is left out of the file, so that the same inputs give the same repository.
    seconds: dict[str, float] = Field(default={}, exclude=True)
    # Set this to print every expert and note, however many there are.
    shows_all: bool = Field(default=False, exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notes(self) -> list[str]:
        """The sentences of the `details` that are not warnings. Add one with `add_notes`."""
        return [note.text for note in self.details if not note.is_warning]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        """The sentences of the `details` that are warnings. Add one with `add_warnings`."""
        return [note.text for note in self.details if note.is_warning]

    @field_serializer("details")
    def _saved_details(self, details: list[Note]) -> list[dict[str, Any]]:
        return [
            {"text": note.text, "kind": note.kind, "experts": list(note.experts)}
            for note in details
        ]

    @model_validator(mode="wrap")
    @classmethod
    def _from_saved_sentences(cls, values: Any, build: Callable[[Any], Self]) -> Self:
        """Match each saved sentence with its details, which format 1 did not save."""
        report = build(values)
        if not (isinstance(values, dict) and values.keys() & _SavedSentences.model_fields):
            return report
        saved = _SavedSentences.model_validate(values)
        known = {note.text: note for note in report.details}
        names = [expert.name for expert in report.experts]
        report.details = []
        report.add_notes(*(known.get(text) or classified(text, names) for text in saved.notes))
        report.add_warnings(
            *(known.get(text) or classified(text, names) for text in saved.warnings)
        )
        return report

    def add_notes(self, *notes: Note) -> None:
        self.details += [replace(note, is_warning=False) for note in notes]
        self.details.sort(key=lambda note: note.is_warning)

    def add_warnings(self, *notes: Note) -> None:
        self.details += [replace(note, is_warning=True) for note in notes]

    def find(self, *kinds: str) -> list[Note]:
        """Return the notes and warnings of these kinds."""
        return [note for note in self.details if note.kind in kinds]

    def drop_notes(self, is_stale: Callable[[Note], bool]) -> None:
        """Remove the notes and warnings for which `is_stale` is true."""
        self.details = [note for note in self.details if not is_stale(note)]

    def record_fidelities(
        self, fidelities: Mapping[str, float], remedy: str, wanted: float | None = None
    ) -> None:
        """Store measured fidelities, and warn of those that are low or are less than `wanted`.

        A warning ends with the `remedy`, in which `{name}` stands for the expert.
        """
        settled = self.find("unmeasured_fidelity")
        if fidelities:
            settled += self.find("kept_adapter")
        warned = {name for note in settled for name in note.experts}
        for entry in self.experts:
            if entry.name in fidelities:
                entry.fidelity = fidelity = fidelities[entry.name]
                if fidelity < (wanted or LOW_FIDELITY):
                    self.add_warnings(_low_fidelity(entry.name, fidelity, wanted, remedy))
            elif wanted and entry.fidelity is None and entry.name not in warned:
                text = (
                    f"{entry.name} has no prompts, so whether it reaches a fidelity of "
                    f"{wanted:g} was not measured."
                )
                self.add_warnings(Note(text, "unmeasured_fidelity", [entry.name]))

    @property
    def size(self) -> float:
        """The bytes of the weight files, as a multiple of one model's."""
        return self.total_bytes / self.model_bytes

    @property
    def hub_ids(self) -> dict[str, str | None]:
        """The Hub id of each model whose weights the merge holds, or None for a local one."""
        sources = {entry.name: entry.source for entry in [self.base, *self.experts]}
        if self.router and self.router.encoder:
            sources["the router's encoder"] = self.router.encoder.source
        return {name: source and source.partition("@")[0] for name, source in sources.items()}

    @property
    def is_abridged(self) -> bool:
        return len(self.experts) > MOST_ROWS and not self.shows_all

    @property
    def first_experts(self) -> list[ExpertReport]:
        return self.experts[:SHOWN_ROWS] if self.is_abridged else self.experts

    @property
    def shown_experts(self) -> list[ExpertReport]:
        """The experts for a table of figures. Of many, it has the last edited, and the weakest."""
        if not self.is_abridged:
            return self.experts
        edited = {name for note in self.find("added", "replaced")[-1:] for name in note.experts}

        def rank(expert: ExpertReport) -> tuple[bool, float]:
            rate = self.router.held_out(expert.name) if self.router else Rate(0, 0)
            kept = 1.0 if expert.fidelity is None else expert.fidelity / 100
            return expert.name not in edited, kept * (rate.share if rate.total else 1.0)

        return sorted(self.experts, key=rank)[:SHOWN_ROWS]

    @property
    def abridgement(self) -> str:
        """A sentence that says which experts `shown_experts` has, if it leaves any out."""
        if not self.is_abridged:
            return ""
        return (
            f"These are {SHOWN_ROWS} of the {len(self.experts):,} experts: any that was last added "
            "or replaced, and those with the lowest figures. `mediator inspect --all` lists all."
        )

    def shown_notes(self, is_warning: bool) -> list[str]:
        """Return the notes or the warnings, with a count in place of most of a crowded kind."""
        notes = [note for note in self.details if note.is_warning == is_warning]
        counts, seen, shown = Counter(note.kind for note in notes), Counter[str](), []
        for note in notes:
            seen[note.kind] += 1
            is_crowded = counts[note.kind] > MOST_ALIKE_NOTES and not self.shows_all
            if not is_crowded or seen[note.kind] <= SHOWN_NOTES:
                shown.append(note.text)
            if is_crowded and seen[note.kind] == SHOWN_NOTES:
                rest = counts[note.kind] - SHOWN_NOTES
                shown.append(
                    f"{rest:,} more are like the last. `mediator inspect --all` lists all."
                )
        return shown

    def __str__(self) -> str:
        count = len(self.experts)
        summary = [
            f"Recipe: {self.recipe}",
            f"Size: {self.total_bytes / 1e6:,.1f} MB, {self.size:.3f}x one model "
            f"and {self.size / count:.3f}x the {count:,} merged.",
        ]
        if self.router and self.router.off_topic:
            router = self.router
            summary.append(
                f"Router: reads with {self.reads_with}. {router.taken(router.fallback)} "
                f"everyday prompts fall back to {router.fallback}."
            )
        if self.router and self.router.base_prompts:
            summary.append(f"Of the base prompts, held out, {self.router.base_rate} fall back.")
        if self.router and self.router.wrapped:
            summary.append(self.router.three_rates)
        if self.router and (changed := self.router.what_changed):
            summary.append(changed)
        if self.router and self.router.confusion:
            summary.append(
                "Held-out prompts come from the files that were given. `mediator route --file` "
                "scores others. Brackets hold 95% intervals."
            )
        if unmeasured := self.unmeasured:
            summary.append(
                f"No prompts of {some(unmeasured, 10)} were held out, so how often they arrive "
                "is not known. `mediator route --file` measures it."
            )
        undescribed = [expert.name for expert in self.experts if not expert.description]
        if undescribed and self.router and self.router.kind in TOPIC_KINDS:
            summary.append(
                f"The card has no description of {some(undescribed, 10)}. To give one, pass "
                f'--describe {undescribed[0]}="one line" to `mediator merge` or `mediator refit`.'
            )
        if self.layers:
            routed = sum(layer.routed for layer in self.layers)
            summary.append(
                f"{routed} of {len(self.layers)} layers hold deltas; `mediator inspect` lists them."
            )
        summary += self.shown_notes(is_warning=False)
        summary += [f"Warning: {warning}" for warning in self.shown_notes(is_warning=True)]
        tables = [*filter(None, [self._expert_table(), self.abridgement])] if self.layers else []
        return printable("\n\n".join([*tables, *self._tuned_topics(), "\n".join(summary)]))

    def reach(self, topic: str) -> str | None:
        """Return how often a new topic's held-out prompts reach it. An expert's is in its table."""
        is_new = topic not in (entry.name for entry in [self.base, *self.experts])
        return str(self.router.held_out(topic)) if is_new and self.router else None

    def _tuned_topics(self) -> list[str]:
        sections = []
        for topic, entry in self.topics.items():
            reach = self.reach(topic)
            routed = f"\n  Held-out prompts routed here: {reach}." if reach else ""
            sections.append(entry.text(topic) + routed)
        return [*sections, CAVEAT] if sections else []

    @property
    def unmeasured(self) -> list[str]:
        """The experts that the router can choose, but had too few prompts to hold any out."""
        if (router := self.router) is None:
            return []
        known = {*router.confusion, router.fallback}
        return [expert.name for expert in self.experts if expert.name not in known]

    @property
    def reads_with(self) -> str:
        """The model with which the router reads prompts, in words."""
        if self.router is None or self.router.encoder is None:
            return "the centre"
        return (self.router.encoder.source or "its own encoder").partition("@")[0]

    def _expert_table(self) -> str:
        router, rows = self.router, []
        for expert in [*self.shown_experts, *([self.base] if self.base.bytes else [])]:
            row = {"expert": expert.name}
            if router and router.confusion:
                rate = router.held_out(expert.name)
                row["held-out prompts routed here"] = str(rate) if rate.total else "-"
            if router and router.wrapped:
                for asked in ("wrapped", "reworded"):
                    rate = router.held_out(expert.name, asked)
                    row[asked] = f"{rate.share:.0%} of {rate.total}" if rate.total else "-"
            if router and router.off_topic:
                row["off-topic prompts routed here"] = str(router.taken(expert.name))
            fidelity = "-" if expert.fidelity is None else f"{expert.fidelity:.1f}"
            row |= {"held-out fidelity": fidelity, "MB": f"{expert.bytes / 1e6:.2f}"}
            rows.append(row | {"of one model": f"{expert.bytes / self.model_bytes:.2%}"})
        return tabulate(rows, "keys", disable_numparse=True)
