"""Refuses a merge in which an expert would not answer as it does alone, unless told to go on."""

from collections.abc import Collection, Iterable

from mediator_hf.notes import Note
from mediator_hf.options import Loss
from mediator_hf.repository.report.report import Report
from mediator_hf.runtime.errors import CheckpointError

# By the kind of a note that admits a loss, the value of `accept_loss` that allows it.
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
    lines = [f"{len(refused)} problems:", *refused] if len(refused) > 1 else refused
    raise error("\n- ".join(lines) + f"\nTo merge all the same, pass --accept-loss {names}")


def record_notes(report: Report, notes: Iterable[Note]) -> None:
    """Add notes to a report. Those that admit a loss are warnings, which the card shows too."""
    for note in notes:
        (report.warnings if note.kind in LOSSES else report.notes).append(note)
