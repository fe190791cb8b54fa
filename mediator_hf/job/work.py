"""Count the work in a stage of a merge, and time a short sample of each kind on a device."""

import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedConfig

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.devices import CPU, has_native_bfloat16, quick_float32

PROBE_SECONDS = 0.15
PROBE_WIDTH = 1024
# Reading a weight from its file into a new tensor takes about as long as this many plain copies.
COPIES_PER_READ = 7


@dataclass(frozen=True)
class Work:
    """An amount of work, in four kinds that run at different rates.

    `quick` and `exact` count the floating-point operations of matrix products in bfloat16 and in
    float32. `entries` counts the numbers that the host reads and converts, and `calls` counts small
    torch operations.
    """

    quick: float = 0
    exact: float = 0
    entries: float = 0
    calls: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(times * amount for amount in astuple(self)))

    def seconds(self, rates: "Work") -> float:
        """Return the time that this takes, if the work `rates` is done each second."""
        pairs = zip(astuple(self), astuple(rates), strict=True)
        return sum(amount / rate for amount, rate in pairs)


def duration(seconds: float) -> str:
    """Return a rough time in words, such as "3 hours"."""
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(10, round(seconds, -1)):.0f} seconds"


# Only their ratios matter, to divide a progress bar among the stages.
USUAL_RATES = Work(quick=3e11, exact=1.5e11, entries=5e8, calls=2e5)


class Sizes(NamedTuple):
    """The sizes of a model on which the work of merging it depends."""

    parameters: int
    tensors: int
    width: int
    vocabulary: int

    @classmethod
    def of(cls, metadata: InputMetadata) -> Self:
        return cls.of_model(metadata.architecture.model, metadata.config)

    @classmethod
    def of_model(cls, model: torch.nn.Module, stock_config: PreTrainedConfig) -> Self:
        shapes = [weight.shape for weight in model.parameters()]
        config = stock_config.get_text_config()
        parameters = sum(shape.numel() for shape in shapes)
        return cls(parameters, len(shapes), config.hidden_size, config.vocab_size)

    def reading(self, times: float = 1) -> Work:
        """Return the work of reading every weight `times`, or of as much elementwise arithmetic."""
        return Work(entries=self.parameters, calls=100 * self.tensors) * times

    def forward(self, tokens: float, quick: bool = False) -> Work:
        """Return the work of one forward pass over `tokens` tokens, with the weights streamed."""
        products = 2.0 * self.parameters * tokens
        # These are the entries of norms, attention and softmaxes.
        entries = tokens * (5 * self.width * self.tensors + self.vocabulary)
        on_device = (
            Work(quick=products + 100 * entries) if quick else Work(exact=products + 50 * entries)
        )
        return on_device + self.reading()


def _per_second(amount: float, run: Callable[[], torch.Tensor]) -> float:
    # Reading a value waits for the device.
    run().flatten()[0].item()
    start, runs = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < PROBE_SECONDS or not runs:
        run().flatten()[0].item()
        runs += 1
    return amount * runs / spent


def probed_rates(device: torch.device) -> Work:
    """Measure how much work of each kind `device` does in a second. This takes about a second."""
    width = PROBE_WIDTH * (1 if device == CPU else 4)
    exact = torch.ones(width, width, device=device)
    quick = exact.bfloat16() if has_native_bfloat16(device) else exact
    stored, small = torch.ones(2**24, dtype=torch.bfloat16), exact[0, :64]
    widened = torch.empty(len(stored), device=device)
    with quick_float32():
        return Work(
            quick=_per_second(2 * width**3, lambda: quick @ quick.T),
            exact=_per_second(2 * width**3, lambda: exact @ exact.T),
            entries=_per_second(len(stored) / COPIES_PER_READ, lambda: widened.copy_(stored)),
            calls=_per_second(200, lambda: sum([small] * 200, small)),
        )
