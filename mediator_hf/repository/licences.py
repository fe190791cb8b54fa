"""What the parents' licences mean for a merge's card."""

from collections.abc import Sequence

from mediator_hf.notes import Note

from .report import ExpertReport

# The Hub refuses a card with a licence that is not on its list. It has checked the cards of its own
# repositories, but a local card may say anything, so for those only the usual names pass.
USUAL_LICENCES = frozenset({
    "apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "gpl-3.0", "agpl-3.0", "openrail",
    "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "gemma",
    "llama2", "llama3", "llama3.1", "llama3.2", "llama3.3", "llama4",
})  # fmt: skip


def _holders(parents: Sequence[ExpertReport]) -> dict[str, list[ExpertReport]]:
    holders: dict[str, list[ExpertReport]] = {}
    for parent in parents:
        if parent.license:
            holders.setdefault(" ".join(parent.license.lower().split()), []).append(parent)
    return holders


def licence_tag(parents: Sequence[ExpertReport]) -> str | None:
    """The `license` of the card's metadata: the one that the parents agree on, else "other"."""
    holders = _holders(parents)
    if not holders:
        return None
    (licence, own), *others = holders.items()
    listed = licence in USUAL_LICENCES or (any(p.source for p in own) and "," not in licence)
    return licence if listed and not others else "other"


def licence_warning(parents: Sequence[ExpertReport]) -> Note | None:
    holders = _holders(parents)
    if len(holders) < 2:
        return None
    listed = "; ".join(
        f"{licence} for {', '.join(parent.name for parent in own)}"
        for licence, own in holders.items()
    )
    text = f"The licences differ ({listed}). Check that they allow this merge and your use of it."
    return Note(text, "licences", (parent.name for parent in parents if parent.license))
