"""Copy a merged model with a better mix of experts for some topics, and the same weights."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.devices import best_device, quick_float32
from mediator_hf.job.distributed import ONE_PROCESS
from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.job.work import USUAL_RATES, Work, probed_rates
from mediator_hf.merging.editing.mixes import ATTEMPT_KINDS, forget_notes, store_mix
from mediator_hf.merging.editing.refit import write_refitted
from mediator_hf.merging.editing.router_changes import choose_fallback_again, fallback_choice
from mediator_hf.merging.preflight import Preflight, chosen_device
from mediator_hf.merging.resuming import fingerprint_of, resumed_folder
from mediator_hf.progress import no_library_bars, showing_progress, stage
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.staging import scratch_of
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.editing import is_extendable
from mediator_hf.runtime.errors import RepositoryError

from .cost import TuningEstimate, memory_bytes, model_sizes, topic_work
from .folding import FoldingModel, working_dtype
from .judging import Judge, Outcome
from .measuring import Measurer
from .names import check_names
from .new_topics import Taught, check_new_topics, with_new_topics
from .options import TuneOptions, load_tune_options
from .task import Task, announce_tasks, read_tasks

# Teaching the router a new topic takes about as long as this.
ROUTER_WORK = Work(exact=2e12, calls=2e6)


class Tuning:
    """The checked `tasks` of one merged model."""

    def __init__(self, original: MergedTensors, options: TuneOptions, tasks: list[Task]) -> None:
        self.original, self.options, self.tasks = original, options, tasks
        self.new_topics = [t.topic for t in tasks if t.topic not in original.config.topic_names]

    def dtype(self, device: torch.device) -> torch.dtype:
        return working_dtype(self.options.dtype, self.original.config.dtype, device)

    def memory_bytes(self, device: torch.device) -> int:
        config, report = self.original.config.text_config, self.original.report
        return memory_bytes(config, report.size, len(report.experts), self.dtype(device))

    def device(self) -> torch.device:
        return chosen_device(ONE_PROCESS, self.options.device, self.memory_bytes(best_device()))

    def work(self, device: torch.device) -> dict[str, Work]:
        """Return the work of each stage of the progress bar."""
        config = self.original.config
        sizes, experts = model_sizes(config.text_config), len(self.original.report.experts)
        topics = {
            f"tune {t.topic}": topic_work(t, sizes, experts, self.options, self.dtype(device))
            for t in self.tasks
        }
        teaching = {"new topics": ROUTER_WORK * len(self.new_topics)}
        return teaching | topics | {"save": sizes.reading(2)}

    def write(self, folder: Path, cache: ResumeCache, device: torch.device) -> Report:
        """Tune every topic, and write the whole tuned model into the empty `folder`."""
        costs = {name: work.seconds(USUAL_RATES) for name, work in self.work(device).items()}
        with showing_progress(costs), torch.no_grad(), quick_float32():
            taught = None
            if self.new_topics:
                with stage("new topics", "Checking the new topics"):
                    taught = self._taught(self.new_topics, folder, device)
                    check_new_topics(taught.fitted, self.new_topics)
            outcomes = self._outcomes(cache, device)
            with stage("save", "Saving"):
                kept = [topic for topic in self.new_topics if outcomes[topic].entry]
                if kept != self.new_topics:
                    taught = self._taught(kept, folder, device) if kept else None
                return self._save(taught, outcomes, folder, device)

    def _taught(self, topics: Collection[str], folder: Path, device: torch.device) -> Taught:
        """Teach a copy of the router the rows of some new `topics`."""
        tasks = (task for task in self.tasks if task.topic in topics)
        examples = {task.topic: [row.item.example for row in task.rows] for task in tasks}
        return with_new_topics(self.original, examples, folder, device, self.options.seed)

    def _outcomes(self, cache: ResumeCache, device: torch.device) -> dict[str, Outcome]:
        original, options, outcomes = self.original, self.options, {}
        original.merged.source.fetch_weights()
        with no_library_bars():
            model = MediatorForCausalLM.from_pretrained(
                original.folder,
                dtype=self.dtype(device),
                trust_remote_code=options.trust_remote_code,
            )
        measurer = Measurer(FoldingModel(model.to(device), original), cache, str(model.dtype))
        for task in self.tasks:
            with stage(f"tune {task.topic}", f"Tuning {task.topic}"):
                outcomes[task.topic] = Judge(measurer, task, options).run()
        return outcomes

    def _save(
        self,
        taught: Taught | None,
        outcomes: Mapping[str, Outcome],
        folder: Path,
        device: torch.device,
    ) -> Report:
        edit = taught.edit if taught else RepositoryEdit(self.original)
        for topic, outcome in outcomes.items():
            forget_notes(edit.report, topic, ATTEMPT_KINDS)
            if outcome.entry:
                store_mix(edit, topic, outcome.entry)
            edit.report.add_notes(*outcome.notes)
            edit.report.add_warnings(*outcome.warnings)
        if edit.config.fallback_blend and edit.config.fallback in edit.config.mixes:
            choose_fallback_again(edit, fallback_choice(edit, device, {}))
        if taught:
            return write_refitted(edit, taught.fitted.router, folder)
        return edit.write(folder, self.original.router())


def _checked(model: str | Path, options: TuneOptions) -> Tuning:
    original = MergedTensors(model, options.trust_remote_code)
    if not original.merged.is_routed:
        raise RepositoryError(
            f"{original.name} was merged with the recipe '{original.report.recipe}', which does "
            "not keep the experts apart, so there is nothing to mix"
        )
    config = original.config
    has_topics = is_extendable(config.router)
    check_names(options, config.expert_names, config.mixes, config.fallback, has_topics)
    tasks = read_tasks(options, original.tokenizer, config.text_config)
    announce_tasks(tasks)
    return Tuning(original, options, tasks)


def tune(
    model: str | Path,
    *,
    tasks: Mapping[str, object],
    out: str | Path,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    """Write to `out` a copy of `model` in which each topic of `tasks` has its best mix of experts.

    `tasks` gives each topic rows with responses, which no expert was trained on. A name that is no
    expert's makes a new topic, and "base" is the fallback. A mix is kept only if it clearly wins
    on rows that it did not learn from. `options` are the other fields of `TuneOptions`. A tuning
    that was interrupted resumes when it is called again.
    """
    chosen = load_tune_options(tasks=tasks, **options)
    tuning = _checked(model, chosen)
    original = tuning.original
    preflight = Preflight(out, overwrite, chosen.inputs(), original.merged)
    device = tuning.device()
    preflight.require_disk(original.bytes_to_write(out))
    # Each result is kept under its own rows and route, so only the model need be the same.
    key = fingerprint_of(
        WatchedFiles(original.name, original.merged.source).identity(), device.type
    )
    with resumed_folder(preflight, key, "tuning") as folder:
        return tuning.write(folder, ResumeCache(scratch_of(folder), folder), device)


def tune_dry_run(
    model: str | Path,
    *,
    tasks: Mapping[str, object],
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> TuningEstimate:
    """Check the tasks of `tune`, and `out` if it is given, and estimate memory, disk and time."""
    chosen = load_tune_options(tasks=tasks, **options)
    tuning = _checked(model, chosen)
    original = tuning.original
    if out is not None:
        Preflight(out, overwrite, chosen.inputs(), original.merged)
    device = tuning.device()
    return TuningEstimate(
        topics=list(chosen.tasks),
        new_topics=tuning.new_topics,
        memory_bytes=tuning.memory_bytes(device),
        disk_bytes=original.weight_bytes if out is None else original.bytes_to_write(out),
        device=str(device),
        seconds=sum(tuning.work(device).values(), Work()).seconds(probed_rates(device)),
    )
