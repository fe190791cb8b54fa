"""Describe a merged repository from its report and config."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tabulate import tabulate

from mediator_hf.notes import Note, one_line, printable
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage import verification
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.saving import QUANTIZED

from .exposure import EXPOSED, exposes_prompts
from .licences import licence_label
from .report import MOST_ROWS, REPORT_FILE, SHOWN_ROWS, Report

SETTINGS = ("format_version", "fallback", "top_k", "temperature")


class Inspection(Report):
    """The merge's report, with the `settings` of a routed model's config.

    After verifying, `verified_files` counts the files whose hashes were compared.
    """

    settings: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    verified_files: int | None = None

    def to_json(self) -> str:
        """Return the fields, and the figures that follow from them, as JSON."""
        values: dict[str, Any] = self.model_dump() | {"size": self.size}
        for fields, layer in zip(values["layers"], self.layers, strict=True):
            fields["routed"] = layer.routed
        if self.router:
            values["router"]["accuracy"] = self.router.accuracy
        return json.dumps(values, indent=1)

    def __str__(self) -> str:
        settings = ", ".join(f"{key} {value}" for key, value in self.settings.items())
        sections = [
            super().__str__(),
            self._purposes(),
            self._parent_table(),
            self._confusion_table(),
            self._layer_table(),
            settings and f"Settings: {settings}",
            "" if self.verified_files is None else verification.verdict(self.verified_files),
        ]
        return printable("\n\n".join(filter(None, sections)))

    def _purposes(self) -> str:
        described = (expert for expert in self.shown_experts if expert.description)
        return "\n".join(one_line(f"{expert.name}: {expert.description}") for expert in described)

    def _layer_table(self) -> str:
        rows = [
            (index, layer.conflict, "routed" if layer.routed else "shared", layer.bytes / 1e6)
            for index, layer in enumerate(self.layers)
        ]
        conflict = f"conflict ({self.conflict_measure})" if self.conflict_measure else "conflict"
        headers = ("layer", conflict, "decision", "deltas, MB")
        return (
            tabulate(rows, headers, floatfmt=("", ".4f", "", ".2f"), missingval="-") if rows else ""
        )

    def _parent_table(self) -> str:
        rows = [
            (
                parent.name,
                parent.source,
                licence_label(parent),
                ", ".join(f"{n} {kind}" for kind, n in parent.tensors_by_encoding.items()) or None,
            )
            for parent in [*self.shown_experts, self.base]
        ]
        headers = ("model", "source", "licence", "tensors with deltas")
        return tabulate(rows, headers, missingval="-", disable_numparse=True)

    def _confusion_table(self) -> str:
        if not (self.router and self.router.confusion):
            return ""
        confusion = self.router.confusion
        if len(confusion) > MOST_ROWS:
            return self._commonest_confusions(confusion)
        chosen = list(dict.fromkeys([*confusion, *(n for row in confusion.values() for n in row)]))
        rows = [[name, *(row.get(to, 0) for to in chosen)] for name, row in confusion.items()]
        headers = ["held-out prompts of", *(f"to {name}" for name in chosen)]
        return tabulate(rows, headers, disable_numparse=[0])

    def _commonest_confusions(self, confusion: dict[str, dict[str, int]]) -> str:
        """List where held-out prompts went astray, since a matrix of many could not be read."""
        moves = [
            (name, to, n) for name, row in confusion.items() for to, n in row.items() if to != name
        ]
        moves.sort(key=lambda move: -move[2])
        headers = "held-out prompts of", "that went to", "count"
        shown = moves if self.shows_all else moves[:SHOWN_ROWS]
        return tabulate(shown, headers, disable_numparse=[0, 1]) if moves else ""


def inspect(model: str | Path, verify: bool = False) -> Inspection:
    """Describe a merged folder or Hub repository. No weights are read, unless to `verify` them.

    With `verify`, any file that differs from what was written raises a RepositoryError.
    """
    merged = MergedRepository(model)
    verified = verification.verify(merged) if verify else None
    config = merged.config() if merged.is_routed else None
    settings = {key: getattr(config, key) for key in SETTINGS} if config else {}
    if config:
        settings["format_version"] = merged.stored_format
    try:
        inspection = Inspection.model_validate(merged.json(REPORT_FILE) | {"settings": settings})
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise RepositoryError(f"{REPORT_FILE} is damaged: {field}: {fault['msg']}") from None
    verification.check_present(merged)
    inspection.verified_files = verified
    if config and exposes_prompts(config.router):
        inspection.add_warnings(EXPOSED)
    # A quantised copy says so in its report, unless an earlier release saved it.
    if getattr(config, "quantization_config", None) and not inspection.find("quantized"):
        inspection.add_warnings(Note(QUANTIZED, "quantized"))
    return inspection
