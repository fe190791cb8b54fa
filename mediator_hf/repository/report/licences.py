"""Work out what the inputs' licences mean for a merge's card."""

import re
from collections.abc import Sequence
from pathlib import Path

from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.files import LICENCE_FILES
from mediator_hf.runtime.wording import some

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
# The Hub accepts these as a licence's name and as its link.
HUB_NAME, HUB_LINK = r"[a-z0-9.+-]+", r"https://\S+|LICENSE(\.md)?"


def _tag(parent: ExpertReport) -> str | None:
    tag = " ".join((parent.license or "").lower().split())
    return None if tag in ("", "unknown") else tag


def _texts(parent: ExpertReport) -> set[str]:
    """Return the names of the licence files. Inputs with the same text share a file."""
    return {name for name in parent.license_files if name.startswith(("LICEN", "COPYING"))}


def _states_terms(parent: ExpertReport) -> bool:
    return bool(_tag(parent) or parent.license_name or parent.license_link or _texts(parent))


def _same_terms(first: ExpertReport, second: ExpertReport) -> bool:
    tags = {_tag(first), _tag(second)}
    if None not in tags and tags != {"other"}:
        return len(tags) == 1
    names = [(parent.license_name or "").lower() for parent in (first, second)]
    texts = [_texts(parent) for parent in (first, second)]
    if agreements := [pair[0] == pair[1] for pair in (names, texts) if all(pair)]:
        return all(agreements)
    # The link counts last, since each repository may link to its own copy of one licence.
    if first.license_link or second.license_link:
        return first.license_link == second.license_link
    return names[0] == names[1] and texts[0] == texts[1]


def _holders(parents: Sequence[ExpertReport]) -> list[list[ExpertReport]]:
    """Return the parents that state a licence, in a group for each licence."""
    groups: list[list[list[ExpertReport]]] = []
    alike: dict[object, list[ExpertReport]] = {}
    for parent in filter(_states_terms, parents):
        terms = _tag(parent), parent.license_name, parent.license_link, *sorted(_texts(parent))
        alike.setdefault(terms, []).append(parent)
    # The first of those that state the same terms stands for them all.
    for members in alike.values():
        for group in groups:
            if all(_same_terms(holders[0], members[0]) for holders in group):
                group.append(members)
                break
        else:
            groups.append([members])
    return [[parent for members in group for parent in members] for group in groups]


def licence_label(parent: ExpertReport) -> str | None:
    """Return what people call the licence, as "other" would not tell two custom ones apart."""
    if (tag := _tag(parent)) not in (None, "other"):
        return parent.license
    return parent.license_name or parent.license_link or min(_texts(parent), default=tag)


def without_licence(parents: Sequence[ExpertReport]) -> list[str]:
    return [parent.name for parent in parents if not _states_terms(parent)]


def licence_metadata(parents: Sequence[ExpertReport]) -> dict[str, str | None]:
    """Return the card's licence fields. They speak for the whole merge, so all must agree."""
    holders = _holders(parents)
    if len(holders) > 1:
        return {"license": "other"}
    if without_licence(parents):
        return {}
    tag = next(filter(None, map(_tag, parents)), "other")
    from_hub = any(p.source and _tag(p) == tag for p in parents) and re.fullmatch(HUB_NAME, tag)
    is_listed = tag in USUAL_LICENCES or from_hub
    names = [parent.license_name or "" for parent in parents]
    if not is_listed and tag != "other":
        names.append(tag)
    slugs = (re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-") for name in names)
    links = (parent.license_link or "" for parent in parents)
    return {
        "license": tag if is_listed else "other",
        "license_name": next(filter(None, slugs), None),
        "license_link": next((link for link in links if re.fullmatch(HUB_LINK, link)), None),
    }


def licence_warning(parents: Sequence[ExpertReport]) -> Note | None:
    """Return a warning if the parents have different licences."""
    holders = _holders(parents)
    if len(holders) < 2:
        return None
    listed = "; ".join(
        f"{one_line(licence_label(group[0]) or '')} for {some((p.name for p in group), 10)}"
        for group in holders
    )
    text = f"The licences differ ({listed}). Check that they allow this merge and your use of it."
    return Note(text, "licences", [parent.name for parent in parents if _states_terms(parent)])


def encoder_notice(encoder: EncoderReport, folder: Path, tensors: str) -> str:
    """Return where the encoder is from, and the terms in its `folder` or else the usual text."""
    stated = f"under the licence {encoder.license}" if encoder.license else "with no stated licence"
    heading = (
        f"The tensors named {tensors}.* are {encoder.source or 'a local sentence encoder'}, "
        f"which is published {stated}. They were changed by rounding them to fewer bits."
    )
    given = sorted(path for name in LICENCE_FILES for path in folder.glob(name) if path.is_file())
    usual = (path for path in USUAL_TEXTS.glob("*.txt") if path.stem == encoder.license)
    terms = (path.read_text(encoding="utf-8", errors="replace") for path in given or usual)
    return "\n\n".join([heading, *terms])


def write_encoder_notice(folder: Path, notice: str | None) -> None:
    if notice is None:
        (folder / ENCODER_NOTICE).unlink(missing_ok=True)
    else:
        (folder / ENCODER_NOTICE).write_text(notice, encoding="utf-8")
