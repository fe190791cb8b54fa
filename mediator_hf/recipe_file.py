"""Reads a YAML recipe within limits, and anchors its paths to the file's folder."""

# Unlike pathlib, os.path answers "no" for a name that is too long or not permitted.
# ruff: noqa: PTH110, PTH111

import os
import re
from pathlib import Path
from typing import Any

import yaml

from mediator_hf.prompts.source import HUB_ID, is_file_name
from mediator_hf.runtime.errors import OptionError

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 100_000


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the options to type: YAML reads `no` as false and `010` as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in found if tag.endswith((":null", ":merge"))]
        for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_depth(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} deep", event.start_mark)


def _check_nodes(root: yaml.Node) -> None:
    """Refuse repeated keys, and aliases that expand past the limit or without end."""
    pending, count = [root], 0
    while pending:
        node = pending.pop()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            keys = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _refusal("a key must be plain text", key.start_mark)
                if key.value in keys:
                    raise _refusal(f"the key {key.value!r} appears twice", key.start_mark)
                keys.add(key.value)
                children.append(value)
        count += len(children)
        if count > MAX_VALUES:
            raise _refusal(f"over {MAX_VALUES:,} values with aliases expanded", node.start_mark)
        pending += children


def _parse(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise OptionError(f"{path}: a recipe may have at most {MAX_BYTES:,} bytes")
        text = content.decode("utf-8-sig")
        _check_depth(text)
        loader = _TextLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_nodes(root)
        return loader.construct_document(root)
    except OSError as error:
        raise OptionError(f"cannot read the recipe {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OptionError(f"{path}{line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise OptionError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from error


def _anchor(place: object, recipe: Path) -> object:
    """A path is relative to the recipe. What looks like a Hub id and is not there stays an id."""
    if not isinstance(place, str) or not place:
        return place
    beside = recipe.absolute().parent / os.path.expanduser(place)
    if os.path.exists(beside) or is_file_name(place) or not re.fullmatch(HUB_ID, place):
        return str(beside)
    if os.path.exists(place):
        raise OptionError(
            f"{recipe}: '{place}' is in the current folder, but paths are relative to the recipe "
            f"file and {beside} does not exist"
        )
    return place


def read_recipe(path: Path) -> dict[str, Any]:
    """The file's options, not yet validated. An option with an empty value is left out."""
    document = _parse(path)
    if not isinstance(document, dict):
        raise OptionError(f"{path}: a recipe is a YAML mapping with keys such as base and experts")
    values = {str(key): value for key, value in document.items() if value is not None}
    for key in {"base", "router"} & values.keys():
        if (key, values[key]) != ("router", "centre"):
            values[key] = _anchor(values[key], path)
    for key in ("experts", "prompts"):
        if isinstance(values.get(key), dict):
            values[key] = {
                name: place | {"source": _anchor(place.get("source"), path)}
                if key == "prompts" and isinstance(place, dict)
                else _anchor(place, path)
                for name, place in values[key].items()
            }
    return values
