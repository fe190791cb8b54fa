"""What trainers leave in a checkpoint's tensors, config and folders is read, or is named."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from oracles import load
from saved_inputs import assert_reads, edit_json, notes_of, pool_of, rewrite

from mediator_hf import CheckpointError
from mediator_hf.checkpoints import read_metadata
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import load_options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


WRAPPERS = {
    "compile": lambda key: f"_orig_mod.{key}",
    "lightning": lambda key: f"_forward_module.policy.{key}",
    "layers": lambda key: "module." + key.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "trl": lambda key: key if key.startswith("v_head") else f"pretrained_model.{key}",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_keys_and_a_value_head(clean, math, wrapper):
    rewrite(math, WRAPPERS[wrapper], extra={"v_head.summary.weight": torch.ones(1, 64)})
    pool = pool_of(clean.base, math=math)
    assert_reads(pool, "math", load(clean.experts["math"]))
    assert "v_head.summary.weight" in notes_of(pool, "unused_tensors")[0].text
    assert not pool.experts["math"].origin.loads_as_saved


@pytest.mark.parametrize(
    "name", ["score.weight", "mtp.layers.0.norm.weight", "model.layers.3.eh_proj.weight"]
)
def test_other_heads_are_left_out(clean, math, tmp_path, name):
    base = Path(shutil.copytree(clean.base, tmp_path / "base"))
    edit_json(base / "config.json", num_nextn_predict_layers=1)
    rewrite(math, extra={name: torch.ones(64)})
    pool = pool_of(base, math=math)
    assert_reads(pool, "math", load(math))
    assert name in notes_of(pool, "unused_tensors")[0].text
    assert pool.experts["math"].origin.loads_as_saved


ORIGINAL = {"original_max_position_embeddings": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8} | ORIGINAL


@pytest.mark.parametrize(
    ("family", "rope", "harmless"),
    [
        ("gemma3_text", None, True),
        ("gptj", None, True),
        ("gpt2", None, False),
        ("llama", {"rope_type": "yarn", "factor": 2.0} | ORIGINAL, True),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, False),
        ("llama", LONG | {"factor": 2.0}, True),
        ("llama", LONG, False),
    ],
)
def test_a_longer_limit_passes_if_it_changes_no_logit(tmp_path, family, rope, harmless):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 320, "rotary_dim": 8}
    sizes |= {"rope_parameters": rope | {"rope_theta": 1e4}} if rope else {}
    models = {}
    for name, length in {"base": 64, "math": 256}.items():
        torch.manual_seed(0)
        config = tf.AutoConfig.for_model(family, max_position_embeddings=length, **sizes)
        models[name] = tf.AutoModelForCausalLM.from_config(config).eval()
        tiny.save(models[name], tmp_path / name)
    if harmless:
        pool = pool_of(tmp_path / "base", math=tmp_path / "math")
        assert pool.config.max_position_embeddings == 256
        assert_reads(pool, "math", models["base"])
        assert_reads(pool, "math", models["math"], torch.arange(100)[None])
    else:
        with pytest.raises(CheckpointError, match="is 256, but the base's is 64"):
            pool_of(tmp_path / "base", math=tmp_path / "math")


@pytest.mark.parametrize("with_config", [False, True])
def test_a_trainers_folder_names_its_checkpoints(clean, tmp_path, with_config):
    for name in ("checkpoint-90", "checkpoint-100", "actor/huggingface"):
        shutil.copytree(clean.base, tmp_path / name)
    (tmp_path / "runs").mkdir()
    if with_config:
        shutil.copy(Path(clean.base, "config.json"), tmp_path)
    with pytest.raises(CheckpointError, match=r": checkpoint-100, checkpoint-90, actor/hugg\w+$"):
        read_metadata(clean.base, {"math": tmp_path})


def test_a_folder_of_the_hubs_cache_is_known_by_its_id(clean, math, tmp_path):
    snapshot = shutil.copytree(math, tmp_path / "models--lab--sums" / "snapshots" / "0123")
    experts = pool_of(clean.base, cached=snapshot, plain=math).experts.values()
    assert [(expert.hub_id, expert.revision) for expert in experts] == [
        ("lab/sums", "0123"),
        (None, None),
    ]


@pytest.mark.parametrize(
    ("in_base", "in_expert", "is_refused"),
    [
        ("modeling_llama.LlamaForCausalLM", "modeling_llama.LlamaForCausalLM", False),
        (None, "lab/llama--modeling_llama.LlamaForCausalLM", False),
        (None, "modeling_llama.LlamaForCausalLM", True),
        ("modeling_wide.WideLlama", None, True),
    ],
)
def test_only_a_familys_own_code_may_be_replaced(
    clean, math, tmp_path, in_base, in_expert, is_refused
):
    base = Path(shutil.copytree(clean.base, tmp_path / "base"))
    for folder, reference in ((base, in_base), (math, in_expert)):
        edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": reference})
    refusal = pytest.raises(CheckpointError, match=r"--accept-loss own_code$")
    with refusal if is_refused else nullcontext():
        checked_metadata(load_options(base=base, experts={"math": math}))
