"""What a contributor must do to add a recipe or an encoding."""

import dataclasses

import pytest
import torch
from oracles import load
from pydantic import ValidationError

from mediator_hf import dry_run, merge
from mediator_hf.baselines.static import StaticRecipe, write_static
from mediator_hf.compression.encoders import ENCODERS, encoder_of
from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.recipe_table import RECIPES, RecipeRow, recipe_class
from mediator_hf.recipes.recipe import Recipe
from mediator_hf.runtime.deltas import Delta


class LastExpert(StaticRecipe):
    def run(self, report):
        job = self.job
        with pytest.raises(dataclasses.FrozenInstanceError):
            job.options = None
        with pytest.raises(ValidationError):
            job.options.seed = 1
        *_, last = job.pool.experts.values()
        write_static(job, last.read)


def test_a_class_and_a_row_make_a_recipe(tiny_pool, tmp_path, monkeypatch):
    monkeypatch.setattr("mediator_hf.baselines.static.LastExpert", LastExpert, raising=False)
    monkeypatch.setitem(RECIPES, "last", RecipeRow("baselines.static:LastExpert"))
    pool = tiny_pool("llama")
    options = {"base": pool.base, "experts": pool.experts, "recipe": "last"}
    report = merge(**options, out=tmp_path / "out")
    assert dry_run(**options).output_bytes == report.model_bytes
    expected = load([*pool.experts.values()][-1]).state_dict()
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_states_its_size_and_can_run(name):
    assert issubclass(recipe_class(name), Recipe)
    assert not recipe_class(name).__abstractmethods__


def test_every_encoding_has_one_encoder_and_others_are_refused():
    assert ENCODERS.keys() == Delta.encodings.keys()
    with pytest.raises(ValueError, match="no encoder for 'int3'"):
        encoder_of(Candidate(1, 0.0, "int3"))
