"""The auto recipe's gradients and K-FAC factors agree with autograd, and improve a merge."""

import math
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from oracles import close, ids, load
from routers import beside_router
from torch.nn.functional import kl_div

from mediator_hf import devices, merge
from mediator_hf.checkpoints.model.streaming import streamed_model
from mediator_hf.compression.calibration import moments, sensitivity
from mediator_hf.compression.calibration.effort import Effort
from mediator_hf.compression.calibration.passes import CHUNK, Calibration, output_gradients_
from mediator_hf.compression.calibration.sensitivity import DAMPING, FLOOR, KroneckerFactor
from mediator_hf.job.batches import PackedBatch

CPU = torch.device("cpu")


@pytest.fixture
def in_float32(monkeypatch):
    """Calibrate in float32, since bfloat16 is too coarse to compare with an oracle."""
    monkeypatch.setattr(devices, "has_native_bfloat16", lambda device: False)
    # With no ridge and every direction kept, a factor is the damped moment itself.
    monkeypatch.setattr(sensitivity, "RIDGE", 1e-5)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def kl(first, second):
    return kl_div(second.log_softmax(-1), first.log_softmax(-1), log_target=True, reduction="sum")


def kl_gradient(expert, shared):
    return torch.func.grad(lambda logits: kl(shared, logits))(expert)


def unit(tensor):
    return tensor / tensor.norm()


def test_without_noise_each_chunk_gets_the_gradient_of_the_divergence():
    expert, shared = torch.randn(2, 2 * CHUNK + 5, 30, generator=seeded())
    found = output_gradients_(expert.clone(), shared, 0.0, seeded())
    expected = kl_gradient(expert, shared)
    for chunk, wanted in zip(found.split(CHUNK), expected.split(CHUNK), strict=True):
        close(unit(chunk), unit(wanted), 1e-5)


@pytest.mark.parametrize("ratio", [0.3, 2.0])
def test_gradients_have_the_divergence_as_mean_and_the_fisher_as_covariance(ratio):
    expert, shared = torch.randn(2, 6, generator=seeded(1))
    fisher = torch.autograd.functional.hessian(lambda logits: kl(expert, logits), expert)
    draws = (2000 * CHUNK, 1)
    found = output_gradients_(expert.repeat(draws), shared.repeat(draws), ratio, seeded())
    # The two terms share the Fisher's trace, in the proportion 1 to ratio squared.
    share = 1 / (1 + ratio**2)
    mean = unit(kl_gradient(expert, shared)) * math.sqrt(share * fisher.trace())
    close(found.mean(0), mean, 0.01)
    close(found.T.cov() / (1 - share), fisher, 0.01)


def test_an_expert_that_predicts_as_the_shared_model_does_gets_noise_alone():
    logits = torch.randn(10, 30, generator=seeded())
    found = output_gradients_(logits.clone(), logits, 1.0, seeded())
    assert found.isfinite().all() and found.norm(dim=1).min() > 0


def text_batch(count, width=12):
    """Return a batch of rows whose first third is a prompt."""
    rows = torch.stack([ids(text)[0, :width] for text in tiny.prompts("math", count)])
    positions = torch.arange(width).expand_as(rows)
    return PackedBatch(rows, positions, positions >= width // 3)


def calibrated(expert, shared, batches, ratio):
    streamed, centre = (
        streamed_model(model.config, model.state_dict().__getitem__, CPU)
        for model in (expert, shared)
    )
    found = {}
    names, effort = set(dict(expert.named_parameters())), Effort(0, 1000, ratio)
    with tempfile.TemporaryDirectory() as folder:
        run = Calibration(streamed, names, effort, found.__setitem__, Path(folder))
        return found, run.run(batches, 0, centre, torch.float32)


def token_gradients(model, text, logit_gradients):
    """Return, by name and for each use of a matrix, each token's gradient as two vectors."""
    names, uses = {parameter: name for name, parameter in model.named_parameters()}, []

    def keep(module, args, output):
        output.retain_grad()
        uses.append((module, args[0].detach(), output))

    owners = [m for m in model.modules() if getattr(m, "weight", torch.ones(1)).ndim == 2]
    hooks = [module.register_forward_hook(keep) for module in owners]
    logits = model(text.input_ids, position_ids=text.position_ids).logits[text.scored]
    logits.backward(logit_gradients)
    for hook in hooks:
        hook.remove()
    found = {}
    for module, inputs, output in uses:
        if isinstance(module, torch.nn.Embedding):
            inputs = torch.nn.functional.one_hot(inputs, module.num_embeddings).float()
        pair = [output.grad.flatten(0, -2), inputs.flatten(0, -2)]
        pair = pair if isinstance(module, torch.nn.Linear) else pair[::-1]
        found.setdefault(names[module.weight], []).append(pair)
    for name, pairs in found.items():
        close(sum(rows.T @ columns for rows, columns in pairs), model.get_parameter(name).grad)
    return found


def kfac(pairs):
    """Return the two factors and their common trace, summed token by token over a matrix's uses."""
    factors, trace = [0, 0], 0
    for pair in pairs:
        norms = torch.stack([torch.outer(*token).norm() for token in zip(*pair, strict=True)])
        trace += norms.square().sum()
        for index, vectors in enumerate(pair):
            units = torch.nn.functional.normalize(vectors)
            factor = torch.einsum("t,ti,tj->ij", norms / norms.sum(), units, units)
            # The gradients of a layer that more than doubles its width count as uncorrelated.
            is_wide = vectors.shape[1] > 2 * pair[1 - index].shape[1]
            factors[index] += norms.square().sum() * (factor.diag().diag() if is_wide else factor)
    return factors, trace


def damped(factor):
    variances = factor.diag() + FLOOR * factor.diag().mean()
    matrix = ((1 - DAMPING) * factor).diagonal_scatter(variances)
    return matrix / matrix.trace()


def as_dense(factor):
    root = factor.whiten(torch.eye(len(factor.scales)))
    return root @ root.T


# Tied embeddings, untied ones with biases, and transposed weights.
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_factors_are_the_second_moments_of_the_gradients_that_autograd_finds(family, in_float32):
    shared = tiny.base_model(family, **({"n_inner": 128} if family == "gpt2" else {}))
    expert, text, ratio = tiny.fine_tuned(shared, "math"), text_batch(20), 0.5
    found, divergence = calibrated(expert, shared, [text], ratio)
    assert found.keys() == dict(expert.named_parameters()).keys()

    with torch.no_grad():
        logits, other = (model(text.input_ids).logits[text.scored] for model in (expert, shared))
    assert divergence == pytest.approx(float(kl(logits, other)) / len(logits), rel=1e-3)
    matrices = token_gradients(expert, text, output_gradients_(logits, other, ratio, seeded()))
    for name, parameter in expert.named_parameters():
        trace = parameter.grad.square().sum()
        if parameter.ndim == 2:
            factors, trace = kfac(matrices[name])
            for actual, factor in zip(
                (found[name].rows, found[name].columns), factors, strict=True
            ):
                assert unit(as_dense(actual)).dist(unit(damped(factor))) < 1e-3, name
        assert found[name].strength == pytest.approx(float(trace) / len(logits) / 2, rel=1e-3), name


def test_several_batches_give_the_factors_of_one(in_float32, monkeypatch):
    # Gradients that depend on each position alone, so that batches differ in nothing else.
    monkeypatch.setattr(
        "mediator_hf.compression.calibration.passes.output_gradients_",
        lambda logits, shared, *_: logits.softmax(-1) - shared.softmax(-1),
    )
    shared = tiny.base_model()
    expert, text = tiny.fine_tuned(shared, "math"), text_batch(12)
    parts = [
        PackedBatch(*(tensor[rows] for tensor in vars(text).values()))
        for rows in ([0], [1, 2], [*range(3, 12)])
    ]
    (whole, first), (summed, second) = (
        calibrated(expert, shared, batches, 0) for batches in ([text], parts)
    )
    assert first == pytest.approx(second, rel=1e-3) and whole.keys() == summed.keys()
    for name in (name for name, weight in expert.named_parameters() if weight.ndim == 2):
        assert summed[name].strength == pytest.approx(whole[name].strength, rel=1e-3)
        for side in ("rows", "columns"):
            found, wanted = (as_dense(getattr(run[name], side)) for run in (summed, whole))
            assert unit(found).dist(unit(wanted)) < 2e-3, name


@pytest.mark.parametrize("widest", [4096, 40])
def test_a_few_directions_hold_the_strong_correlations_of_any_width(widest, monkeypatch):
    monkeypatch.setattr(moments, "WIDEST_FORMED", widest)
    generator = seeded()
    strong = torch.randn(3, 60, generator=generator)
    vectors = torch.randn(300, 3, generator=generator) @ strong
    vectors += 0.1 * torch.randn(300, 60, generator=generator)
    first, second = (moments.SecondMoment.of(half, torch.ones(150)) for half in vectors.split(150))
    factor = KroneckerFactor.of(first + second, 8)
    wanted = damped(vectors.T @ vectors)
    assert as_dense(factor).dist(wanted) < (0.03 if widest > 60 else 0.3) * wanted.norm()
    close(as_dense(factor).diag(), wanted.diag(), 1e-4)
    close(factor.unwhiten(factor.whiten(strong)), strong, 1e-3)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_fisher_term_predicts_the_divergence_that_a_random_error_causes(family):
    shared = tiny.base_model(family)
    expert, text, generator = tiny.fine_tuned(shared, "math"), text_batch(40), seeded()
    found, _ = calibrated(expert, shared, [text], ratio=100.0)
    clean = text.logits(expert).double()
    for name, parameter in expert.named_parameters():
        if parameter.ndim == 2:
            error = 2e-3 * torch.randn(parameter.shape, generator=generator)
            parameter += error
            caused = kl(clean, text.logits(expert).double()) / len(clean)
            parameter -= error
            predicted = found[name].strength * found[name].whiten(error).square().sum()
            # K-FAC leaves out how the tokens that attention mixes act together.
            assert 1 / 5 < predicted / caused < 3, name


def test_calibration_keeps_more_of_an_expert_in_the_same_bytes(tmp_path, no_self_check):
    base = tiny.base_model(num_hidden_layers=2)
    expert = tiny.fine_tuned(base, "math")
    inputs = {"base": tiny.save(base, tmp_path / "base"), "centre": "base"}
    inputs["experts"] = {"math": tiny.save(expert, tmp_path / "math")}
    texts = [{"prompt": text[:4], "response": text[4:]} for text in tiny.prompts("math")]
    fresh = [ids(text) for text in tiny.prompts("math", 12, seed=5)]

    def report_and_loss(out, **options):
        report = merge(**inputs, **options, out=out)
        model = load(out)
        with torch.no_grad():
            lost = sum(kl(expert(row).logits, model(row, route="math").logits) for row in fresh)
        return report, float(lost)

    budget = beside_router(0.11)
    calibrated, lost = report_and_loss(
        tmp_path / "with", prompts={"math": texts}, budget=budget, calibration_tokens=400
    )
    # With no prompts there is nothing to calibrate on. It also has no router to pay for.
    budget -= calibrated.router.bytes / calibrated.model_bytes
    plain, plain_lost = report_and_loss(tmp_path / "without", budget=budget + 0.01)
    assert calibrated.experts[0].bytes <= plain.experts[0].bytes
    assert lost < 0.7 * plain_lost
