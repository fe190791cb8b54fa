"""The model card of a merged repository."""

from pathlib import Path

from mediator_hf.merging.report import Report


def write_card(folder: Path, report: Report) -> None:
    (folder / "README.md").write_text(f"```\n{report}\n```\n", encoding="utf-8")
