"""Adapters equal PEFT, however they were saved, and go on the model that they were trained on."""

import copy
import json

import peft
import pytest
import tiny
import torch
import transformers as tf
from oracles import close, load, slow
from safetensors.torch import load_file, save_file
from saved_inputs import IDS, assert_reads, edit_json, notes_of, pool_of, rewrite, save_adapter

from mediator_hf import CheckpointError, OptionError, add, merge
from mediator_hf.checkpoints import read_metadata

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
    a, b = (f"base_model.model.model.layers.0.mlp.experts.lora_{own}.weight" for own in "AB")
    down, up = tensors[a].view(3, 2, 16), tensors[b].view(32, 2, 3)
    tensors[a], tensors[b] = up.permute(2, 1, 0).reshape(6, 32), down.permute(2, 1, 0).flatten(1)
    rewrite(tmp_path / "math", tensors={key: own.contiguous() for key, own in tensors.items()})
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
    own = {key: value for key, value in adapted.state_dict().items() if ".default" in key}
    rewrite(tmp_path / "math", lambda key: prefix + key.replace("default", name), own)
    check(tmp_path, base, adapted)


def test_a_value_head_beside_an_adapter_is_not_taken_for_full_weights(tmp_path):
    base, head = tiny.base_model(), {"v_head.summary.weight": torch.ones(1, 64)}
    adapted = save_adapter(base, tmp_path / "math")
    rewrite(tmp_path / "math", extra=head)
    base.config.save_pretrained(tmp_path / "math")
    torch.save(head, tmp_path / "math" / "pytorch_model.bin")
    assert "v_head" in notes_of(check(tmp_path, base, adapted), "unused_tensors")[0]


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


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base, its chat version, and an adapter that was trained on the chat version."""
    folder, base = tmp_path_factory.mktemp("family"), tiny.base_model()
    chat = tiny.fine_tuned(base, "chat")
    tiny.save(base, folder / "Tiny-1B")
    tiny.save(chat, folder / "Tiny-1B-Instruct")
    return folder, save_adapter(chat, folder / "lora")


def claiming(family, claim):
    folder, _ = family
    edit_json(folder / "lora" / "adapter_config.json", base_model_name_or_path=claim)
    return str(folder / "Tiny-1B"), {"math": folder / "lora", "chat": folder / "Tiny-1B-Instruct"}


@pytest.mark.parametrize(
    ("claim", "parent", "kinds"),
    [
        ("unsloth/tiny-1b-instruct-unsloth-bnb-4bit", "chat", ["adapter_base"]),
        ("lab/Tiny-1B-Instruct-GPTQ-Int4", "chat", ["adapter_base"]),
        ("/gone/models--lab--Tiny-1B-Instruct/snapshots/0123", "chat", ["adapter_base"]),
        ("unsloth/Tiny-1B-bnb-4bit", "base", ["adapter_base"]),
    ],
)
def test_an_adapter_finds_its_parent_by_name(family, claim, parent, kinds):
    found = read_metadata(*claiming(family, claim))
    assert found.inputs["math"].parent == parent
    assert [note.kind for note in found.notes if "math" in note.experts] == kinds


@pytest.mark.parametrize("claim", ["/elsewhere/run-7", "lab/Tiny-1B-Instruct-bnb-4bit-poems"])
def test_an_adapter_that_may_be_of_either_model_is_refused(family, claim):
    with pytest.raises(CheckpointError, match=r"math: .*--adapter-base math=base"):
        read_metadata(*claiming(family, claim))
    assert read_metadata(*claiming(family, claim), adapter_base={"math": "base"}).notes


def test_weights_outrank_names_where_the_named_model_is_at_hand(family, tmp_path):
    chat = load(family[0] / "Tiny-1B-Instruct")
    base, experts = claiming(family, tiny.save(chat, tmp_path / "Tiny-1B", dtype=torch.bfloat16))
    assert read_metadata(base, experts).inputs["math"].parent == "chat"
    with pytest.raises(CheckpointError, match="whose weights are no input's"):
        read_metadata(base, {"math": experts["math"]})


def test_a_quantized_folder_says_what_it_was_made_from(family, tmp_path):
    config = {
        "quantization_config": {"load_in_4bit": True},
        "_name_or_path": "lab/Tiny-1B-Instruct",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_metadata(*claiming(family, str(tmp_path))).inputs["math"].parent == "chat"


def test_an_unknown_parent_is_asked_for(family):
    base, experts = claiming(family, "lab/other-bnb-4bit")
    with pytest.raises(CheckpointError, match=r"math: .*--adapter-base math=EXPERT"):
        read_metadata(base, experts)
    with pytest.raises(CheckpointError, match=r"a quantized model, .* --base"):
        read_metadata(None, experts)
    base, experts = claiming(family, "unsloth/Tiny-1B-bnb-4bit")
    with pytest.raises(CheckpointError, match=r"which is not the base.*--base"):
        read_metadata(str(experts.pop("chat")), experts)


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [
        ({"math": "cht"}, OptionError, "Did you mean 'chat'"),
        ({"math": "math"}, CheckpointError, "back to itself"),
        ({"chat": "base"}, CheckpointError, "chat: is a full model"),
    ],
)
def test_a_wrong_adapter_base_is_named(family, chosen, error, message):
    with pytest.raises(error, match=message):
        read_metadata(*claiming(family, None), adapter_base=chosen)


def test_adapters_stack(family, tmp_path):
    base, experts = claiming(family, "lab/other-bnb-4bit")
    second = save_adapter(copy.deepcopy(family[1]).merge_and_unload(), tmp_path, r=4)
    chosen = {"adapter_base": {"code": "math", "math": "chat"}}
    pool = pool_of(base, chosen, code=tmp_path, **experts)
    assert_reads(pool, "code", second)
    origin = pool.experts["code"].origin
    assert (origin.folder, origin.parent.folder) == (tmp_path, experts["math"])
    assert origin.parent.is_adapter
    assert (origin.parent.parent.folder, origin.parent.parent.is_adapter) == (
        experts["chat"],
        False,
    )


def test_merge_takes_adapter_base(family, tmp_path):
    base, experts = claiming(family, "lab/other-bnb-4bit")
    chosen = {"math": "chat"}
    merge(base=base, experts=experts, adapter_base=chosen, recipe="lossless", out=tmp_path / "out")
    close(load(tmp_path / "out")(IDS, route="math").logits, family[1](input_ids=IDS).logits)
    assert "adapter_base:\n  math: chat" in (tmp_path / "out" / "recipe.yaml").read_text()


@torch.no_grad()
def test_add_takes_the_folder_of_an_adapters_parent(family, tmp_path):
    base, experts = claiming(family, "lab/chat-bnb-4bit")
    adapter, first = experts.pop("math"), tmp_path / "first"
    merge(base=base, experts=experts, out=first)
    options = {"expert": "math", "source": adapter, "out": tmp_path / "out", "budget": 2}
    with pytest.raises(OptionError, match=r"exact weights of chat.*--adapter-base math=./FOLDER"):
        add(first, base=base, **options)
    add(first, adapter_base={"math": experts["chat"]}, **options)
    own = family[1](input_ids=IDS).logits
    added, parent = load(tmp_path / "out")(IDS, route="math"), load(experts["chat"])(IDS)
    assert added.logits.dist(own) < 0.3 * parent.logits.dist(own)
