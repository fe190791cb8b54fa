"""The baselines that write a stock checkpoint follow their formulas."""

import pytest
import torch
from safetensors.torch import load_file
from task_vectors import base_and_vectors, weights

import mediator_hf
from mediator_hf.baselines import pcb
from mediator_hf.baselines.ties import ties


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_average_is_the_mean_under_the_stock_names_on_disk(pool, merged, family):
    experts = [load_file(f"{path}/model.safetensors") for path in pool(family).experts.values()]
    expected = {name: sum(expert[name] for expert in experts) / 3 for name in experts[0]}
    torch.testing.assert_close(load_file(merged("average", family) / "model.safetensors"), expected)


def test_ties_by_hand():
    vectors = torch.tensor([[4.0, -3, 1, 0.5], [2, 1, -5, 0.1], [-1, 0.5, 0.2, 0.1]])
    # Kept: [4, -3, 0, 0], [2, 0, -5, 0] and [-1, 0.5, 0, 0].
    assert ties(vectors, 0.5).tolist() == [3, -3, -5, 0]


@pytest.mark.parametrize("options", [{}, {"density": 0.5, "scale": 0.7}])
def test_ties_equals_mergekits(pool, merged, tmp_path, options):
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    each = {"density": options.get("density", 0.2), "weight": 1.0}
    configuration = MergeConfiguration(
        merge_method="ties",
        base_model=pool().base,
        models=[{"model": expert, "parameters": each} for expert in pool().experts.values()],
        parameters={"lambda": options.get("scale", 1.0)},
    )
    run_merge(configuration, str(tmp_path), MergeOptions(quiet=True, write_model_card=False))
    torch.testing.assert_close(weights(merged("ties", **options)), weights(tmp_path))


def pcb_by_hand(pool, scale):
    base, vectors = base_and_vectors(pool)
    tau = torch.cat([tensor.flatten(1) for tensor in vectors.values()], 1).double()
    count, size = tau.shape

    def scaled(x):
        return (x - x.amin(1, True)) / (x.amax(1, True) - x.amin(1, True))

    def at(x, share):
        return x.sort().values[:, int(share * size), None]

    a = tau.abs().clamp(at(tau.abs(), 0.0001), at(tau.abs(), 0.9999))
    b = (count * scaled(a) ** 2).exp() * (tau * tau.sum(0)).tanh()
    s = scaled(b.maximum(at(b, 0.9)))
    change = (s * scale * tau.sign() * a).sum(0) / s.sum(0).clamp(min=1e-12)
    return torch.cat([tensor.flatten() for tensor in base.values()]) + change.float()


def share_that_differs(folder, expected):
    actual = torch.cat([tensor.flatten() for tensor in weights(folder).values()])
    return float(((actual - expected).abs() > 1e-3).float().mean())


def test_pcb_follows_its_formula_over_the_whole_model(pool, merged, monkeypatch):
    # An entry exactly at the cut may fall on either side.
    assert share_that_differs(merged("pcb", scale=1.2), pcb_by_hand(pool(), 1.2)) < 1e-4
    monkeypatch.setattr(pcb, "SAMPLED_ENTRIES", 100_000)
    assert share_that_differs(merged("pcb", scale=1.3), pcb_by_hand(pool(), 1.3)) < 0.03


def test_pcb_uses_the_scale_that_its_search_reports(merged):
    assert pcb.best_scale(lambda scale: abs(scale - 1.45)) == 1.4
    assert pcb.best_scale(lambda scale: -scale) == 2.2
    report = mediator_hf.Report.model_validate_json((merged("pcb") / "report.json").read_text())
    [note] = report.find("search")
    scale = float(note.text.split()[-1].rstrip("."))
    torch.testing.assert_close(weights(merged("pcb")), weights(merged("pcb", scale=scale)))


def test_adamerging_starts_at_task_arithmetic_and_adam_moves_each_weight(pool, merged):
    base, vectors = base_and_vectors(pool())
    start = {name: base[name] + 0.3 * vectors[name].sum(0) for name in base}
    torch.testing.assert_close(weights(merged("adamerging", steps=0)), start)
    for name, tensor in weights(merged("adamerging", steps=1)).items():
        moved = (tensor - start[name]).flatten()[:, None]
        changes = torch.linalg.lstsq(vectors[name].flatten(1).T, moved).solution
        # Adam's first step is the learning rate, whatever the size of the gradient.
        assert changes.abs().flatten().tolist() == pytest.approx([0.01] * 3, abs=1e-3)
