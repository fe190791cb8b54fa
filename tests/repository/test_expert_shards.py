"""An expert is one record and one file, which is named by the hash of its deltas."""

import json
import shutil

import published
import pytest
import stored
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import batch, close, load
from safetensors.torch import load_file, save_file

from mediator_hf import RepositoryError, inspect, merge, remove
from mediator_hf.runtime.configuration_mediator import ExpertRecord, MediatorConfig, json_text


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


def saved_config(specs):
    record = ExpertRecord("base", "0" * 16, specs, [], [], None, {})
    config = MediatorConfig(experts=[record], tensor_names=[str(n) for n in range(len(specs))])
    return json.loads(config.to_json_string())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([None, "factors:8:bfloat16", "grid:2:float32"]), max_size=30))
def test_a_records_deltas_are_saved_as_the_format_says_and_read_back(specs):
    saved = saved_config(specs)
    assert stored.specs_by_tensor(saved, saved["experts"][0]) == specs
    assert MediatorConfig.from_dict(saved).experts[0].deltas == specs


@pytest.mark.parametrize("runs", ["3", "1-9999999999999", "2-1", "0-1 1", "-1", "one", [1], None])
def test_impossible_indices_of_deltas_are_refused(runs):
    saved = saved_config([None] * 3)
    saved["experts"][0]["deltas"] = {"factors:1:float32": runs}
    with pytest.raises(RepositoryError, match="experts has deltas"):
        MediatorConfig.from_dict(saved)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=3),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
        ),
    )
)
def test_the_text_of_a_config_is_json(value):
    assert json.loads(json_text(value)) == value
