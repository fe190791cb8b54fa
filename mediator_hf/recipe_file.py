"""Read a YAML recipe within limits, and anchor its paths to the file's folder."""

# Unlike pathlib, os.path answers "no" for a name that is too long or not permitted.
# ruff: noqa: PTH110, PTH111

import os
import re
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mediator_hf.prompts.source import HUB_ID, is_file_name
from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import escaped

# This holds the recipe that a merge writes for the most experts, each with a description.
MAX_BYTES = 4_000_000
MAX_DEPTH = 16
MAX_VALUES = 100_000
MAX_CHARACTERS = 10_000_000
TYPED_TAGS = ("bool", "int", "float")
MAX_TYPED_CHARACTERS = 100


class _TextLoader(yaml.SafeLoader):
    """A loader that leaves scalars as text, since YAML reads `no` as false and `010` as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in found if tag.endswith((":null", ":merge"))]
        for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors = {  # noqa: RUF012
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.rpartition(":")[2] in (*TYPED_TAGS, "str", "null", "seq", "map")
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Refuse a value that does not fit its tag, on which PyYAML fails in many ways."""
        if (kind := node.tag.rpartition(":")[2]) not in TYPED_TAGS:
            return super().construct_object(node, deep)
        if isinstance(node, yaml.ScalarNode) and len(node.value) <= MAX_TYPED_CHARACTERS:
            with suppress(LookupError, ValueError, ArithmeticError):
                return super().construct_object(node, deep)
        shown = reprlib.repr(node.value) if isinstance(node, yaml.ScalarNode) else "this"
        raise _refusal(f"{shown} is not a valid !!{kind}", node.start_mark)


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_events(text: str) -> None:
    """Refuse a document that is too deep or long, before building it can overflow the stack."""
    depth = values = 0
    for event in yaml.parse(text, _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} deep", event.start_mark)
        # A mapping's keys are events too.
        if values > 2 * MAX_VALUES:
            raise _refusal(f"over {MAX_VALUES:,} values", event.start_mark)


def _values(node: yaml.MappingNode) -> list[yaml.Node]:
    """Return a mapping's values, and refuse keys that are repeated or are not text."""
    keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal("a key must be plain text", key.start_mark)
        if key.value in keys:
            raise _refusal(f"the key {key.value[:80]!r} appears twice", key.start_mark)
        keys.add(key.value)
    return [value for _, value in node.value]


def _expanded(root: yaml.Node) -> list[yaml.Node]:
    """Return every node once for each use, and refuse aliases that expand past a limit."""
    nodes, characters = [(root, 0)], 0
    for node, depth in nodes:
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif isinstance(node, yaml.MappingNode):
            nodes += [(value, depth + 1) for value in _values(node)]
            characters += sum(len(key.value) for key, _ in node.value)
        else:
            nodes += [(item, depth + 1) for item in node.value]
        if len(nodes) > MAX_VALUES:
            raise _refusal(f"over {MAX_VALUES:,} values with aliases expanded", node.start_mark)
        if characters > MAX_CHARACTERS:
            problem = f"over {MAX_CHARACTERS:,} characters with aliases expanded"
            raise _refusal(problem, node.start_mark)
        if depth > MAX_DEPTH:
            problem = f"nested more than {MAX_DEPTH} deep with aliases expanded"
            raise _refusal(problem, node.start_mark)
    return [node for node, _ in nodes]


def _break_template_lines(node: yaml.MappingNode) -> None:
    """Turn \\n in a template into a line break, unless its YAML style can write one itself."""
    for index, (key, value) in enumerate(node.value):
        if key.value != "template" or not isinstance(value, yaml.ScalarNode):
            continue
        if value.style != '"' and not (value.style == "|" and "\n" in value.value.strip()):
            text = value.value.replace("\\n", "\n")
            node.value[index] = key, yaml.ScalarNode(value.tag, text, value.start_mark, style='"')


def _advice(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return a hint for a slip that cannot be seen, or that PyYAML's message does not explain."""
    line = error.problem_mark.line if error.problem_mark else 0
    near = "\n".join(text.splitlines()[max(0, line - 1) : line + 1])
    if not isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
        return ""
    if "\xa0" in near:
        return "; a no-break space stands here or on the line above, where YAML needs a plain one"
    if "'\\t'" in str(error.problem):
        return "; indent with spaces, not tabs"
    if "escape" in str(error.problem):
        return "; put a value with backslashes, such as a Windows path, in single quotes"
    if "template" in near or "mapping values" in str(error.problem):
        return "; check the indentation, and put a value with ': ' or braces in straight quotes"
    return ""


def _parse(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise OptionError(f"{path}: a recipe may have at most {MAX_BYTES:,} bytes")
        text = content.decode("utf-8-sig")
        _check_events(text)
        loader = _TextLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        for node in _expanded(root):
            if isinstance(node, yaml.MappingNode):
                _break_template_lines(node)
        return loader.construct_document(root)
    except OSError as error:
        raise OptionError(f"cannot read the recipe {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = escaped(str(error.problem)[:300])
        raise OptionError(f"{path}{line}: {problem}{_advice(error, text)}") from error
    except OptionError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise OptionError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from error


def _anchor(place: object, recipe: Path) -> object:
    """Resolve a path from the recipe's folder. A Hub id that names no file there stays an id."""
    if not isinstance(place, str) or not place:
        return place
    if any(letter < " " or "\ud800" <= letter <= "\udfff" for letter in place.rstrip("\n")):
        raise OptionError(
            f"{recipe}: {reprlib.repr(place)} holds a control character. Put a value with "
            "backslashes, such as a Windows path, in single quotes"
        )
    beside = recipe.absolute().parent / os.path.expanduser(place)
    if os.path.exists(beside) or is_file_name(place) or not re.fullmatch(HUB_ID, place):
        return str(beside)
    if os.path.exists(place):
        raise OptionError(
            f"{recipe}: '{place}' is in the current folder, but paths are relative to the recipe "
            f"file and {beside} does not exist"
        )
    return place


def _anchor_prompts(source: object, recipe: Path) -> object:
    """Anchor a source of prompts, which is a location or a mapping that has one."""
    if isinstance(source, dict):
        return source | {"source": _anchor(source.get("source"), recipe)}
    return _anchor(source, recipe)


def read_recipe(path: Path) -> dict[str, Any]:
    """Return the file's options, not yet validated. An option with an empty value is left out."""
    document = _parse(path)
    if not isinstance(document, dict):
        raise OptionError(f"{path}: a recipe is a YAML mapping with keys such as base and experts")
    values = {str(key): value for key, value in document.items() if value is not None}
    for key in {"base", "router"} & values.keys():
        if (key, values[key]) != ("router", "centre"):
            values[key] = _anchor(values[key], path)
    for key in {"experts_from", "prompts_from"} & values.keys():
        if isinstance(values[key], str) and values[key]:
            values[key] = str(path.absolute().parent / os.path.expanduser(values[key]))
    for key in ("experts", "prompts", "tune"):
        if isinstance(values.get(key), dict):
            anchor = _anchor if key == "experts" else _anchor_prompts
            values[key] = {name: anchor(place, path) for name, place in values[key].items()}
    return values
