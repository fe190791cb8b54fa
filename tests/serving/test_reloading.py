"""A reload swaps versions under one name, fails no request, and refuses what is damaged."""

import gc
import json
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import hub_stand_in
import pytest
import speaking
import torch
from oracles import load, slow
from servers import (
    MATH,
    PATIENCE,
    configured,
    expert_text,
    metric,
    reload,
    reloadable,
    routed,
    served,
    text,
    wait_until,
)

import mediator_hf
from mediator_hf.serving.api.access import Access
from mediator_hf.serving.api.keys import LimitedKey
from mediator_hf.serving.engines.quantization import METHODS
from mediator_hf.serving.engines.transformers.loader import TransformersLoader
from mediator_hf.serving.pausing import PAUSES
from mediator_hf.serving.served_model import ServedModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def without_math(shared_folder):
    """A version with the same centre, another router, and its experts in other positions."""

    def build(place):
        mediator_hf.remove(speaking.merged(), expert="math", out=place / "merged")

    return shared_folder("the speaking merge without math", build) / "merged"


@pytest.fixture
def link(tmp_path):
    (tmp_path / "live").symlink_to(speaking.merged())
    return tmp_path / "live"


def point(link, folder):
    link.unlink()
    link.symlink_to(folder)


def centre_of(client):
    return client.app.version.preparer.model.get_input_embeddings().weight


@pytest.mark.parametrize("settings", [{}, {"max_time": 600}], ids=["batched", "alone"])
def test_answers_under_way_finish_on_the_old_version(link, without_math, settings, monkeypatch):
    begun, go_on = threading.Event(), threading.Event()
    with reloadable(link) as client, ThreadPoolExecutor(1) as thread:
        first, centre = routed(client, messages=MATH), centre_of(client)
        old = weakref.ref(client.app.version.preparer.model)

        def hold(*_):
            if not threading.current_thread().name.startswith("reload"):
                begun.set()
                assert go_on.wait(PATIENCE)

        old().backbone.model.norm.register_forward_hook(hold)
        answer = thread.submit(served, client, MATH, "math", **configured(**settings))
        assert begun.wait(PATIENCE)
        point(link, without_math)
        monkeypatch.setattr(ServedModel, "from_pretrained", None)
        status, reply = reload(client)
        assert (status, reply["changed"], reply["previous"]) == (
            200,
            True,
            first["system_fingerprint"],
        )
        assert [model.id for model in client.models.list()] == ["merged", *speaking.EXPERTS[1:]]
        now = routed(client, messages=MATH)
        assert now["system_fingerprint"] == reply["system_fingerprint"] != reply["previous"]
        assert now["expert"] == load(without_math).route(**speaking.asked(MATH)).leaders[0]
        assert served(client, MATH, "code") == expert_text("code", MATH)
        assert centre_of(client) is centre and not answer.done()

        go_on.set()
        assert answer.result() == expert_text("math", MATH)
        wait_until(lambda: gc.collect() >= 0 and old() is None)
        assert reload(client)[1]["changed"] is False
        assert metric(client, "version_info", fingerprint=now["system_fingerprint"]) == 1
        assert (metric(client, "version_info"), metric(client, "reloads_total")) == (1, 2)


def test_another_centre_is_loaded_while_nothing_computes_in_its_dtype(link, tiny_merge):
    """transformers changes the default dtype of the whole process while it builds a model."""
    other, seen, done = tiny_merge("lossless", "qwen2"), set(), threading.Event()

    def compute():
        while not done.wait(0.0002):
            with PAUSES.computing():
                seen.add(torch.get_default_dtype())

    with reloadable(link, dtype="bfloat16") as client, ThreadPoolExecutor(2) as threads:
        settings = configured(max_time=600, min_new_tokens=150)
        long = threads.submit(served, client, MATH, max_tokens=150, **settings)
        wait_until(lambda: client.app.version.engine.live)
        threads.submit(compute)
        point(link, other)
        status = reload(client)[0]
        done.set()
        assert (status, seen) == (200, {torch.float32}) and long.result()
        model, prompt = load(other, dtype=torch.bfloat16), speaking.encoded("12+3")
        expected = text(speaking.answers(model, prompt, route="qa", max_new_tokens=1)[0])
        reply = client.completions.create(model="qa", prompt="12+3", max_tokens=1)
        assert reply.choices[0].text == expected


def flip(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(8))


def rewrite_config(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fallback": "poet"}))


DAMAGE = [
    ("expert-*", flip, "hash of expert-"),
    ("model.safetensors", flip, "hash of model.safetensors"),
    ("router.safetensors", lambda path: path.write_bytes(b""), "router.safetensors"),
    ("model.safetensors", lambda path: path.write_bytes(b"cut"), "model.safetensors"),
    ("expert-*", os.unlink, "lacks expert-"),
    ("checksums.json", os.unlink, "lacks checksums.json"),
    ("config.json", lambda path: path.write_text("{"), "config.json"),
    ("config.json", rewrite_config, "fallback"),
    ("generation_config.json", lambda path: path.write_text("["), "generation_config.json"),
    ("tokenizer.json", lambda path: path.write_text("{}"), "tokenizer"),
]


def test_the_old_version_outlives_damage_to_its_own_files(tmp_path):
    folder = shutil.copytree(speaking.merged(), tmp_path / "merged")
    names = speaking.EXPERTS
    expected = [expert_text(name, MATH) for name in names]
    with reloadable(folder) as client:
        first = routed(client, messages=MATH)
        for pattern, damage, message in DAMAGE:
            damage(next(folder.glob(pattern)))
            status, reply = reload(client)
            assert (status, reply["error"]["code"]) == (409, "reload_refused")
            assert message in reply["detail"] and first["system_fingerprint"] in reply["detail"]
            shutil.copytree(speaking.merged(), folder, dirs_exist_ok=True)
        assert reload(client)[1]["changed"] is False
        for path in folder.glob("*.safetensors"):
            path.write_bytes(bytes(path.stat().st_size))
        assert [served(client, MATH, name, seed=0) for name in names] == expected
        shutil.rmtree(folder)
        assert reload(client)[0] == 409 and routed(client, messages=MATH) == first
        assert metric(client, "reloads_total", outcome="refused") == len(DAMAGE) + 1


def test_a_version_that_changes_while_it_is_read_is_refused(tmp_path, without_math, monkeypatch):
    folder = shutil.copytree(speaking.merged(), tmp_path / "merged")
    loader = TransformersLoader(folder, "merged", cache_tokens=0)
    first, real = loader.first(), loader.open
    shutil.rmtree(folder), shutil.copytree(without_math, folder)
    monkeypatch.setattr(
        loader, "open", lambda *given: (real(*given), flip(folder / "router.safetensors"))[0]
    )
    with pytest.raises(mediator_hf.RepositoryError, match="changed while it was being read"):
        loader.next(first)
    first.close()


def test_a_hub_revision_is_reloaded_by_the_holder_of_the_main_key(tmp_path, without_math):
    access = Access(keys=("main",), limited=(LimitedKey("app", "limited", ("qa",)),))
    main = {"Authorization": "Bearer main"}
    with hub_stand_in.running(tmp_path) as hub:
        old = hub.add("me/merged", speaking.merged())
        with reloadable("me/merged", access) as client:
            assert [reload(client, Authorization=f"Bearer {k}")[0] for k in ("", "limited")] == [
                401,
                403,
            ]
            assert reload(client, **main)[1]["changed"] is False
            hub.add("me/merged", without_math)
            first = reload(client, **main)[1]["previous"]
            assert "math" not in client.app.version.preparer.config.expert_names
            assert reload(client, '{"revision": "absent"}', **main)[0] == 409
            assert reload(client, '{"model": "other"}', **main)[1]["error"]["param"] == "model"
            back = reload(client, json.dumps({"revision": old}), **main)[1]
            assert (
                back["system_fingerprint"]
                == first
                == reload(client, **main)[1]["system_fingerprint"]
            )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        *(slow(family, {}) for family in ("gpt2", "gemma", "mixtral")),
        *(slow("llama", {"quantization": method}) for method in METHODS),
    ],
)
def test_a_version_around_a_shared_centre_is_the_one_that_a_restart_gives(
    tiny_merge, tmp_path, family, options, monkeypatch
):
    """The first version has no delta for most tensors, so that most layers are not yet routed."""
    whole, link = tiny_merge("lossless", family), tmp_path / "live"
    fewer = shutil.copytree(whole, tmp_path / "fewer")
    config = json.loads((fewer / "config.json").read_text())
    config["experts"] = [e for e in config["experts"] if not any(e["deltas"])]
    config |= {"router": None, "fallback_blend": None}
    (fewer / "config.json").write_text(json.dumps(config))
    (fewer / "router.safetensors").unlink()
    link.symlink_to(fewer)
    loader = TransformersLoader(link, "merged", "cpu", cache_tokens=0, **options)
    versions = [loader.first()]
    point(link, whole)
    versions.append(loader.first())
    monkeypatch.setattr(ServedModel, "from_pretrained", None)
    versions.append(loader.next(versions[0]))
    old, restarted, reloaded = (version.preparer.model for version in versions)
    inputs = speaking.encoded("12+3 (aei)")
    with torch.no_grad():
        for route in (None, "code", {"math": 1, "qa": 2}):
            assert reloaded(**inputs, route=route).logits.equal(
                restarted(**inputs, route=route).logits
            )
        name = old.config.expert_names[0]
        assert old(**inputs, route=name).logits.equal(restarted(**inputs, route=name).logits)
    assert reloaded.generation_config.to_dict() == restarted.generation_config.to_dict()
    for version in versions:
        version.close()
