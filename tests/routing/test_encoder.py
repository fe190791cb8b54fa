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
from routers import ENCODER_TERMS, TYPICAL, beside_router, chances, nearest, recipe_of, save_encoder
from safetensors.torch import load_file, save_file

from mediator_hf import CheckpointError, OptionError, add, dry_run, export, inspect, merge, refit
from mediator_hf.repository.publish.hub import push_folder
from mediator_hf.repository.writer import RepositoryWriter
from mediator_hf.routing import encoder_choice
from mediator_hf.routing.encoder_choice import (
    DEEPER_ENCODER,
    DEFAULT_ENCODER,
    LADDER,
    LARGE_MULTILINGUAL,
    POOLING_FILE,
    SMALL_MULTILINGUAL,
    EncoderSource,
    calibration_texts,
    chosen_encoder,
    default_encoder,
)
from mediator_hf.routing.encoder_packing import Precision
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS

NOTICE = "LICENSE-router.txt"
ROOMY = 1e9
# This budget has room for an English encoder, and for no multilingual one.
MODEST = 1e8
FINE = Precision(8, 4)


def test_the_encoder_routes_and_is_paid_for_from_the_budget(with_encoder, tiny_encoder):
    model, report = load(with_encoder), inspect(with_encoder)
    assert nearest(model, TYPICAL) == [*NAMES]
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
        packed, _ = chosen_encoder(tiny_encoder, ROOMY, spare)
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
    "cannot read 1_Pooling": lambda at: [
        (at / POOLING_FILE).parent.mkdir(),
        (at / POOLING_FILE).write_text("{"),
    ],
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
    assert_near_stock(tmp_path, EncoderSource(str(tmp_path)).packed(FINE).encoder, "mean")


def assert_near_stock(folder, encoder, pooling):
    texts = ["a b", "a b " * 200]
    stock = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    for text, states in zip(texts, encoder(texts), strict=True):
        ids = torch.tensor([encoder.tokenizer.encode(text).ids])
        output = stock(input_ids=ids, output_hidden_states=True)
        last, middle = output.last_hidden_state[0], output.hidden_states[1][0]
        expected = torch.stack([last[0] if pooling == "first" else last.mean(0), middle.mean(0)])
        assert states.dist(expected) < 0.02 * expected.norm()


@pytest.fixture
def modern(tiny_encoder, tmp_path):
    """Save a ModernBERT that pools by its first token, and whose padding has a high id."""
    folder = tmp_path / "modern"
    sizes = {"hidden_size": 64, "intermediate_size": 75, "vocab_size": 200, "pad_token_id": 199}
    config = transformers.ModernBertConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(folder)
    (folder / POOLING_FILE).parent.mkdir()
    (folder / POOLING_FILE).write_text('{"pooling_mode_cls_token": true}')
    return folder


@pytest.mark.parametrize(
    ("stated", "pooling"),
    [
        ({"pooling_mode_cls_token": True}, "first"),
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
    ],
)
def test_the_last_layer_is_pooled_as_its_authors_say(stated, pooling, modern):
    (modern / POOLING_FILE).write_text(json.dumps(stated))
    encoder = EncoderSource(str(modern)).packed(FINE).encoder
    assert_near_stock(modern, encoder, pooling)
    del encoder.settings["pooling"]
    assert_near_stock(modern, encoder, "mean")


@pytest.mark.parametrize("bits", [3, 4])
def test_a_state_depends_on_neither_its_neighbours_nor_the_kernels(bits, modern):
    encoder = EncoderSource(str(modern)).packed(Precision(bits, bits)).encoder
    assert_near_stock(modern, encoder, "first")
    # Together these have enough tokens for the kernel to unpack its weights.
    texts = ["a b c", "lone \ud83d surrogate", "", "x " * 200] * 10
    alone = torch.cat([encoder([text], False) for text in texts[:4]])
    close(torch.cat([encoder([text], True) for text in texts[:4]]), alone, 1e-5)
    for fast_kernels in (False, True):
        close(encoder(texts, fast_kernels)[:4], alone, 1e-5)


def test_positions_that_no_text_reaches_are_not_stored(tmp_path):
    folder = save_encoder(tmp_path, max_position_embeddings=512)
    encoder = EncoderSource(folder).packed(FINE).encoder
    shape, _, _ = encoder.settings["tensors"]["embeddings.position_embeddings.weight"]
    assert shape == [MAX_TOKENS + 2, 32]
    assert_near_stock(folder, encoder, "mean")


def test_only_a_multilingual_encoder_is_calibrated_on_other_scripts():
    def other_scripts(tokens):
        return sum(max(text) > "\u0400" for text in calibration_texts(tokens))

    assert other_scripts(30_000) < 20 and other_scripts(180_000) > 100


@pytest.mark.parametrize(
    ("parameters", "budget", "spare_share", "hub_id", "layer_bits"),
    [
        (135e6, 1, 0.8, LARGE_MULTILINGUAL, 4),
        (1e9, 0.15, 0.8, LARGE_MULTILINGUAL, 4),
        (1.71e9, 0.15, 0.22, LARGE_MULTILINGUAL, 3),
        (1e9, 0.15, 0.2, SMALL_MULTILINGUAL, 4),
        (1e9, 0.15, 0, SMALL_MULTILINGUAL, 4),
        (360e6, 0.15, 0.8, DEEPER_ENCODER, 4),
        (135e6, 0.2, 0.2, DEFAULT_ENCODER, 4),
        (135e6, 0.15, 0.2, DEFAULT_ENCODER, 3),
        (135e6, 0.05, 0.8, None, None),
    ],
)
def test_the_ladder(parameters, budget, spare_share, hub_id, layer_bits):
    allowed = 2 * parameters * budget
    rung = default_encoder(allowed, spare_share * allowed)
    assert (rung and rung.hub_id, rung and rung.precision.layer_bits) == (hub_id, layer_bits)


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
        packed, notes = chosen_encoder(None, MODEST, 0)
        assert (packed.origin.source, notes) == (f"{DEFAULT_ENCODER}@{commit}", [])
        assert ENCODER_TERMS in packed.notice
    assert not hub.requests


def test_a_network_that_never_answers_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(encoder_choice, "HUB_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        packed, [note] = chosen_encoder(None, ROOMY, ROOMY)
        assert (packed, note.kind) == (None, "router_offline")
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
        with pytest.raises(CheckpointError, match="from the Hub"):
            chosen_encoder(DEFAULT_ENCODER, ROOMY, 0)


def test_a_merge_runs_offline_and_refit_brings_the_encoder_later(
    hub, tiny_pool, tiny_encoder, tmp_path, monkeypatch, no_self_check
):
    hub.add(DEFAULT_ENCODER, tiny_encoder)
    monkeypatch.setattr(encoder_choice, "LADDER", [LADDER[-1]._replace(bytes=1000)])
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
        return chosen_encoder(None, MODEST, spare)[0].origin.source.split("@")[0]

    hub.add(DEFAULT_ENCODER, tiny_encoder)
    assert source(20e6) == DEFAULT_ENCODER
    hub.add(DEEPER_ENCODER, tiny_encoder)
    assert (source(10e6), source(20e6)) == (DEFAULT_ENCODER, DEEPER_ENCODER)


def test_a_failed_download_goes_down_the_ladder(hub, tiny_encoder, modern):
    hub.add(DEEPER_ENCODER, tiny_encoder)
    packed, [note] = chosen_encoder(None, ROOMY, ROOMY)
    assert packed.origin.source.startswith(DEEPER_ENCODER) and note.kind == "router_offline"
    assert "only English" in note.text and f"--router {LARGE_MULTILINGUAL}" in note.text
    hub.add(SMALL_MULTILINGUAL, modern)
    hub.add(DEFAULT_ENCODER, tiny_encoder)
    packed, notes = chosen_encoder(None, ROOMY, ROOMY)
    assert packed.origin.source.startswith(SMALL_MULTILINGUAL) and not notes


def test_a_multilingual_encoder_is_saved_and_credited_with_its_companion(
    hub, tiny_encoder, modern, tiny_merge, tiny_pool, tmp_path
):
    hub.add(SMALL_MULTILINGUAL, modern)
    commit, out = hub.add(DEFAULT_ENCODER, tiny_encoder), tmp_path / "paired"
    options = {"prompts": tiny_pool("llama").prompts, "router": SMALL_MULTILINGUAL, "out": out}
    origin = refit(tiny_merge("lossless"), **options).router.encoder
    stored = load_file(out / "router.safetensors")
    size = sum(tensor.nbytes for key, tensor in stored.items() if key.startswith("encoder."))
    source = EncoderSource(SMALL_MULTILINGUAL)
    assert origin.bytes == size <= source.packed_bytes(source.precisions[0])
    assert origin.companion == f"{DEFAULT_ENCODER}@{commit}"
    assert ENCODER_TERMS in (out / NOTICE).read_text()
    assert f"{DEFAULT_ENCODER}/tree/{commit}" in (out / "README.md").read_text()

    model, text = load(out), "How long should I boil an egg?"
    assert nearest(model, TYPICAL) == [*NAMES]
    ids = transformers.AutoTokenizer.from_pretrained(tiny_encoder)(text, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(tiny_encoder)(**ids)[0][0].mean(0)
    second, padding = model.router.encoder([text])[0, 1].split(len(expected))
    assert second.dist(expected) < 0.05 * expected.norm() and not padding.any()


@pytest.mark.parametrize(("fallback", "has_encoder"), [("math", False), ("base", True)])
def test_no_encoder_is_stored_where_there_is_nothing_to_decide(
    fallback, has_encoder, hub, tiny_pool, tiny_encoder, tmp_path, monkeypatch, no_self_check
):
    hub.add(DEFAULT_ENCODER, tiny_encoder)
    monkeypatch.setattr(encoder_choice, "LADDER", [LADDER[-1]._replace(bytes=1000)])
    pool = tiny_pool("llama")
    inputs = {"experts": {"math": pool.experts["math"]}, "prompts": {"math": pool.prompts["math"]}}
    merge(base=pool.base, **inputs, **QUICK, budget=1, fallback=fallback, out=tmp_path / "m")
    stored = load_file(tmp_path / "m/router.safetensors")
    assert any(key.startswith("encoder.") for key in stored) == has_encoder
    if has_encoder:
        return
    second = {"expert": "code", "source": pool.experts["code"], "prompts": pool.prompts["code"]}
    [note] = add(tmp_path / "m", **second, **QUICK, out=tmp_path / "two").find("router_unneeded")
    assert note.is_warning
    prompts = inputs["prompts"] | {"code": second["prompts"]}
    report = refit(tmp_path / "two", prompts=prompts, out=tmp_path / "refitted")
    assert report.reads_with == DEFAULT_ENCODER and not report.find("router_unneeded")


def test_a_missing_companion_is_named(hub, modern):
    hub.add(SMALL_MULTILINGUAL, modern)
    with pytest.raises(CheckpointError, match=f"needs its companion {DEFAULT_ENCODER}: "):
        EncoderSource(SMALL_MULTILINGUAL)


def test_the_pooling_of_any_encoder_on_the_hub_is_fetched(hub, modern):
    hub.add("me/modern", modern)
    assert EncoderSource("me/modern").pooling == "first"
