"""What every recipe says about itself, and how it is run."""

from abc import ABC, abstractmethod
from typing import ClassVar

from transformers import GenerationConfig, PreTrainedTokenizerBase

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.model.support import irregular_tensors
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.options import MergeOptions
from mediator_hf.repository.report.report import Report


class Recipe(ABC):
    """A merging method. The class methods run before any weights are read."""

    # Whether every process of a distributed launch takes part, or only the main one.
    distributed: ClassVar[bool] = False
    # Whether `add` can put another expert into the result.
    can_grow: ClassVar[bool] = False
    # Whether the centre is the base, whatever the experts and the options were.
    centred_on_base: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    def resolve(cls, options: MergeOptions) -> MergeOptions:
        """The options that the job runs with, where the recipe has defaults of its own."""
        return options

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        """Refuse what the recipe cannot merge."""
        irregular_tensors(metadata.config)

    @classmethod
    @abstractmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        """About the most that the output holds beyond one model, in models."""

    @classmethod
    def extra_memory(cls, options: MergeOptions) -> float:
        """The whole models that it holds in memory, in models."""
        return 0

    @classmethod
    def scratch_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        """What it keeps on disk while it runs, in models."""
        return 0

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        """By stage of the progress, about what it takes if the fine-tunes are long, or short."""
        return {"weights": Sizes.of(metadata).reading(3 + 2 * len(options.experts))}

    @abstractmethod
    def run(self, report: Report) -> None:
        """Write the weights and the config into the job's folder, and fill in the report."""

    def generation_config(self) -> GenerationConfig:
        return self.job.pool.generation_config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.job.pool.tokenizer
