"""The router's encoder is chosen, checked, paid for and carried along."""

import json
import shutil
import socket
from pathlib import Path

import hub_stand_in
import pytest
import torch
import transformers
from huggingface_hub import constants
from oracles import NAMES, PROMPTS, QUICK, close, load
from routers import ENCODER_TERMS, beside_router, chances, nearest, recipe_of, save_encoder
from safetensors.torch import load_file, save_file

from mediator_hf import CheckpointError, OptionError, dry_run, export, inspect, merge, refit
from mediator_hf.repository.publish.hub import push_folder
from mediator_hf.repository.writer import RepositoryWriter
from mediator_hf.routing import encoder_choice
from mediator_hf.routing.encoder_choice import (
    DEEPER_ENCODER,
    DEFAULT_ENCODER,
    EncoderSource,
    chosen_encoder,
)

NOTICE = "LICENSE-router.txt"
ROOMY = 1e9


def test_the_encoder_routes_and_is_paid_for_from_the_budget(with_encoder, tiny_encoder):
    model, report = load(with_encoder), inspect(with_encoder)
    assert nearest(model, PROMPTS) == [*NAMES]
    stored = load_file(with_encoder / "router.safetensors")
    size = sum(tensor.nbytes for key, tensor in stored.items() if key.startswith("encoder."))
    assert report.router.encoder.bytes == size > 10_000
    on_disk = sum(path.stat().st_size for path in with_encoder.glob("*.safetensors*"))
    assert on_disk <= (1 + recipe_of(with_encoder)["budget"]) * report.model_bytes
    notice = (with_encoder / NOTICE).read_text()
    assert ENCODER_TERMS in notice and "licence mit" in notice
    assert NOTICE in (with_encoder / "README.md").read_text()
    assert recipe_of(with_encoder)["router"] == "path/to/encoder"
    for file in with_encoder.iterdir():
        assert Path(tiny_encoder).name.encode() not in file.read_bytes(), file.name


def test_the_packed_encoder_is_near_the_stock_one_and_finer_with_room(tiny_encoder):
    texts = [*PROMPTS, "How long should I boil an egg?"]
    stock = transformers.AutoModel.from_pretrained(tiny_encoder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_encoder)
    with torch.no_grad():
        states = [stock(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]
    expected, errors, sizes = torch.stack([rows.mean(0) for rows in states]), [], []
    for spare in (0, ROOMY):
        packed = EncoderSource(tiny_encoder).packed(spare)
        errors.append(packed.encoder(texts)[:, 0].dist(expected) / expected.norm())
        sizes.append(packed.origin.bytes)
    assert errors[1] < errors[0] < 0.05 and sizes[0] < sizes[1]


def test_a_saved_copy_keeps_the_encoder(with_encoder, tmp_path):
    load(with_encoder).save_pretrained(tmp_path)
    close(chances(tmp_path), chances(with_encoder), 0)
    assert ENCODER_TERMS in (tmp_path / NOTICE).read_text()


def test_exports_carry_the_encoder_and_its_terms_only_where_it_is_used(with_encoder, tmp_path):
    export(with_encoder, format="peft", rank=2, out=tmp_path / "peft")
    export(with_encoder, expert="math", out=tmp_path / "stock")
    found = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob(NOTICE)}
    assert found == {"peft", "peft/router"}
    close(chances(tmp_path / "peft/router"), chances(with_encoder), 0)
    assert type(load(tmp_path / "stock")) is transformers.LlamaForCausalLM


def test_a_push_adds_and_drops_the_terms_with_the_encoder(with_encoder, tiny_merge, tmp_path):
    with hub_stand_in.running(tmp_path) as hub:
        push_folder(with_encoder, "me/merged", False)
        assert ENCODER_TERMS.encode() in hub.repositories["me/merged"].files[NOTICE]
        close(chances("me/merged"), chances(with_encoder), 0)
        push_folder(tiny_merge("lossless"), "me/merged", False)
        assert NOTICE not in hub.repositories["me/merged"].files


def test_a_budget_without_room_for_the_encoder_is_refused(tiny_pool, tmp_path):
    large = save_encoder(tmp_path, vocab_size=20_000)
    options = vars(tiny_pool("llama")) | {"budget": beside_router(0.1)}
    dry_run(**options, router="centre")
    with pytest.raises(OptionError, match=r"too little for the router.*use at least"):
        dry_run(**options, router=large)


def with_weights(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return damage


def with_config(**changes):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return damage


WEIGHT = "encoder.layer.0.output.dense.weight"
DAMAGES = {
    "neither a folder nor": shutil.rmtree,
    "found no weights": lambda at: (at / "model.safetensors").unlink(),
    "cannot read config.json": lambda at: (at / "config.json").write_text("{"),
    "no tokenizer files": lambda at: [path.unlink() for path in at.glob("[tv]o*")],
    "not a text encoder": lambda at: transformers.T5Config(num_layers=1).save_pretrained(at),
    "it is quantized": with_config(quantization_config={"quant_method": "gptq"}),
    "100 embedding rows": lambda at: save_encoder(at, vocab_size=100),
    "a text of 128 tokens": lambda at: save_encoder(at, max_position_embeddings=64),
    "cannot read its weights": lambda at: (at / "model.safetensors").write_bytes(b"cut"),
    f"lack {WEIGHT}": with_weights(lambda tensors: tensors.pop(WEIGHT)),
    "NaN": with_weights(lambda tensors: tensors[WEIGHT].fill_(torch.nan)),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_bad_encoder_is_named_before_merging(
    cause, tiny_pool, tiny_encoder, tmp_path, monkeypatch
):
    folder = shutil.copytree(tiny_encoder, tmp_path / "encoder")
    DAMAGES[cause](folder)
    monkeypatch.delattr(RepositoryWriter, "write_centre")
    with pytest.raises(CheckpointError, match=f"^the router's encoder .*{cause}") as caught:
        merge(**vars(tiny_pool("llama")), recipe="lossless", router=folder, out=tmp_path / "out")
    assert "\n" not in str(caught.value)
    assert {path.name for path in tmp_path.iterdir()} <= {"encoder"}


@pytest.mark.parametrize("family", ["distilbert", "mpnet", "xlm-roberta", "modernbert"])
def test_other_families_of_encoder_can_be_packed(family, tiny_encoder, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=200, pad_token_id=1)
    config.intermediate_size = config.hidden_dim = 32
    transformers.AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(tmp_path)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    states = EncoderSource(str(tmp_path)).packed(ROOMY).encoder(["a b", "a b " * 200])
    assert states.shape == (2, 2, 32) and states.isfinite().all()


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.running(tmp_path / "home") as hub:
        yield hub


def test_the_default_is_fetched_once_and_only_if_it_fits(hub, tiny_encoder):
    commit = hub.add(DEFAULT_ENCODER, tiny_encoder)
    assert chosen_encoder("centre", ROOMY, 0) == (None, [])
    packed, [note] = chosen_encoder(None, 15e6, 0)
    assert (packed, note.kind, hub.requests) == (None, "router_budget", [])
    for _ in ("from the Hub", "from the cache"):
        hub.requests.clear()
        packed, notes = chosen_encoder(None, ROOMY, 0)
        assert (packed.origin.source, notes) == (f"{DEFAULT_ENCODER}@{commit}", [])
        assert ENCODER_TERMS in packed.notice
    assert not hub.requests


def test_a_network_that_never_answers_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(encoder_choice, "HUB_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        packed, [note] = chosen_encoder(None, ROOMY, 0)
        assert (packed, note.kind) == (None, "router_offline")
        with pytest.raises(CheckpointError, match="from the Hub"):
            chosen_encoder(DEFAULT_ENCODER, ROOMY, 0)


def test_a_merge_runs_offline_and_refit_brings_the_encoder_later(
    hub, tiny_pool, tiny_encoder, tmp_path, monkeypatch, no_self_check
):
    hub.add(DEFAULT_ENCODER, tiny_encoder)
    monkeypatch.setattr(encoder_choice, "DEFAULT_ENCODER_BYTES", 1000)
    pool = tiny_pool("llama")
    prompts = {"math": pool.prompts["math"][:4]}
    inputs = {"base": pool.base, "experts": {"math": pool.experts["math"]}, "prompts": prompts}
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        report = merge(**inputs, **QUICK, recipe="lossless", out=tmp_path / "offline")
    assert report.router.encoder is None and not hub.requests
    [note] = report.find("router_offline")
    assert f"mediator refit --router {DEFAULT_ENCODER}" in note.text
    later = {"prompts": prompts, "router": DEFAULT_ENCODER, "out": tmp_path / "online"}
    report = refit(tmp_path / "offline", **later)
    assert report.reads_with == DEFAULT_ENCODER and not report.find("router_offline")
    assert (tmp_path / "online" / NOTICE).exists()


def test_the_deeper_default_is_taken_if_its_bytes_are_spare_and_it_can_be_had(hub, tiny_encoder):
    def source(spare):
        return chosen_encoder(None, ROOMY, spare)[0].origin.source.split("@")[0]

    hub.add(DEFAULT_ENCODER, tiny_encoder)
    assert source(20e6) == DEFAULT_ENCODER
    hub.add(DEEPER_ENCODER, tiny_encoder)
    assert (source(10e6), source(20e6)) == (DEFAULT_ENCODER, DEEPER_ENCODER)
