"""What a merge did. It is printed, and saved as report.json for the card and `inspect`."""

from pydantic import BaseModel, Field
from tabulate import tabulate

RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "report.json"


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
    notes: list[str] = []
    warnings: list[str] = []
    # Left out of the file, so that the same inputs give the same repository.
    seconds: dict[str, float] = Field(default={}, exclude=True)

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
        summary += self.notes + [f"Warning: {warning}" for warning in self.warnings]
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
