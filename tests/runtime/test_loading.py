"""Loading, casting, offloading, copying and saving, with this package installed."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import stored
import tiny
import torch
from oracles import GREEDY, MIXED, PROMPTS, assert_rows_match, batch, close, load, stock_experts
from transformers import AutoConfig, AutoTokenizer, Trainer, TrainingArguments, pipeline

from mediator_hf import MediatorConfig, MediatorForCausalLM, OptionError


@pytest.fixture
def complaints(recwarn, monkeypatch):
    """Return a function that lists what has been logged or warned of. A question fails."""
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    logging.Logger.warning_once.cache_clear()
    monkeypatch.setattr("builtins.input", lambda question="": pytest.fail(question))
    yield (
        lambda: records + [str(w.message) for w in recwarn if w.category is not DeprecationWarning]
    )
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.parametrize("recipe", ["paper", "lossless"])
def test_after_import_nothing_asks_for_trust_or_warns(tiny_merge, tmp_path, recipe, request):
    folder = str(tiny_merge(recipe))
    complaints = request.getfixturevalue("complaints")
    assert type(AutoConfig.from_pretrained(folder)) is MediatorConfig
    inputs = AutoTokenizer.from_pretrained(folder)(PROMPTS[0], return_tensors="pt")
    assert type(pipeline("text-generation", folder).model) is MediatorForCausalLM
    model = load(folder)
    model.generate(**inputs, **GREEDY)
    model.save_pretrained(tmp_path)
    assert complaints() == []


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_tokenizer_is_the_bases(tiny_pool, tiny_merge, family):
    merged = AutoTokenizer.from_pretrained(tiny_merge("lossless", family))
    base = AutoTokenizer.from_pretrained(tiny_pool(family).base)
    text = [*PROMPTS, "2024 It's  café\n"]
    assert merged(text).input_ids == base(text).input_ids
    assert merged.chat_template == tiny.CHATML


LOADERS = {
    "auto class": load,
    "own class": MediatorForCausalLM.from_pretrained,
    "with a config": lambda folder, **k: load(
        folder, config=AutoConfig.from_pretrained(folder), **k
    ),
    "pipeline": lambda folder, **k: pipeline("text-generation", str(folder), model_kwargs=k).model,
}


@pytest.mark.parametrize("loader", LOADERS)
def test_router_settings_never_reach_sampling(tiny_merge, paper_model, tmp_path, loader):
    model = LOADERS[loader](tiny_merge("paper"), top_k=1, temperature=0.01)
    model.save_pretrained(tmp_path)

    def sample(model):
        torch.manual_seed(0)
        return model.generate(**batch(), route="math", do_sample=True, max_new_tokens=6)

    for loaded in (model, load(tmp_path)):
        assert (loaded.config.top_k, loaded.config.temperature) == (1, 0.01)
        assert loaded.route(**batch()).weights.count_nonzero() == 3
        assert torch.equal(sample(loaded), sample(paper_model))


@pytest.mark.parametrize(
    "option",
    [{"fold_cache": -1}, {"fast_kernels": "no"}, {"deltas_on_host": 2}, {"offload_buffers": True}],
    ids=str,
)
def test_a_bad_option_is_refused(tiny_merge, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        load(tiny_merge("paper"), **option)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtypes(tiny_merge, tiny_pool, lossless_model, tmp_path, dtype):
    folder, expert = tiny_merge("lossless"), tiny_pool("llama").experts["code"]
    loaded = load(folder, dtype=dtype)
    loaded.save_pretrained(tmp_path)
    pairs = [(model, load(expert, dtype=dtype)) for model in (loaded, load(tmp_path))]
    for model, stock in [*pairs, (load(folder).to(dtype), load(expert).to(dtype))]:
        assert model.dtype == dtype
        assert torch.equal(model(**batch(), route="code").logits, stock(**batch()).logits)
        close(model.router.state_dict(), lossless_model.router.state_dict(), 0)
        assert model(**batch(), route=MIXED).logits.isfinite().all()


def test_half_keeps_the_routes(paper_model):
    model = copy.deepcopy(paper_model).half()
    close(model.route(**batch()).weights, paper_model.route(**batch()).weights, 0.02)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_attention_implementation_reaches_the_backbone(tiny_merge, tiny_pool, family):
    folder, expert = tiny_merge("lossless", family), tiny_pool(family).experts["code"]
    switched = load(folder)
    assert switched.backbone.config._attn_implementation == load(expert).config._attn_implementation
    for kind in ("eager", "sdpa"):
        switched.set_attn_implementation(kind)
        expected = load(expert, attn_implementation=kind)(**batch()).logits
        for model in (switched, load(folder, attn_implementation=kind)):
            assert model.backbone.config._attn_implementation == kind
            assert torch.equal(model(**batch(), route="code").logits, expected)


@pytest.mark.parametrize(
    ("family", "memory"), [("llama", None), ("llama", 400_000), ("gpt2", 1), ("mixtral", 1)]
)
def test_device_maps(tiny_merge, tiny_pool, tmp_path, family, memory):
    folder = tiny_merge("lossless", family)
    limit = {"max_memory": {"cpu": memory or 10**9}, "offload_folder": tmp_path}
    model = load(folder, device_map="auto", **limit)
    assert ("disk" in getattr(model, "hf_device_map", {}).values()) == (memory is not None)
    assert_rows_match(model, stock_experts(tiny_pool(family)))
    close(model.route(**batch()).weights, load(folder).route(**batch()).weights)


def test_the_backbone_chooses_its_own_attention_by_default(tiny_merge, tiny_pool):
    merged, base = load(tiny_merge("lossless", "gemma")), load(tiny_pool("gemma").base)
    assert merged.backbone.config._attn_implementation == base.config._attn_implementation


def test_threads_under_disk_offload(tiny_merge, paper_model, tmp_path):
    options = {"max_memory": {"cpu": 300_000}, "offload_folder": tmp_path}
    model = load(tiny_merge("paper"), device_map="auto", **options)
    calls = [batch([prompt]) for prompt in PROMPTS] * 2
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda inputs: model.generate(**inputs, **GREEDY), calls))
    assert all(map(torch.equal, together, [paper_model.generate(**c, **GREEDY) for c in calls]))


def test_a_deep_copy_shares_nothing(tiny_merge):
    model = load(tiny_merge("paper"), fold_cache=1)
    expected = [model.generate(**batch(), route=route, **GREEDY) for route in ("qa", MIXED, None)]
    copied = copy.deepcopy(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    for route, tokens in zip(("qa", MIXED, None), expected, strict=True):
        assert torch.equal(copied.generate(**batch(), route=route, **GREEDY), tokens)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral"])
def test_saving_gives_a_whole_repository(tiny_merge, tmp_path, family):
    folder = tiny_merge("lossless", family)
    model = load(folder)
    model.save_pretrained(tmp_path, max_shard_size="1MB")

    def others(folder):
        return {path.name for path in folder.iterdir() if ".safetensors" not in path.name}

    assert others(tmp_path) == others(folder)
    assert stored.read_config(tmp_path)["experts"] == stored.read_config(folder)["experts"]
    saved = load(tmp_path)
    close(saved.state_dict(), model.state_dict(), 0)
    close(saved(**batch()).logits, model(**batch()).logits)


def test_the_top_level_config_has_what_tools_read(tiny_merge):
    config = AutoConfig.from_pretrained(tiny_merge("lossless", "gpt2"))
    assert (config.vocab_size, config.hidden_size, config.max_position_embeddings) == (320, 64, 512)


def test_a_model_made_from_a_config_takes_a_state_dict(tiny_merge, paper_model):
    model = MediatorForCausalLM(AutoConfig.from_pretrained(tiny_merge("paper"))).eval()
    centre = {k: v for k, v in paper_model.state_dict().items() if k.startswith("backbone.")}
    assert "router.hidden_bias" in model.load_state_dict(centre, strict=False).missing_keys
    model.load_state_dict(paper_model.state_dict())
    close(model(**batch()).logits, paper_model(**batch()).logits)


def test_a_trainer_resumes_from_its_checkpoint(tiny_merge, tmp_path, request):
    text = batch(PROMPTS[:1])["input_ids"][0]

    def trained(**options):
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
        rows = [{"input_ids": text, "labels": text}]
        arguments = TrainingArguments(tmp_path, **settings)
        trainer = Trainer(load(tiny_merge("paper")), arguments, train_dataset=rows)
        trainer.train(**options)
        return trainer.model.state_dict()

    expected = trained()
    close(load(tmp_path / "checkpoint-2").state_dict(), expected, 0)
    complaints = request.getfixturevalue("complaints")
    close(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected, 0)
    assert [text for text in complaints() if "experts." in text] == []


def test_a_variant_is_refused(paper_model, tmp_path):
    with pytest.raises(OptionError, match="no variants"):
        paper_model.save_pretrained(tmp_path, variant="fp16")
