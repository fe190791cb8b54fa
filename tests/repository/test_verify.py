"""Shard ids and checksums find damage, and every verb refuses a repository that has any."""

import hashlib
import json
import shutil
from pathlib import Path

import published
import pytest
import tiny
import torch
from oracles import QUICK, load
from paths import FORMATS
from safetensors import safe_open
from safetensors.torch import load_file
from stored import content_id, expert_file

from mediator_hf import RepositoryError, add, export, inspect, merge, refit, refresh, remove
from mediator_hf.baselines import registration  # noqa: F401
from mediator_hf.cli import main
from mediator_hf.repository.storage import shards

FORMAT_1 = FORMATS / "1"
PROMPTS = tiny.prompts("math", 8, seed=3)
VERBS = {
    "add": lambda model, out: add(
        model,
        expert="more",
        source=published.pool().experts["math"],
        prompts=PROMPTS,
        out=out,
        **QUICK,
    ),
    "remove": lambda model, out: remove(model, expert="math", out=out),
    "refit": lambda model, out: refit(model, prompts={"math": PROMPTS}, replace=True, out=out),
    "export": lambda model, out: export(model, expert="code", out=out),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(published.merged("auto"), tmp_path / "merged")


def weights(folder):
    return sorted(folder.glob("*.safetensors"))


def assert_verifies(folder):
    """Check the checksums and the ids from docs/reference/format.md alone, and return the ids."""
    listed = json.loads((folder / "checksums.json").read_bytes())["files"]
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    assert listed.keys() == files.keys() - {"checksums.json"}
    for name, entry in listed.items():
        content = files[name].read_bytes()
        assert entry == {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    assert main(["inspect", str(folder), "--verify"]) == 0
    if ids := getattr(load(folder).config, "shard_ids", None):
        held = {path: safe_open(path, "pt").metadata()["shard_id"] for path in weights(folder)}
        assert ids == [held[path] for path in held if not path.name.startswith("expert-")]
        for path in folder.glob("expert-*"):
            assert path.stem == f"expert-{held[path]}" == f"expert-{content_id(load_file(path))}"
    return ids


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def half_zeroed(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("verb", VERBS)
def test_edited_settings_are_reported_but_stop_no_verb(
    folder, tmp_path, verb, caplog, no_self_check
):
    edits = {"config.json": {"top_k": 1}, "generation_config.json": {"max_new_tokens": 9}}
    for name, edit in edits.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | edit))
    (folder / "README.md").write_text("My own card")
    with pytest.raises(RepositoryError, match=r"README.md, config.json, generation.* are intact"):
        inspect(folder, verify=True)
    VERBS[verb](folder, tmp_path / "out")
    assert "changes to config.json, generation_config.json" in caplog.text
    assert assert_verifies(tmp_path / "out") or verb == "export"


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("model.safetensors", flip),
        ("model.safetensors", Path.unlink),
        ("model.safetensors", lambda path: path.write_bytes(b"")),
        ("expert-*", half_zeroed),
        ("expert-*", Path.unlink),
        ("router.safetensors", Path.unlink),
        ("tokenizer.json", flip),
        ("tokenizer.json", Path.unlink),
        ("chat_template.jinja", Path.unlink),
        ("checksums.json", half_zeroed),
    ],
)
def test_damage_is_named_and_stops_every_verb(folder, tmp_path, pattern, damage):
    path = min(folder.glob(pattern))
    damage(path)
    checks = [lambda model, _: inspect(model, verify=damage is not Path.unlink), *VERBS.values()]
    for check in checks:
        with pytest.raises(RepositoryError, match=path.name):
            check(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("pattern", ["*00002-of*", "*.index.json", "tokenizer.json", "generation*"])
def test_an_earlier_releases_missing_file_is_named_too(tmp_path, pattern):
    (path,) = shutil.copytree(FORMAT_1 / "auto", tmp_path / "old").glob(pattern)
    path.unlink()
    with pytest.raises(RepositoryError, match=path.name):
        inspect(path.parent)
    with pytest.raises(RepositoryError, match=path.name):
        remove(path.parent, expert="math", out=tmp_path / "out")


def test_an_earlier_release_opens_unverified_and_its_edit_verifies(tmp_path):
    assert "cannot be verified" in str(inspect(FORMAT_1 / "auto", verify=True))
    remove(FORMAT_1 / "auto", expert="math", out=tmp_path / "out")
    assert assert_verifies(tmp_path / "out")


def test_refreshing_does_not_hide_damage(folder):
    flip(folder / "model.safetensors")
    (folder / "routes.py").write_text("# older")
    refresh(folder)
    with pytest.raises(RepositoryError, match=r"hash of model\.safetensors"):
        inspect(folder, verify=True)


@pytest.mark.parametrize("recipe", ["lossless", "btx"])
def test_shards_of_two_merges_never_load_together(tmp_path, recipe, monkeypatch, no_self_check):
    monkeypatch.setattr(shards, "LARGEST_SHARD", 300_000)
    experts = published.pool().experts
    for name, sources in {"a": [*experts.values()], "b": [experts["code"]] * 2}.items():
        chosen = {"recipe": recipe, "experts": dict(zip(experts, sources, strict=True))}
        chosen |= {"steps": 0} if recipe == "btx" else {"prompts": None, "base": sources[0]}
        merge(out=tmp_path / name, **published.options(**chosen))
    assert len(assert_verifies(tmp_path / "a")) > 1
    pairs = ((path, tmp_path / "b" / path.name) for path in (tmp_path / "a").glob("model-*"))
    ours, other = next((a, b) for a, b in pairs if a.read_bytes() != b.read_bytes())
    assert load_file(ours).keys() == load_file(other).keys()
    shutil.copyfile(other, ours)
    with pytest.raises(OSError, match=f"{ours.name} and config.json are from different merges"):
        load(tmp_path / "a")


def test_a_new_shard_among_an_earlier_releases_and_the_reverse(folder, tmp_path):
    old = shutil.copytree(FORMAT_1 / "auto", tmp_path / "old")
    first, second = weights(old)[1], expert_file(folder, "math")
    swapped = first.read_bytes(), second.read_bytes()
    for path, content in zip((second, first), swapped, strict=True):
        path.write_bytes(content)
        with pytest.raises(RepositoryError, match=f"{path.name} and config.json"):
            load(path.parent)


def test_each_save_over_another_loads_and_verifies(folder, tmp_path):
    model = load(folder)
    for place in (tmp_path / "saved", tmp_path / "saved", folder):
        for size in ("1GB", "100KB"):
            model.save_pretrained(place, max_shard_size=size)
            assert (len(assert_verifies(place)) == 2) == (size == "1GB")
    torch.testing.assert_close(
        load(folder).state_dict(), load(published.merged("auto")).state_dict()
    )


def test_small_parts_become_few_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "LARGEST_SHARD", 20_000)
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.bool, torch.int64]
    tensors = {f"backbone.{n}": (9 * torch.rand(301)).to(dtypes[n % 5]) for n in range(30)}
    tensors |= {"backbone.empty": torch.zeros(0), "backbone.scalar": torch.tensor(2.0)}
    shards.write_shards(tmp_path, "centre", tensors.items(), limit=1000)
    shards.write_shards(tmp_path, "router", [("router.mean", torch.ones(3))])
    assert len(weights(tmp_path)) > 15
    ids = shards.finish_merge(tmp_path, [])
    first, second, router = map(load_file, weights(tmp_path))
    torch.testing.assert_close(first | second, tensors, rtol=0, atol=0)
    assert [*router] == ["mean"]
    assert [*ids.centre, *ids.router] == [*map(content_id, (first, second, router))]
    assert max(sum(tensor.nbytes for tensor in s.values()) for s in (first, second)) <= 20_000
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "special_tokens_map.json", "checksums.json"]
)
def test_a_file_that_changes_loading_cannot_come_or_go_unseen(tiny_merge, tmp_path, name):
    path = shutil.copytree(tiny_merge("lossless"), tmp_path / "copy") / name
    path.unlink() if path.exists() else path.write_text("{}")
    with pytest.raises(RepositoryError, match=name):
        inspect(path.parent, verify=True)


def test_a_config_with_an_infinite_setting_is_read(folder):
    # transformers writes it in this way, as for the time steps of Mamba-2.
    config = json.loads((folder / "config.json").read_bytes())
    config["text_config"]["rms_norm_eps"] = {"__float__": "Infinity"}
    (folder / "config.json").write_text(json.dumps(config))
    assert inspect(folder).experts
