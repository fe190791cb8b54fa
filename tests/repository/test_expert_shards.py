"""An expert is one record and one file, which is named by the hash of its deltas."""

import shutil

import published
import pytest
import stored
import torch
from oracles import batch, close, load
from safetensors.torch import load_file, save_file

from mediator_hf import inspect, merge, remove


def ids_in(folder):
    return {expert["name"]: expert["id"] for expert in stored.read_config(folder)["experts"]}


def expert_files(folder):
    return {path.name for path in folder.glob("expert-*")}


@pytest.fixture(scope="module")
def equal_experts(tmp_path_factory):
    """Return a merge in which two experts are equal, and two have no deltas."""
    pool, out = published.pool(), tmp_path_factory.mktemp("equal") / "merged"
    experts = {"first": pool.experts["math"], "same": pool.base, "second": pool.experts["math"]}
    merge(**published.options(experts=experts, prompts=None), out=out)
    return out


@torch.no_grad()
def test_equal_experts_share_a_file_and_one_without_deltas_has_none(equal_experts, tmp_path):
    pool, ids = published.pool(), ids_in(equal_experts)
    assert ids["first"] == ids["second"] != ids["same"] == ids["base"] == stored.content_id({})
    load(equal_experts).save_pretrained(tmp_path / "saved")
    remove(equal_experts, expert="first", out=tmp_path / "fewer")
    tuned, base = (load(path)(**batch()).logits for path in (pool.experts["math"], pool.base))
    for folder in (equal_experts, tmp_path / "saved", tmp_path / "fewer"):
        assert expert_files(folder) == {f"expert-{ids['first']}.safetensors"}
        model = load(folder)
        close(model(**batch(), route="second").logits, tuned, 0)
        close(model(**batch(), route="same").logits, base, 0)
    both, one = ({"first": 1, "second": 1, "base": 2}, {"first": 1, "base": 1})
    model = load(equal_experts)
    close(model(**batch(), route=both).logits, model(**batch(), route=one).logits)


def test_saving_changed_deltas_changes_their_id_and_removes_the_old_file(tmp_path):
    folder = shutil.copytree(published.merged(), tmp_path / "merged")
    model, before = load(folder), ids_in(folder)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    state[f"experts.{before['code']}.3.tensor"][0] += 1
    model.load_state_dict(state)
    model.save_pretrained(folder)
    after = ids_in(folder)
    assert [name for name in before if before[name] != after[name]] == ["code"]
    assert after["code"] == stored.content_id(load_file(stored.expert_file(folder, "code")))
    assert not (folder / f"expert-{before['code']}.safetensors").exists()
    close(load(folder)(**batch(), route="code").logits, model(**batch(), route="code").logits, 0)


def test_a_wider_copy_saved_twice_in_place_keeps_its_figures(tmp_path):
    load(published.merged(), dtype=torch.bfloat16).save_pretrained(folder := tmp_path / "merged")
    shutil.copy(published.merged() / "report.json", folder)
    model, before = load(folder, dtype=torch.float32), ids_in(folder)
    for _ in range(2):
        model.save_pretrained(folder)
        assert inspect(folder).experts == inspect(published.merged()).experts
    assert ids_in(folder)["math"] != before["math"]


def test_an_edit_gives_deltas_that_were_changed_by_hand_a_new_id(tmp_path):
    folder = shutil.copytree(published.merged(routed=False), tmp_path / "merged")
    (folder / "checksums.json").unlink()
    path, before = stored.expert_file(folder, "code"), ids_in(folder)
    tensors = {key: tensor + 1 for key, tensor in load_file(path).items()}
    save_file(tensors, path, {"shard_id": before["code"]})
    remove(folder, expert="math", out=tmp_path / "fewer")
    assert ids_in(tmp_path / "fewer")["code"] == stored.content_id(tensors) != before["code"]
