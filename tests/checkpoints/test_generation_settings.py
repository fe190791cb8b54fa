"""Each expert of a merge generates with its settings, or the merge says that it cannot."""

import shutil
from pathlib import Path

import pytest
from oracles import load
from saved_inputs import IDS, edit_json

from mediator_hf import CheckpointError, MediatorError, dry_run, merge


def test_a_setting_of_the_bases_reaches_only_the_experts_that_have_it(clean, math, tmp_path):
    base, options = Path(shutil.copytree(clean.base, tmp_path / "base")), {"max_new_tokens": 4}
    first = int(load(clean.experts["code"]).generate(IDS, **options)[0, -4])
    for folder in (base, math):
        edit_json(folder / "generation_config.json", suppress_tokens=[first])
    experts = clean.experts | {"math": math}
    merge(base=base, experts=experts, recipe="lossless", out=tmp_path / "out")
    model = load(tmp_path / "out")
    for name, folder in experts.items():
        assert model.generate(IDS, route=name, **options).equal(
            load(folder).generate(IDS, **options)
        )


def test_an_experts_rarer_generation_settings_are_kept_or_named(clean, math, tmp_path):
    options = {"max_new_tokens": 6}
    plain = load(math).generate(IDS, **options)
    edit_json(math / "generation_config.json", suppress_tokens=[int(plain[0, -6])], num_beams=2)
    merge(base=clean.base, experts={"math": math}, recipe="lossless", out=tmp_path / "out")
    answer = load(tmp_path / "out").generate(IDS, route="math", **options)
    assert answer.tolist() == load(math).generate(IDS, **options).tolist() != plain.tolist()

    edit_json(math / "generation_config.json", stop_strings=["zzz"])
    experts = {"math": math, "code": clean.experts["code"]}
    inputs = {"base": clean.base, "experts": experts, "recipe": "lossless"}
    with pytest.raises(CheckpointError, match=r"(?s)stop_strings.*loss generation_settings$"):
        dry_run(**inputs)
    report = merge(**inputs, accept_loss=["generation_settings"], out=tmp_path / "both")
    [warning] = report.warnings
    assert "math generates with stop_strings=['zzz']. " in warning
    model = load(tmp_path / "both")
    assert model.generate(IDS, route="math", **options).tolist() == answer.tolist()
    code = load(experts["code"]).generate(IDS, **options)
    assert model.generate(IDS, route="code", **options).tolist() == code.tolist()
    mine = {"num_beams": 1, "suppress_tokens": None}
    assert model.generate(IDS, route="math", **options, **mine).tolist() == plain.tolist()
    with pytest.raises(MediatorError, match="differ in num_beams"):
        model.generate(IDS.repeat(2, 1), route=["math", "code"], **options)
