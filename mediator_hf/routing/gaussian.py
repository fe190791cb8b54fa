"""Fits the Gaussian router. Every threshold and the temperature come from cross-validation."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from mediator_hf.checkpoints.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.runtime.routers import GaussianRouter, trimmed_blend

from .fitting import (
    FittedRouter,
    account,
    classes_of,
    fallback_row,
    prompt_features,
)
from .frames import chat_frame, wrapper_frame

# One layer in this many is run.
DEPTH_DIVISOR = 7.5
WINDOW = 128
MOST_PROMPTS = 500
FOLDS = 4
SHRINKAGE = 0.15
# No group counts for more prompts than this in the covariance, however many it has.
EVEN_COUNT = 100
# An expert keeps its prompts up to this many standard deviations towards the background.
TOLERATED_DEVIATIONS = 2.4
# One that needs this much tolerance takes everyday prompts itself, and keeps all that it has.
GENERALIST = 0.5
RADIUS_QUANTILE, RADIUS_MARGIN = 0.98, 2.0
# The share of prompts that is taken to mix two subjects.
MIXED_SHARE = 0.15
TEMPERATURES = [round(0.2 * 1.2**step, 3) for step in range(16)]


def router_bytes(hidden_size: int, classes: int) -> int:
    with torch.device("meta"):
        router = GaussianRouter({"classes": range(classes)}, hidden_size)
    return sum(buffer.nbytes for buffer in router.buffers()) if classes else 0


def blank_router(job: Job) -> GaussianRouter:
    tokenizer = job.pool.tokenizer
    templates = [member.chat_template for member in (job.pool.base, *job.members.values())]
    chat = chat_frame(tokenizer, sorted({template for template in templates if template}))
    prompts = [[sample.prompt for sample in own[:MOST_PROMPTS]] for own in job.samples.values()]
    specials = {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id}
    settings = {
        "kind": GaussianRouter.kind,
        "classes": classes_of(job),
        "layers": max(1, int(len(job.layout.layers) / DEPTH_DIVISOR)),
        "window": job.context_length(WINDOW) - 1,
        "frames": [chat, wrapper_frame(tokenizer, prompts, chat)],
        "padding": sorted(specials - {None}),
        # The first position soaks up attention and says little, so a neutral token takes it.
        "lead": tokenizer.encode("\n")[:1] or [0],
    }
    return GaussianRouter(settings, job.pool.config.hidden_size)


def whitener_of(groups: Sequence[Tensor]) -> Tensor:
    """The inverse Cholesky factor of the groups' pooled covariance, shrunk towards its diagonal."""
    counts = [min(len(group), EVEN_COUNT) for group in groups]
    pooled = sum(n * group.T.cov(correction=0) for n, group in zip(counts, groups, strict=True))
    covariance = torch.as_tensor(pooled).double() / sum(counts)
    floor = covariance.diag().mean() * 1e-4 + 1e-12
    shrunk = (1 - SHRINKAGE) * covariance + (SHRINKAGE * covariance.diag() + floor).diag()
    identity = torch.eye(len(shrunk), dtype=shrunk.dtype)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), identity, upper=False)


def locate(router: GaussianRouter, groups: Sequence[Tensor], background: Tensor) -> None:
    router.whitener.copy_(whitener_of([*groups, background]))
    router.means = router.whiten(torch.stack([group.mean(0) for group in groups]))
    router.background = router.whiten(background.mean(0, keepdim=True))


def limits(distances: Tensor, leans: Tensor) -> tuple[Tensor, Tensor]:
    """An expert's radius and tolerance, from its held-out prompts."""
    tolerance = (leans.mean() + TOLERATED_DEVIATIONS * leans.std()).clamp(min=0)
    if tolerance > GENERALIST:
        tolerance = tolerance.maximum(leans.max())
    return RADIUS_MARGIN * distances.quantile(RADIUS_QUANTILE), tolerance


def fit_temperature(logits: Tensor, targets: Tensor, shares: Tensor, top_k: int) -> float:
    """Least squares, because the fidelity lost grows with the square of a weight's error."""

    def error(temperature: float) -> float:
        weights = trimmed_blend(logits, max(top_k, 2), temperature)
        return float(((weights - targets).square().sum(-1) * shares).sum())

    return min(TEMPERATURES, key=error)


class CrossValidation:
    """Each prompt as seen by a router that was located without it."""

    def __init__(
        self, router: GaussianRouter, groups: Sequence[Tensor], background: Tensor
    ) -> None:
        self.folds: list[tuple[GaussianRouter, Tensor, Tensor]] = []
        for fold in range(FOLDS):
            held = [torch.arange(len(group)) % FOLDS == fold for group in groups]
            # The copies share the buffers that are fitted from their held-out points.
            shared = (router.offsets, router.radii, router.tolerances)
            partial = copy.deepcopy(router, {id(buffer): buffer for buffer in shared})
            locate(partial, [g[~out] for g, out in zip(groups, held, strict=True)], background)
            features = [group[out] for group, out in zip(groups, held, strict=True)]
            labels = torch.tensor([label for label, own in enumerate(features) for _ in own])
            self.folds.append((partial, partial.whiten(torch.cat(features)), labels))
        self.labels = torch.cat([labels for _, _, labels in self.folds])

    def distances(self) -> Tensor:
        return torch.cat([(at - r.means[own]).square().sum(-1) for r, at, own in self.folds])

    def leans(self) -> Tensor:
        return torch.cat([r.leans(at, own, r.background, 0.0)[:, 0] for r, at, own in self.folds])

    def logits(self, fallback: Tensor) -> Tensor:
        return torch.cat([router.class_logits(at, fallback) for router, at, _ in self.folds])

    def mixtures(self, fallback: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Logits and true weights of two prompts in one. Pooled features mix as their tokens do."""
        generator, logits, targets = torch.Generator().manual_seed(seed), [], []
        for router, points, labels in self.folds:
            truth = router.spread(torch.eye(len(router.means))[labels], fallback)
            other = torch.randperm(len(points), generator=generator)
            share = torch.empty(len(points), 1).uniform_(0.3, 0.7, generator=generator)
            mixed = labels != labels[other]
            logits.append(router.class_logits(points.lerp(points[other], share), fallback)[mixed])
            targets.append(truth.lerp(truth[other], share)[mixed])
        return torch.cat(logits), torch.cat(targets)


def fit_statistics(
    router: GaussianRouter,
    groups: Sequence[Tensor],
    background: Tensor,
    fallback: Tensor,
    top_k: int,
    seed: int,
) -> tuple[float, Tensor, Tensor]:
    """Fill the router's buffers. Returns the temperature, and held-out labels and logits."""
    validation = CrossValidation(router, groups, background)
    labels, distances = validation.labels, validation.distances()
    for label, group in enumerate(groups):
        router.offsets[label] = distances[labels == label].mean() / (len(group) + 1)
    leans = validation.leans()
    for label in range(len(groups)):
        own = labels == label
        router.radii[label], router.tolerances[label] = limits(distances[own], leans[own])
    locate(router, groups, background)

    logits, (mixed_logits, mixed_targets) = (
        validation.logits(fallback),
        validation.mixtures(fallback, seed),
    )
    targets = router.spread(torch.eye(len(groups))[labels], fallback)
    # Every expert counts the same, however many prompts it has.
    shares = (1 - MIXED_SHARE) / len(groups) / labels.bincount()[labels]
    mixed_shares = torch.full((len(mixed_logits),), MIXED_SHARE / max(1, len(mixed_logits)))
    temperature = fit_temperature(
        torch.cat([logits, mixed_logits]),
        torch.cat([targets, mixed_targets]),
        torch.cat([shares, mixed_shares]),
        top_k,
    )
    return temperature, labels, logits


def fit_gaussian_router(job: Job, centre: Reader) -> FittedRouter:
    router = blank_router(job)
    prompts = [[sample.prompt for sample in own[:MOST_PROMPTS]] for own in job.samples.values()]
    # Every other one starts with a space, as text after a wrapper does.
    texts = (" " * (index % 2) + text for index, text in enumerate(everyday_prompts()))
    prompts.append([job.pool.tokenizer.encode(text) for text in texts])
    features = prompt_features(job, centre, router, [prompt for own in prompts for prompt in own])
    *groups, background = features.split([len(own) for own in prompts])
    options = job.options
    temperature, labels, logits = fit_statistics(
        router, groups, background, fallback_row(job), options.top_k, options.seed
    )
    return account(job, router, temperature, labels, logits)
