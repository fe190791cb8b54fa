"""What a contributor adds: a recipe, an encoding, a note."""

import dataclasses
import json
import shutil

import pytest
import torch
import yaml
from oracles import load
from paths import FORMATS
from pydantic import ValidationError

from mediator_hf import Report, dry_run, inspect, merge, remove
from mediator_hf.baselines.static import StaticRecipe, write_static
from mediator_hf.compression.encoders import ENCODERS, encoder_of
from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.notes import Note
from mediator_hf.recipe_table import RECIPES, RecipeRow, recipe_class
from mediator_hf.recipes.recipe import Recipe
from mediator_hf.runtime.deltas import Delta

FORMAT_1 = FORMATS / "1" / "auto"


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


def test_notes_keep_their_kind_and_experts_whatever_they_say(tiny_merge, tmp_path):
    folder = shutil.copytree(tiny_merge("lossless"), tmp_path / "merged")
    report = Report.model_validate_json((folder / "report.json").read_bytes())
    report.notes = [Note("Il manque des jetons.", "added_tokens", ["math"])]
    report.warnings = [Note("code is weak at math.", "low_fidelity", ["code"])]
    (folder / "report.json").write_text(report.model_dump_json())
    [note] = inspect(folder).notes
    assert (note, note.kind, note.experts) == ("Il manque des jetons.", "added_tokens", ("math",))

    remove(folder, expert="math", out=tmp_path / "fewer")
    left = inspect(tmp_path / "fewer")
    assert [note.kind for note in left.notes] == ["removed", "stale_figures"]
    assert json.loads(left.to_json())["warnings"] == ["code is weak at math."]


def test_a_report_of_bare_sentences_opens_and_forgets_a_removed_expert(tmp_path):
    saved = json.loads((FORMAT_1 / "report.json").read_text())
    assert "details" not in saved
    on_math, on_code, exposed = inspect(FORMAT_1).warnings
    assert [on_math, on_code] == saved["warnings"] and exposed.kind == "exposes_prompts"
    assert (on_math.kind, on_math.experts) == ("low_fidelity", ("math",))
    assert remove(FORMAT_1, expert="math", out=tmp_path / "a").warnings == [on_code, exposed]


def test_a_bare_sentence_belongs_to_its_subject_not_to_every_word():
    notes = ["Kept the chat template of base.", "math ships its own modelling code; it is unused."]
    experts = [{"name": name} for name in ("chat", "code", "math")]
    saved = {"recipe": "auto", "base": {"name": "base"}, "model_bytes": 1, "experts": experts}
    report = Report.model_validate(saved | {"notes": notes})
    assert [note.experts for note in report.notes] == [(), ("math",)]
    assert yaml.safe_load(yaml.safe_dump(report.model_dump()))["notes"] == notes
