"""Inputs that cannot be merged are refused by name, and harmless oddities pass."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from saved_inputs import LORA_KEY, edit_json, notes_of, pool_of, write_adapter

from mediator_hf.checkpoints import open_pool, read_metadata
from mediator_hf.runtime.errors import CheckpointError

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
TOKENS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def test_every_problem_is_reported_at_once(clean, math, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500000.0}
    edit_json(math / "config.json", rope_parameters=rope, hidden_act="gelu")
    (math / "tokenizer.json").write_text(
        (math / "tokenizer.json").read_text().replace('"~"', '"☃"')
    )
    experts = {
        "math": math,
        "code": write_adapter(tmp_path / "code", peft_type="IA3"),
        "qa": tmp_path / "mistyped",
    }
    with pytest.raises(CheckpointError) as refusal:
        read_metadata(clean.base, experts, chat_template_from="nobody")
    for fact in (
        "6 problems",
        "math: rope_parameters.rope_theta is 500000.0, but the base's is 10000.0",
        "math: hidden_act is 'gelu', but the base's is 'silu'",
        "math: uses a different tokenizer: it has the token '☃'",
        "code: adapters with peft_type=IA3",
        "qa: neither a folder nor a repository was found",
        "'nobody' names no checkpoint with a chat template; choose from base, math",
    ):
        assert fact in str(refusal.value)


def test_harmless_fields_and_older_spellings_pass(clean, math):
    config = json.loads((math / "config.json").read_text())
    for field in ("rope_parameters", "dtype", "head_dim", "mlp_bias"):
        del config[field]
    config |= {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "float16"}
    config |= {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": None}
    config |= {"unsloth_version": "2025.1", "max_position_embeddings": 1024}
    (math / "config.json").write_text(json.dumps(config))
    assert pool_of(clean.base, math=math).config.max_position_embeddings == 1024


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq; supply"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq; supply"),
        ({"quantization_config": {"load_in_4bit": True}}, "is quantized; supply"),
        ({"model_type": "mistral"}, "model_type is 'mistral', but the base's is 'llama'"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "unheard_of"}, "cannot read config.json.*unheard_of"),
        ({"sliding_window": 16}, "sliding_window is 16, but the base's is None"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps is 0.001, but the base's is 1e-06"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "factor is 2.0"),
    ],
)
def test_config_is_refused_before_weights_are_read(clean, math, changes, message):
    edit_json(math / "config.json", **changes)
    (math / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=f"math: .*{message}"):
        read_metadata(clean.base, {"math": math})


def test_gguf_is_refused(clean, tmp_path):
    (tmp_path / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    for spec in (tmp_path, tmp_path / "model.Q4_K_M.gguf"):
        with pytest.raises(CheckpointError, match=r"^math: GGUF .* supply the safetensors"):
            read_metadata(clean.base, {"math": spec})


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_truncated_file_is_named(clean, math, name):
    content = (math / name).read_bytes()
    (math / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(CheckpointError, match=f"math: cannot read .*{name.split('.')[0]}"):
        pool_of(clean.base, math=math)


def test_a_missing_shard_is_named(clean, tmp_path):
    tiny.save(tiny.base_model(), tmp_path, max_shard_size="300KB")
    shard = max(tmp_path.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"missing shards: {shard.name}"):
        read_metadata(clean.base, {"math": tmp_path})


def test_a_bin_file_may_hold_only_tensors(clean, math):
    state = load_file(math / "model.safetensors") | {"folder": Path("checkpoints")}
    torch.save(state, math / "pytorch_model.bin")
    (math / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin .* weights-only"):
        pool_of(clean.base, math=math)


def test_tokenizer_code_runs_only_when_trusted(math, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is restored afterwards
    marker = tmp_path / "ran"
    (math / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    auto_map = {"AutoTokenizer": [None, "own.Own"]}
    edit_json(math / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Own")
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        read_metadata(str(math), {"math": math})
    assert not marker.exists()
    pool = open_pool(read_metadata(str(math), {"math": math}, trust_remote_code=True))
    assert type(pool.tokenizer).__name__ == "Own"


@pytest.mark.parametrize("trusted", [False, True])
def test_modelling_code_never_runs(math, trusted):
    (math / "own.py").write_text("raise SystemExit")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(math / "config.json", auto_map=auto_map)
    pool = open_pool(read_metadata(str(math), {"math": math}, trust_remote_code=trusted))
    assert "auto_map" not in pool.config.to_dict()
    assert any("math has modelling code of its own" in note.text for note in pool.notes)
    edit_json(math / "config.json", model_type="own")
    with pytest.raises(CheckpointError, match="'own' needs the repository's own modelling code"):
        read_metadata(str(math), {"math": math}, trust_remote_code=trusted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}_scale": torch.ones(1)}, f"no place for: {UP}_scale"),
        ({UP.replace(".1.", ".3."): torch.ones(128, 64)}, "no place for: model.layers.3"),
        ({"lm_head.bias": torch.ones(320)}, "no place for: lm_head.bias"),
        ({f"module.{UP}": torch.ones(128, 64)}, f"are both {UP}"),
        ({UP: None}, f"lacks the tensors {UP}"),
        ({UP: torch.ones(64, 128)}, rf"{UP} is \[64, 128\], not \[128, 64\]"),
        ({UP: torch.ones(128, 64, dtype=torch.int8)}, f"quantized .{UP} is torch.int8"),
    ],
)
def test_a_wrong_tensor_is_named(clean, math, changes, message):
    edit_tensors(math, changes)
    with pytest.raises(CheckpointError, match=f"math: .*{message}"):
        pool_of(clean.base, math=math)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_named(clean, math, value, dtype):
    tensor = torch.zeros(128, 64, dtype=dtype)
    tensor[77, 13] = value
    edit_tensors(math, {UP: tensor})
    with pytest.raises(CheckpointError, match=f"math: the tensor {UP} holds NaN or infinity"):
        pool_of(clean.base, math=math).experts["math"].read(UP)


def test_unrelated_weights_are_refused_but_a_long_fine_tune_passes(clean, tmp_path):
    far = tiny.save(tiny.fine_tuned(tiny.base_model(), "math", strength=0.7), tmp_path / "far")
    assert not notes_of(pool_of(clean.base, math=far), "distant")
    other = tiny.save(tiny.base_model(seed=1), tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"math: .* 14\d% .* --allow-distant"):
        pool_of(clean.base, math=other)
    allowed = open_pool(read_metadata(clean.base, {"math": other}), allow_distant=True)
    assert "math may be unrelated" in notes_of(allowed, "distant")[0].text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type=PROMPT_TUNING"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"r": 0}, "rank below 1"),
        ({"tensors": {"transformer.h.0.c_fc.lora_A.weight": torch.ones(2)}}, "match no layer"),
        (
            {
                "tensors": {
                    LORA_KEY.format(f"A.{name}"): torch.ones(2, 64) for name in ("one", "two")
                }
            },
            r"several adapters \(one, two\)",
        ),
        (
            {"trainable_token_indices": [3, 999], "tensors": {TOKENS: torch.ones(2, 64)}},
            "trains token 999, but .* has 320 rows",
        ),
        ({"use_future_lora": True}, "use_future_lora"),
        ({"r": 8}, r"up_proj are .*\[2, 64\].* call for .*\[8, 64\]"),
        ({"tensors": {LORA_KEY.format("A"): torch.ones(2, 64)}}, "up_proj are .* call for"),
        ({"tensors": {"base_model.model.score.weight": torch.ones(2)}}, "no tensors for .* score"),
        ({"tensors": {}}, "holds no tensors"),
    ],
)
def test_an_unsupported_adapter_is_refused_by_name(clean, tmp_path, options, message):
    with pytest.raises(CheckpointError, match=f"math: .*{message}"):
        pool_of(clean.base, math=write_adapter(tmp_path / "math", **options))
