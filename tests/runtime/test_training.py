"""A merge can be trained, with the same gradients whether or not it is checkpointed."""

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
)
from transformers import BitsAndBytesConfig

from mediator_hf import OptionError, add, export

pytest_plugins = ["merge_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

CALLS = {
    "one expert": batch() | {"route": "math"},
    "mixed rows": batch() | {"route": MIXED},
    "packed": packed_row() | {"route": MIXED},
    "routed": {"input_ids": ids(f"{PROMPTS[0]}? {PROMPTS[2]}")},
}


@pytest.fixture
def compressed(packed):
    return packed("int4")[0]


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def gradients(model):
    """Make all the calls before any backward pass, each of which must still find its route."""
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
    """Do what the forward() of TRL's trainers does, less their tiling."""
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
