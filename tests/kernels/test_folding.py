"""`fold_cache` gives the same model from a bounded cache that never goes stale."""

from dataclasses import replace

import pytest
import torch
from oracles import GREEDY, MIXED, NAMES, assert_rows_match, batch, close, load
from packed_merges import PACKED, step_logits

from mediator_hf.runtime.routes import resolve_route

pytest_plugins = ["merge_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize(
    ("encoding", "family"), list(zip(PACKED, ["llama", "mixtral", "gpt2", "llama"], strict=True))
)
def test_folding_gives_the_same_model_and_is_bounded(packed, encoding, family):
    folder, experts = packed(encoding, family)
    model = load(folder, fold_cache=2, fast_kernels=False)
    # There is room for two of the three, so the second call folds an evicted expert again.
    assert_rows_match(model, experts, list(NAMES))
    assert_rows_match(model, experts, ["math", *MIXED[1:]])
    folds = model.delta_caches.folds
    assert len(folds) == 2
    one_model = sum(parameter.nbytes for parameter in model.backbone.parameters())
    assert 0 < sum(fold.nbytes for fold in folds.values()) <= 2 * one_model


def test_folded_weights_do_not_outlive_a_cast_or_new_weights(packed):
    folder, experts = packed("factors")
    model = load(folder, fold_cache=1)
    model.generate(**batch(), route="math", **GREEDY)
    model.double()
    close(step_logits(model, "math").float(), step_logits(load(folder), "math"))
    state = model.state_dict()
    model.load_state_dict({k: v * 0 if k.startswith("experts.") else v for k, v in state.items()})
    with torch.no_grad():
        close(model(**batch(), route="math").logits.float(), experts["base"](**batch()).logits)


@torch.no_grad()
def test_a_mix_is_folded_once_however_often_one_of_its_experts_changes(packed, monkeypatch):
    model = load(packed("factors")[0], fold_cache=1)
    monkeypatch.setattr(type(model.config), "is_tuned", lambda self, topic: True)
    route = replace(resolve_route({"math": 1, "code": 1}, model.config, 1), topics=["math"])
    sizes = []
    for _ in range(2):
        with model.running(model.route_context(route)):
            model.backbone(torch.tensor([[5]]))
        [cache] = model.delta_caches.folds.values()
        sizes.append(sum(each.nbytes for items in cache.items.values() for each in items.values()))
        for delta in model.experts.get_submodule(model.config.expert("code").id).values():
            delta.mark_changed()
    assert 0 < sizes[0] == sizes[1] == cache.nbytes


def test_training_reaches_the_centre_and_refreshes_the_folds(packed):
    found, inputs = [], batch()["input_ids"]
    for fold_cache in (0, 1):
        model = load(packed("factors")[0], fold_cache=fold_cache)
        step_logits(model, "math")
        model.train()(inputs, labels=inputs, route="math").loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        found.append(step_logits(model.eval(), "math"))
    close(*found)
