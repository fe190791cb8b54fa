"""Write the model card of a merged repository."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from mediator_hf.notes import one_line
from mediator_hf.runtime.configuration_mediator import OLDEST_TRANSFORMERS, MediatorConfig
from mediator_hf.runtime.files import CARD
from mediator_hf.runtime.wording import some

from .licences import licence_label, licence_metadata, licence_warning, without_licence
from .plots import draw_plots
from .report import MOST_ROWS, RECIPE_FILE, ExpertReport, Report
from .topic_report import CAVEAT

# This stands in the usage snippet until a push knows the repository's name.
UNNAMED = '"path/to/this-model"'
MARKUP = r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
# Notes quote the inputs' text too, so only this much of their Markdown is taken to be ours.
COMMAND = r"(?<!\S)`mediator [a-z]+(?: --[a-z-]+(?: \w[\w./=-]*)?)*`(?!`)"


def as_text(value: object) -> str:
    """Return one line of Markdown that shows `value` literally, also in a table's cell."""
    return re.sub(MARKUP, r"\\\g<0>", one_line(str(value)))


def as_note(note: str) -> str:
    """Return a note as `as_text` does, but with the commands that it names shown as code."""
    pattern = f"(?P<command>{COMMAND})|{MARKUP}"
    return re.sub(pattern, lambda found: found["command"] or "\\" + found[0], one_line(note))


def as_literal(text: str) -> str:
    """Return the text as a Python string literal on one line."""
    return json.dumps(text, ensure_ascii=False)


def as_licence(parent: ExpertReport) -> str:
    """Return Markdown for the name of a model's licence, with links to its terms."""
    links = {name: quote(name) for name in parent.license_files}
    if (link := parent.license_link or "").startswith(("https://", "http://")):
        links = {"terms": quote(link, safe=":/?=#%&", errors="replace")} | links
    label = as_text(licence_label(parent) or "not stated")
    listed = ", ".join(f"[{as_text(text)}]({target})" for text, target in links.items())
    return f"{label} ({listed})" if listed else label


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("mediator_hf.repository.report", "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["some"] = some
    environment.filters["text"] = as_text
    environment.filters["note"] = as_note
    environment.filters["licence"] = as_licence
    environment.filters["literal"] = as_literal
    return environment


def render(template: str, metadata: dict[str, Any], **values: Any) -> str:
    """Return a card: `metadata` as its YAML header, then the template filled with `values`."""
    header = yaml.safe_dump({k: v for k, v in metadata.items() if v}, sort_keys=False)
    return f"---\n{header}---\n\n{_environment().get_template(template).render(values)}"


def published_wrappers(folder: Path) -> dict[str, str]:
    """Return, by expert, the prompt wrappers in the config that was just written."""
    config = json.loads((folder / "config.json").read_bytes())
    forms = ((expert["name"], expert["prompt_form"]) for expert in config.get("experts", ()))
    return {name: form["wrapper"] for name, form in forms if form and form["wrapper"]}


def write_card(folder: Path, report: Report) -> None:
    """Write the card and its pictures, and warn in the report if the licences differ."""
    parents = [report.base, *report.experts]
    if (warning := licence_warning(parents)) and warning.text not in report.warnings:
        report.add_warnings(warning)
    config = json.loads((folder / "config.json").read_bytes())
    sources = (parent.source for parent in [report.base, *report.first_experts])
    hub_ids = [source.partition("@")[0] for source in sources if source]
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        **licence_metadata(parents),
        "base_model": list(dict.fromkeys(hub_ids)),
        "base_model_relation": "merge",
        "tags": ["merge", "mediator-hf"],
    }
    frames = (config.get("router") or {}).get("frames", ())
    card = render(
        "merged.md.jinja",
        metadata,
        report=report,
        config=config,
        repo=UNNAMED,
        caveat=CAVEAT,
        wrappers=list(published_wrappers(folder).items()),
        most_rows=MOST_ROWS,
        frames=any(any(frame.values()) for frame in frames),
        unlicensed=without_licence(parents),
        oldest_transformers=OLDEST_TRANSFORMERS,
        routed=config["model_type"] == MediatorConfig.model_type,
        remote_code="auto_map" in config,
        chat=(folder / "chat_template.jinja").exists(),
        recipe=(folder / RECIPE_FILE).read_text(encoding="utf-8").strip(),
        pictures=draw_plots(folder, report),
    )
    (folder / CARD).write_text(card, encoding="utf-8")


def named(card: str, repo_id: str) -> str:
    """Return the card with a usage snippet that loads `repo_id`."""
    return card.replace(UNNAMED, json.dumps(repo_id))
