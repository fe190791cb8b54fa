"""The baselines that train or search share these batches, losses and training loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.job.batches import ROW_TOKENS, first_tokens, pack, with_responses
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import USUAL_TOKENS, MergeOptions
from mediator_hf.progress import stage, track
from mediator_hf.prompts import Sample
from mediator_hf.repository.report.report import Report
from mediator_hf.runtime.errors import OptionError

Point = TypeVar("Point")

STEPS, STEPS_BETWEEN_CHECKS = 50, 5
LEARNING_RATE = 1e-3
PACKED_TOKENS = 1024
# What an estimate of the time takes a sample to have.
STEP_TOKENS = 120


def training_memory(options: MergeOptions) -> float:
    """Return the memory, in models, for the experts and the merge in fp32, with gradients."""
    return 2 * (len(options.experts) + 3)


def wanted_steps(options: MergeOptions) -> int:
    """Return the number of steps that the user chose, or the default."""
    return STEPS if options.steps is None else options.steps


def training_work(options: MergeOptions, metadata: InputMetadata) -> dict[str, Work]:
    """Estimate the arithmetic and the reading of the training stage."""
    sizes, experts = Sizes.of(metadata), len(options.experts)
    step = sizes.forward(STEP_TOKENS * experts) * 3 + sizes.reading(2 * experts)
    return {"training": step * wanted_steps(options)}


def steps_of(job: Job) -> int:
    """Return the number of training steps. Raise OptionError if there is nothing to train on."""
    steps = wanted_steps(job.options)
    if steps and not job.examples:
        raise OptionError(f"{job.options.recipe} trains on the experts' prompts: give --prompts")
    return steps


def rounds(job: Job, responses: bool) -> list[list[Sample]]:
    """Return batches of one sample from each expert, out of its first `calibration_tokens`.

    With `responses`, an expert writes the response of each sample that has none.
    """
    width, groups = job.context_length(ROW_TOKENS), []
    for name, samples in job.samples.items():
        taken = first_tokens(samples, job.options.calibration_tokens or USUAL_TOKENS, width)
        expert = job.pool.experts[name]
        groups.append(with_responses(job, expert, taken, width) if responses else taken)
    count = max(map(len, groups), default=0)
    return [[group[index % len(group)] for group in groups] for index in range(count)]


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of `logits` [..., vocabulary], averaged over the positions."""
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def prompt_entropy(model: PreTrainedModel, samples: Sequence[Sample], job: Job) -> Tensor:
    """Return the mean entropy of the next token, over all the tokens of the prompts."""
    # `pack` scores the positions that predict a response, so the prompt plays that part.
    shifted = [Sample(sample.prompt[:1], [*sample.prompt[1:], 0]) for sample in samples]
    return entropy(pack(shifted, PACKED_TOKENS, job.device).logits(model))


def response_loss(model: PreTrainedModel, samples: Sequence[Sample], job: Job) -> Tensor:
    """Return the mean cross-entropy of the responses' tokens."""
    # Samples of the same lengths pack alike, so those moved by one token are the targets.
    moved = [
        Sample([*sample.prompt[1:], sample.response[0]], [*sample.response[1:], 0])
        for sample in samples
    ]
    inputs = pack(samples, PACKED_TOKENS, job.device)
    targets = pack(moved, PACKED_TOKENS, job.device)
    return cross_entropy(inputs.logits(model), targets.input_ids[inputs.scored])


def while_falling(points: Iterable[Point], loss: Callable[[Point], float]) -> Iterator[Point]:
    """Yield the points in turn, for as long as each has a lower loss than the one before."""
    lowest = math.inf
    for point in points:
        if not (current := loss(point)) < lowest:
            return
        lowest = current
        yield point


def best_step(steps: Iterator[int], parameters: list[Tensor], loss: Callable[[], float]) -> int:
    """Take steps while the loss falls. Put back the best parameters, and return their step."""
    checked = (step for step in chain([0], steps) if step % STEPS_BETWEEN_CHECKS == 0)
    best, kept = 0, parameters
    for step in while_falling(checked, lambda _: loss()):
        best, kept = step, [value.detach().clone() for value in parameters]
    for parameter, value in zip(parameters, kept, strict=True):
        parameter.data.copy_(value)
    return best


def train(
    job: Job,
    report: Report,
    parameters: Iterable[Tensor],
    losses: Callable[[list[Sample]], Iterator[Tensor]],
    *,
    responses: bool = False,
    learning_rate: float = LEARNING_RATE,
    watched: Callable[[list[Sample]], Tensor] | None = None,
) -> None:
    """Run Adam on the sum of `losses(batch)`, which come one by one so that one graph is held.

    A model can lower its entropy by being sure and wrong. So unless the user fixed the steps,
    training stops where `watched`, a loss on responses, is lowest.
    """
    if not (steps := steps_of(job)):
        return
    batches = rounds(job, responses)
    trained = [parameter.requires_grad_() for parameter in parameters]
    optimizer = torch.optim.Adam(trained, learning_rate)

    def taken() -> Iterator[int]:
        for step in track(range(steps), "Training"):
            optimizer.zero_grad()
            with torch.enable_grad():
                for loss in losses(batches[step % len(batches)]):
                    loss.backward()
            optimizer.step()
            yield step + 1

    with job.timed("training"), stage("training"), torch.no_grad():
        if watched and job.options.steps is None:
            answered = rounds(job, responses=True)
            kept = best_step(taken(), trained, lambda: fmean(map(float, map(watched, answered))))
            text = f"Of the steps tried, step {kept} had the lowest response loss."
            report.add_notes(Note(text, "early_stop"))
        else:
            kept = max(taken())
    text = f"Trained for {kept} steps, each on one prompt of every expert."
    report.add_notes(Note(text, "training"))
