"""Whatever a release offered still works. Later releases may only add to it."""

import argparse
import importlib
import json
from pathlib import Path

import interface
import pytest
from oracles import load
from pydantic import create_model
from transformers import CONFIG_MAPPING

import mediator_hf

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_text()) for path in HERE.glob("released/*.json")}
# The merge now chooses these for itself. Every call still works, and so do the earlier values.
CHOSEN_DEFAULTS = (
    "calibration_tokens had default 3072, and now has None",
    "device had default 'cpu', and now has 'auto'",
)


@pytest.fixture(scope="module")
def current():
    return interface.listing()


@pytest.mark.parametrize("release", sorted({"1", *RELEASES}))
def test_nothing_released_is_broken(release, current):
    found = interface.breaks(RELEASES[release], current)
    assert [own for own in found if not own.endswith(CHOSEN_DEFAULTS)] == []


def test_the_registration_modules_register():
    for name in ("mediator_hf.registration", "mediator_hf.baselines.registration"):
        importlib.import_module(name)
    for recipe in ("auto", "btx", "wemoe"):
        config = json.loads((HERE / "formats" / "1" / recipe / "config.json").read_text())
        assert config["model_type"] in CONFIG_MAPPING


def test_a_loaded_model_has_the_attributes_that_the_manual_names():
    model = load(HERE / "formats" / "1" / "auto", top_k=1)
    assert isinstance(model, mediator_hf.MediatorForCausalLM)
    assert isinstance(model.config, mediator_hf.MediatorConfig)
    assert model.config.top_k == 1
    assert model.backbone.config.model_type == model.config.text_config.model_type


def test_a_removed_name_is_noticed(monkeypatch):
    monkeypatch.setattr(mediator_hf, "__all__", sorted({*mediator_hf.__all__} - {"refresh"}))
    monkeypatch.delattr(mediator_hf.Route, "leaders")
    found = interface.breaks(RELEASES["1"], interface.listing())
    assert {"mediator_hf: refresh is gone", "Route: leaders is gone"} <= set(found)


@pytest.mark.parametrize(
    ("later", "complaint"),
    [
        (lambda a, b=1, new=0, *, c, d=2, newer=0, **rest: 0, None),
        (lambda a=0, b=1, c=0, *, d=2, **options: 0, None),
        (lambda a, *, c, d=2, **options: 0, "b is gone"),
        (lambda a, b=1, *, renamed=0, d=2, **options: 0, "c is gone"),
        (lambda a, b=1, *, c, d=2: 0, "** is gone"),
        (lambda a, new=0, b=1, *, c, d=2, **options: 0, "b had position 1, and now has 2"),
        (lambda a, *, b=1, c, d=2, **options: 0, "b had position 1, and now has None"),
        (lambda a, /, b=1, *, c, d=2, **options: 0, "a had keyword True, and now has None"),
        (lambda a, b=1, *, c, d=3, **options: 0, "d had default 2, and now has 3"),
        (lambda a, b=1, *, c, d, **options: 0, "d is now required"),
        (lambda a, b=1, *, c, d=2, new, **options: 0, "new is new and required"),
    ],
)
def test_changes_to_a_function_are_judged(later, complaint):
    def listed(function):
        return dict(interface.function_entries("f", function))

    found = interface.breaks(listed(lambda a, b=1, *, c, d=2, **options: 0), listed(later))
    assert found[:1] == ([f"f(): {complaint}"] if complaint else [])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"--new": {}, "more": {"nargs": "?"}, "--out": {}}, None),
        ({"--format": {"choices": "abc", "default": "a"}}, None),
        ({"--format": {"choices": "a", "default": "a"}}, "--format no longer takes b"),
        ({"--format": {"choices": "ab"}}, "--format had default 'a', and now has None"),
        ({"--out": None}, "--out is gone"),
        ({"--out": {"action": "store_true"}}, "--out had takes one value, and now has no value"),
        ({"--new": {"required": True}}, "--new is new and required"),
        ({"more": {}}, "argument 2 is new and required"),
    ],
)
def test_changes_to_a_command_are_judged(change, complaint):
    def listed(arguments):
        parser = argparse.ArgumentParser()
        for name, options in arguments.items():
            if options is not None:
                parser.add_argument(name, **options)
        return dict(interface.command_entries("verb", parser))

    first = {"model": {}, "--out": {"required": True}}
    first["--format"] = {"choices": "ab", "default": "a"}
    found = interface.breaks(listed(first), listed(first | change))
    assert found == ([f"verb: {complaint}"] if complaint else [])


def test_a_changed_default_of_a_recipe_key_is_noticed():
    first, later = (
        dict(interface.option_entries("keys", create_model("Keys", budget=own)))
        for own in ((float, 0.15), (float, 0.2))
    )
    assert interface.breaks(first, later) == ["keys: budget had default 0.15, and now has 0.2"]
