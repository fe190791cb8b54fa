"""Merged tiny models, built once and shared by every test. Copy one before changing it."""

import functools

import pytest
import tiny
from oracles import QUICK, load
from routers import beside_router, save_encoder

from mediator_hf import merge


@pytest.fixture(scope="session")
def tiny_pool(tmp_path_factory):
    """tiny_pool(family) is a base with three fine-tunes."""
    return functools.cache(lambda family: tiny.make_pool(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_merge(tiny_pool, tmp_path_factory):
    """tiny_merge(recipe, family, **options) is the folder of a merged model."""

    @functools.cache
    def folder(recipe, family="llama", **options):
        pool, out = tiny_pool(family), tmp_path_factory.mktemp(recipe) / "merged"
        prompts = {
            name: [{"prompt": prompt, "response": prompt[:4]} for prompt in own]
            for name, own in pool.prompts.items()
        }
        options = QUICK | {"prompts": prompts} | options
        if recipe == "auto":
            options.setdefault("budget", beside_router(0.1))
        if recipe == "paper":
            # Among three layers of equal noise the published rule may pick none.
            options.setdefault("routed_layers", (0, 2))
        merge(base=pool.base, experts=pool.experts, recipe=recipe, out=out, **options)
        return out

    return folder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("private-encoder"))


@pytest.fixture(scope="session")
def with_encoder(tiny_merge, tiny_encoder):
    """An auto merge whose router reads with the tiny encoder."""
    return tiny_merge("auto", router=tiny_encoder, budget=beside_router(0.3))


@pytest.fixture(scope="session")
def lossless_model(tiny_merge):
    return load(tiny_merge("lossless"))


@pytest.fixture(scope="session")
def paper_model(tiny_merge):
    return load(tiny_merge("paper"))
