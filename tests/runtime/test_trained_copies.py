"""A copy whose weights have changed carries none of the merge's figures."""

import json
import re
import shutil

import pytest
import torch
from oracles import (
    PROMPTS,
    ids,
    load,
)
from paths import FORMATS
from transformers import Trainer, TrainingArguments

from mediator_hf import inspect, remove

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def assert_no_figures(folder, source):
    report, card = inspect(folder, verify=True), (folder / "README.md").read_text()
    assert [expert.fidelity for expert in report.experts] == [None] * 3
    assert not (report.router.confusion or report.router.off_topic or [*folder.glob("*.png")])
    assert report.find("changed_weights")
    assert card.count("weights were changed") == 1
    prose = re.sub(r"(?s)```.*?```", "", card)
    assert not re.search(r"(?i)fidelity|\d%|\d MB|\.png|\| [\d.]+ \|", prose), card
    original = (source / "README.md").read_text()
    assert card.split("---\n")[1] == original.split("---\n")[1]
    assert "| math | not on the Hub | not stated |\n" in card and "## Use" in card


def test_a_copy_from_the_trainer_carries_no_figures(tiny_merge, tmp_path):
    source = tiny_merge("auto")
    rows = [{"input_ids": ids(PROMPTS[0])[0], "labels": ids(PROMPTS[0])[0]}]
    options = {"max_steps": 1, "gradient_checkpointing": True, "use_cpu": True, "report_to": []}
    trainer = Trainer(load(source), TrainingArguments(tmp_path, **options), train_dataset=rows)
    trainer.save_model(tmp_path / "saved")
    assert inspect(tmp_path / "saved").experts == inspect(source).experts
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    load(tmp_path / "saved").save_pretrained(tmp_path / "again")
    for name in ("checkpoint-1", "saved", "again"):
        assert_no_figures(tmp_path / name, source)
    remove(tmp_path / "saved", expert="qa", out=tmp_path / "fewer")
    assert "Held-out fidelity" not in (tmp_path / "fewer" / "README.md").read_text()


@pytest.mark.parametrize("change", ["centre", "delta", "given"])
def test_any_change_of_a_weight_drops_the_figures(tiny_merge, tmp_path, change):
    source = tiny_merge("lossless")
    model = load(folder := shutil.copytree(source, tmp_path / "merged"))
    state = {key: value.clone() for key, value in model.state_dict().items()}
    key = (
        f"experts.{model.config.experts[1].id}.3.tensor"
        if change == "delta"
        else "backbone.model.norm.weight"
    )
    state[key].view(-1)[-1] += 1e-3
    if change == "given":
        model.save_pretrained(folder := tmp_path / "copy", state_dict=state)
    else:
        model.load_state_dict(state)
        model.save_pretrained(folder)
    assert_no_figures(folder, source)


@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "format 1 in float32"])
def test_an_unchanged_copy_of_a_copy_keeps_its_figures(tiny_merge, tmp_path, kind):
    old = FORMATS / "1" / "auto"
    source = old if "format" in kind else tiny_merge("lossless", kind)
    load(source, dtype=torch.float32).save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    reports = (json.loads((f / "report.json").read_bytes()) for f in (source, tmp_path / "second"))
    assert next(reports) == next(reports)
