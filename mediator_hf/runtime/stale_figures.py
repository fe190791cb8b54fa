"""Takes the merge's figures out of a saved copy whose weights are no longer the merge's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from .loading import CARD, PICTURES, REPORT, weight_files

QUANTIZED = "This copy is quantised, so no figure that was measured on the merge holds for it."
CHANGED = (
    "This copy's weights were changed, so no figure that was measured on the merge holds for it."
)
MEASURED_SECTIONS = ("Warnings", "Layers", "Router")
# The other fields of the router's report count where prompts went.
ROUTER_DESCRIPTION = ("kind", "bytes", "encoder", "fallback", "examples")


def weights_changed(tensors: Mapping[str, Tensor], source: Path) -> bool:
    """Whether `tensors` hold other numbers than those that are stored in `source`."""
    for path in (paths := weight_files(source)):
        for key, stored in load_state_dict(str(path)).items():
            if (tensor := tensors.get(key)) is None:
                return True
            # An offloaded tensor cannot be trained.
            if not tensor.is_meta and not torch.equal(tensor.cpu(), stored):
                return True
    return not paths


def card_without_figures(card: str, note: str) -> str:
    introduction, *sections = re.split(r"(?m)^(?=## )", card)
    introduction = re.sub(r"(?m)^(The weights take .*\n|> This copy.*\n\n?)", "", introduction)
    kept = [re.sub(r"(?m)^# .*", rf"\g<0>\n\n> {note}", introduction, count=1)]
    for section in sections:
        title = section.partition("\n")[0].removeprefix("## ").strip()
        if title == "Experts":
            # The name, the source and the licence are the first three columns.
            section = re.sub(r"(?m)^((?:\|(?:\\.|[^|\\\n])*){3}\|).*", r"\1", section)
            section = re.sub(r"(?m)^(Fidelity is |!\[)(.+\n)+\n?", "", section)
        elif title == "Recipe":
            section = "".join(section.rpartition("```\n")[:2]) or section
        if title not in MEASURED_SECTIONS:
            kept.append(section)
    return "".join(kept)


def report_without_figures(report: dict[str, Any], note: str, size: int) -> dict[str, Any]:
    details = [entry for entry in report.get("details", ()) if entry["kind"] == "licences"]
    # That a copy is quantised shows in its config, where `mediator inspect` finds it.
    if note == CHANGED:
        details.append({"text": note, "kind": "changed_weights", "experts": []})
    if router := report.get("router"):
        router = {name: router[name] for name in ROUTER_DESCRIPTION if name in router}
        router["confusion"] = {}
    return report | {
        "base": report["base"] | {"fidelity": None},
        "experts": [expert | {"fidelity": None} for expert in report["experts"]],
        "layers": [layer | {"conflict": None} for layer in report.get("layers", ())],
        "conflict_measure": None,
        "total_bytes": size,
        "router": router,
        "notes": [],
        "warnings": [entry["text"] for entry in details],
        "details": details,
    }


def drop_figures(folder: Path, note: str) -> None:
    """Rewrite the card and the report in `folder`, which then say why with `note`."""
    for name in PICTURES:
        (folder / name).unlink(missing_ok=True)
    if (card := folder / CARD).exists():
        text = card_without_figures(card.read_text(encoding="utf-8"), note)
        card.write_text(text, encoding="utf-8")
    if (path := folder / REPORT).exists():
        size = sum(file.stat().st_size for file in weight_files(folder))
        report = report_without_figures(json.loads(path.read_bytes()), note, size)
        path.write_text(json.dumps(report, indent=1), encoding="utf-8")
