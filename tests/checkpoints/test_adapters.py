"""An adapter reads as PEFT would run it, however it was saved."""

import copy

import peft
import pytest
import tiny
import torch
import transformers as tf
from oracles import slow
from safetensors.torch import load_file, save_file
from saved_inputs import IDS, assert_reads, notes_of, pool_of, rewrite, save_adapter

from mediator_hf import CheckpointError, merge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MLP = ["gate_proj", "up_proj", "down_proj"]


def moe(family):
    sizes = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    # gate_up_proj is square, so its shape does not show which way round it is stored.
    sizes |= {"intermediate_size": 16, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, num_local_experts=3, **sizes)
    return tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def check(tmp_path, base, adapted, ids=IDS):
    pool = pool_of(tiny.save(base, tmp_path / "base"), math=tmp_path / "math")
    assert_reads(pool, "math", adapted, ids)
    return pool


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj", *MLP]}),
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "o_proj.weight"]}),
        (
            "gpt_oss",
            {
                "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"],
                "rank_pattern": {"experts.down_proj": 4},
            },
        ),
        slow("llama4_text", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_lora_on_parameters_equals_peft(tmp_path, family, options):
    base = moe(family)
    check(tmp_path, base, save_adapter(base, tmp_path / "math", **options))


def test_a_stack_that_an_earlier_peft_took_the_other_way_round(tmp_path):
    base = moe("mixtral")
    adapted = save_adapter(base, tmp_path / "math", target_parameters=["experts.down_proj"])
    tensors = load_file(tmp_path / "math" / "adapter_model.safetensors")
    a, b = (f"base_model.model.model.layers.0.mlp.experts.lora_{part}.weight" for part in "AB")
    down, up = tensors[a].view(3, 2, 16), tensors[b].view(32, 2, 3)
    tensors[a], tensors[b] = up.permute(2, 1, 0).reshape(6, 32), down.permute(2, 1, 0).flatten(1)
    rewrite(tmp_path / "math", tensors={key: part.contiguous() for key, part in tensors.items()})
    check(tmp_path, base, adapted)


def test_lora_on_single_moe_experts_from_transformers_4_equals_peft(tmp_path):
    base, folder = moe("qwen3_moe"), tmp_path / "math"
    tensors = {}
    for expert in range(3):
        for layer in MLP:
            inputs, outputs = (16, 32) if layer == "down_proj" else (32, 16)
            key = f"base_model.model.model.layers.0.mlp.experts.{expert}.{layer}.lora_"
            tensors[f"{key}A.weight"] = 0.1 * torch.randn(2, inputs)
            tensors[f"{key}B.weight"] = 0.1 * torch.randn(outputs, 2)
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=MLP).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    check(tmp_path, base, peft.PeftModel.from_pretrained(copy.deepcopy(base), folder))

    rewrite(folder, tensors={key: t for key, t in tensors.items() if ".experts.1." not in key})
    with pytest.raises(CheckpointError, match="only some of the layers"):
        pool_of(tmp_path / "base", math=folder)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma", {"trainable_token_indices": [4, 3]}),
        ("mistral", {"trainable_token_indices": [3, 4]}),
        ("mistral", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 9]}}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 9]}}),
        ("llama", {"config": peft.TrainableTokensConfig(token_indices=[3, 4])}),
        ("llama", {"init_lora_weights": "mica"}),
        slow("llama", {"init_lora_weights": "nora"}),
        slow("llama", {"init_lora_weights": "orthogonal"}),
    ],
)
def test_trained_tokens_and_initialisations_equal_peft(tmp_path, family, options):
    base = tiny.base_model(family)
    check(tmp_path, base, save_adapter(base, tmp_path / "math", **options))


@pytest.mark.parametrize("with_embedding", [False, True])
def test_trained_tokens_may_be_new(tmp_path, with_embedding):
    longer, tokenizer = tiny.base_model(), tiny.tokenizer()
    tokenizer.add_tokens(["<sum>"])
    longer.resize_token_embeddings(321, mean_resizing=False)
    adapted = save_adapter(longer, tmp_path / "math", trainable_token_indices=[320])
    adapted.save_pretrained(tmp_path / "math", save_embedding_layers=with_embedding)
    tokenizer.save_pretrained(tmp_path / "math")
    check(tmp_path, tiny.base_model(), adapted, torch.tensor([[5, 320, 6]]))


@pytest.mark.parametrize(
    ("options", "prefix", "name"),
    [
        ({"use_dora": True, "modules_to_save": ["norm"]}, "", "default"),
        ({"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}, "module.", "sft"),
        ({"trainable_token_indices": [3]}, "_orig_mod.", "default"),
    ],
)
def test_an_adapter_saved_from_a_state_dict_equals_peft(tmp_path, options, prefix, name):
    base = tiny.base_model()
    adapted = save_adapter(base, tmp_path / "math", **options)
    state = {key: value for key, value in adapted.state_dict().items() if ".default" in key}
    rewrite(tmp_path / "math", lambda key: prefix + key.replace("default", name), state)
    check(tmp_path, base, adapted)


def test_a_value_head_beside_an_adapter_is_not_taken_for_full_weights(tmp_path):
    base, head = tiny.base_model(), {"v_head.summary.weight": torch.ones(1, 64)}
    adapted = save_adapter(base, tmp_path / "math")
    rewrite(tmp_path / "math", extra=head)
    base.config.save_pretrained(tmp_path / "math")
    torch.save(head, tmp_path / "math" / "pytorch_model.bin")
    assert "v_head" in notes_of(check(tmp_path, base, adapted), "unused_tensors")[0].text


def test_full_weights_outrank_the_adapter_beside_them(tmp_path):
    base, folder = tiny.base_model(), tmp_path / "math"
    adapted = save_adapter(tiny.fine_tuned(base, "math"), folder)
    copy.deepcopy(adapted).merge_and_unload().save_pretrained(folder, max_shard_size="200KB")
    pool = check(tmp_path, base, adapted)
    assert notes_of(pool, "unused_adapter")
    assert not pool.experts["math"].origin.loads_as_saved
    tiny.fine_tuned(base, "math").save_pretrained(folder)
    with pytest.raises(CheckpointError, match=r"(?s)nothing shows.*--accept-loss adapter$"):
        merge(base=tmp_path / "base", experts={"math": folder}, out=tmp_path / "out")
    base.save_pretrained(folder)
    with pytest.raises(CheckpointError, match="full weights are the base's"):
        pool_of(tmp_path / "base", math=folder)
