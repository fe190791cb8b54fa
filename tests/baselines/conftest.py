"""Build each baseline's merge once, from a pool whose prompts have responses."""

import dataclasses
import functools

import pytest
import tiny
import torch

import mediator_hf
import mediator_hf.baselines.registration
from mediator_hf.recipe_table import READ_BY

QUICK = {"steps": 2, "calibration_tokens": 100}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def pool(tiny_pool, tmp_path_factory):
    """pool(family, dtype) is a base with three fine-tunes, and ten examples for each."""

    @functools.cache
    def made(family="llama", dtype=torch.float32):
        if dtype == torch.float32:
            models = tiny_pool(family)
        else:
            models = tiny.make_pool(tmp_path_factory.mktemp(family), family, dtype=dtype)
        examples = {
            name: [{"prompt": prompt, "response": " " + prompt} for prompt in prompts[:10]]
            for name, prompts in models.prompts.items()
        }
        return dataclasses.replace(models, prompts=examples)

    return made


@pytest.fixture
def merged(pool, shared_folder, no_self_check, monkeypatch):
    """merged(recipe, family, dtype, **options) is the folder of a merge of that pool."""
    # These tests take whatever route the router gives, so its head need not converge.
    monkeypatch.setattr("mediator_hf.routing.mlp.MOST_ROUNDS", 1)

    def made(recipe, family="llama", dtype=torch.float32, **options):
        options = {key: QUICK[key] for key in QUICK if recipe in READ_BY[key]} | options

        def build(place):
            inputs = vars(pool(family, dtype))
            mediator_hf.merge(out=place / "out", recipe=recipe, **inputs, **options)

        key = "baseline", recipe, family, dtype, sorted(options.items())
        return shared_folder(key, build) / "out"

    return made
