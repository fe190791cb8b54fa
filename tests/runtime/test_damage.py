"""A damaged repository raises an error that names the file or the tensor."""

import json
import re
import shutil

import pytest
import torch
import transformers
from oracles import edited, load
from paths import FORMATS
from stored import read_config
from transformers import BitsAndBytesConfig

from mediator_hf import MediatorError, MediatorForCausalLM, RepositoryError
from mediator_hf.runtime.loading import LoadedFromRepository

INDEX = "model.safetensors.index.json"
CENTRE = "backbone.model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def source(tiny_merge):
    return tiny_merge("paper")


@pytest.fixture(scope="module")
def sharded(paper_model, tmp_path_factory):
    paper_model.save_pretrained(
        folder := tmp_path_factory.mktemp("sharded"), max_shard_size="300KB"
    )
    return folder


@pytest.fixture(scope="module")
def delta(source):
    """Return one delta's key in `edited`, and how an error must describe it."""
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
@pytest.mark.parametrize(
    "pattern", ["model-*", "expert-*", "router.s*", INDEX, "generation_config*"]
)
def test_a_damaged_file(sharded, tmp_path, pattern, fault):
    path = min(shutil.copytree(sharded, tmp_path / "copy").glob(pattern))
    FILE_FAULTS[fault](path)
    refused(path.parent, path.name)


@pytest.mark.parametrize("fault", FILE_FAULTS)
def test_a_damaged_centre_in_one_file(source, tmp_path, fault):
    folder = shutil.copytree(source, tmp_path / "copy")
    FILE_FAULTS[fault](folder / "model.safetensors")
    refused(folder, "model.safetensors")


def test_an_index_without_its_map(sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "copy")
    (folder / INDEX).write_text("{}")
    refused(folder, INDEX)


def test_an_id_cannot_name_a_file_elsewhere(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["experts"][0]["id"] = "/../../other"
    (folder / "config.json").write_text(json.dumps(config))
    refused(folder, "ids of 16 hex digits")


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
    # An error has the expert's id where this key has its position.
    named = key.removeprefix("experts.1")
    refused(edited(source, tmp_path / "copy", edit), named, **options if offloaded else {})


def test_a_tensor_that_the_config_does_not_know(source, delta, tmp_path):
    one = setting(f"experts.1.deltas.{delta[0].split('.')[2]}", None)
    refused(edited(source, tmp_path / "one", one), delta[1], "not part of this model")
    every = setting("experts.1.deltas", [None] * len(read_config(source)["tensor_names"]))
    refused(edited(source, tmp_path / "all", every), "of 'code'", "not part of this model")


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

    refused(edited(source, tmp_path / "copy", edit), delta[1], message)


def test_an_unknown_encoding_is_named(source, tmp_path):
    def edit(config, tensors):
        config["experts"][0]["deltas"][0] = "int3:1:float32"

    refused(edited(source, tmp_path / "copy", edit), "encoding 'int3'", "int4", "Upgrade")


def test_a_router_that_holds_nan(source, tmp_path):
    def edit(config, tensors):
        tensors["router.hidden_bias"][0] = torch.nan

    refused(edited(source, tmp_path / "copy", edit), "router.hidden_bias", "NaN")


GONE = object()
NEW_FIELDS = ("experts.0.sampling", "shared_sampling")
READER_FIELDS = ("topics", "boilerplate", "encoder", "width", "window", "lead")
COUNTS = ("anchors", "follow_ups", "components", "topics.0.centroids", "topics.0.pinned")
TRAINED_FIELDS = (*COUNTS, "finder", "finder.width", "second_state", "whitening")
PROFILE_FAULTS = [
    *((f"router.{field}", GONE) for field in READER_FIELDS),
    ("router.topics", []),
    ("router.topics.0.name", "nobody"),
    ("router.topics.0.colour", "red"),
    ("router.topics.0.usual_margin", None),
    ("router.topics.0.description", 5),
    ("router.topics.0.system_digests", 5),
    ("router.topics.0.system_digests", ["not hex"]),
    ("router.topics.0.system_signature", "not hex"),
]


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("format_version", 4, "format version 4"),
        ("format_version", "1", "format version '1'"),
        ("text_config", GONE, "text_config"),
        ("text_config.model_type", "llama99", "llama99"),
        ("experts", None, "experts"),
        ("experts", [], "experts"),
        ("experts.0.colour", "red", "colour"),
        ("experts.0.name", "code", "no name twice"),
        ("fallback", "nobody", "fallback"),
        ("tensor_names", GONE, "tensor_names"),
        ("tensor_names.23", "model.nothing.weight", "model.nothing.weight"),
        ("experts.0.deltas", GONE, "deltas"),
        ("experts.0.deltas", [], "deltas"),
        ("experts.0.deltas.0", "zip:1:float32", "'zip'"),
        ("experts.0.deltas.0", "sparse:-1:float32", "sparse:-1:float32"),
        ("experts.0.deltas.0", "sparse:1:nn", "sparse:1:nn"),
        ("experts.0.deltas.0", "sparse", "sparse"),
        ("experts.0.end_tokens", 0, "end_tokens"),
        ("experts.0.unknown_tokens", [[5]], "unknown_tokens"),
        ("experts.0.unknown_tokens", [[5, 10_000]], "unknown_tokens"),
        ("router", "mlp", "router"),
        ("router", None, "router"),
        ("router.kind", "oracle", "oracle"),
        ("router.kind", GONE, "kind"),
        ("router.width", GONE, "width"),
        ("router.width", 7, "router.hidden_bias"),
        ("router.confidence", GONE, "confidence"),
        ("router.layers", 0, "router.layers"),
        ("router.layers", 4, "router"),
        ("router.window", 0, "router.window"),
        ("router.experts", ["math", "code", "nobody"], "nobody"),
        ("router.experts", ["math", "code", "code"], "router.experts"),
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
        *((field, value) for field in NEW_FIELDS for value in (GONE, None, 0, [], "text")),
        *(("experts.0.prompt_form", value) for value in (GONE, 0, [], "text")),
        ("experts.0.prompt_form.chat", "yes"),
        ("experts.0.prompt_form.wrapper", "no placeholder"),
        ("experts.0.prompt_form.chat_template", GONE),
        ("experts.0.prompt_form", {"chat": False, "chat_template": None, "wrapper": None}),
        ("experts.0.sampling", {"temperature": "hot"}),
        ("experts.0.sampling", {"temperature": float("nan")}),
        ("shared_sampling", {"num_beams": 2}),
        *(
            ("fallback_blend", blend)
            for blend in ("math", {"nobody": 1}, {"math": -1}, {"math": 0})
        ),
        *PROFILE_FAULTS,
        ("router.layers", 0),
        ("router.lead", [10_000]),
        *((f"router.{field}", value) for field in TRAINED_FIELDS for value in (GONE, "text")),
        *((f"router.{field}", value) for field in COUNTS for value in (-1, 999)),
        *((f"router.finder.{field}", 3) for field in ("buckets", "width", "languages")),
        ("router.finder.colour", "red"),
        ("router.second_state", 0.5),
        ("router.whitening", float("nan")),
        ("router.topics.0.centroids", 0),
        ("router.topics.0.edition", "first"),
        ("router.topics.0.description", "It has no stored direction."),
        *(("router.topics.0.languages", value) for value in (GONE, [1.0], [2.0] * 21)),
    ],
    ids=lambda value: "gone" if value is GONE else None,
)
def test_a_damaged_form_setting_or_topic(tiny_merge, tmp_path, path, value):
    folder = edited(tiny_merge("lossless"), tmp_path / "copy", setting(path, value))
    refused(folder, path.removeprefix("experts.0.").split(".")[0])


@pytest.fixture(scope="module")
def format_2(tmp_path_factory):
    load(FORMATS / "2/encoder").save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *(fault for fault in PROFILE_FAULTS if fault[0] not in ("router.window", "router.lead")),
        ("router.rule", GONE),
        ("router.rule.floor", "high"),
        ("router.rule.floor", GONE),
        ("router.topics.0.lengths", []),
        ("router.topics.0.lengths", [1.0] * 99),
        ("router.topics.0.offset", None),
    ],
    ids=lambda value: "gone" if value is GONE else None,
)
def test_a_damaged_topic_of_format_2(format_2, tmp_path, path, value):
    refused(edited(format_2, tmp_path / "copy", setting(path, value)), "router")


def changing(key, change):
    def edit(config, tensors):
        tensor = tensors.pop(key)
        tensors |= {key: change(tensor)} if change else {}

    return edit


FLOAT_BUFFERS = ("mean", "variances", "network_steps", "steps", "follow_up_probe")
INT8_BUFFERS = ("anchors", "follow_ups", "components", "network_codes", "centroids", "weights")
TENSOR_FAULTS = {
    "missing": None,
    "longer": lambda tensor: torch.cat([tensor, tensor.new_ones(1, *tensor.shape[1:])]),
    "NaN": lambda tensor: tensor * torch.nan,
}


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, fault) for name in FLOAT_BUFFERS for fault in TENSOR_FAULTS),
        *((name, fault) for name in (*INT8_BUFFERS, "pinned") for fault in ("missing", "longer")),
    ],
)
def test_a_damaged_tensor_of_the_trained_router(tiny_merge, tmp_path, name, fault):
    edit = changing(f"router.{name}", TENSOR_FAULTS[fault])
    refused(edited(tiny_merge("lossless"), tmp_path / "copy", edit), f"router.{name}")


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
def test_a_damaged_tensor_of_the_topic_router(format_2, tmp_path, key, change):
    refused(edited(format_2, tmp_path / "copy", changing(key, change)), "router")


@pytest.mark.parametrize(
    ("path", "value"),
    [("config", GONE), ("config.model_type", "bert99"), ("config.hidden_size", 8), ("common", "1")],
    ids=lambda value: "gone" if value is GONE else None,
)
def test_a_damaged_description_of_the_encoder(format_2, tmp_path, path, value):
    edit = setting(f"router.encoder.{path}", value)
    refused(edited(format_2, tmp_path / "copy", edit), "router")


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
    monkeypatch.delattr(LoadedFromRepository, "_load_pretrained_model")
    with pytest.raises(MediatorError, match=rf"{transformers.__version__}.*`mediator refresh`"):
        load(source)
