"""Training a merge: checkpointed gradients, and what a trained copy says about itself."""

import json
import re
import shutil

import peft
import pytest
import tiny
import torch
from oracles import (
    MIXED,
    PROMPTS,
    batch,
    close,
    edited,
    ids,
    load,
    packed_row,
    with_random_deltas,
)
from paths import FORMATS
from transformers import BitsAndBytesConfig, Trainer, TrainingArguments

from mediator_hf import OptionError, add, export, inspect, remove

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

CALLS = {
    "one expert": batch() | {"route": "math"},
    "mixed rows": batch() | {"route": MIXED},
    "packed": packed_row() | {"route": MIXED},
    "routed": {"input_ids": ids(f"{PROMPTS[0]}? {PROMPTS[2]}")},
}


@pytest.fixture(scope="module")
def compressed(tiny_merge, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed") / "merged"
    return with_random_deltas(tiny_merge("lossless"), folder, "int4", tiny.base_model())[0]


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def gradients(model):
    """All the calls come before any backward pass, which must still find each call's own route."""
    model.train()
    losses = [
        model(**call, labels=call["input_ids"], use_cache=False).loss for call in CALLS.values()
    ]
    found = []
    for loss in losses:
        model.zero_grad()
        loss.backward()
        found.append({k: v.grad for k, v in model.named_parameters() if v.grad is not None})
    assert all(found)
    return found


def fused_forward(self, **inputs):
    """What TRL's trainers put in the place of forward(), less their tiling."""
    states = self.base_model(**inputs, use_cache=False).last_hidden_state
    return states @ self.get_output_embeddings().weight.T


def test_a_trainer_that_applies_the_head_itself_is_routed_or_refused(tiny_merge, tmp_path):
    def without_head_deltas(config, tensors):
        index = config["tensor_names"].index("model.embed_tokens.weight")
        for expert, record in enumerate(config["experts"]):
            record["deltas"][index] = None
            tensors.pop(f"experts.{expert}.{index}.tensor", None)

    inputs = batch([f"{PROMPTS[0]}? {PROMPTS[2]}", PROMPTS[1]], "right")
    with pytest.raises(OptionError, match="changes to the head would be lost"):
        fused_forward(load(tiny_merge("lossless")), **inputs)
    model = load(edited(tiny_merge("lossless"), tmp_path / "merged", without_head_deltas))
    found = fused_forward(model, **inputs), model(**inputs).logits
    close(*found)
    weight = model.base_model.model.layers[0].mlp.up_proj.weight
    close(*(torch.autograd.grad(logits.square().mean(), weight) for logits in found))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("prepare", [with_lora, lambda model: model], ids=["adapter", "centre"])
def test_checkpointing_gives_the_same_gradients(compressed, prepare, reentrant):
    model, runs = load(compressed), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.backbone.model.layers[0].mlp.register_forward_pre_hook(
        lambda *_: runs.append(torch._C._current_graph_task_id())
    )
    close(gradients(prepare(model)), gradients(prepare(load(compressed))))
    assert max(runs) >= 0, "no layer ran again in a backward pass"


def test_a_quantised_merge_is_prepared_for_training(compressed):
    found = []
    for checkpointing in (False, True):
        model = load(compressed, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
        model = peft.prepare_model_for_kbit_training(model, checkpointing)
        assert model.backbone.model.layers[0].gradient_checkpointing == checkpointing
        found.append(gradients(with_lora(model)))
    close(*found)


def assert_no_figures(folder, source):
    report, card = inspect(folder, verify=True), (folder / "README.md").read_text()
    assert [expert.fidelity for expert in report.experts] == [None] * 3
    assert not (report.router.confusion or report.router.off_topic or [*folder.glob("*.png")])
    assert "changed_weights" in [warning.kind for warning in report.warnings]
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


def test_one_expert_is_trained_further_as_the_manual_says(tiny_merge, tmp_path):
    export(source := tiny_merge("auto"), expert="math", out=tmp_path / "export")
    expert, text = load(tmp_path / "export"), ids(PROMPTS[0])
    expert(text, labels=text).loss.backward()
    torch.optim.SGD(expert.parameters(), lr=0.05).step()
    new = {"source": tiny.save(expert, tmp_path / "trained"), "prompts": tiny.prompts("math")}
    add(source, expert="math", replace=True, **new, out=tmp_path / "merged")
    before, after = load(source), load(tmp_path / "merged")
    assert (
        after(text, labels=text, route="math").loss < before(text, labels=text, route="math").loss
    )
    close(after(text, route="qa").logits, before(text, route="qa").logits, 0)
