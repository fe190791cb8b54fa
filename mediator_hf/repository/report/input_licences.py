"""Read each input's licence files and custom terms, so that they travel with the merge."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source
from mediator_hf.notes import one_line
from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.files import LICENCE_FILES

from .licences import ENCODER_NOTICE
from .report import ExpertReport

KEYWORD = re.compile(r"(?<![a-z])(licen[cs]e|notice|use_policy|copying)(?![a-z])", re.IGNORECASE)
NOT_PROSE = (".py", ".json", ".jsonl", ".safetensors", ".bin")
LARGEST_FILE, LONGEST_NAME, LONGEST_LINK = 10_000_000, 200, 2000


def _field(source: Source, key: str, length: int) -> str | None:
    value = source.card().get(key)
    return one_line(value, length) or None if isinstance(value, str) else None


def _read(source: Source, name: str) -> bytes:
    with reading(f"{name} of {source.hub_id or source.folder}"):
        if source.hub_id and not (source.folder / name).exists():
            hf_hub_download(source.hub_id, name, revision=source.revision)
        return (source.folder / name).read_bytes()


def _carried_name(name: str, owner: str) -> tuple[str, str]:
    """Return a stem and a suffix that fit LICENCE_FILES. Only an expert's stem names its owner."""
    path = Path(re.sub(r"[^\w.-]", "_", name)[:100])
    keyword = KEYWORD.match(path.stem)
    stem = keyword[0].upper() + path.stem[keyword.end() :] if keyword else f"LICENSE-{path.stem}"
    return stem if owner == BASE_NAME else f"{stem}-of-{owner}", path.suffix


@dataclass
class LicenceFiles:
    """The contents of a merge's licence files, by name. Inputs with the same text share a file."""

    contents: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        paths = sorted(path for pattern in LICENCE_FILES for path in folder.glob(pattern))
        files = (path for path in paths if path.is_file() and path.name != ENCODER_NOTICE)
        return cls({path.name: path.read_bytes() for path in files})

    def take(self, owner: str, source: Source) -> dict[str, Any]:
        """Add an input's files, and return the fields of its report that describe its terms."""
        link = _field(source, "license_link", LONGEST_LINK)
        linked = (link or "").removeprefix("./")
        names = {
            name: self._add(_read(source, name), *_carried_name(name, owner))
            for name, size in sorted(source.sizes.items())
            if (KEYWORD.search(name) or name == linked)
            and 0 < size <= LARGEST_FILE
            and not name.endswith(NOT_PROSE)
        }
        is_address = link and link.startswith(("https://", "http://"))
        return {
            "license_name": _field(source, "license_name", LONGEST_NAME),
            "license_link": link if is_address else names.get(linked),
            "license_files": list(dict.fromkeys(names.values())),
        }

    def _add(self, content: bytes, stem: str, suffix: str) -> str:
        for name, known in self.contents.items():
            if known.split() == content.split():
                return name
        # Some file systems ignore case.
        taken = {name.lower() for name in [*self.contents, ENCODER_NOTICE]}
        name, number = stem + suffix, 1
        while name.lower() in taken:
            name = f"{stem}-{(number := number + 1)}{suffix}"
        self.contents[name] = content
        return name

    def drop(self, leaving: ExpertReport, staying: list[ExpertReport]) -> None:
        kept = {name for parent in staying for name in parent.license_files}
        for name in set(leaving.license_files) - kept:
            self.contents.pop(name, None)

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).write_bytes(content)
