"""What a merge did. It is printed, and saved as report.json for the card and `inspect`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    TypeAdapter,
    WrapValidator,
    computed_field,
    model_validator,
)
from tabulate import tabulate

from mediator_hf.notes import UNKNOWN_KIND, Note, one_line, printable
from mediator_hf.repository.migrate import classified

from .router_report import TOPIC_KIND, RouterReport

RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "report.json"
LOW_FIDELITY = 90.0


def _as_note(value: object, as_text: Callable[[object], str]) -> Note:
    return value if isinstance(value, Note) else Note(as_text(value))


# A note is saved as its text. The report's `details` holds the rest.
SavedNote = Annotated[
    Note,
    GetPydanticSchema(lambda _, handler: handler(str)),
    WrapValidator(_as_note),
    PlainSerializer(str),
]


# Text from an input's card, which may hold anything.
Line = Annotated[str, BeforeValidator(lambda own: one_line(own) if isinstance(own, str) else own)]


class NoteDetails(BaseModel):
    text: str
    kind: str
    experts: list[str]


class ExpertReport(BaseModel):
    """`source` is a Hub id, never a local path. `fidelity` is measured on held-out prompts.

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
    """`bytes` is what all deltas take in the layer; with none, the layer is shared."""

    conflict: float | None = None
    bytes: int = 0

    @property
    def routed(self) -> bool:
        return self.bytes > 0


class Report(BaseModel):
    """`experts` leaves out the base; `base` carries its delta, if it is the fallback."""

    recipe: str
    base: ExpertReport
    experts: list[ExpertReport]
    model_bytes: int
    total_bytes: int = 0
    conflict_measure: str | None = None
    layers: list[LayerReport] = []
    router: RouterReport | None = None
    notes: list[SavedNote] = []
    warnings: list[SavedNote] = []
    # Left out of the file, so that the same inputs give the same repository.
    seconds: dict[str, float] = Field(default={}, exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def details(self) -> list[NoteDetails]:
        """The kind and the experts of each note and warning."""
        notes = (_as_note(note, str) for note in [*self.notes, *self.warnings])
        return [NoteDetails(text=own, kind=own.kind, experts=[*own.experts]) for own in notes]

    @model_validator(mode="wrap")
    @classmethod
    def _with_details(cls, values: Any, build: Callable[[Any], Self]) -> Self:
        report = build(values)
        saved = values.get("details", []) if isinstance(values, dict) else []
        details = {own.text: own for own in TypeAdapter(list[NoteDetails]).validate_python(saved)}
        names = [expert.name for expert in report.experts]
        for note in [*report.notes, *report.warnings]:
            if note.kind == UNKNOWN_KIND:
                known = details.get(note) or classified(note, names)
                note.kind, note.experts = known.kind, tuple(known.experts)
        return report

    def record_fidelities(
        self, fidelities: Mapping[str, float], remedy: str, wanted: float | None = None
    ) -> None:
        for entry in self.experts:
            if (fidelity := fidelities.get(entry.name)) is None:
                if (
                    wanted
                    and entry.fidelity is None
                    and not self._warns("unmeasured_fidelity", entry)
                ):
                    text = (
                        f"{entry.name} has no prompts, so whether it reaches a fidelity of "
                        f"{wanted:g} was not measured."
                    )
                    self.warnings.append(Note(text, "unmeasured_fidelity", [entry.name]))
                continue
            entry.fidelity = fidelity
            if fidelity < (wanted or LOW_FIDELITY):
                short = f"{fidelity:g}, where {wanted:g} was asked for" if wanted else ""
                text = f"{entry.name} has a fidelity of only {short or round(fidelity)}. "
                text += remedy.format(name=entry.name)
                self.warnings.append(Note(text, "low_fidelity", [entry.name]))

    def _warns(self, kind: str, entry: ExpertReport) -> bool:
        return any(own.kind == kind and entry.name in own.experts for own in self.warnings)

    def add_notes(self, *notes: Note) -> None:
        self.notes += notes

    def add_warnings(self, *notes: Note) -> None:
        self.warnings += notes

    def find(self, *kinds: str) -> list[Note]:
        return [note for note in [*self.notes, *self.warnings] if note.kind in kinds]

    def drop_notes(self, stale: Callable[[Note], bool]) -> None:
        self.notes = [note for note in self.notes if not stale(note)]
        self.warnings = [note for note in self.warnings if not stale(note)]

    @property
    def size(self) -> float:
        """The weight files against one model's tensors."""
        return self.total_bytes / self.model_bytes

    def __str__(self) -> str:
        count = len(self.experts)
        summary = [
            f"Recipe: {self.recipe}",
            f"Size: {self.total_bytes / 1e6:,.1f} MB, {self.size:.3f}x one model "
            f"and {self.size / count:.3f}x the {count} merged.",
        ]
        if self.router and self.router.off_topic:
            router = self.router
            summary.append(
                f"Router: reads with {self.reads_with}. {router.taken(router.fallback)} "
                f"everyday prompts fall back to {router.fallback}."
            )
        if self.router and self.router.base_prompts:
            summary.append(f"Of the base prompts, held out, {self.router.base_rate} fall back.")
        if self.router and self.router.confusion:
            summary.append(
                "Held-out prompts are worded like the rest of their file. `mediator route --file` "
                "scores others. Brackets hold 95% intervals."
            )
        if unmeasured := self.unmeasured:
            summary.append(
                f"No prompts of {', '.join(unmeasured)} were held out, so how often they arrive is "
                "not known. `mediator route --file` measures it."
            )
        undescribed = [own.name for own in self.experts if not own.description]
        if undescribed and self.router and self.router.kind == TOPIC_KIND:
            summary.append(
                f"The card has no description of {', '.join(undescribed)}. To give one, pass "
                f'--describe {undescribed[0]}="one line" to `mediator merge` or `mediator refit`.'
            )
        if self.layers:
            routed = sum(layer.routed for layer in self.layers)
            summary.append(
                f"{routed} of {len(self.layers)} layers hold deltas; `mediator inspect` lists them."
            )
        summary += [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        tables = [self._expert_table()] if self.layers else []
        return printable("\n\n".join([*tables, "\n".join(summary)]))

    @property
    def unmeasured(self) -> list[str]:
        """The experts that the router can choose, but had too few prompts to hold any out."""
        if (router := self.router) is None:
            return []
        known = {*router.confusion, router.fallback}
        return [own.name for own in self.experts if own.name not in known]

    @property
    def reads_with(self) -> str:
        encoder = self.router.encoder if self.router else None
        return (
            "the centre" if encoder is None else (encoder.source or "its own encoder").split("@")[0]
        )

    def _expert_table(self) -> str:
        router, rows = self.router, []
        for expert in [*self.experts, *([self.base] if self.base.bytes else [])]:
            row = {"expert": expert.name}
            if router and router.confusion:
                own = router.held_out(expert.name)
                row["held-out prompts routed here"] = str(own) if own.total else "-"
            if router and router.off_topic:
                row["off-topic prompts routed here"] = str(router.taken(expert.name))
            fidelity = "-" if expert.fidelity is None else f"{expert.fidelity:.1f}"
            row |= {"held-out fidelity": fidelity, "MB": f"{expert.bytes / 1e6:.2f}"}
            rows.append(row | {"of one model": f"{expert.bytes / self.model_bytes:.2%}"})
        return tabulate(rows, "keys", disable_numparse=True)
