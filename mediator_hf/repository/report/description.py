"""Write the files that describe a merge: its recipe, report, card and experts' templates."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mediator_hf.notes import Note
from mediator_hf.repository.chat_templates import TEMPLATES_FILE
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.runtime.configuration_mediator import json_text
from mediator_hf.runtime.wording import some

from .card import published_wrappers, write_card
from .report import RECIPE_FILE, REPORT_FILE, Report


def write_description(
    folder: Path, report: Report, recipe: Mapping[str, Any], templates: Mapping[str, str]
) -> None:
    """Describe the merge in `folder`, which must have its weights, config and tokenizer."""

    def write(name: str, text: str) -> None:
        (folder / name).write_text(text, encoding="utf-8")

    if templates:
        write(TEMPLATES_FILE, json.dumps(templates, indent=1))
    write(RECIPE_FILE, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True, width=math.inf))
    report.total_bytes = weight_bytes(folder)
    report.drop_notes(lambda note: note.kind == "wrappers")
    write_card(folder, report)
    # The card has a table of them, but whoever is about to publish may read only the report.
    if wrappers := published_wrappers(folder):
        text = f"The prompt wrappers of {some(wrappers, 10)} are stored, and the card shows them."
        report.add_notes(Note(text, "wrappers", list(wrappers)))
    write(REPORT_FILE, json_text(json.loads(report.model_dump_json())))
