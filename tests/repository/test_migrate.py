"""What one release or one version of transformers saved, another opens."""

import json
import os
import shutil
import subprocess
import sys

import paths
import pytest
import saved_models
import stored
from oracles import close, load
from published import contents
from safetensors.torch import load_file, save_file

from mediator_hf import MediatorConfig, RepositoryError, add, inspect, refit, remove
from mediator_hf.options import load_options

FORMATS = sorted(paths.FORMATS.iterdir())
# The package is not imported, so the repository's own code runs.
WITH_SHIPPED_CODE = """
import sys, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

folder, expected = sys.argv[1], load_file(sys.argv[2])["written"]
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
assert type(model).__module__.startswith("transformers_modules.")
ids = expected[:, :-4]
mask = (ids != model.generation_config.pad_token_id).long()
assert torch.equal(model.generate(ids, attention_mask=mask, max_new_tokens=4), expected)
"""


def run(python, *arguments, home):
    environment = os.environ | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([python, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("recipe", saved_models.RECIPES)
@pytest.mark.parametrize("saved", FORMATS, ids=lambda path: path.name)
def test_a_released_format_gives_the_outputs_that_it_gave(saved, recipe):
    saved_models.assert_same_outputs(saved / recipe, saved / f"{recipe}.outputs.safetensors")
    assert load_options(saved / recipe / "recipe.yaml").recipe == recipe


@pytest.mark.parametrize("saved", FORMATS[1:], ids=lambda path: path.name)
def test_a_released_sentence_encoder_routes_as_it_did(saved):
    saved_models.assert_same_outputs(saved / "encoder", saved / "encoder.outputs.safetensors")
    assert load_options(saved / "encoder" / "recipe.yaml").describe.keys() == {"code", "qa"}


def test_format_1_is_held_in_every_encoding():
    configs = [MediatorConfig.from_pretrained(FORMATS[0] / name) for name in ("auto", "paper")]
    specs = {spec for config in configs for e in config.experts for spec in e.deltas if spec}
    assert {spec.split(":")[0] for spec in specs} == {"factors", "grid", "int4", "sparse", "whole"}


def test_format_2_is_held_in_every_grid():
    experts = MediatorConfig.from_pretrained(FORMATS[1] / "auto").experts
    grids = {spec for e in experts for spec in e.deltas if spec and spec.startswith("grid")}
    assert {spec.split(":")[1] for spec in grids} == {"1", "2", "4"}


@pytest.mark.parametrize("saved", FORMATS, ids=lambda path: path.name)
def test_a_released_format_can_be_inspected_and_changed(saved, tmp_path, no_self_check):
    folder = shutil.copytree(saved / "auto", tmp_path / "auto")
    report = json.loads((folder / "report.json").read_text())
    assert all(expert["name"] in str(inspect(folder)) for expert in report["experts"])

    assert inspect(folder).settings["format_version"] == int(saved.name)
    pool = saved_models.make_pool(tmp_path)
    remove(folder, expert="math", out=tmp_path / "fewer")
    if saved.name == "1":
        rest = {name: pool["prompts"][name] for name in ("code", "qa")}
        refit(tmp_path / "fewer", prompts=rest, out=tmp_path / "refitted")
        shutil.rmtree(tmp_path / "fewer")
        (tmp_path / "refitted").rename(tmp_path / "fewer")
    newcomer = {"source": pool["experts"]["math"], "prompts": pool["prompts"]["math"]}
    report = add(tmp_path / "fewer", expert="math", **newcomer, out=tmp_path / "again")
    assert report.router.kind == "trained" and report.router.held_out("math").share > 0.8
    assert any("turned into a trained one" in note for note in report.notes) == (saved.name == "2")
    before, after = map(saved_models.outputs, (folder, tmp_path / "again"))
    assert after["logits of code"].equal(before["logits of code"])
    assert contents(folder) == contents(saved / "auto")


@pytest.mark.parametrize("name", ["1/auto", "1/paper", "2/encoder"])
def test_saving_migrates_and_the_ids_are_those_of_the_loaded_model(name, tmp_path):
    folder = shutil.copytree(paths.FORMATS / name, tmp_path / "old")
    model = load(folder)
    assert contents(folder) == contents(paths.FORMATS / name)
    for place in (tmp_path / "new", folder):
        model.save_pretrained(place)
        config = stored.read_config(place)
        assert config["format_version"] == 3
        assert [e["id"] for e in config["experts"]] == [e.id for e in model.config.experts]
        assert inspect(place, verify=True).experts == inspect(paths.FORMATS / name).experts
    saved_models.assert_same_outputs(folder, paths.FORMATS / f"{name}.outputs.safetensors")


def test_an_edit_keeps_the_centres_file_of_format_2(tmp_path):
    remove(FORMATS[1] / "auto", expert="qa", out=tmp_path / "fewer")
    centre = (FORMATS[1] / "auto" / "model-00001-of-00005.safetensors").read_bytes()
    assert (tmp_path / "fewer" / "model.safetensors").read_bytes() == centre


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("expert_names", None, "expert_names"),
        ("prompt_forms", None, "prompt_forms"),
        ("expert_sampling", [], "expert_sampling"),
        ("shared_sampling", None, "shared_sampling"),
        ("deltas", [[None] * 11] * 4, "is not part of this model"),
        ("router", {"kind": "mlp", "classes": [0, 1, 9]}, "router.classes"),
    ],
)
def test_a_damaged_config_of_format_2_is_named(tmp_path, field, value, named):
    folder = shutil.copytree(FORMATS[1] / "paper", tmp_path / "old")
    (folder / "config.json").write_text(json.dumps(stored.read_config(folder) | {field: value}))
    with pytest.raises(RepositoryError, match=named):
        load(folder)


@pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="run by `make test-versions`")
def test_what_another_version_of_transformers_saved(tmp_path):
    saved, home = tmp_path / "saved", tmp_path / "home"
    run(os.environ["OTHER_PYTHON"], paths.SUPPORT / "saved_models.py", saved, home=home)
    written_by = json.loads((saved / "auto" / "config.json").read_text())["transformers_version"]
    assert written_by != sys.modules["transformers"].__version__
    for recipe in saved_models.RECIPES:
        expected = saved / f"{recipe}.outputs.safetensors"
        saved_models.assert_same_outputs(saved / recipe, expected)
        run(sys.executable, "-c", WITH_SHIPPED_CODE, saved / recipe, expected, home=home)


def test_a_variant_that_format_2_saved_opens(tmp_path):
    source, weights = FORMATS[1] / "paper", shutil.ignore_patterns("*.safetensors*")
    folder = shutil.copytree(source, tmp_path / "old", ignore=weights)
    tensors = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
    save_file(tensors, folder / "model.small.safetensors", {"format": "pt"})
    model = load(folder, variant="small")
    close(model.state_dict(), load(source).state_dict(), 0)
    model.save_pretrained(tmp_path / "new")
    assert inspect(tmp_path / "new").experts == inspect(source).experts
