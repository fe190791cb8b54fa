"""A damaged repository raises an error that names the file or the tensor."""

import json
import re
import shutil

import pytest
import tiny
import torch
import transformers
from oracles import edited, load
from transformers import BertConfig, BertModel, BitsAndBytesConfig

from mediator_hf import MediatorError, MediatorForCausalLM, RepositoryError

INDEX = "model.safetensors.index.json"
CENTRE = "backbone.model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def source(tiny_merge):
    return tiny_merge("paper")


@pytest.fixture(scope="module")
def delta(source):
    """The key of one delta, and how an error must describe it."""
    config = json.loads((source / "config.json").read_text())
    index = config["tensor_names"].index("model.layers.2.mlp.up_proj.weight")
    return f"experts.1.{index}", "the delta of 'code' for model.layers.2.mlp.up_proj.weight"


def refused(folder, *words, **options):
    with pytest.raises(RepositoryError) as raised:
        load(folder, **options)
    assert all(word in str(raised.value) for word in words), raised.value


FILE_FAULTS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "a list": lambda path: path.write_text("[]"),
    "a git pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
}


@pytest.mark.parametrize("fault", FILE_FAULTS)
@pytest.mark.parametrize("pattern", ["model-00001-*", "model-00002-*", INDEX, "generation_config*"])
def test_a_damaged_file(source, tmp_path, pattern, fault):
    (path,) = shutil.copytree(source, tmp_path / "copy").glob(pattern)
    FILE_FAULTS[fault](path)
    refused(path.parent, path.name)


def test_an_index_without_its_map(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "copy")
    (folder / INDEX).write_text("{}")
    refused(folder, INDEX)


def test_a_config_that_is_not_json(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "copy")
    FILE_FAULTS["truncated"](folder / "config.json")
    with pytest.raises(RepositoryError, match=re.escape("config.json")):
        MediatorForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("fault", ["missing", "shape"])
@pytest.mark.parametrize("part", ["centre", "tied", "delta", "router"])
def test_a_tensor_that_is_missing_or_misshapen(source, delta, tmp_path, part, fault, offloaded):
    key = {
        "centre": CENTRE,
        "tied": "backbone.model.embed_tokens.weight",
        "delta": f"{delta[0]}.values",
        "router": "router.output_bias",
    }[part]

    def edit(config, tensors):
        tensor = tensors.pop(key)
        if fault == "shape":
            tensors[key] = tensor[:-1].clone()

    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "offload"}
    refused(edited(source, tmp_path / "copy", edit), key, **options if offloaded else {})


def test_a_tensor_that_the_config_does_not_know(source, delta, tmp_path):
    def edit(config, tensors):
        config["deltas"][1][int(delta[0].split(".")[2])] = None

    refused(edited(source, tmp_path / "copy", edit), *delta, "not part of this model")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("offsets", 200, "out of range"),
        ("offsets", 255, "out of range"),
        ("offsets", 0, "out of order"),
        ("counts", 255, "counts add up"),
        ("values", torch.nan, "NaN"),
        ("values", torch.inf, "infinity"),
    ],
)
def test_a_delta_with_impossible_contents(source, delta, tmp_path, field, value, message):
    def edit(config, tensors):
        tensors[f"{delta[0]}.{field}"][-2:] = value

    refused(edited(source, tmp_path / "copy", edit), *delta, message)


def test_an_unknown_encoding_is_named(source, tmp_path):
    def edit(config, tensors):
        config["deltas"][0][0] = "int3:1:float32"

    refused(edited(source, tmp_path / "copy", edit), "encoding 'int3'", "int4", "Upgrade")


def test_a_router_that_holds_nan(source, tmp_path):
    def edit(config, tensors):
        tensors["router.hidden_bias"][0] = torch.nan

    refused(edited(source, tmp_path / "copy", edit), "router.hidden_bias", "NaN")


GONE = object()
NEW_FIELDS = ("prompt_forms", "expert_sampling", "shared_sampling")
TOPIC_FIELDS = ("rule", "topics", "classes", "boilerplate", "encoder", "width", "window", "lead")


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("format_version", 4, "format version 4"),
        ("format_version", "1", "format version '1'"),
        ("text_config", GONE, "text_config"),
        ("text_config.model_type", "llama99", "llama99"),
        ("expert_names", None, "expert_names"),
        ("expert_names.0", "code", "expert_names"),
        ("fallback", "nobody", "fallback"),
        ("tensor_names", GONE, "tensor_names"),
        ("tensor_names.23", "model.nothing.weight", "model.nothing.weight"),
        ("deltas", GONE, "deltas"),
        ("deltas.0", [], "deltas"),
        ("deltas.0.0", "zip:1:float32", "'zip'"),
        ("deltas.0.0", "sparse:-1:float32", "sparse:-1:float32"),
        ("deltas.0.0", "sparse:1:nn", "sparse:1:nn"),
        ("deltas.0.0", "sparse", "sparse"),
        ("end_tokens.0", 0, "end_tokens"),
        ("unknown_tokens.0", [[5]], "unknown_tokens"),
        ("router", "mlp", "router"),
        ("router", None, "router."),
        ("router.kind", "oracle", "oracle"),
        ("router.kind", GONE, "kind"),
        ("router.width", GONE, "width"),
        ("router.width", 7, "router.hidden_bias"),
        ("router.confidence", GONE, "confidence"),
        ("router.layers", 0, "router.layers"),
        ("router.layers", 4, "router"),
        ("router.window", 0, "router.window"),
        ("router.classes", [0, 1, 9], "router.classes"),
        ("router.classes", [0, 1, 1], "router.classes"),
        ("router.frames", [{"openings": [[]], "closings": []}], "router.frames"),
        ("router.lead", [10_000], "router.lead"),
        ("router.padding", GONE, "router.padding"),
    ],
    ids=lambda value: "gone" if value is GONE else None,
)
def test_a_damaged_config(source, tmp_path, path, value, named):
    refused(edited(source, tmp_path / "copy", setting(path, value)), named)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *((field, own) for field in NEW_FIELDS for own in (GONE, None, 0, [], "text")),
        ("prompt_forms.0.chat", "yes"),
        ("prompt_forms.0.wrapper", "no placeholder"),
        ("prompt_forms.0.chat_template", GONE),
        ("prompt_forms.0", {"chat": False, "chat_template": None, "wrapper": None}),
        ("expert_sampling.0", {"temperature": "hot"}),
        ("expert_sampling.0", {"temperature": float("nan")}),
        ("shared_sampling", {"num_beams": 2}),
        *(("fallback_blend", own) for own in ("math", {"nobody": 1}, {"math": -1}, {"math": 0})),
        *((f"router.{field}", GONE) for field in TOPIC_FIELDS),
        ("router.layers", 0),
        ("router.lead", [10_000]),
        ("router.classes", [0]),
        ("router.rule.floor", "high"),
        ("router.rule.floor", GONE),
        ("router.topics", []),
        ("router.topics.0.lengths", []),
        ("router.topics.0.lengths", [1.0] * 99),
        ("router.topics.0.offset", None),
        ("router.topics.0.system_digests", 5),
        ("router.topics.0.system_signature", "not hex"),
    ],
    ids=lambda value: "gone" if value is GONE else None,
)
def test_a_damaged_field_of_format_2(tiny_merge, tmp_path, path, value):
    folder = edited(tiny_merge("lossless"), tmp_path / "copy", setting(path, value))
    refused(folder, path.split(".")[0])


@pytest.fixture(scope="module")
def with_encoder(tiny_merge, tmp_path_factory):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=tiny.VOCABULARY_SIZE, intermediate_size=64, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder = tiny.save(BertModel(config), tmp_path_factory.mktemp("encoder"))
    return tiny_merge("lossless", router=encoder)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("router.centres", None),
        ("router.anchors", lambda tensor: tensor[:-1].clone()),
        ("router.mean", lambda tensor: tensor + torch.inf),
        ("router.encoder.vocabulary.codes", None),
        ("router.encoder.vocabulary.steps", lambda tensor: tensor * torch.nan),
        ("router.encoder.tokenizer_json", torch.zeros_like),
    ],
)
def test_a_damaged_tensor_of_the_topic_router(with_encoder, tmp_path, key, change):
    def edit(config, tensors):
        tensor = tensors.pop(key)
        tensors |= {key: change(tensor)} if change else {}

    refused(edited(with_encoder, tmp_path / "copy", edit), "router")


@pytest.mark.parametrize(
    ("path", "value"),
    [("config", GONE), ("config.model_type", "bert99"), ("config.hidden_size", 8), ("common", "1")],
    ids=lambda value: "gone" if value is GONE else None,
)
def test_a_damaged_description_of_the_encoder(with_encoder, tmp_path, path, value):
    edit = setting(f"router.encoder.{path}", value)
    refused(edited(with_encoder, tmp_path / "copy", edit), "router")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_damaged_tokenizer(tiny_merge, tmp_path, name, fault):
    folder = shutil.copytree(tiny_merge("lossless"), tmp_path / "copy")
    FILE_FAULTS[fault](folder / name)
    refused(folder, "tokenizer")


def setting(path, value):
    def edit(config, tensors):
        *parents, last = (int(step) if step.isdigit() else step for step in path.split("."))
        for step in parents:
            config = config[step]
        if value is GONE:
            del config[last]
        else:
            config[last] = value

    return edit


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("placement", ["memory", "disk", "quantised"])
def test_a_centre_that_is_not_finite_is_named(source, tmp_path, value, placement):
    folder = edited(
        source, tmp_path / "copy", lambda _, tensors: tensors[CENTRE][3, 5].fill_(value)
    )
    options = {
        "memory": {"dtype": torch.bfloat16},
        "disk": {"device_map": {"": "disk"}},
        "quantised": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)},
    }[placement]
    refused(folder, CENTRE, "NaN or infinity", offload_folder=tmp_path, **options)


def test_a_transformers_without_the_loading_hook_is_named(source, monkeypatch):
    monkeypatch.delattr(MediatorForCausalLM, "_load_pretrained_model")
    with pytest.raises(MediatorError, match=rf"{transformers.__version__}.*`mediator refresh`"):
        load(source)
