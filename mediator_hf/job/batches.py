"""Pack prompts and responses into a batch, and run a model on the responses alone."""

import inspect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.model.streaming import products_in, streamed_model
from mediator_hf.checkpoints.model.support import irregular_tensors
from mediator_hf.privacy import is_garbled
from mediator_hf.prompts import Sample

from .context import Job
from .everyday import everyday_samples

ROW_TOKENS, SHORTEST_ROW = 256, 128
# In a row this long, attention takes about as long as the rest of a layer.
ATTENTION_TOKENS = 2048
# Many short responses show more of an expert than a few long ones.
RESPONSE_TOKENS = 96
WRITTEN_TOKENS = 32
WRITTEN_AT_ONCE = 96
# A batch's activations and logits are in memory together.
BATCH_TOKENS = 3072


@dataclass
class PackedBatch:
    """Rows of samples that are laid end to end. Each tensor is [rows, positions].

    `scored` marks the positions that predict a token of a response.
    """

    input_ids: Tensor
    position_ids: Tensor
    scored: Tensor

    def logits(self, model: PreTrainedModel) -> Tensor:
        """Return logits of shape [scored positions, vocabulary]. The head runs on nothing else."""
        # A head that predicts several tokens at once has a further axis, and runs on everything.
        hook = model.get_output_embeddings().register_forward_pre_hook(
            lambda head, args: args[0][self.scored][None] if args[0].ndim == 3 else None
        )
        # Restarting positions keep samples from seeing each other, in the models that take them.
        positioned = "position_ids" in inspect.signature(model.forward).parameters
        positions = {"position_ids": self.position_ids} if positioned else {}
        try:
            logits = model(input_ids=self.input_ids, use_cache=False, **positions).logits
            return logits[self.scored] if logits.shape[:2] == self.scored.shape else logits[0]
        finally:
            hook.remove()


def clipped(sample: Sample, width: int) -> Sample:
    """Cut a sample to `width` tokens, leaving room for a response if it has none."""
    response = sample.response[: min(RESPONSE_TOKENS, width // 2)]
    room = width - (len(response) or min(WRITTEN_TOKENS, width // 2))
    prompt = sample.prompt
    # The first token stays: a model may rely on its start token.
    return Sample(prompt if len(prompt) <= room else prompt[:1] + prompt[1 - room :], response)


def length(sample: Sample) -> int:
    """Return the tokens that a sample will have once it has a response."""
    return len(sample.prompt) + (len(sample.response) or WRITTEN_TOKENS)


def first_tokens(samples: Iterable[Sample], tokens: int, width: int) -> list[Sample]:
    """Return the first samples, clipped, that come to about `tokens` tokens with responses."""
    taken = []
    for sample in samples:
        taken.append(clipped(sample, width))
        tokens -= length(taken[-1])
        if tokens <= 0:
            break
    return taken


def with_responses(job: Job, expert: Checkpoint, samples: list[Sample], width: int) -> list[Sample]:
    """Let the expert write the responses that are missing."""
    missing = [index for index, sample in enumerate(samples) if not sample.response]
    if not missing:
        return samples
    # Each token takes every weight, so as many are kept as there is room for.
    dtype = job.quick_dtype
    model = streamed_model(job.pool.config, expert.read, job.device, job.cache_bytes, dtype)
    model.generation_config = GenerationConfig()
    missing.sort(key=lambda index: len(samples[index].prompt))
    answered = list(samples)
    for start in range(0, len(missing), WRITTEN_AT_ONCE):
        group = missing[start : start + WRITTEN_AT_ONCE]
        with products_in(dtype, job.device):
            written = _responses(job, model, expert, [samples[i].prompt for i in group], width)
        for index, response in zip(group, written, strict=True):
            answered[index] = Sample(samples[index].prompt, response)
    return answered


def _responses(
    job: Job, model: PreTrainedModel, expert: Checkpoint, prompts: list[list[int]], width: int
) -> list[list[int]]:
    """Return the expert's greedy response to each prompt, up to and including its end token."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(longest) >= torch.tensor([longest - len(p) for p in prompts])[:, None]
    with warnings.catch_warnings():
        # transformers 5.17 takes the weights' placeholders for the model's device.
        warnings.filterwarnings("ignore", ".*whereas the model is on meta")
        written = model.generate(
            ids.to(job.device),
            attention_mask=mask.long().to(job.device),
            max_new_tokens=min(WRITTEN_TOKENS, width // 2),
            eos_token_id=expert.end_tokens or None,
            pad_token_id=next(iter(expert.end_tokens), 0),
            suppress_tokens=[t for span in expert.unknown_tokens for t in range(*span)] or None,
        )

    def until_end(tokens: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(tokens) if token in expert.end_tokens)
        return tokens[: next(ends, None)]

    return [until_end(tokens) for tokens in written[:, longest:].tolist()]


def pack(
    samples: Sequence[Sample], width: int, device: torch.device, apart: bool = False
) -> PackedBatch:
    """Lay the samples into rows that are about as long as the longest sample.

    Longer rows would make attention dearer. The rows are filled evenly so that little is padding,
    unless the samples must stay `apart`, one to a row.
    """
    # The last token is only ever predicted.
    runs = [((sample.prompt + sample.response)[:-1], len(sample.prompt)) for sample in samples]
    lengths = [len(tokens) for tokens, _ in runs]
    most = max(1, sum(lengths) // max(*lengths, min(width, SHORTEST_ROW)))

    def filled(count: int) -> list[list[tuple[int, int, bool]]]:
        """Return `count` rows of (token, position, whether it is scored)."""
        rows: list[list[tuple[int, int, bool]]] = [[] for _ in range(count)]
        for tokens, prompt in sorted(runs, key=lambda run: -len(run[0])):
            shortest = min(rows, key=len)
            shortest += [(token, at, at >= prompt - 1) for at, token in enumerate(tokens)]
        return rows

    def cost(rows: list[list[tuple[int, int, bool]]]) -> float:
        longest = max(map(len, rows))
        return len(rows) * longest * (1 + longest / ATTENTION_TOKENS)

    counts = [len(runs)] if apart else range(max(1, most - 8, most // 2), most + 1)
    rows = min(map(filled, counts), key=cost)
    longest = max(map(len, rows))
    padded = [
        row + [(row[-1][0], at % width, False) for at in range(longest - len(row))] for row in rows
    ]
    ids, positions, scored = torch.tensor(padded, device=device).unbind(-1)
    return PackedBatch(ids.contiguous(), positions.contiguous(), scored.bool())


def packed_batch(job: Job, samples: Sequence[Sample]) -> PackedBatch:
    # A recurrence or a convolution would run on from one sample into the next.
    apart = bool(irregular_tensors(job.pool.config))
    return pack(samples, job.context_length(ROW_TOKENS), job.device, apart)


def packed_batches(job: Job, samples: Sequence[Sample]) -> list[PackedBatch]:
    """Deal the samples into batches of about BATCH_TOKENS tokens."""
    count = min(len(samples), max(1, round(sum(map(length, samples)) / BATCH_TOKENS)))
    return [packed_batch(job, samples[index::count]) for index in range(count)]


def split_samples(job: Job, expert: str) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to calibrate on, and those that are held out to measure the result.

    The first shape the stored weights, so they are redacted. The others are as they were typed,
    since a figure must hold for the prompts that users send. A response that redaction has garbled
    is left for the expert to write.
    """
    samples = job.samples.get(expert) or everyday_samples(job, expert)
    held_out = max(1, len(samples) // 4)
    replies = (example.reply for example in job.examples.get(expert, []))
    garbled = {index for index, reply in enumerate(replies) if is_garbled(reply)}
    fitting = [Sample(s.prompt, []) if at in garbled else s for at, s in enumerate(samples)]
    return fitting[:-held_out], job.private_samples.get(expert, samples)[-held_out:]


def calibration_samples(
    job: Job, expert: str, tokens: int, trial_tokens: int
) -> tuple[list[Sample], list[Sample]]:
    """Return about `tokens` of samples to fit the deltas to, and `trial_tokens` to try them on.

    The two differ, since deltas do better on the text that they were fitted to.
    """
    samples, width = split_samples(job, expert)[0], job.context_length(ROW_TOKENS)
    spared = max(1, len(samples) // 4)
    trial = first_tokens(samples[: -spared - 1 : -1], trial_tokens, width) if trial_tokens else []
    fitting = first_tokens(samples[: len(samples) - len(trial)] or samples, tokens, width)
    answered = with_responses(job, job.experts[expert], fitting + trial, width)
    return answered[: len(fitting)], answered[len(fitting) :]


def held_out_samples(job: Job, expert: str, tokens: int) -> list[Sample]:
    """Return about `tokens` of the expert's held-out samples, all with responses."""
    width = job.context_length(ROW_TOKENS)
    samples = first_tokens(split_samples(job, expert)[1], tokens, width)
    return with_responses(job, job.experts[expert], samples, width)
