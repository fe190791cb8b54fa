"""What a dry run refuses, and the device, time and size that it expects."""

import pytest
import tiny
import torch

from mediator_hf import OutputError, dry_run, merge
from mediator_hf.job import distributed, work
from mediator_hf.merging import needs


@pytest.mark.parametrize(("free", "chosen"), [(10**12, "cuda"), (10**8, "cpu")])
def test_the_default_device_is_the_best_that_has_room(tiny_pool, monkeypatch, capsys, free, chosen):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(distributed, "usable_device", torch.device)
    monkeypatch.setattr(distributed, "free_memory", lambda device: free)
    monkeypatch.setattr(needs, "probed_rates", lambda device: work.USUAL_RATES)
    assert dry_run(**vars(tiny_pool("llama"))).device == chosen
    assert ("--device cuda overrides" in capsys.readouterr().err) == (chosen == "cpu")
    assert dry_run(**vars(tiny_pool("llama")), device="cpu").device == "cpu"


def test_the_expected_time_follows_the_probe_and_the_experts(tiny_pool, monkeypatch):
    pool = tiny_pool("llama")
    probed = dry_run(**vars(pool), device="cpu")
    assert 0 < probed.least_seconds < probed.seconds and "Expected time on cpu" in str(probed)

    def seconds(speed, names):
        monkeypatch.setattr(needs, "probed_rates", lambda device: work.USUAL_RATES * speed)
        return dry_run(base=pool.base, experts={name: pool.experts[name] for name in names}).seconds

    assert seconds(1, ["math"]) == pytest.approx(4 * seconds(4, ["math"]))
    assert seconds(1, pool.experts) > 2 * seconds(1, ["math"])


def test_a_dry_run_refuses_the_outputs_that_a_merge_would(tiny_pool, tmp_path):
    pool = tiny_pool("llama")
    with pytest.raises(OutputError, match="contains the input"):
        dry_run(**vars(pool), recipe="lossless", out=pool.experts["math"], overwrite=True)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "config.json").write_text("{}")
    with pytest.raises(OutputError, match="did not write"):
        dry_run(**vars(pool), recipe="lossless", out=tmp_path / "taken")


def test_the_expected_size_counts_the_published_router(tmp_path, no_self_check):
    pool = tiny.make_pool(tmp_path, names=("math", "code"))
    options = vars(pool) | {"recipe": "paper", "routed_layers": [0], "max_prompts": 8}
    report = merge(**options, calibration_tokens=64, out=tmp_path / "out")
    assert dry_run(**options).output_bytes == pytest.approx(report.total_bytes, rel=0.1)
