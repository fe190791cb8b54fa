"""Lossless merges give each expert's own logits, whatever the architecture."""

import re

import families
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
    close,
    ids,
    load,
    packed_row,
    slow,
    stock_experts,
    with_random_deltas,
)

from mediator_hf import merge
from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model.layout import ParameterLayout
from mediator_hf.checkpoints.model.support import _probe, irregular_tensors
from mediator_hf.repository.storage.tensors import MergedTensors

pytest_plugins = ["merge_fixtures"]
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
# Bloom takes no position_ids, and in transformers 5.17 the others leave them out of their masks.
MAY_IGNORE_PACKING = ("bloom", "opt", "falcon")


def pool_of(monkeypatch, folder, model_type, fields):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    monkeypatch.setitem(tiny.FAMILIES, "other", config)
    return tiny.make_pool(folder, "other")


def keeps_sequences_apart(stock):
    alone = torch.cat([stock(ids(prompt)).logits for prompt in PROMPTS], dim=1)
    return torch.allclose(stock(**packed_row(PROMPTS), use_cache=False).logits, alone, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lossless_is_each_expert_and_each_blend(family, tiny_pool, tiny_merge):
    model, experts = load(tiny_merge("lossless", family)), stock_experts(tiny_pool(family))
    for name, stock in experts.items():
        with torch.no_grad():
            assert torch.equal(model(**batch(), route=name).logits, stock(**batch()).logits)
    assert_rows_match(model, experts)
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
    assert_rows_match(model, stock_experts(pool))
    assert model.route(**batch()).names == [*NAMES, "base"]
    folder, experts = with_random_deltas(
        tmp_path / "merged", tmp_path / "copy", "int4", load(pool.base)
    )
    assert_rows_match(load(folder, fast_kernels=False), experts)
    if model_type not in MAY_IGNORE_PACKING or keeps_sequences_apart(load(pool.base)):
        assert_packed_rows_match(load(folder), experts)


# These add a norm with one row a head, and an activation that has parameters.
LAYOUTS = OTHERS | {"cohere": GATED | {"use_qk_norm": True}, "apertus": GATED}
CONFIGS = [*tiny.FAMILIES.values()]
CONFIGS += [transformers.AutoConfig.for_model(name, **fields) for name, fields in LAYOUTS.items()]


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
    assert _probe(config) == []
    embed_with(Indexes)
    assert _probe(config) == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_usual_families_need_one_pass_for_any_batch(family):
    assert irregular_tensors(tiny.FAMILIES[family]) == []


UNLIKE = {
    "qwen3_5_text": "linear attention",
    "lfm2": "short convolutions",
    "mamba": "no attention at all",
    "falcon_h1": "Mamba beside attention, and buffers that a parent fills",
    "gpt_oss": "attention sinks, and experts with biases",
    "llama4_text": "experts that all run in one product",
    "jetmoe": "experts inside attention",
    "gemma3n_text": "embeddings for each layer",
    "recurrent_gemma": "state on its modules",
    "camembert": "a tied head that comes first",
    "bart": "layers that never run",
    "moshi": "more embedding rows than tokens",
}


@pytest.mark.parametrize("model_type", UNLIKE)
def test_unlike_families_equal_their_experts(model_type, lossless_family):
    families.assert_lossless(*lossless_family(model_type))


@pytest.mark.parametrize(
    "model_type", [name if name == "qwen3_5_text" else slow(name) for name in UNLIKE]
)
def test_auto_keeps_the_experts_of_unlike_families(model_type, family_pool, tmp_path):
    assert families.check_auto(family_pool(model_type), tmp_path / "merged") > 80


def test_an_embedding_may_have_rows_beyond_the_vocabulary(family_pool, tmp_path, no_self_check):
    pool = family_pool("cpmant")
    merge(base=pool.base, experts={"math": pool.experts["math"]}, recipe="lossless", out=tmp_path)
    stock = {name: weight.shape for name, weight in load(pool.base).named_parameters()}
    assert MergedTensors(tmp_path).shapes == stock


@pytest.fixture
def hybrid(lossless_family):
    return lossless_family("qwen3_5_text")


def test_a_hybrid_blends_and_searches_by_row(hybrid):
    model, experts = hybrid
    assert_rows_match(model, experts)
    beams = {"num_beams": 3, "max_new_tokens": 4}
    together = model.generate(**batch(), route=list(NAMES), **beams)
    for row, name in enumerate(NAMES):
        assert torch.equal(together[row], experts[name].generate(**batch(), **beams)[row])


def test_a_hybrid_gives_the_loss_of_each_rows_expert(hybrid):
    model, experts = hybrid
    labels, names = families.IDS[:3], list(NAMES)
    losses = [
        experts[name](row[None], labels=row[None]).loss
        for name, row in zip(names, labels, strict=True)
    ]
    close(model(labels, labels=labels, route=names).loss, torch.stack(losses).mean())


def test_only_deltas_on_irregular_tensors_cost_a_pass_for_each_route(hybrid):
    model, passes = hybrid[0], []
    with model.backbone.register_forward_hook(lambda *_: passes.append(1)):
        model(families.IDS[:2], route=["qa", "base"])
        assert len(passes) == 1
        model(families.IDS[:3], route=["math", "base", "math"])
        assert len(passes) == 1 + 2


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba"])
def test_a_recurrent_cache_keeps_its_routes_between_calls(model_type, lossless_family):
    (model, _), ids = lossless_family(model_type), families.IDS[:3]
    with torch.no_grad():
        first = model(ids[:, :-1], route=list(NAMES), use_cache=True)
        cache = {name: value for name, value in first.items() if name != "logits"}
        whole = model(ids, route=list(NAMES)).logits
        close(model(ids[:, -1:], use_cache=True, **cache).logits[:, 0], whole[:, -1])
