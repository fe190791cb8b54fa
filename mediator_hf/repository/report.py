"""What a merge did. It is printed, and saved as report.json for the card and `inspect`."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    WrapValidator,
    computed_field,
    model_validator,
)
from tabulate import tabulate

from mediator_hf.notes import UNKNOWN_KIND, Note

RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "report.json"
LOW_FIDELITY = 90.0


def _as_note(value: object, as_text: Callable[[object], str]) -> Note:
    return value if isinstance(value, Note) else Note(as_text(value))


# A note is saved as its text. The report's `details` holds the rest.
SavedNote = Annotated[
    Note, GetPydanticSchema(lambda _, handler: handler(str)), WrapValidator(_as_note)
]


class NoteDetails(BaseModel):
    text: str
    kind: str
    experts: list[str]


class ExpertReport(BaseModel):
    """`source` is a Hub id, never a local path. `fidelity` is measured on held-out prompts."""

    name: str
    source: str | None = None
    license: str | None = None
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


class RouterReport(BaseModel):
    """`confusion[expert][chosen]` counts where that expert's held-out prompts went."""

    kind: str
    bytes: int
    confusion: dict[str, dict[str, int]]

    @property
    def accuracy(self) -> float:
        right = sum(row.get(name, 0) for name, row in self.confusion.items())
        return right / sum(sum(row.values()) for row in self.confusion.values())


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
            if note in details:
                note.kind, note.experts = details[note].kind, tuple(details[note].experts)
            elif note.kind == UNKNOWN_KIND:
                # Format 1 may hold only the text, so its experts are those that it names.
                note.experts = tuple(name for name in names if name in re.findall(r"[\w-]+", note))
        return report

    def record_fidelities(self, fidelities: Mapping[str, float], remedy: str) -> None:
        for entry in self.experts:
            if (fidelity := fidelities.get(entry.name)) is None:
                continue
            entry.fidelity = fidelity
            if fidelity < LOW_FIDELITY:
                text = f"{entry.name} has a fidelity of only {fidelity:.0f}. {remedy}"
                self.warnings.append(Note(text, "low_fidelity", [entry.name]))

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
            f"Size: {self.total_bytes / 1e6:,.1f} MB, {self.size:.3f}x one model "
            f"and {self.size / count:.3f}x the {count} merged."
        ]
        if self.router:
            summary.append(f"Router: {self.router.accuracy:.1%} of held-out prompts are right.")
        summary += [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        tables = [self._layer_table(), self._expert_table()] if self.layers else []
        return "\n\n".join([f"Recipe: {self.recipe}", *tables, "\n".join(summary)])

    def _layer_table(self) -> str:
        rows = [
            (index, layer.conflict, "routed" if layer.routed else "shared", layer.bytes / 1e6)
            for index, layer in enumerate(self.layers)
        ]
        conflict = f"conflict ({self.conflict_measure})" if self.conflict_measure else "conflict"
        headers = ("layer", conflict, "decision", "deltas, MB")
        return tabulate(rows, headers, floatfmt=("", ".4f", "", ".2f"), missingval="-")

    def _expert_table(self) -> str:
        rows = [
            (expert.name, expert.bytes / 1e6, expert.bytes / self.model_bytes, expert.fidelity)
            for expert in [*self.experts, *([self.base] if self.base.bytes else [])]
        ]
        headers = ("expert", "MB", "of one model", "held-out fidelity")
        formats = ("", ".2f", ".2%", ".1f")
        return tabulate(rows, headers, floatfmt=formats, missingval="-", disable_numparse=[0])
