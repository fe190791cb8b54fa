"""The BitDelta baseline against a stock model with the formula's weights."""

import pytest
import tiny
import torch
from oracles import close, ids, load, slow

from mediator_hf import CheckpointError, merge


@pytest.mark.usefixtures("no_self_check")
@pytest.mark.parametrize("family", ["llama", slow("gpt2")])
def test_inner_matrices_become_scaled_signs_and_distilling_helps(tiny_pool, tmp_path, family):
    pool, rows = tiny_pool(family), [ids(text) for text in tiny.prompts("math", 12, seed=5)]
    texts = [{"prompt": text[:4], "response": text[4:]} for text in tiny.prompts("math")]
    options = {"base": pool.base, "experts": {"math": pool.experts["math"]}, "recipe": "bitdelta"}
    assert not merge(**options, out=tmp_path / "plain").find("training")
    report = merge(**options, prompts={"math": texts}, steps=30, out=tmp_path / "distilled")
    [note] = report.find("training")
    assert note.text == "The scales of math were distilled for 30 steps."
    assert note.text in str(report)
    expert, signed, base = load(pool.experts["math"]), load(pool.experts["math"]), load(pool.base)
    for name, weight in signed.named_parameters():
        if weight.ndim == 2 and (".layers." in name or ".h." in name):
            delta = weight - base.get_parameter(name)
            weight += delta.abs().mean() * torch.where(delta < 0, -1, 1) - delta
    plain, distilled = load(tmp_path / "plain"), load(tmp_path / "distilled")
    close(plain(rows[0], route="math").logits, signed(rows[0]).logits)

    def error(model):
        return sum(model(row, route="math").logits.dist(expert(row).logits) ** 2 for row in rows)

    assert error(distilled) < 0.98 * error(plain)


def test_stacked_experts_are_refused_rather_than_stored_whole(tiny_pool, tmp_path):
    with pytest.raises(CheckpointError, match="no rule for a stack of matrices"):
        merge(**vars(tiny_pool("mixtral")), recipe="bitdelta", out=tmp_path / "out")
