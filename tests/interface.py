"""Lists the package's public interface, and says how one listing breaks an earlier one.

At a release, freeze its listing with `python tests/interface.py > tests/released/N.json`.

A listing maps each owner (a function, a class, a command) to its members, and each member to facts:
`required`, `default`, `position`, `keyword`, `takes` and `choices`. A returned object is listed
under the path that reaches it, such as `dry_run() result`, since its class has no public name.
"""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import json
import tempfile
from pathlib import Path
from typing import ClassVar, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from transformers import PreTrainedConfig

import mediator_hf
from mediator_hf.cli import build_parser
from mediator_hf.evaluation.settings import Settings
from mediator_hf.options import MergeOptions, load_options
from mediator_hf.recipe_table import RECIPES

# Those that the manual tells users to import or run.
MODULES = (
    "mediator_hf.__main__",
    "mediator_hf.baselines.registration",
    "mediator_hf.evaluation.harness",
    "mediator_hf.registration",
)


def is_ours(cls):
    return inspect.isclass(cls) and cls.__module__.startswith("mediator_hf")


def nested_types(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from nested_types(argument)


def parameters(function, bound=False):
    members = {}
    for position, own in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            members["*" if own.kind is own.VAR_POSITIONAL else "**"] = {}
            continue
        facts = {"required": True} if own.default is own.empty else {"default": repr(own.default)}
        if own.kind is not own.KEYWORD_ONLY:
            facts["position"] = position
        if own.kind is not own.POSITIONAL_ONLY:
            facts["keyword"] = True
        members[own.name] = facts
    return members


def returned(path, annotation):
    """The plain data objects that an annotation names."""
    for cls in filter(is_ours, nested_types(annotation)):
        is_data = dataclasses.is_dataclass(cls) or issubclass(cls, BaseModel)
        if is_data and cls.__name__ not in mediator_hf.__all__:
            yield from attributes(path, cls)


def function_entries(path, function, bound=False):
    yield f"{path}()", parameters(function, bound)
    # Under a key of their own, so that attributes are not mistaken for parameters.
    yield from returned(f"{path}() result", get_type_hints(function).get("return"))


def attributes(path, cls):
    members = {}
    for owner in reversed(list(filter(is_ours, cls.__mro__))):
        for name, annotation in inspect.get_annotations(owner, eval_str=True).items():
            if name.startswith("_") or get_origin(annotation) is ClassVar:
                continue
            # A config's defaults are settings, but its format version is meant to rise.
            is_setting = issubclass(cls, PreTrainedConfig) and name != "format_version"
            members[name] = {"default": repr(getattr(cls, name))} if is_setting else {}
            yield from returned(f"{path}.{name}", annotation)
        for name, value in vars(owner).items():
            if name.startswith("_"):
                continue
            if isinstance(value, property | functools.cached_property):
                members[name] = {}
                getter = value.fget if isinstance(value, property) else value.func
                yield from returned(f"{path}.{name}", get_type_hints(getter).get("return"))
            elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                members[name] = {"takes": "a call"}
                method = getattr(cls, name)
                yield from function_entries(f"{path}.{name}", method, inspect.isfunction(value))
    yield path, members


def class_entries(name, cls):
    public = [base for base in cls.__mro__[1:] if base.__name__ in mediator_hf.__all__]
    foreign = [base for base in cls.__mro__[1:-1] if not is_ours(base)]
    # Further up, a library's own bases vary with its version.
    direct = {base for own in filter(is_ours, cls.__mro__) for base in own.__bases__}
    yield f"bases of {name}", {b.__name__: {} for b in public + foreign if b in {*public, *direct}}
    yield from attributes(name, cls)
    if not issubclass(cls, Exception | BaseModel | PreTrainedConfig):
        yield f"{name}()", parameters(cls.__init__, bound=True)


def option_entries(path, model):
    members = {}
    for name, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        facts = {"required": True} if field.is_required() else {"default": repr(default)}
        types = list(nested_types(field.annotation))
        if choices := [v for own in types if get_origin(own) is Literal for v in get_args(own)]:
            facts["choices"] = choices
        members[name] = facts
        for nested in filter(is_ours, types):
            if issubclass(nested, BaseModel):
                yield from option_entries(f"{path}: {name}", nested)
    yield path, members


def complaint(function, *args, **options):
    try:
        function(*args, **options)
    except mediator_hf.MediatorError as error:
        return str(error)
    return None


def keys_of_recipe(recipe):
    """The keys that a recipe accepts, found by trying a value of each kind."""
    given = {"recipe": recipe, "experts": {"a": "./a"}}
    return {
        key: {}
        for key, field in MergeOptions.model_fields.items()
        if key not in given
        and any(
            value is not None and not complaint(load_options, **given, **{key: value})
            for value in (field.default, 1, [0], "a", "{prompt}", "float32", True, {"a": ["text"]})
        )
    }


def keys_of_add():
    """The recipe keys with which `add` gets as far as missing its model."""
    with tempfile.TemporaryDirectory() as folder:
        places = {"source": Path(folder, "a"), "out": Path(folder, "out")}
        add = functools.partial(mediator_hf.add, Path(folder, "absent"), expert="a", **places)
        usual = complaint(add)
        keys = MergeOptions.model_fields
        return {key: {} for key in keys if complaint(add, **{key: None}) == usual}


def command_entries(path, parser):
    members, position = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, verb in action.choices.items():
                yield from command_entries(f"{path} {name}", verb)
            continue
        takes = {0: "no value", None: "one value", "?": "one value"}.get(action.nargs, "values")
        repeats = isinstance(action, argparse._AppendAction)
        facts = {"takes": f"{takes}, repeated" if repeats else takes}
        if action.required:
            facts["required"] = True
        elif action.nargs != 0:
            facts["default"] = repr(action.default)
        if action.choices:
            facts["choices"] = list(action.choices)
        position += not action.option_strings
        members |= dict.fromkeys(action.option_strings or [f"argument {position}"], facts)
    yield path, members


def entries():
    yield "mediator_hf", {name: {} for name in mediator_hf.__all__}
    yield "modules", {name: {} for name in MODULES if importlib.util.find_spec(name)}
    for name in mediator_hf.__all__:
        value = getattr(mediator_hf, name)
        yield from (class_entries if inspect.isclass(value) else function_entries)(name, value)
    yield from option_entries("recipe file", MergeOptions)
    for recipe in RECIPES:
        yield f"recipe {recipe}", keys_of_recipe(recipe)
    yield "options of add", keys_of_add()
    yield from option_entries("options of evaluate", Settings)
    yield from command_entries("mediator", build_parser())


def listing():
    return dict(sorted(entries(), key=lambda entry: entry[0]))


def changes(old, new):
    """How the facts of one member break its callers."""
    if new.get("required") and not old.get("required"):
        yield "is now required"
    for fact in ("default", "position", "keyword", "takes"):
        if fact in old and new.get(fact) != old[fact]:
            yield f"had {fact} {old[fact]}, and now has {new.get(fact)}"
    if "choices" in new:
        lost = [choice for choice in old.get("choices", ["any"]) if choice not in new["choices"]]
        yield from (f"no longer takes {choice}" for choice in lost)


def breaks(released, current):
    """One line for each way in which code written for `released` could fail on `current`."""
    found = []
    for owner, old in released.items():
        if (new := current.get(owner)) is None:
            found.append(f"{owner} is gone")
            continue
        for name in old | new:
            if name not in new:
                found.append(f"{owner}: {name} is gone")
            elif name in old:
                found += [f"{owner}: {name} {text}" for text in changes(old[name], new[name])]
            elif new[name].get("required"):
                found.append(f"{owner}: {name} is new and required")
    return found


def as_json(found):
    """One member a line, so that two releases can be compared with diff."""

    def block(members):
        lines = [f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in members.items()]
        return "{\n" + ",\n".join(lines) + "\n }" if lines else "{}"

    return "{\n" + ",\n".join(f" {json.dumps(k)}: {block(v)}" for k, v in found.items()) + "\n}"


if __name__ == "__main__":
    print(as_json(listing()))
