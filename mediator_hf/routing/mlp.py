"""Trains the published router on cached features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import off_topic_samples
from mediator_hf.runtime.routers import MlpRouter

from .fitting import (
    FittedRouter,
    classes_of,
    fallback_row,
    held_out_report,
    leader_counts,
    prompt_features,
)

LAYERS, WIDTH, DROPOUT, LEARNING_RATE = 9, 1280, 0.05, 3e-4
TEMPERATURE, CONFIDENCE = 1.5, 0.5
WINDOW, BATCH = 1024, 64
HELD_OUT_EVERY, OFF_TOPIC_PROMPTS = 5, 100
# Training has converged when a round of steps lowers the loss by less than this.
ROUND_STEPS, MOST_ROUNDS, CONVERGED = 50, 60, 1e-3


def train_head(features: Tensor, labels: Tensor, classes: int, seed: int) -> dict[str, Tensor]:
    """The router's buffers. Standardising helps training, and is folded into the first layer."""
    mean, deviation = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)
    inputs = (features - mean) / deviation
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        hidden, output = nn.Linear(inputs.shape[1], WIDTH), nn.Linear(WIDTH, classes)
        head = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(DROPOUT), output)
        optimizer = torch.optim.AdamW(head.parameters(), lr=LEARNING_RATE)
        previous = torch.inf
        for _ in range(MOST_ROUNDS):
            for batch in torch.randint(len(inputs), (ROUND_STEPS, BATCH)):
                optimizer.zero_grad()
                cross_entropy(head(inputs[batch]), labels[batch]).backward()
                optimizer.step()
            loss = cross_entropy(output(hidden(inputs).relu()), labels).item()
            if previous - loss < CONVERGED:
                break
            previous = loss
    weight = hidden.weight.detach() / deviation
    return {
        "hidden_weight": weight,
        "hidden_bias": hidden.bias.detach() - weight @ mean,
        "output_weight": output.weight.detach(),
        "output_bias": output.bias.detach(),
    }


def fit_mlp_router(
    job: Job, centre: Reader, layers: int = LAYERS, confidence: float = CONFIDENCE
) -> FittedRouter:
    settings = {
        "kind": MlpRouter.kind,
        "classes": classes_of(job),
        "layers": min(layers, len(job.layout.layers)),
        "window": job.context_length(WINDOW),
        "frames": [],
        # generate() masks padding by itself when it is given no attention mask.
        "padding": sorted({job.pool.generation_config.pad_token_id} - {None}),
        "lead": [],
        "width": WIDTH,
        "confidence": confidence,
        "redacted": True,
    }
    router = MlpRouter(settings, job.pool.config.hidden_size)
    groups = list(job.samples.values())
    rows = [(label, at, s) for label, own in enumerate(groups) for at, s in enumerate(own)]
    labels = torch.tensor([label for label, _, _ in rows])
    held_out = torch.tensor([at % HELD_OUT_EVERY == 0 for _, at, _ in rows])
    prompts = [sample.prompt for _, at, sample in rows if at % HELD_OUT_EVERY]
    training = prompt_features(job, centre, router, prompts), labels[~held_out]
    router.load_state_dict(
        job.distributed.on_main_process(
            lambda: train_head(*training, len(groups), job.options.seed)
        )
    )
    typed = [s.prompt for own in job.private_samples.values() for s in own[::HELD_OUT_EVERY]]
    features = prompt_features(job, centre, router, typed)
    weights, _ = router.decide(features, fallback_row(job), 1, TEMPERATURE)
    report = held_out_report(job, router, labels[held_out], weights)
    # With no confidence to reach, the router never falls back.
    if confidence:
        prompts = [sample.prompt for sample in off_topic_samples(job, OFF_TOPIC_PROMPTS)]
        features = prompt_features(job, centre, router, prompts)
        weights, _ = router.decide(features, fallback_row(job), 1, TEMPERATURE)
        report.fallback = job.fallback
        report.off_topic = leader_counts(job, weights)
    return FittedRouter(router, TEMPERATURE, report, report.warnings())
