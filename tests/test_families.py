"""Lossless merges give each expert's own logits, whatever the architecture."""

import re

import pytest
import tiny
import torch
import transformers
from oracles import (
    NAMES,
    PROMPTS,
    QUICK,
    assert_packed_rows_match,
    assert_rows_match,
    batch,
    ids,
    load,
    stock_members,
    with_random_deltas,
)

from mediator_hf import CheckpointError, merge
from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.layout import ParameterLayout
from mediator_hf.checkpoints.support import check_supported

TOKENS = {"vocab_size": tiny.VOCABULARY_SIZE, "bos_token_id": 0, "eos_token_id": 0}
SMALL = TOKENS | {"pad_token_id": 1, "initializer_range": 0.1}
SMALL |= {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
GATED = SMALL | {"intermediate_size": 48, "num_key_value_heads": 1}
LATENT = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8)
OTHERS = {
    "opt": SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 16, "max_position_embeddings": 128},
    "bloom": SMALL,
    "gptj": SMALL | {"rotary_dim": 8, "n_positions": 128},
    "falcon": SMALL,
    "gemma": GATED | {"head_dim": 16},
    "gemma3_text": GATED | {"head_dim": 16, "sliding_window": 8},
    # Its attention runs a linear layer on every cached token at each step.
    "deepseek_v3": SMALL | LATENT | {"intermediate_size": 48, "num_key_value_heads": 2},
    "qwen3_moe": GATED | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
}
# They take no position_ids.
IGNORE_PACKING = ("bloom",)


def pool_of(monkeypatch, folder, model_type, fields):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    monkeypatch.setitem(tiny.FAMILIES, "other", config)
    return tiny.make_pool(folder, "other")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lossless_is_each_expert_and_each_blend(family, tiny_pool, tiny_merge):
    model, members = load(tiny_merge("lossless", family)), stock_members(tiny_pool(family))
    for name, stock in members.items():
        with torch.no_grad():
            assert torch.equal(model(**batch(), route=name).logits, stock(**batch()).logits)
    assert_rows_match(model, members)
    routes = model.route(**batch())
    for row, prompt in enumerate(PROMPTS):
        assert torch.equal(model.route(ids(prompt)).weights[0], routes.weights[row])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", OTHERS)
def test_other_families_work(model_type, tmp_path, monkeypatch):
    pool = pool_of(monkeypatch, tmp_path, model_type, OTHERS[model_type])
    inputs = {"base": pool.base, "experts": pool.experts, "prompts": pool.prompts}
    merge(**inputs, recipe="lossless", out=tmp_path / "merged", **QUICK)
    model = load(tmp_path / "merged")
    assert_rows_match(model, stock_members(pool))
    assert model.route(**batch()).names == [*NAMES, "base"]
    folder, members = with_random_deltas(
        tmp_path / "merged", tmp_path / "copy", "int4", load(pool.base)
    )
    assert_rows_match(load(folder, fast_kernels=False), members)
    if model_type not in IGNORE_PACKING:
        assert_packed_rows_match(load(folder), members)


# Beside the others: a norm with one row a head, and an activation that has parameters.
LAYOUTS = OTHERS | {"cohere": GATED | {"use_qk_norm": True}, "apertus": GATED}
CONFIGS = [*tiny.FAMILIES.values()]
CONFIGS += [transformers.AutoConfig.for_model(name, **own) for name, own in LAYOUTS.items()]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.model_type)
def test_each_parameter_is_in_the_part_that_its_name_suggests(config):
    patterns = {
        "norms": r"norm|\.ln_",
        "attention": r"\.\d+\..*(attn|attention)",
        "mlp": r"\.\d+\.",
        "embeddings": "",
    }
    for name, part in ParameterLayout.of(meta_model(config)).parts.items():
        assert part == next(key for key in patterns if re.search(patterns[key], name)), name


def test_an_embedding_is_judged_by_whether_it_reaches_the_stock_lookup(monkeypatch):
    config = tiny.FAMILIES["llama"]
    stock = torch.nn.Embedding

    class Delegates(stock):
        def lookup(self, ids):
            return super().forward(ids)

        def forward(self, ids):
            return self.lookup(ids)

    class Indexes(stock):
        def forward(self, ids):
            return self.weight[ids] if ids.ndim == 2 else super().forward(ids)

    def embed_with(cls):
        build = transformers.LlamaModel.__init__

        def build_and_swap(model, config):
            build(model, config)
            model.embed_tokens.__class__ = cls

        monkeypatch.setattr(transformers.LlamaModel, "__init__", build_and_swap)

    embed_with(Delegates)
    check_supported(config)
    embed_with(Indexes)
    with pytest.raises(CheckpointError, match="looks up its rows in its own way"):
        check_supported(config)


def test_mamba_is_refused_at_merge_time(tmp_path, monkeypatch):
    fields = TOKENS | {"num_hidden_layers": 2, "hidden_size": 16, "state_size": 4}
    pool = pool_of(monkeypatch, tmp_path, "mamba", fields)
    with pytest.raises(CheckpointError, match="'mamba' cannot be routed"):
        merge(base=pool.base, experts=pool.experts, recipe="lossless", out=tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
