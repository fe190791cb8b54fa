"""The baselines' training lowers its objective, and stops where the responses' loss is lowest."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from oracles import load
from task_vectors import TOKENIZER

import mediator_hf
from mediator_hf.baselines.training import best_step, entropy, prompt_entropy, response_loss
from mediator_hf.prompts import Sample


def training_rows(pool):
    return [
        Sample(TOKENIZER.encode(row["prompt"]), [*TOKENIZER.encode(row["response"]), 0])
        for row in itertools.chain(*pool.prompts.values())
    ]


def mean_entropy(model, samples):
    logits = [model(torch.tensor([sample.prompt])).logits[0] for sample in samples]
    return float(torch.distributions.Categorical(logits=torch.cat(logits)).entropy().mean())


def mean_loss(model, samples):
    total = 0.0
    for sample in samples:
        ids, labels = sample.prompt + sample.response, [-100] * len(sample.prompt) + sample.response
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total += float(loss) * len(sample.response)
    return total / sum(len(sample.response) for sample in samples)


def test_packed_losses_equal_those_of_separate_rows(pool):
    model, samples = load(pool().base), training_rows(pool())[::4]
    job = SimpleNamespace(device=torch.device("cpu"))
    assert float(response_loss(model, samples, job)) == pytest.approx(mean_loss(model, samples))
    assert float(prompt_entropy(model, samples, job)) == pytest.approx(mean_entropy(model, samples))


@pytest.mark.parametrize(
    ("recipe", "objective"),
    [("adamerging", mean_entropy), ("wemoe", mean_entropy), ("btx", mean_loss)],
)
def test_training_lowers_the_objective(pool, merged, recipe, objective):
    before, after = (
        objective(load(merged(recipe, steps=steps, calibration_tokens=1000)), training_rows(pool()))
        for steps in (0, 20)
    )
    assert after < before - 0.0005


@pytest.mark.parametrize(("lowest_at", "kept", "last"), [(0, 0, 5), (11, 10, 15), (99, 50, 50)])
def test_training_goes_back_to_the_step_with_the_lowest_loss(lowest_at, kept, last):
    position, taken = torch.zeros(()), []

    def steps():
        for step in range(1, 51):
            taken.append(position.add_(1).item())
            yield step

    assert best_step(steps(), [position], lambda: abs(position.item() - lowest_at)) == kept
    assert (position.item(), taken[-1]) == (kept, last)


@pytest.mark.parametrize("recipe", ["adamerging", "wemoe"])
def test_by_default_training_stops_before_it_does_harm(pool, tmp_path, monkeypatch, recipe):
    # Lower entropy happens to help these tiny models, so the objective is reversed.
    for module in ("training", "wemoe"):
        monkeypatch.setattr(f"mediator_hf.baselines.{module}.entropy", lambda x: -entropy(x))

    def loss(steps):
        out = tmp_path / str(steps)
        mediator_hf.merge(out=out, recipe=recipe, steps=steps, **vars(pool()))
        return mean_loss(load(out), training_rows(pool()))

    walk = itertools.pairwise(map(loss, range(0, 50, 5)))
    assert loss(None) == next(current for current, following in walk if following > current)
