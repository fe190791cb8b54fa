"""Inputs that cannot be merged are refused by name, and harmless oddities pass."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from mediator_hf.checkpoints import open_pool, read_metadata
from mediator_hf.runtime.errors import CheckpointError

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
LORA = "base_model.model.model.layers.1.mlp.up_proj.lora_{}.weight"
TOKENS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tiny.make_pool(tmp_path_factory.mktemp("clean"))


@pytest.fixture
def math(clean, tmp_path):
    """A copy of one expert, to be spoiled."""
    return Path(shutil.copytree(clean.experts["math"], tmp_path / "math"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def write_adapter(folder, tensors=None, **options):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    plain = {LORA.format("A"): torch.ones(2, 64), LORA.format("B"): torch.ones(128, 2)}
    save_file(plain if tensors is None else tensors, folder / "adapter_model.safetensors")
    return folder


def pool_of(clean, expert, **options):
    return open_pool(read_metadata(clean.base, {"math": expert}), **options)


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
    assert pool_of(clean, math).config.max_position_embeddings == 1024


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
        pool_of(clean, math)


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
        pool_of(clean, math)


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
    assert any("math has modelling code of its own" in note for note in pool.notes)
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
        pool_of(clean, math)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_named(clean, math, value, dtype):
    tensor = torch.zeros(128, 64, dtype=dtype)
    tensor[77, 13] = value
    edit_tensors(math, {UP: tensor})
    with pytest.raises(CheckpointError, match=f"math: the tensor {UP} holds NaN or infinity"):
        pool_of(clean, math).experts["math"].read(UP)


def test_unrelated_weights_are_refused_but_a_long_fine_tune_passes(clean, tmp_path):
    far = tiny.save(tiny.fine_tuned(tiny.base_model(), "math", strength=0.7), tmp_path / "far")
    assert not any("unrelated" in note for note in pool_of(clean, far).notes)
    other = tiny.save(tiny.base_model(seed=1), tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"math: .* 14\d% .* --allow-distant"):
        pool_of(clean, other)
    assert any("unrelated" in note for note in pool_of(clean, other, allow_distant=True).notes)


def test_equal_tensors_are_tied_whatever_the_config_says(clean, math):
    edit_tensors(math, {"lm_head.weight": load_file(math / "model.safetensors")[EMBEDDING]})
    edit_json(math / "config.json", tie_word_embeddings=False)
    pool = pool_of(clean, math)
    assert pool.config.tie_word_embeddings
    assert "lm_head.weight" not in pool.shapes


def test_reading_leaves_no_file_mapped(clean):
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("needs Linux")
    pool = open_pool(read_metadata(clean.base, clean.experts))
    tensors = [pool.experts["qa"].read(name) for name in pool.shapes]
    assert tensors
    assert clean.experts["qa"] not in maps.read_text()


def test_the_survey_estimates_sizes(clean):
    found = read_metadata(clean.base, clean.experts, dtype="bfloat16")
    model = tiny.base_model()
    assert found.model_bytes == open_pool(found).model_bytes == 2 * model.num_parameters()
    layer = sum(parameter.numel() for parameter in model.model.layers[0].parameters())
    assert found.largest_layer_bytes == 4 * layer
    assert found.download_bytes == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type=PROMPT_TUNING"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"r": 0}, "rank below 1"),
        ({"tensors": {"transformer.h.0.c_fc.lora_A.weight": torch.ones(2)}}, "match no layer"),
        (
            {"tensors": {LORA.format(f"A.{own}"): torch.ones(2, 64) for own in ("one", "two")}},
            r"several adapters \(one, two\)",
        ),
        (
            {"trainable_token_indices": [3, 999], "tensors": {TOKENS: torch.ones(2, 64)}},
            "trains token 999, but .* has 320 rows",
        ),
        ({"use_future_lora": True}, "use_future_lora"),
        ({"r": 8}, r"up_proj are .*\[2, 64\].* call for .*\[8, 64\]"),
        ({"tensors": {LORA.format("A"): torch.ones(2, 64)}}, "up_proj are .* call for"),
        ({"tensors": {"base_model.model.score.weight": torch.ones(2)}}, "no tensors for .* score"),
        ({"tensors": {}}, "holds no tensors"),
    ],
)
def test_an_unsupported_adapter_is_refused_by_name(clean, tmp_path, options, message):
    with pytest.raises(CheckpointError, match=f"math: .*{message}"):
        pool_of(clean, write_adapter(tmp_path / "math", **options))


def test_a_leftover_adapter_config_is_ignored(clean, math):
    (math / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    stored = load_file(math / "model.safetensors")[UP]
    assert torch.equal(pool_of(clean, math).experts["math"].read(UP), stored)


def test_an_adapter_gives_its_factors(clean, tmp_path):
    found = read_metadata(clean.base, {"math": write_adapter(tmp_path / "math")})
    expert = open_pool(found).experts["math"]
    left, right = expert.factors(UP)
    assert found.adapters == {"math"}
    assert (left.shape, right.shape) == ((128, 2), (2, 64))
    assert torch.equal(left @ right, torch.full((128, 64), 4.0))
    assert expert.factors(EMBEDDING) is None


def test_the_base_comes_from_metadata_that_agrees(clean, math, tmp_path):
    with pytest.raises(CheckpointError, match="no expert's metadata names its base"):
        read_metadata(None, {"math": math})
    (math / "README.md").write_text(f"---\nbase_model:\n- {clean.base}\nlicense: mit\n---\n")
    adapter = write_adapter(tmp_path / "code", base_model_name_or_path=clean.base + "/")
    found = read_metadata(None, {"math": math, "code": adapter, "qa": clean.experts["qa"]})
    assert found.base_source == clean.base
    assert open_pool(found).experts["math"].license == "mit"

    edit_json(adapter / "adapter_config.json", base_model_name_or_path=clean.experts["qa"])
    with pytest.raises(CheckpointError, match=r"disagree .*math names .*code names"):
        read_metadata(None, {"math": math, "code": adapter})


def test_the_commonest_template_is_kept_unless_one_is_chosen(clean, math):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = tiny.IM_END
    tokenizer.chat_template = "\n {{ messages[0].content + eos_token }}"
    tokenizer.save_pretrained(math)
    experts = clean.experts | {"math": math}
    chat = [{"role": "user", "content": "hi"}]

    pool = open_pool(read_metadata(clean.base, experts))
    assert pool.tokenizer.chat_template == tiny.CHATML
    assert "template of base. A different one is used by math" in pool.notes[0]

    pool = open_pool(read_metadata(clean.base, experts, chat_template_from="math"))
    rendered = pool.tokenizer.apply_chat_template(chat, tokenize=False)
    assert rendered == tokenizer.apply_chat_template(chat, tokenize=False)
    assert pool.tokenizer.eos_token == tiny.EOS


def test_end_tokens_follow_their_text(clean, tmp_path):
    experts = {}
    for name in ("math", "code"):
        tokenizer, model = tiny.tokenizer(), tiny.base_model()
        tokenizer.add_special_tokens({"eos_token": f"<end of {name}>"})
        model.resize_token_embeddings(321, mean_resizing=False)
        experts[name] = tiny.save(model, tmp_path / name, tokenizer)
    GenerationConfig(eos_token_id=[3, 320]).save_pretrained(experts["code"])
    pool = open_pool(read_metadata(clean.base, experts))
    math, code = pool.experts.values()

    assert (pool.base.end_tokens, math.end_tokens, code.end_tokens) == ([0], [320, 0], [321, 3])
    assert pool.generation_config.eos_token_id == [0, 3, 320, 321]
    assert pool.base.unknown_tokens == [(320, 322)]
    assert (math.unknown_tokens, code.unknown_tokens) == ([(321, 322)], [(320, 321)])
    owned = load_file(tmp_path / "code" / "model.safetensors")[EMBEDDING][320]
    for checkpoint in (pool.base, math, code):
        assert torch.equal(checkpoint.read(EMBEDDING)[321], owned)


def test_a_token_without_a_row_is_left_out(clean, math):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(math)
    pool = pool_of(clean, math)
    assert len(pool.tokenizer) == pool.config.vocab_size == tiny.VOCABULARY_SIZE
    assert "math has no embedding rows for its added tokens '[PAD]'." in pool.notes


def test_no_local_path_reaches_the_results(clean, math, tmp_path):
    adapter = write_adapter(tmp_path / "code", base_model_name_or_path=str(tmp_path / "gone"))
    tokenizer = AutoTokenizer.from_pretrained(math)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(math)
    pool = open_pool(read_metadata(str(math), {"code": adapter}))
    for part in (pool.config, pool.tokenizer, pool.generation_config):
        part.save_pretrained(tmp_path / "out")
    written = [file.read_text() for file in (tmp_path / "out").iterdir()]
    assert str(tmp_path) not in "".join([*written, *pool.notes, str(pool.config.to_dict())])
    assert any("code knows its base by another name" in note for note in pool.notes)
    assert pool.tokenizer.pad_token == tiny.EOS
