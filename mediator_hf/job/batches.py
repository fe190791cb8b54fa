"""Packs prompts and responses into a batch, and runs a model on the responses alone."""

import inspect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.streaming import streamed_model
from mediator_hf.checkpoints.support import irregular_tensors
from mediator_hf.prompts import Sample

from .context import Job
from .everyday import everyday_samples

ROW_TOKENS = 256
# Many short responses show more of an expert than a few long ones.
RESPONSE_TOKENS = 96
WRITTEN_TOKENS = 32
WRITING_MEMORY = 1_500_000_000


@dataclass
class PackedBatch:
    """Rows of samples laid end to end. `scored` marks the positions that predict a response."""

    input_ids: Tensor
    position_ids: Tensor
    scored: Tensor

    def logits(self, model: PreTrainedModel) -> Tensor:
        """[scored positions, vocabulary]. The head runs on nothing else."""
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
    response = sample.response[: min(RESPONSE_TOKENS, width // 2)]
    room = width - (len(response) or min(WRITTEN_TOKENS, width // 2))
    prompt = sample.prompt
    # The first token stays: a model may rely on its start token.
    return Sample(prompt if len(prompt) <= room else prompt[:1] + prompt[1 - room :], response)


def first_tokens(samples: Iterable[Sample], tokens: int, width: int) -> list[Sample]:
    """The first samples that come to about `tokens` tokens, once they all have responses."""
    taken = []
    for sample in samples:
        taken.append(clipped(sample, width))
        tokens -= len(taken[-1].prompt) + (len(taken[-1].response) or WRITTEN_TOKENS)
        if tokens <= 0:
            break
    return taken


def with_responses(job: Job, expert: Checkpoint, samples: list[Sample], width: int) -> list[Sample]:
    """Let the expert write the responses that are missing."""
    prompts = [sample.prompt for sample in samples if not sample.response]
    if not prompts:
        return samples
    model = streamed_model(job.pool.config, expert.read, job.device, WRITING_MEMORY)
    model.generation_config = GenerationConfig()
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

    responses = map(until_end, written[:, longest:].tolist())
    return [
        sample if sample.response else Sample(sample.prompt, next(responses)) for sample in samples
    ]


def pack(
    samples: Sequence[Sample], width: int, device: torch.device, apart: bool = False
) -> PackedBatch:
    """As many rows as `width` calls for, filled evenly so that little is padding, or else one for
    each sample."""
    # The last token is only ever predicted.
    runs = [((sample.prompt + sample.response)[:-1], len(sample.prompt)) for sample in samples]
    count = len(runs) if apart else max(1, sum(len(tokens) for tokens, _ in runs) // width)
    rows: list[list[tuple[int, int, bool]]] = [[] for _ in range(min(count, len(runs)))]
    for tokens, prompt in sorted(runs, key=lambda run: -len(run[0])):
        min(rows, key=len).extend((token, at, at >= prompt - 1) for at, token in enumerate(tokens))
    longest = max(map(len, rows))
    padded = [
        row + [(row[-1][0], at % width, False) for at in range(longest - len(row))] for row in rows
    ]
    ids, positions, scored = torch.tensor(padded, device=device).unbind(-1)
    return PackedBatch(ids.contiguous(), positions.contiguous(), scored.bool())


def packed_batch(
    job: Job, expert: Checkpoint, samples: Iterable[Sample], tokens: int
) -> PackedBatch:
    width = job.context_length(ROW_TOKENS)
    answered = with_responses(job, expert, first_tokens(samples, tokens, width), width)
    # A recurrence or a convolution would run on from one sample into the next.
    return pack(answered, width, job.device, apart=bool(irregular_tensors(job.pool.config)))


def split_samples(job: Job, member: str) -> tuple[list[Sample], list[Sample]]:
    """Those to calibrate on, and those held out to measure the result."""
    samples = job.samples.get(member) or everyday_samples(job, member)
    held_out = max(1, len(samples) // 4)
    return samples[:-held_out], samples[-held_out:]
