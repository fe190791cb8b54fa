"""Read the file of keys that may use only some experts."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import OptionError

MAX_BYTES = 2**20
SHAPE = "needs a `key` and a list of `experts`, all as text, and nothing else"


class LimitedKey(NamedTuple):
    """A `key` that may use only some `experts`. The route log shows its `name`."""

    name: str
    key: str
    experts: tuple[str, ...]


def read_keys(path: Path, main_keys: Collection[str]) -> tuple[LimitedKey, ...]:
    """Return the keys in a YAML file, which has each under its name. No error shows a key."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise OptionError(f"{path} is larger than {MAX_BYTES} bytes")
        # This loader leaves every value as text, so that a key such as 0123 stays as it is typed.
        entries = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise OptionError(f"cannot read the keys in {path}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise OptionError(f"{place}: this is not valid YAML") from None
    if not isinstance(entries, dict):
        raise OptionError(f"{path} must map each client's name to its `key` and `experts`")
    keys, taken = [], {*main_keys}
    for name, entry in entries.items():
        place = f"{path}: {one_line(name, 64)}"
        if not _is_entry(entry):
            raise OptionError(f"{place} {SHAPE}")
        if not is_key(entry["key"]):
            raise OptionError(f"{place} has a key that is empty, or has white space at one end")
        if entry["key"] in taken:
            raise OptionError(f"{place} has the main key, or that of another client")
        taken.add(entry["key"])
        keys.append(LimitedKey(name, entry["key"], tuple(entry["experts"])))
    return tuple(keys)


def is_key(key: str) -> bool:
    """Return whether a header can carry a key. An unset shell variable must not pass for one."""
    return bool(key) and key == key.strip()


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or entry.keys() != {"key", "experts"}:
        return False
    experts = entry["experts"] if isinstance(entry["experts"], list) else []
    return bool(experts) and all(isinstance(text, str) for text in (entry["key"], *experts))
