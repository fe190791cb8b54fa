"""Shrink the default config of any family in transformers to a tiny model, and check its merges."""

import copy
import re

import tiny
import torch
import transformers
from oracles import load, stock_experts
from transformers import CONFIG_MAPPING, PreTrainedConfig

from mediator_hf import export, merge

LAYERS, WIDTH, HEADS = 4, 32, 2
IDS = torch.arange(40, 75).view(5, 7)
MASK = (torch.arange(7) >= torch.tensor([0, 2, 0, 1, 0])[:, None]).long()
STEPS = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 1}
STEPS |= {"eos_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
# An expert here changes every tensor, and so also any tower for images or sound.
TEXT_ONLY = {"accept_loss": ["tower"]}
LARGEST = 4_000_000
# These go by the name of a field that holds a whole number. The first match counts.
SIZES = {
    r"(^|_)vocab_size(_per_layer_input)?$": tiny.VOCABULARY_SIZE,
    r"(bos|eos|decoder_start)_token_id|(bos|eos)_index": 0,
    r"pad_token_id|pad_index": 1,
    r"(image|video|audio|vision|[be]o[ia])\w*_(id|index)$": tiny.VOCABULARY_SIZE - 1,
    r"nextn|mtp|num_kv_shared_layers": 0,
    r"^(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)(layers?|blocks)$|^depth$": LAYERS,
    r"first_k_dense|num_dense_layers|(^n|expert|topk)_groups?$|mamba_n_?groups": 1,
    r"experts_per_tok|moe_topk|moe_k$|^top_k|^moe_top_k|num_selected": 2,
    r"shared_experts?$": 1,
    r"experts$|expert_num$": 4,
    r"key_value_heads|kv_heads|kv_n_heads": HEADS,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 4,
    r"heads?$(?<!d_head)(?<!dim_head)": HEADS,
    r"rope_head_dim|nope_head_dim|rotary_dim|lora_rank|state_size|d_state|chunk_size$|_rank$": 8,
    r"head_dim|headdim|d_head$|dim_head|head_size|kv_channels": WIDTH // HEADS,
    r"intermediate|ffn|d_inner|n_inner|d_ff$|dff|dim_ff|mlp_dim|feed_forward_size|ff_dim": 2
    * WIDTH,
    r"hidden_size|d_model|n_embd|emb_dim|embed(ding)?_(proj_)?(size|dim)|lru_width": WIDTH,
    r"max_position_embeddings|n_positions|max_seq_len|context_length|max_target_positions": 512,
    r"^(sliding_window|attention_chunk_size|attention_window_size|window_size)$": 8,
}
# Some defaults leave these unset, and their model then fails.
NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)
# The rules above cannot know these.
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
SHARED_BLOCKS = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32}
INDEXER = {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 8}
INDEXER |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 2}
FIELDS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 101},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH, "moe_top_k": 2},
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"intermediate_size": 2 * WIDTH},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "qwen4_exp_text": INDEXER,
    "qwen4_moe_text": INDEXER,
    "qwen4_text": INDEXER,
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_embds_dim": (16, 16),
        "axial_pos_shape": (16, 32),
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": SHARED_BLOCKS | {"attention_hidden_size": 64},
    "zamba2": SHARED_BLOCKS | {"hybrid_layer_ids": [1, 3], "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """Return the fields of a tiny config. A list by layer keeps each of its kinds."""
    fields, depth = {}, vars(config).get("num_hidden_layers")
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrunk(value) | {"model_type": value.model_type}
        elif (type(value) is int and value > 0) or (value is None and name in NEEDED):
            sizes = (size for pattern, size in SIZES.items() if re.search(pattern, name))
            if (size := next(sizes, None)) is not None:
                fields[name] = size
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            fields[name] = (kinds * LAYERS)[:LAYERS]
        elif re.search("(eos|bos)_token_id", name):
            fields[name] = 0
    if "qk_rope_head_dim" in fields:
        # Latent attention takes its rotary size from head_dim.
        fields |= {"head_dim": 8} if "head_dim" in fields else {}
        fields |= {"qk_head_dim": 16} if "qk_head_dim" in fields else {}
    if hasattr(config, "is_decoder"):
        fields["is_decoder"] = True
    return fields | FIELDS.get(config.model_type, {})


def model_of(config):
    """Return a float32 model whose weights are all random, so that none hides another's delta."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        with torch.device("meta"):
            blank = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if (count := sum(weight.numel() for weight in blank.parameters())) > LARGEST:
            raise ValueError(f"it still has {count:,} parameters")
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tiny_model(model_type):
    kind = CONFIG_MAPPING[model_type]
    return model_of(kind(**_shrunk(kind())))


@torch.no_grad()
def generates(model):
    """Raise the stock class's error if it cannot run a batch at this size."""
    together = model.generate(IDS, attention_mask=MASK, **STEPS).logits[-1]
    other = model.generate(IDS[[0, 2, 2, 2, 2]], attention_mask=MASK, **STEPS).logits[-1]
    same_logits(together[0], other[0], "the rows of its batch affect each other")
    assert model(IDS).logits.isfinite().all(), "its logits are not finite"


def same_logits(found, wanted, case):
    torch.testing.assert_close(
        found, wanted, atol=2e-4, rtol=1e-3, msg=lambda text: f"{case}: {text}"
    )


@torch.no_grad()
def logits_of(model, **route):
    """Return the logits of one pass over a padded batch, and those of decoding with a cache."""
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    steps = model.generate(**inputs, **STEPS, **route).logits
    return model(**inputs, **route).logits, torch.stack(steps, 1)


def assert_equals_experts(merged, wanted):
    """Check the first expert alone, and a batch with a route for each row.

    `wanted` has `logits_of` each stock expert. They get the same padded batch as the merge, since
    some families let padding through.
    """
    names = [*wanted]
    rows = [names[row % len(names)] for row in range(len(IDS))]
    assert not torch.allclose(wanted[names[0]][1], wanted[names[1]][1], atol=1e-2)
    alone, mixed = logits_of(merged, route=names[0]), logits_of(merged, route=rows)
    for kind, (case, kept) in enumerate((("one pass", MASK.bool()), ("decoding", slice(None)))):
        same_logits(alone[kind][kept], wanted[names[0]][kind][kept], f"one route, {case}")
        by_row = torch.stack([wanted[name][kind][row] for row, name in enumerate(rows)])
        same_logits(mixed[kind][kept], by_row[kept], f"mixed routes, {case}")


def pool_of(base, folder):
    """Save a pool in which math changes every tensor, qa the linear layers, and code one matrix."""
    experts = {name: tiny.fine_tuned(base, name) for name in ("math", "code", "qa")}
    for (_, module), original in zip(experts["qa"].named_modules(), base.modules(), strict=True):
        if not isinstance(module, torch.nn.Linear | transformers.Conv1D):
            for name, parameter in module.named_parameters(recurse=False):
                parameter.data.copy_(original.get_parameter(name))
    experts["code"], changed = copy.deepcopy(base), experts["code"].get_input_embeddings()
    experts["code"].get_input_embeddings().weight.data.copy_(changed.weight)
    paths = {name: tiny.save(model, folder / name) for name, model in experts.items()}
    prompts = {
        name: [{"prompt": text, "response": text[:6]} for text in tiny.prompts(name, 8)]
        for name in paths
    }
    return tiny.TinyPool(tiny.save(base, folder / "base"), paths, prompts)


def assert_passes_self_check(report):
    findings = report.find("self_check")
    assert not findings, findings


def merge_lossless(pool, out):
    report = merge(base=pool.base, experts=pool.experts, recipe="lossless", out=out, **TEXT_ONLY)
    assert_passes_self_check(report)


def assert_lossless(merged, stock):
    wanted = {name: logits_of(model) for name, model in stock.items()}
    for names in (wanted, ("qa", "base"), ("code", "base")):
        assert_equals_experts(merged, {name: wanted[name] for name in names})


def check_lossless(pool, out):
    merge_lossless(pool, out)
    assert_lossless(load(out), stock_experts(pool))


def check_auto(pool, out):
    """Check that the merge equals its exported experts, and return their lowest fidelity."""
    report = merge(**vars(pool), budget=1.5, calibration_tokens=128, out=out, **TEXT_ONLY)
    assert_passes_self_check(report)
    merged, stock = load(out, fast_kernels=False), {}
    for name in ("math", "qa"):
        export(out, expert=name, out=out.with_name(f"exported {name}"))
        stock[name] = logits_of(load(out.with_name(f"exported {name}")))
    assert_equals_experts(merged, stock)
    assert merged.generate(IDS, attention_mask=MASK, **STEPS).sequences.shape == (len(IDS), 10)
    return min(expert.fidelity for expert in report.experts)
