"""Find a merge's experts, prompts and descriptions in folders, so that nobody need list them."""

# Unlike pathlib, os.path answers "no" for a name that is too long or not permitted.
# ruff: noqa: PTH110, PTH112, PTH113

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from mediator_hf.notes import first_lines, natural_order
from mediator_hf.prompts.source import is_file_name
from mediator_hf.recipe_table import READ_BY
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.wording import BASE_NAME, some
from mediator_hf.validation import escaped, user_path

DESCRIPTION_FILE = "description.txt"
# One of these marks a model. If the rest of it is missing, the merge says what is wrong.
MODEL_FILE = re.compile(
    r"adapter_config\.json|.*\.gguf|(adapter_model|model|pytorch_model).*\.(safetensors|bin)"
)
CHECKPOINT = re.compile(r"checkpoint-\d+")
# A Trainer that is stopped while it saves may leave a tmp-checkpoint.
LITTER = re.compile(
    r"[.$].*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|lost\+found|System Volume Information"
    r"|tmp-checkpoint-\d+"
)
DEEPEST, MOST_FOLDERS, LONGEST_NAME = 3, 2000, 64


def expert_name(file_name: str) -> str:
    """Return the nearest name that an expert may have, which is empty if no letter is left."""
    letters = unicodedata.normalize("NFKD", file_name)
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return re.sub(r"[^A-Za-z0-9_-]+", "-", plain).strip("-_")[:LONGEST_NAME]


def _refuse_folder(error: OSError) -> NoReturn:
    message = f"cannot read the folder {error.filename}: {error.strerror}"
    raise OptionError(escaped(message)) from error


def _entries(folder: Path) -> list[Path]:
    try:
        paths = [path for path in folder.iterdir() if not LITTER.fullmatch(path.name)]
    except OSError as error:
        _refuse_folder(error)
    return sorted(paths, key=lambda path: (natural_order(path.name), path.name))


def _models_in(folder: Path) -> list[Path]:
    """Return `folder` if it holds a model, and otherwise the folders inside it that do."""
    found = []
    for root, folders, files in islice(os.walk(folder, onerror=_refuse_folder), MOST_FOLDERS):
        is_model = any(map(MODEL_FILE.fullmatch, files))
        if is_model:
            found.append(Path(root))
        goes_on = not is_model and len(Path(root).relative_to(folder).parts) < DEEPEST
        folders[:] = [name for name in folders if goes_on and not LITTER.fullmatch(name)]
    return sorted(found, key=lambda path: natural_order(str(path)))


def _finished(models: list[Path]) -> Path | None:
    """Return a run's one finished model, or else its latest checkpoint. None means ambiguous."""
    if final := [path for path in models if not CHECKPOINT.fullmatch(path.name)]:
        return final[0] if len(final) == 1 else None
    return models[-1] if len({path.parent for path in models}) == 1 else None


def _is_merge(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("report.json", "recipe.yaml"))


def _prompt_files(folder: Path) -> list[Path]:
    files = (path for path in _entries(folder) if is_file_name(path.name))
    return [path for path in files if _stem(path).lower() == "prompts"]


def _stem(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def _is_location(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in str(value)


class PoolFolders:
    """Fills in a merge's option `values` from the folders that they name. Given values outrank.

    Afterwards, `notices` says what was found and what was left out.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.notices: list[str] = []
        self._faults: list[str] = []
        self._found: dict[str, dict[str, str]] = {"experts": {}, "prompts": {}, "describe": {}}
        # These are the experts' names by their folders', which files of prompts may have instead.
        self._by_folder: dict[str, str] = {}
        self._takes_topics = values.get("recipe", "auto") in READ_BY["describe"]

    def fill(self) -> None:
        """Add all that is found to the values, or raise one error that lists every fault."""
        if folder := self._folder("experts_from"):
            self._find_experts(folder)
        if folder := self._folder("prompts_from"):
            self._find_prompts(folder)
        if len(faults := [*map(escaped, self._faults)]) > 1:
            raise OptionError("\n- ".join([f"{len(faults)} problems:", *first_lines(faults)]))
        if faults:
            raise OptionError(faults[0])
        for key, found in self._found.items():
            # A value of another type is left for the options' own checks to refuse.
            if found and isinstance(given := self.values.get(key, {}), Mapping):
                self.values[key] = {**found, **given}

    def _given(self, key: str) -> Mapping[str, Any]:
        return given if isinstance(given := self.values.get(key), Mapping) else {}

    def _folder(self, key: str) -> Path | None:
        if not _is_location(place := self.values.get(key, None) or None):
            return None
        if not os.path.isdir(folder := user_path(str(place))):
            raise OptionError(escaped(f"{key}: {place} is not a folder"))
        return folder.absolute()

    def _notice(self, text: str, names: Iterable[str]) -> None:
        if listed := some(names, 8):
            self.notices.append(escaped(f"{text}: {listed}."))

    def _find_experts(self, folder: Path) -> None:
        entries = _entries(folder)
        is_a_run = any(CHECKPOINT.fullmatch(path.name) for path in entries)
        if is_a_run or any(
            path.name in ("adapter_config.json", "model.safetensors") for path in entries
        ):
            raise OptionError(
                escaped(f"experts_from: {folder} holds one fine-tune or its checkpoints. ")
                + "Give the folder above it, or give it as --expert NAME=FOLDER"
            )
        given = self._given_by_folder()
        left_out, unfinished, owners = [], [], dict[str, Path]()
        for entry in entries:
            name = expert_name(entry.name)
            if models_by_name := given.get(Path(os.path.realpath(entry))):
                for chosen, place in models_by_name.items():
                    self._take_texts(chosen, entry if len(models_by_name) == 1 else place, place)
            elif name in self._given("experts"):
                if name not in given.get(Path(os.path.realpath(folder)), ()):
                    self._take_texts(name, entry)
            elif os.path.isfile(entry) or _is_merge(entry) or not (models := _models_in(entry)):
                if not (is_file_name(entry.name) and self.values.get("prompts_from")):
                    left_out.append(entry.name)
            elif (model := _finished(models)) is None:
                inside = some(str(path.relative_to(entry)) for path in models)
                self._choose_for(entry, f"holds several models ({inside})")
            elif name.lower() == BASE_NAME and not self.values.get("base"):
                self.values["base"] = str(model)
                self.notices.append(escaped(f"The base is {model}."))
            elif not name or name.lower() == BASE_NAME:
                self._choose_for(entry, "has a name that no expert can take")
            elif (other := owners.setdefault(name.lower(), entry)) != entry:
                self._choose_for(entry, f"and {other.name} would both be called {name}")
            else:
                self._found["experts"][name] = str(model)
                self._take_texts(name, entry, model)
                if CHECKPOINT.fullmatch(model.name):
                    unfinished.append(str(model.relative_to(folder)))
        if not (owners or self._faults or self._given("experts")):
            raise OptionError(
                escaped(f"experts_from: no folder in {folder} holds a model or adapter")
            )
        names = {entry.name: expert_name(entry.name) for entry in owners.values()}
        self.notices.append(escaped(f"Found {len(owners):,} experts in {folder}."))
        self._notice("Renamed", (f"{old} to {new}" for old, new in names.items() if old != new))
        self._notice("Took the latest checkpoint where there is no final model", unfinished)
        self._notice("Left out, as they hold no fine-tune", left_out)

    def _given_by_folder(self) -> dict[Path, dict[str, Path]]:
        """Return the given models that are local, by name, under each folder that they lie in."""
        by_folder: dict[Path, dict[str, Path]] = {}
        for name, place in {**self._given("experts"), BASE_NAME: self.values.get("base")}.items():
            if _is_location(place) and os.path.exists(user_path(place)):
                model = Path(os.path.realpath(user_path(place)))
                for folder in (model, *model.parents):
                    by_folder.setdefault(folder, {})[str(name)] = model
        return by_folder

    def _choose_for(self, entry: Path, fault: str) -> None:
        self._faults.append(f"experts_from: {entry} {fault}; name it with --expert NAME=FOLDER")

    def _take_texts(self, name: str, *folders: Path) -> None:
        """Record an expert's prompts and description. Those in a later folder outrank."""
        folders = tuple(filter(os.path.isdir, dict.fromkeys(folders)))
        if name == BASE_NAME or not folders:
            return
        self._by_folder[folders[0].name.lower()] = name
        for folder in folders:
            self._take_prompts(name, _prompt_files(folder))
            for path in _entries(folder) if self._takes_topics else ():
                if path.name.lower() == DESCRIPTION_FILE:
                    self._take_description(name, path)

    def _take_description(self, name: str, path: Path) -> None:
        try:
            self._found["describe"][name] = " ".join(path.read_text("utf-8-sig").split())
        except UnicodeDecodeError:
            self._faults.append(f"{path} is not UTF-8 text; save it as UTF-8")
        except OSError as error:
            self._faults.append(f"cannot read {path}: {error.strerror}")

    def _take_prompts(self, name: str, files: list[Path]) -> None:
        if len(files) > 1 and name not in self._given("prompts"):
            self._faults.append(
                f"prompts: {some(map(str, files))} could each be those of {name}; keep one, or "
                f"choose with --prompts {name}=FILE"
            )
        elif files:
            self._found["prompts"][name] = str(files[0])

    def _find_prompts(self, folder: Path) -> None:
        experts = [*self._found["experts"], *map(str, self._given("experts"))]
        names = self._by_folder | {name.lower(): name for name in experts}
        if self._takes_topics:
            names[BASE_NAME] = BASE_NAME
        files: dict[str, list[Path]] = {}
        strays = []
        for path in (path for path in _entries(folder) if is_file_name(path.name)):
            stem = _stem(path)
            if name := names.get(stem.lower()) or names.get(expert_name(stem).lower()):
                files.setdefault(name, []).append(path)
            else:
                strays.append(path.name)
        if not files and experts:
            self._faults.append(
                f"prompts_from: no file in {folder} has an expert's name, such as "
                f"{experts[0]}.jsonl"
            )
        for name, paths in files.items():
            self._take_prompts(name, paths)
        self._notice(f"These files in {folder} have no expert's name", strays)
