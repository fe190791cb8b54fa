"""Validate the options of `tune`, whether they come from flags or from Python."""

from typing import Any

from pydantic import Field

from mediator_hf.options import MAX_EXPERTS, Device, Dtype, TopicName
from mediator_hf.prompts.source import PromptLayout, PromptSource
from mediator_hf.validation import validated

FEWEST_ROWS = 20


class TuneOptions(PromptLayout):
    """Everything that decides a tuning. The layout fields are defaults for every task."""

    tasks: dict[TopicName, PromptSource] = Field(min_length=1)
    run_code: bool = Field(False, description="run the code that the model writes, for `tests`")
    max_experts: int = Field(3, ge=1, le=MAX_EXPERTS, description="the most experts in one mix")
    without: list[str] = Field([], description="an expert that no mix may borrow from; repeat it")
    layer_groups: int = Field(
        3, ge=1, description="runs of layers that have coefficients of their own"
    )
    steps: int = Field(12, ge=0, le=10_000, description="gradient steps for each topic")
    limit: int = Field(
        400, ge=FEWEST_ROWS, description="use a seeded sample of this many rows of each task"
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="the longest answer to generate; by default 256, or more if a response is",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="seeds the sample, and how it is split")
    device: Device = Field("auto", description="the torch device; auto is the best that has room")
    dtype: Dtype | None = Field(
        None, description="by default bfloat16 if the merge is and the device has it, else float32"
    )
    trust_remote_code: bool = Field(False, description="run a tokenizer's own code")

    def inputs(self) -> list[str]:
        return [source.source for source in self.tasks.values() if source.source]


def load_tune_options(**options: Any) -> TuneOptions:
    """Return the validated options. None stands for "not given"."""
    given = {key: value for key, value in options.items() if value is not None}
    return validated(TuneOptions, given, nested=PromptSource)
