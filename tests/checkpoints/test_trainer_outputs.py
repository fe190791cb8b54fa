"""What trainers leave in a checkpoint's tensors, folders, tokenizer and generation settings."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from oracles import load
from saved_inputs import IDS, assert_reads, edit_json, notes_of, pool_of, rewrite, save_adapter
from tokenizers import AddedToken, processors

from mediator_hf import CheckpointError, MediatorError, dry_run, merge
from mediator_hf.checkpoints import read_metadata
from mediator_hf.merging.dry_run import checked_metadata
from mediator_hf.options import load_options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tiny.make_pool(tmp_path_factory.mktemp("clean"), names=["math", "code"])


@pytest.fixture
def math(clean, tmp_path):
    return Path(shutil.copytree(clean.experts["math"], tmp_path / "math"))


WRAPPERS = {
    "compile": lambda key: f"_orig_mod.{key}",
    "lightning": lambda key: f"_forward_module.policy.{key}",
    "layers": lambda key: "module." + key.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "trl": lambda key: key if key.startswith("v_head") else f"pretrained_model.{key}",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_keys_and_a_value_head(clean, math, wrapper):
    rewrite(math, WRAPPERS[wrapper], extra={"v_head.summary.weight": torch.ones(1, 64)})
    pool = pool_of(clean.base, math=math)
    assert_reads(pool, "math", load(clean.experts["math"]))
    assert "v_head.summary.weight" in notes_of(pool, "unused_tensors")[0]
    assert not pool.experts["math"].origin.loads_as_saved


@pytest.mark.parametrize(
    "name", ["score.weight", "mtp.layers.0.norm.weight", "model.layers.3.eh_proj.weight"]
)
def test_other_heads_are_left_out(clean, math, tmp_path, name):
    base = Path(shutil.copytree(clean.base, tmp_path / "base"))
    edit_json(base / "config.json", num_nextn_predict_layers=1)
    rewrite(math, extra={name: torch.ones(64)})
    pool = pool_of(base, math=math)
    assert_reads(pool, "math", load(math))
    assert name in notes_of(pool, "unused_tensors")[0]
    assert pool.experts["math"].origin.loads_as_saved


ORIGINAL = {"original_max_position_embeddings": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8} | ORIGINAL


@pytest.mark.parametrize(
    ("family", "rope", "harmless"),
    [
        ("gemma3_text", None, True),
        ("gptj", None, True),
        ("gpt2", None, False),
        ("llama", {"rope_type": "yarn", "factor": 2.0} | ORIGINAL, True),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, False),
        ("llama", LONG | {"factor": 2.0}, True),
        ("llama", LONG, False),
    ],
)
def test_a_longer_limit_passes_if_it_changes_no_logit(tmp_path, family, rope, harmless):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 320, "rotary_dim": 8}
    sizes |= {"rope_parameters": rope | {"rope_theta": 1e4}} if rope else {}
    models = {}
    for name, length in {"base": 64, "math": 256}.items():
        torch.manual_seed(0)
        config = tf.AutoConfig.for_model(family, max_position_embeddings=length, **sizes)
        models[name] = tf.AutoModelForCausalLM.from_config(config).eval()
        tiny.save(models[name], tmp_path / name)
    if harmless:
        pool = pool_of(tmp_path / "base", math=tmp_path / "math")
        assert pool.config.max_position_embeddings == 256
        assert_reads(pool, "math", models["base"])
        assert_reads(pool, "math", models["math"], torch.arange(100)[None])
    else:
        with pytest.raises(CheckpointError, match="is 256, but the base's is 64"):
            pool_of(tmp_path / "base", math=tmp_path / "math")


@pytest.mark.parametrize("with_config", [False, True])
def test_a_trainers_folder_names_its_checkpoints(clean, tmp_path, with_config):
    for name in ("checkpoint-90", "checkpoint-100", "actor/huggingface"):
        shutil.copytree(clean.base, tmp_path / name)
    (tmp_path / "runs").mkdir()
    if with_config:
        shutil.copy(Path(clean.base, "config.json"), tmp_path)
    with pytest.raises(CheckpointError, match=r": checkpoint-100, checkpoint-90, actor/hugg\w+$"):
        read_metadata(clean.base, {"math": tmp_path})


def test_a_folder_of_the_hubs_cache_is_known_by_its_id(clean, math, tmp_path):
    snapshot = shutil.copytree(math, tmp_path / "models--lab--sums" / "snapshots" / "0123")
    experts = pool_of(clean.base, cached=snapshot, plain=math).experts.values()
    assert [(expert.hub_id, expert.revision) for expert in experts] == [
        ("lab/sums", "0123"),
        (None, None),
    ]


def reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return tf.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("layout", ["saved", "template in settings", "template alone"])
def test_an_adapter_keeps_its_template_and_end_token_without_a_vocabulary(clean, tmp_path, layout):
    save_adapter(tiny.base_model(), tmp_path)
    template = "{{ messages[0].content }}?{{ eos_token }}"
    own = tiny.tokenizer()
    own.chat_template, own.eos_token = template, tiny.IM_END
    if layout == "saved":
        own.save_pretrained(tmp_path)
        (tmp_path / "tokenizer.json").unlink()
    elif layout == "template in settings":
        settings = {"chat_template": template, "eos_token": tiny.IM_END}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        (tmp_path / "chat_template.jinja").write_text(template)
        (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": tiny.IM_END}))
    pool, chat = pool_of(clean.base, math=tmp_path), [{"role": "user", "content": "hi"}]
    for tokenizer in (pool.tokenizer, pool.experts["math"].origin.load_tokenizer()):
        assert tokenizer.apply_chat_template(chat) == own.apply_chat_template(chat)
    assert pool.experts["math"].end_tokens[0] == own.eos_token_id


def test_a_legacy_tokenizer_reads_the_same_however_often_it_is_saved(math, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b"]
    for file in math.glob("tokenizer*"):
        file.unlink()
    tf.LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}).save_pretrained(math)
    edit_json(math / "tokenizer_config.json", legacy=True, add_bos_token=True)
    own = tf.AutoTokenizer.from_pretrained(math)
    assert own.tokenize("a</s>b") == ["▁", "a", "</s>", "▁", "b"]
    merged = pool_of(math, math=math).tokenizer
    for _ in range(2):
        merged = reloaded(merged, tmp_path / "out")
        assert merged("a</s>b").input_ids == own("a</s>b").input_ids
        assert merged.eos_token == "</s>"


def frame(tokenizer, template):
    special = [(tiny.EOS, 0)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=special
    )


READINGS = {
    "start token": lambda own: frame(own, f"{tiny.EOS} $A"),
    "made special": lambda own: own.add_special_tokens({"extra_special_tokens": ["a"]}),
    "strips spaces": lambda own: own.add_tokens(AddedToken(tiny.IM_END, rstrip=True, special=True)),
}


@pytest.mark.parametrize("change", READINGS)
def test_a_reading_is_kept_if_all_experts_share_it(clean, math, tmp_path, change):
    own, text = tiny.tokenizer(), " ".join(tiny.prompts("qa", 9)) + f"{tiny.IM_END} b"
    READINGS[change](own)
    own.eos_token = tiny.IM_END
    expected = reloaded(own, math)(text).input_ids
    assert expected != tiny.tokenizer()(text).input_ids
    merged = reloaded(pool_of(clean.base, math=math).tokenizer, tmp_path / "out")
    assert (merged(text).input_ids, merged.eos_token) == (expected, tiny.EOS)

    found = read_metadata(clean.base, clean.experts | {"math": math})
    assert found.base_tokenizer(text).input_ids == tiny.tokenizer()(text).input_ids
    assert [note.experts for note in notes_of(found, "tokenizer")] == [("math",)]


def test_an_end_token_after_every_prompt_is_not_kept(clean, math):
    own = tiny.tokenizer()
    frame(own, f"$A {tiny.EOS}")
    own.save_pretrained(math)
    found = read_metadata(clean.base, {"math": math})
    assert found.base_tokenizer("a").input_ids == tiny.tokenizer()("a").input_ids
    assert notes_of(found, "appended_end_token") and dry_run(
        base=clean.base, experts={"math": math}
    )


def test_an_added_word_is_shown_as_the_others_would_have_read_it(clean, math):
    own = tiny.tokenizer()
    own.add_tokens(["<tool>", "xyz"])
    own.save_pretrained(math)
    edit_json(math / "config.json", vocab_size=322)
    [note] = notes_of(read_metadata(clean.base, clean.experts | {"math": math}), "added_words")
    assert "code will get 'xyz' as one unknown token, and not as x y z" in note
    with pytest.raises(CheckpointError, match=r"(?s)'xyz'.*--accept-loss tokenizer$"):
        dry_run(base=clean.base, experts=clean.experts | {"math": math})


@pytest.mark.parametrize(
    ("in_base", "in_expert", "is_refused"),
    [
        ("modeling_llama.LlamaForCausalLM", "modeling_llama.LlamaForCausalLM", False),
        (None, "lab/llama--modeling_llama.LlamaForCausalLM", False),
        (None, "modeling_llama.LlamaForCausalLM", True),
        ("modeling_wide.WideLlama", None, True),
    ],
)
def test_only_a_familys_own_code_may_be_replaced(
    clean, math, tmp_path, in_base, in_expert, is_refused
):
    base = Path(shutil.copytree(clean.base, tmp_path / "base"))
    for folder, reference in ((base, in_base), (math, in_expert)):
        edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": reference})
    refusal = pytest.raises(CheckpointError, match=r"--accept-loss own_code$")
    with refusal if is_refused else nullcontext():
        checked_metadata(load_options(base=base, experts={"math": math}))


def test_a_setting_of_the_bases_reaches_only_the_experts_that_have_it(clean, math, tmp_path):
    base, options = Path(shutil.copytree(clean.base, tmp_path / "base")), {"max_new_tokens": 4}
    first = int(load(clean.experts["code"]).generate(IDS, **options)[0, -4])
    for folder in (base, math):
        edit_json(folder / "generation_config.json", suppress_tokens=[first])
    experts = clean.experts | {"math": math}
    merge(base=base, experts=experts, recipe="lossless", out=tmp_path / "out")
    model = load(tmp_path / "out")
    for name, folder in experts.items():
        assert model.generate(IDS, route=name, **options).equal(
            load(folder).generate(IDS, **options)
        )


def test_an_experts_rarer_generation_settings_are_kept_or_named(clean, math, tmp_path):
    options = {"max_new_tokens": 6}
    plain = load(math).generate(IDS, **options)
    edit_json(math / "generation_config.json", suppress_tokens=[int(plain[0, -6])], num_beams=2)
    merge(base=clean.base, experts={"math": math}, recipe="lossless", out=tmp_path / "out")
    answer = load(tmp_path / "out").generate(IDS, route="math", **options)
    assert answer.tolist() == load(math).generate(IDS, **options).tolist() != plain.tolist()

    edit_json(math / "generation_config.json", stop_strings=["zzz"])
    experts = {"math": math, "code": clean.experts["code"]}
    inputs = {"base": clean.base, "experts": experts, "recipe": "lossless"}
    with pytest.raises(CheckpointError, match=r"(?s)stop_strings.*loss generation_settings$"):
        dry_run(**inputs)
    report = merge(**inputs, accept_loss=["generation_settings"], out=tmp_path / "both")
    [warning] = report.warnings
    assert "math generates with stop_strings=['zzz']. " in warning
    model = load(tmp_path / "both")
    assert model.generate(IDS, route="math", **options).tolist() == answer.tolist()
    code = load(experts["code"]).generate(IDS, **options)
    assert model.generate(IDS, route="code", **options).tolist() == code.tolist()
    mine = {"num_beams": 1, "suppress_tokens": None}
    assert model.generate(IDS, route="math", **options, **mine).tolist() == plain.tolist()
    with pytest.raises(MediatorError, match="differ in num_beams"):
        model.generate(IDS.repeat(2, 1), route=["math", "code"], **options)
