"""What the parents' licences mean for a merge's card."""

from collections.abc import Sequence
from pathlib import Path

from mediator_hf.notes import Note
from mediator_hf.runtime.loading import LICENCE_FILES

from .report import ExpertReport
from .router_report import EncoderReport

ENCODER_NOTICE = "LICENSE-router.txt"
USUAL_TEXTS = Path(__file__).with_name("licence_texts")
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


def encoder_notice(encoder: EncoderReport, folder: Path) -> str:
    """Says where the router's encoder is from, and gives its terms: its own, or the usual text."""
    stated = f"under the licence {encoder.license}" if encoder.license else "with no stated licence"
    heading = (
        f"The tensors named router.encoder.* are {encoder.source or 'a local sentence encoder'}, "
        f"which is published {stated}. They were changed by rounding them to fewer bits."
    )
    own = sorted(path for name in LICENCE_FILES for path in folder.glob(name) if path.is_file())
    usual = (path for path in USUAL_TEXTS.glob("*.txt") if path.stem == encoder.license)
    terms = (path.read_text(encoding="utf-8", errors="replace") for path in own or usual)
    return "\n\n".join([heading, *terms])


def write_encoder_notice(folder: Path, notice: str | None) -> None:
    if notice is None:
        (folder / ENCODER_NOTICE).unlink(missing_ok=True)
    else:
        (folder / ENCODER_NOTICE).write_text(notice, encoding="utf-8")
