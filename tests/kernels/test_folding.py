"""`fold_cache` gives the same model from a bounded cache that never goes stale."""

import pytest
import torch
from oracles import GREEDY, MIXED, NAMES, assert_rows_match, batch, close, load
from packed_merges import PACKED, step_logits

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


def test_training_reaches_the_centre_and_refreshes_the_folds(packed):
    found, inputs = [], batch()["input_ids"]
    for fold_cache in (0, 1):
        model = load(packed("factors")[0], fold_cache=fold_cache)
        step_logits(model, "math")
        model.train()(inputs, labels=inputs, route="math").loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        found.append(step_logits(model.eval(), "math"))
    close(*found)
