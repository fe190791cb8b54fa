"""Refuse a merge in which an expert would not answer as it does alone, unless told to go on."""

from collections.abc import Collection, Iterable

from mediator_hf.notes import Note, first_lines
from mediator_hf.options import Loss
from mediator_hf.repository.report.report import Report
from mediator_hf.runtime.errors import CheckpointError

# A note of one of these kinds admits a loss, which this value of `accept_loss` allows.
LOSSES: dict[str, Loss] = {
    "tokenizer": "tokenizer",
    "added_words": "tokenizer",
    "lost_template": "chat_template",
    "generation_settings": "generation_settings",
    "changed_tower": "tower",
    "lost_adapter": "adapter",
    "custom_code": "own_code",
    "self_check": "self_check",
}


def refuse_losses(
    notes: Iterable[Note],
    accepted: Collection[Loss],
    error: type[CheckpointError] = CheckpointError,
) -> None:
    """Raise one error that names every loss which the user has not accepted."""
    refused = [note for note in notes if note.kind in LOSSES and LOSSES[note.kind] not in accepted]
    if not refused:
        return
    names = ",".join(dict.fromkeys([*accepted, *(LOSSES[note.kind] for note in refused)]))
    lines = first_lines([note.text for note in refused])
    if len(lines) > 1:
        lines.insert(0, f"{len(refused)} problems:")
    raise error("\n- ".join(lines) + f"\nTo merge all the same, pass --accept-loss {names}")


def record_notes(report: Report, notes: Collection[Note]) -> None:
    """Add notes to a report. Those that admit a loss are warnings, which the card shows too."""
    report.add_notes(*(note for note in notes if note.kind not in LOSSES))
    report.add_warnings(*(note for note in notes if note.kind in LOSSES))
