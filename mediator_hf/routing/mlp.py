"""Train the published router on the centre's states of the experts' prompts."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import off_topic_samples
from mediator_hf.prompts import Sample
from mediator_hf.repository.report.router_report import RouterReport
from mediator_hf.runtime.mlp_router import MlpRouter
from mediator_hf.runtime.routers import batches_by_length, padded

from .fitting import FittedRouter, router_bytes

LAYERS, WIDTH, DROPOUT, LEARNING_RATE = 9, 1280, 0.05, 3e-4
TEMPERATURE, CONFIDENCE = 1.5, 0.5
WINDOW, BATCH = 1024, 64
HELD_OUT_EVERY, OFF_TOPIC_PROMPTS = 5, 100
# Training has converged when a round of steps lowers the loss by less than this.
ROUND_STEPS, MOST_ROUNDS, CONVERGED = 50, 60, 1e-3


def train_head(features: Tensor, labels: Tensor, classes: int, seed: int) -> dict[str, Tensor]:
    """Train on the features [prompts, hidden], and return the router's buffers by name."""
    # Standardising helps training. It is folded into the first layer afterwards.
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
    """Fit the router on four of each five prompts, and measure it on the rest as typed."""
    settings = {
        "kind": MlpRouter.kind,
        "experts": list(job.samples),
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
    model = streamed_model(job.pool.config, centre, job.device, job.cache_bytes)
    router.attach(model)
    features_of = partial(_features, job, model, router)

    training = [
        (label, sample.prompt)
        for label, samples in enumerate(job.samples.values())
        for index, sample in enumerate(samples)
        if index % HELD_OUT_EVERY
    ]
    features = features_of([prompt for _, prompt in training])
    labels = torch.tensor([label for label, _ in training])
    train = partial(train_head, features, labels, len(job.samples), job.options.seed)
    router.load_state_dict(job.distributed.on_main_process(train))

    def leader_counts(samples: list[Sample]) -> dict[str, int]:
        names, features = list(job.experts), features_of([sample.prompt for sample in samples])
        weights, _ = router.decide(features, names, job.fallback, 1, TEMPERATURE)
        counts = weights.argmax(-1).bincount(minlength=len(names))
        return dict(zip(names, counts.tolist(), strict=True))

    confusion = {
        name: leader_counts(samples[::HELD_OUT_EVERY])
        for name, samples in job.private_samples.items()
    }
    report = RouterReport(kind=router.kind, bytes=router_bytes(router), confusion=confusion)
    # With no confidence to reach, the router never falls back.
    if confidence:
        report.fallback = job.fallback
        report.off_topic = leader_counts(off_topic_samples(job, OFF_TOPIC_PROMPTS))
    return FittedRouter(router, TEMPERATURE, report, report.warnings())


def _features(
    job: Job, centre: PreTrainedModel, router: MlpRouter, prompts: list[list[int]]
) -> Tensor:
    """Return the prompts' features [prompts, hidden], as the router computes them when it runs."""
    # A prompt that is all padding still needs a row.
    rows = [router.tokens(prompt) or prompt[-1:] for prompt in prompts]
    batches = batches_by_length(rows)

    @torch.no_grad()
    def pooled(batch: list[int]) -> Tensor:
        ids, mask = padded([rows[index] for index in batch])
        states = zip(router.states(centre, ids.to(job.device)), mask.sum(1).tolist(), strict=True)
        return torch.stack([router.pool(row[:length]) for row, length in states]).cpu()

    by_length = torch.cat(job.distributed.map(pooled, batches, "Reading prompts"))
    return by_length[torch.tensor([index for batch in batches for index in batch]).argsort()]
