"""Checkpoints as people really have them are merged, and each route equals its original."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import peft
import pytest
import tiny
import torch
from oracles import slow
from safetensors.torch import load_file, save_file
from saved_inputs import edit_json, shallow_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import mediator_hf
from mediator_hf.checkpoints import open_pool, read_metadata

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@dataclass
class Inputs:
    """This holds saved folders, and the model in memory that each expert must equal."""

    folder: Path
    family: str = "llama"
    experts: dict = field(default_factory=dict)
    originals: dict = field(default_factory=dict)
    tokenizers: dict = field(default_factory=dict)

    def set_base(self, dtype=None, layers=1, **config_changes):
        model = shallow_model(self.family, layers, **config_changes)
        self.base = tiny.save(model, self.folder / "base", dtype=dtype)
        return self.load_base()

    def load_base(self):
        return AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.float32)

    def add(self, name, model, tokenizer=None, **save_options):
        self.experts[name] = tiny.save(model, self.folder / name, tokenizer, **save_options)
        self.originals[name] = model.eval()
        self.tokenizers[name] = tokenizer or tiny.tokenizer()
        return Path(self.experts[name])

    def add_adapter(self, name, model=None, tokenizer=None, **options):
        model = self.load_base() if model is None else model
        torch.manual_seed(len(self.experts))
        options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += 0.03 * torch.randn_like(parameter)
        self.experts[name] = str(self.folder / name)
        model.save_pretrained(self.experts[name])
        if tokenizer:
            tokenizer.save_pretrained(self.experts[name])
        self.originals[name] = model.eval()
        self.tokenizers[name] = tokenizer or tiny.tokenizer()

    def merge(self, recipe, with_prompts=False):
        # The router alone is a large share of a model this small, hence the budget.
        options = {"budget": 1.0} if recipe == "auto" else {}
        if with_prompts:
            options["calibration_tokens"] = 256
            # Responses are given, since having the experts write them takes most of a tiny merge.
            options["prompts"] = {
                name: [{"prompt": text, "response": text[::-1]} for text in tiny.prompts(name, 20)]
                for name in self.experts
            }
        if recipe == "paper":
            # The published rule needs several layers to compare.
            options["routed_layers"] = [0]
        out = self.folder / f"merged-{recipe}"
        mediator_hf.merge(base=self.base, experts=self.experts, recipe=recipe, out=out, **options)
        model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(out)


def with_tokens(model, *tokens, rows=None):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    model.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    return model, tokenizer


def untied(model):
    model = copy.deepcopy(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    return model


CASES = {}


def case(family="llama"):
    def register(build):
        CASES[build.__name__] = family, build
        return build

    return register


@case()
def added_tokens(inputs):
    base = inputs.set_base()
    longer, tokenizer = with_tokens(base, "<tool>", "</tool>", rows=328)
    inputs.add("math", tiny.fine_tuned(longer, "math"), tokenizer)
    inputs.add("code", tiny.fine_tuned(base, "code"))


@case("mistral")
def one_id_for_two_tokens(inputs):
    base = inputs.set_base()
    for name, tokens in {"math": ["<sum>", "<both>"], "code": ["<both>", "<run>"]}.items():
        longer, tokenizer = with_tokens(base, *tokens)
        inputs.add(name, tiny.fine_tuned(longer, name), tokenizer)


@case()
def padded_embedding(inputs):
    base = inputs.set_base(vocab_size=336)
    inputs.add("math", tiny.fine_tuned(base, "math"))
    trimmed, tokenizer = with_tokens(base, "<run>")
    inputs.add("code", tiny.fine_tuned(trimmed, "code"), tokenizer)


@case()
def renamed_special_token(inputs):
    base = inputs.set_base()
    folder = inputs.add("math", tiny.fine_tuned(base, "math"))
    for file in [*folder.glob("tokenizer*.json"), folder / "chat_template.jinja"]:
        file.write_text(file.read_text().replace(tiny.IM_START, "<|turn|>"))
    inputs.tokenizers["math"] = AutoTokenizer.from_pretrained(folder)
    inputs.add("code", tiny.fine_tuned(base, "code"))


@case()
def tied_and_untied(inputs):
    base = inputs.set_base()
    inputs.add("math", tiny.fine_tuned(base, "math"))
    inputs.add("code", tiny.fine_tuned(untied(base), "code"))
    mislabelled = inputs.add("qa", tiny.fine_tuned(untied(base), "qa"))
    edit_json(mislabelled / "config.json", tie_word_embeddings=True)


@case()
def mixed_dtypes(inputs):
    base = inputs.set_base(dtype=torch.bfloat16)
    for name, dtype in {"math": torch.float16, "code": torch.bfloat16, "qa": torch.float32}.items():
        folder = inputs.add(name, tiny.fine_tuned(base, name), dtype=dtype)
        inputs.originals[name] = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@case()
def shards_and_bin_files(inputs):
    base = inputs.set_base()
    sharded = inputs.add("math", tiny.fine_tuned(base, "math"), max_shard_size="80KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    for name, as_zip in {"code": True, "qa": False}.items():
        folder = inputs.add(name, tiny.fine_tuned(base, name))
        (folder / "model.safetensors").unlink()
        state = inputs.originals[name].state_dict()
        state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)


@case("gpt2")
def old_names_and_stale_buffers(inputs):
    base = inputs.set_base()
    file = inputs.add("math", tiny.fine_tuned(base, "math")) / "model.safetensors"
    state = {key.removeprefix("transformer."): value for key, value in load_file(file).items()}
    state |= {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(state, file)
    inputs.add_adapter("code", bias="all")


@case("mixtral")
def split_and_fused_moe(inputs):
    base = inputs.set_base(num_local_experts=11, intermediate_size=16)
    split = inputs.add("math", tiny.fine_tuned(base, "math"))
    assert any(".experts.10." in key for key in load_file(split / "model.safetensors"))
    fused = inputs.add("code", tiny.fine_tuned(base, "code"))
    save_file(inputs.originals["code"].state_dict(), fused / "model.safetensors")
    inputs.add_adapter("qa", target_modules=["q_proj", "v_proj"])


@case()
def one_expert(inputs):
    inputs.add("math", tiny.fine_tuned(inputs.set_base(), "math"))


@case()
def identical_experts(inputs):
    expert = tiny.fine_tuned(inputs.set_base(), "math")
    inputs.add("math", expert)
    inputs.add("code", expert)


@case()
def lora_variants(inputs):
    inputs.set_base(layers=2)
    inputs.add_adapter("math")
    inputs.add_adapter(
        "code",
        use_rslora=True,
        rank_pattern={"q_proj": 2, r"layers\.1\.mlp\.up_proj": 8},
        alpha_pattern={"v_proj": 3, "q_proj": 20},
    )
    inputs.add_adapter("qa", use_dora=True)


@case()
def adapters_on_tied_embeddings(inputs):
    inputs.set_base()
    inputs.add_adapter("math", target_modules=["embed_tokens", "q_proj"])
    inputs.add_adapter("code", target_modules=["lm_head"])
    inputs.add_adapter("qa", modules_to_save=["embed_tokens", "norm"])


@case("gemma")
def adapters_that_keep_the_tie(inputs):
    inputs.set_base()
    inputs.add_adapter("math", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    inputs.add_adapter("code", target_modules=["embed_tokens"], ensure_weight_tying=True)


@case()
def adapters_with_added_tokens(inputs):
    base = inputs.set_base()
    inputs.add_adapter("math", *with_tokens(base, "<sum>"))
    saved = ["embed_tokens", "lm_head"]
    inputs.add_adapter("code", *with_tokens(base, "<run>"), modules_to_save=saved)
    inputs.add_adapter("qa", *with_tokens(base, "<ask>"), target_modules=saved)


@case()
def adapter_on_another_expert(inputs):
    parent = inputs.add("math", tiny.fine_tuned(inputs.set_base(), "math"))
    inputs.add_adapter("code", AutoModelForCausalLM.from_pretrained(parent))


@pytest.fixture(scope="module", params=CASES)
def inputs(request, tmp_path_factory):
    family, build = CASES[request.param]
    built = Inputs(tmp_path_factory.mktemp(request.param), family)
    build(built)
    return built


@torch.no_grad()
def logits_by_text(model, tokenizer, expert_tokenizer, **options):
    """Return the logits of an expert's tokens, after a text that holds all of its added ones."""
    texts = sorted(expert_tokenizer.get_vocab())
    prompt = texts[::20] + sorted(expert_tokenizer.get_added_vocab())
    ids = torch.tensor([tokenizer.convert_tokens_to_ids(prompt)])
    return model(ids, **options).logits[0][:, tokenizer.convert_tokens_to_ids(texts)]


def original_logits(inputs, name):
    tokenizer = inputs.tokenizers[name]
    return logits_by_text(inputs.originals[name], tokenizer, tokenizer)


def test_the_pool_reads_each_expert(inputs):
    pool = open_pool(read_metadata(inputs.base, inputs.experts))
    model = AutoModelForCausalLM.from_config(pool.config, dtype=torch.float32).eval()
    assert list(pool.shapes) == [name for name, _ in model.named_parameters()]
    for name, expert in pool.experts.items():
        model.load_state_dict({key: expert.read(key) for key in pool.shapes}, strict=False)
        read = logits_by_text(model, pool.tokenizer, inputs.tokenizers[name])
        torch.testing.assert_close(read, original_logits(inputs, name), atol=1e-4, rtol=1e-4)
        for key in pool.shapes:
            if factors := expert.factors(key):
                rebuilt = pool.base.read(key) + factors[0] @ factors[1]
                torch.testing.assert_close(rebuilt, expert.read(key))


def test_lossless_equals_each_expert(inputs):
    model, tokenizer = inputs.merge("lossless")
    for name, expert_tokenizer in inputs.tokenizers.items():
        merged = logits_by_text(model, tokenizer, expert_tokenizer, route=name)
        torch.testing.assert_close(merged, original_logits(inputs, name), atol=1e-4, rtol=1e-4)


def divergence(expert, other):
    expert, other = expert.log_softmax(-1), other.log_softmax(-1)
    return float((expert.exp() * (expert - other)).sum())


@pytest.mark.parametrize("recipe", ["paper", "auto"])
@pytest.mark.parametrize(
    "inputs", [name if name == "added_tokens" else slow(name) for name in CASES], indirect=True
)
def test_lossy_recipes_keep_each_expert_and_its_tokens(inputs, recipe):
    model, tokenizer = inputs.merge(recipe, with_prompts=True)
    for name, expert_tokenizer in inputs.tokenizers.items():
        merged = logits_by_text(model, tokenizer, expert_tokenizer, route=name)
        assert merged.softmax(-1).min() > 0

        foreign = tokenizer.get_vocab().keys() - expert_tokenizer.get_vocab().keys()
        with torch.no_grad():
            chances = model(torch.tensor([[5, 6, 7]]), route=name).logits.softmax(-1)
        assert not chances[..., tokenizer.convert_tokens_to_ids(list(foreign))].any()

        if recipe == "auto":
            fallback = logits_by_text(model, tokenizer, expert_tokenizer, route="base").clamp(
                min=-9
            )
            original = original_logits(inputs, name)
            assert divergence(original, merged) < 0.5 * divergence(original, fallback)


def test_each_row_stops_where_its_expert_would(tmp_path):
    inputs = Inputs(tmp_path)
    base = inputs.set_base(layers=3)
    ids = torch.tensor([tiny.tokenizer().encode("12 + 34 =")])
    answers = {}
    for name in ("math", "code"):
        inputs.add(name, tiny.fine_tuned(base, name))
        output = inputs.originals[name].generate(ids, max_new_tokens=12, eos_token_id=None)
        answers[name] = output[0, ids.shape[1] :].tolist()
    # The first token of math's answer ends a turn for code, and must not end math's.
    ends = {"math": [answers["math"][3]], "code": [answers["code"][7], answers["math"][0]]}
    expected = {}
    for name, folder in inputs.experts.items():
        config = GenerationConfig(eos_token_id=ends[name], pad_token_id=1, max_new_tokens=12)
        config.save_pretrained(folder)
        expected[name] = inputs.originals[name].generate(ids, config)[0].tolist()
    assert [len(row) - ids.shape[1] for row in expected.values()] == [4, 8]

    model, _ = inputs.merge("lossless")
    for name, row in expected.items():
        assert model.generate(ids, route=name, max_new_tokens=12).tolist() == [row]
    batch = model.generate(ids.repeat(2, 1), route=["math", "code"], max_new_tokens=12)
    assert batch.tolist() == [expected["math"] + [1] * 4, expected["code"]]


def weight_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))


@pytest.mark.parametrize("recipe", ["lossless", "auto"])
@pytest.mark.parametrize("with_full_expert", [False, True])
def test_an_adapter_is_neither_lost_nor_inflated(tmp_path, recipe, with_full_expert, no_self_check):
    inputs = Inputs(tmp_path)
    base = inputs.set_base()
    inputs.add_adapter("math")
    inputs.add_adapter("code")
    if with_full_expert:
        inputs.add("qa", tiny.fine_tuned(base, "qa"))
    model, tokenizer = inputs.merge(recipe)

    given = sum(map(weight_bytes, [inputs.base, *inputs.experts.values()]))
    assert weight_bytes(tmp_path / f"merged-{recipe}") < given + 0.1 * weight_bytes(inputs.base)
    unadapted = logits_by_text(base, tokenizer, tokenizer)
    for name in ("math", "code"):
        original = original_logits(inputs, name)
        merged = logits_by_text(model, tokenizer, tokenizer, route=name)
        assert divergence(original, merged) < 0.03 * divergence(original, unadapted)
