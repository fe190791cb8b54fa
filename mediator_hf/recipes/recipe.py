"""Define what every recipe says about itself, and how it is run."""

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

    # If this is set, every process of a distributed launch takes part, and not only the main one.
    distributed: ClassVar[bool] = False
    # If this is set, `add` can put another expert into the result.
    can_grow: ClassVar[bool] = False
    # If this is set, the centre is the base, whatever the experts and the options were.
    centred_on_base: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    def resolve(cls, options: MergeOptions) -> MergeOptions:
        """Return the options that the job runs with, after any defaults of the recipe's."""
        return options

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        """Refuse what the recipe cannot merge."""
        irregular_tensors(metadata.config)

    @classmethod
    @abstractmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        """Return about the most that the output holds beyond one model, in models."""

    @classmethod
    def extra_memory(cls, options: MergeOptions) -> float:
        """Return how many whole models the recipe holds in memory."""
        return 0

    @classmethod
    def scratch_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        """Return what the recipe keeps on disk while it runs, in models."""
        return 0

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        """Estimate the work of each stage of the progress, for long fine-tunes or short ones."""
        return {"weights": Sizes.of(metadata).reading(3 + 2 * len(options.experts))}

    @abstractmethod
    def run(self, report: Report) -> None:
        """Write the weights and the config into the job's folder, and fill in the report."""

    def generation_config(self) -> GenerationConfig:
        return self.job.pool.generation_config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.job.pool.tokenizer
