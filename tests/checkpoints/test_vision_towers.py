"""A base with a vision tower is merged as its language model."""

import copy

import pytest
import tiny
import torch
import transformers as tf
from oracles import close, load, slow
from saved_inputs import IDS, assert_reads, notes_of, pool_of, rewrite, save_adapter

from mediator_hf import CheckpointError, merge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = {
    "vocab_size": tiny.VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VISION |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "embed_dim": 16, "deepstack_visual_indexes": []}
THREE_AXES = TEXT | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
HALF_ROPE = {"rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GLM_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
PER_LAYER = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
NARROW = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
FAMILIES = {
    "gemma3": (TEXT, VISION),
    "mistral3": (TEXT, VISION | {"head_dim": 8}),
    "llama4": (TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 48}, VISION | NARROW),
    "qwen3_5": (TEXT | LINEAR, QWEN_VISION),
    "qwen3_5_moe": (TEXT | LINEAR | MOE, QWEN_VISION),
    "qwen2_5_vl": (THREE_AXES, QWEN_VISION),
    "qwen2_vl": (THREE_AXES, QWEN_VISION),
    "qwen3_vl": (THREE_AXES, QWEN_VISION),
    "qwen3_vl_moe": (THREE_AXES | MOE, QWEN_VISION),
    "glm4v": (TEXT | {"rope_parameters": HALF_ROPE}, QWEN_VISION),
    "glm4v_moe": (TEXT | GLM_MOE | {"rope_parameters": HALF_ROPE}, QWEN_VISION),
    "gemma4": (TEXT | PER_LAYER, VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "llava": (TEXT, VISION),
    "idefics3": (TEXT, VISION),
}
QUICK = ("gemma3", "mistral3", "llama4", "qwen3_5", "qwen2_5_vl")


def composite(family):
    text, vision = copy.deepcopy(FAMILIES[family])
    config = tf.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


def tuned_on_text(model, name):
    tuned, text = tiny.fine_tuned(model, name), {*model.get_decoder().parameters()}
    text |= {*model.get_output_embeddings().parameters()}
    frozen = {key: value for key, value in model.named_parameters() if value not in text}
    tuned.load_state_dict(frozen, strict=False)
    return tuned


def without_tower(model):
    text = tf.AutoModelForCausalLM.from_config(model.config.text_config, dtype=torch.float32)
    decoder = model.get_decoder()
    text.model.load_state_dict(getattr(decoder, "model", decoder).state_dict())
    text.lm_head.load_state_dict(model.get_output_embeddings().state_dict())
    return text.eval()


@pytest.mark.parametrize("family", [name if name in QUICK else slow(name) for name in FAMILIES])
def test_every_way_of_saving_an_expert_is_read(tmp_path, family):
    base = composite(family)
    originals = {name: tuned_on_text(base, name) for name in ("saved", "state_dict")}
    originals["whole"] = tiny.fine_tuned(base, "whole")
    text_adapters = {}
    if type(base.config.text_config) in tf.MODEL_FOR_CAUSAL_LM_MAPPING:
        originals["text"] = without_tower(originals["saved"])
        text_adapters["text_lora"] = without_tower(base)
    for name, model in {"base": base, **originals}.items():
        tiny.save(model, tmp_path / name)
    rewrite(tmp_path / "state_dict", tensors=originals["state_dict"].state_dict())
    for name, model in {"lora": base, **text_adapters}.items():
        # PEFT cannot adapt the layers of this one tower.
        targets = r"(?!.*vision).*[qv]_proj" if family == "gemma4" else ["q_proj", "v_proj"]
        originals[name] = save_adapter(
            model, tmp_path / name, trained_on=str(tmp_path / "base"), target_modules=targets
        )

    pool = pool_of(tmp_path / "base", **{name: tmp_path / name for name in originals})
    assert not pool.config.sub_configs
    for name, original in originals.items():
        assert_reads(pool, name, original)
    assert "vision tower" in notes_of(pool, "tower_left_out")[0].text
    assert not notes_of(pool, "unused_tensors")
    changed = {name for note in notes_of(pool, "changed_tower") for name in note.experts}
    assert changed - {"lora"} == {"whole"}
    assert all(expert.origin.loads_as_saved for expert in pool.experts.values())


def test_an_old_adapter_and_a_text_base_merge_with_an_expert_that_has_the_tower(tmp_path):
    base = composite("gemma3")
    tiny.save(without_tower(base), tmp_path / "base")
    originals = {"math": tuned_on_text(base, "math")}
    tiny.save(originals["math"], tmp_path / "math", dtype=torch.float32)
    originals["code"] = save_adapter(base, tmp_path / "code", trained_on=str(tmp_path / "base"))
    rewrite(
        tmp_path / "code", lambda key: key.replace("model.language_model.", "language_model.model.")
    )
    experts = {name: tmp_path / name for name in originals}
    options = {"base": tmp_path / "base", "recipe": "lossless", "out": tmp_path / "out"}
    with pytest.raises(CheckpointError, match=r"(?s)code also tuned.*--accept-loss tower$"):
        merge(experts=experts, **options)
    report = merge(experts=experts, accept_loss="tower", **options)
    assert "leaves out the vision tower of math" in str(report)
    assert "code also tuned vision_tower" in str(report)
    model = load(tmp_path / "out")
    for name, original in originals.items():
        close(model(IDS, route=name).logits, original(input_ids=IDS).logits)


def test_a_tower_that_text_never_reached_is_unchanged(tmp_path):
    base = composite("gemma3")
    tiny.save(base, tmp_path / "base")
    tiny.save(tuned_on_text(base, "math"), tmp_path / "math", dtype=torch.bfloat16)
    state = save_adapter(base, tmp_path / "code", trained_on=str(tmp_path / "base")).state_dict()
    untouched = {k: 0 * v if "vision" in k and "lora_B" in k else v for k, v in state.items()}
    rewrite(tmp_path / "code", tensors={k: v for k, v in untouched.items() if "lora_" in k})
    pool = pool_of(tmp_path / "base", math=tmp_path / "math", code=tmp_path / "code")
    assert not notes_of(pool, "changed_tower")


def test_the_template_of_a_processor_is_found(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer._processor_class = None, "Gemma3Processor"
    tiny.save(composite("gemma3"), tmp_path, tokenizer)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    merged = pool_of(tmp_path, math=tmp_path).tokenizer
    assert merged.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"
    merged.save_pretrained(tmp_path / "out")
    assert "Processor" not in (tmp_path / "out" / "tokenizer_config.json").read_text()
