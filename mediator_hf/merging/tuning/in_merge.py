"""Tune a merge before it is put in place, for the `tune` option of `merge`."""

import copy
import shutil
from collections.abc import Iterator, Mapping, Sequence

import torch

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.devices import BEST, best_device
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.merging.needs import output_bytes
from mediator_hf.merging.preflight import announce
from mediator_hf.options import BASE_NAME, MergeOptions
from mediator_hf.prompts import Example
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.recipe_table import READ_BY
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.checksums import write_checksums
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.forms import PLAIN_CHAT, transcript_template
from mediator_hf.runtime.files import find_files

from .cost import memory_bytes, topic_work
from .folding import working_dtype
from .names import check_names
from .options import load_tune_options
from .task import Task, announce_tasks, prompt_key, read_tasks
from .tune import Tuning

SHARED_OPTIONS = (*PromptLayout.model_fields, "seed", "device", "trust_remote_code")
Prompts = Mapping[str, Sequence[Example]]


def _overlaps(tasks: Sequence[Task], prompts: Prompts, seed: int) -> Iterator[str]:
    """Yield a warning for each task that is largely made of an expert's prompts."""
    for name, examples in prompts.items():
        known = {prompt_key(example, seed) for example in examples}
        for task in tasks:
            if 4 * (count := sum(row.key in known for row in task.rows)) > len(task.rows):
                yield (
                    f"Warning: {count} of the {len(task.rows)} rows for {task.topic} are among the "
                    f"prompts of {name}. If it was trained on those, tune on others."
                )


class MergeTuning:
    """The tasks of a merge's `tune` option. Making this checks them, before the merge's work."""

    def __init__(
        self, options: MergeOptions, metadata: InputMetadata, prompts: Prompts, run_code: bool
    ) -> None:
        # The split of the experts' prompts is the one that they were trained on.
        shared = {key: getattr(options, key) for key in SHARED_OPTIONS} | {"split": None}
        self.options = load_tune_options(tasks=options.tune, run_code=run_code, **shared)
        fallback, names = options.fallback or BASE_NAME, list(options.experts)
        if fallback == BASE_NAME and options.recipe in READ_BY["fallback"]:
            names.append(BASE_NAME)
        has_router = bool(options.prompts or options.describe)
        takes_topics = has_router and options.recipe in READ_BY["describe"]
        check_names(self.options, names, {}, fallback, takes_topics)

        # The merge's own tokenizer does not exist yet, and may get a template from a wrapper.
        tokenizer = copy.copy(metadata.base_tokenizer)
        template = metadata.chat_template(metadata.template_owner)
        tokenizer.chat_template = template or transcript_template(PLAIN_CHAT, "")
        tasks = read_tasks(self.options, tokenizer, metadata.config)
        announce_tasks(tasks)
        announce(_overlaps(tasks, prompts, options.seed))
        sizes, experts = Sizes.of(metadata), len(options.experts)
        device = best_device() if options.device == BEST else torch.device(options.device)
        dtype = working_dtype(None, metadata.dtype or metadata.config.dtype, device)
        self.work = sum((topic_work(t, sizes, experts, self.options, dtype) for t in tasks), Work())
        size = output_bytes(options, metadata) / metadata.model_bytes
        self.memory_bytes = memory_bytes(metadata.config, size, experts, dtype)

    def run(self, job: Job) -> Report:
        """Replace the finished repository in the job's folder by a tuned copy of it."""
        write_checksums(job.folder, find_files(["**/*"], job.folder))
        original = MergedTensors(job.folder, self.options.trust_remote_code)
        tasks = read_tasks(self.options, original.tokenizer, original.config.text_config)
        tuning, tuned = Tuning(original, self.options, tasks), job.scratch / "tuned"
        tuned.mkdir()
        with job.timed("tuning"):
            report = tuning.write(tuned, job.cache, tuning.device())
        shutil.rmtree(job.folder)
        tuned.rename(job.folder)
        report.seconds = job.seconds
        return report
