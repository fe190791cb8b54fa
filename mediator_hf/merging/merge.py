"""Check a merge's inputs, run its recipe, and put the finished repository in place."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mediator_hf.checkpoints import Checkpoint, InputMetadata, open_pool
from mediator_hf.checkpoints.sources import locate
from mediator_hf.devices import quick_float32
from mediator_hf.heap import reusing_memory
from mediator_hf.job.context import Job, routed_experts
from mediator_hf.job.distributed import ONE_PROCESS, process_group
from mediator_hf.job.work import USUAL_RATES
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, ENCODER_KEY, MergeOptions, load_options
from mediator_hf.progress import showing_progress
from mediator_hf.recipe_table import recipe_class
from mediator_hf.recipes.recipe import Recipe
from mediator_hf.recipes.routed import RoutedRecipe
from mediator_hf.repository.chat_templates import expert_templates
from mediator_hf.repository.publish.hub import check_can_push, must_stay_private, push_folder
from mediator_hf.repository.report.description import write_description
from mediator_hf.repository.report.input_licences import LicenceFiles
from mediator_hf.repository.report.report import ExpertReport, Report
from mediator_hf.routing.forms import expert_forms
from mediator_hf.validation import user_path

from .input_checks import budget_warnings, checked_metadata, checked_prompts, with_descriptions
from .losses import record_notes, refuse_losses
from .needs import disk_bytes, memory_bytes
from .preflight import Preflight, chosen_device
from .resuming import fingerprint, input_files, resumed_folder
from .self_check import check_experts, check_result
from .text_check import check_reading
from .tuning.in_merge import MergeTuning


def merge(
    recipe_file: str | Path | None = None,
    *,
    out: str | Path,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    allow_private_inputs: bool = False,
    run_code: bool = False,
    **options: Any,
) -> Report | None:
    """Merge fine-tunes into one repository at `out`, and publish it if `push_to_hub` names one.

    `options` are the keys of a recipe file, and override it. Under torchrun or accelerate launch
    every process must call this, and only the first gets the report. A private or gated input is
    published in a public repository only with `allow_private_inputs`. A merge that was
    interrupted or killed resumes when it is called again with the same inputs and options.
    `run_code` lets the `tune` option run the tests in its rows.
    """
    chosen = load_options(recipe_file, **options)
    recipe_type: type[Recipe] = recipe_class(chosen.recipe)
    chosen, out = recipe_type.resolve(chosen), user_path(out)
    with process_group() as processes, ExitStack() as stack:
        on_main = processes.on_main_process

        # First come the checks that need no weights, from the cheapest to the dearest.
        processes.device(chosen.device)
        preflight = on_main(lambda: Preflight(out, overwrite, chosen.inputs()))
        if push_to_hub:
            on_main(lambda: check_can_push(push_to_hub, private))
        metadata = checked_metadata(chosen)
        # Only now are these known: a base that metadata names, and the folders of the Hub's cache.
        on_main(lambda: preflight.protect(metadata.folders))
        if push_to_hub and not (private or allow_private_inputs):
            private = on_main(
                lambda: must_stay_private(push_to_hub, _published_inputs(chosen, metadata))
            )
        licences = LicenceFiles()
        terms = {name: licences.take(name, model.source) for name, model in metadata.inputs.items()}
        examples = checked_prompts(chosen, metadata)
        chosen, description_notes = with_descriptions(chosen, metadata)
        tuning = MergeTuning(chosen, metadata, examples, run_code) if chosen.tune else None
        on_main(lambda: preflight.require_disk(disk_bytes(chosen, metadata)))
        device = chosen_device(processes, chosen.device, memory_bytes(chosen, metadata))

        pool = open_pool(metadata, allow_distant=chosen.allow_distant)
        refuse_losses(pool.notes, chosen.accept_loss)
        preflight.watched += input_files(chosen, metadata)
        # Folders' names help to find an adapter's parent, and are no part of their contents.
        parents = {name: metadata.inputs[name].parent for name in sorted(metadata.adapters)}
        resolved = chosen.model_copy(update={"adapter_base": parents})
        key = on_main(lambda: fingerprint(resolved, preflight.watched, examples, device))
        folder = on_main(lambda: stack.enter_context(resumed_folder(preflight, key, "merge")))
        if not (recipe_type.distributed or processes.is_main_process):
            return None

        workers = processes if recipe_type.distributed else ONE_PROCESS
        experts = routed_experts(chosen, pool)
        job = Job.create(chosen, pool, experts, examples, folder, device, workers)
        report = _blank_report(job, terms, [*pool.notes, *description_notes])
        with showing_progress(_stage_costs(chosen, metadata), workers.is_main_process):
            finished = _write_repository(recipe_type(job), report, licences)
            if tuning is None:
                stack.close()
        if tuning is not None and finished is not None:
            finished = tuning.run(job)
    if push_to_hub and finished is not None:
        push_folder(out, push_to_hub, private)
    return finished


def _stage_costs(options: MergeOptions, metadata: InputMetadata) -> dict[str, float]:
    """Return the relative time of each stage, by which the progress bar is divided."""
    stages = recipe_class(options.recipe).work(options, metadata)
    costs = {name: work.seconds(USUAL_RATES) for name, work in stages.items()}
    # Half of the self-check comes before the work.
    costs["inputs"] = costs["check"] = costs.get("check", 0.0) / 2
    return costs


def _write_repository(recipe: Recipe, report: Report, licences: LicenceFiles) -> Report | None:
    """Fill the job's folder, between the two halves of the self-check.

    Return the finished report on the main process, and None on the others.
    """
    job = recipe.job
    with quick_float32():
        if isinstance(recipe, RoutedRecipe):
            record_notes(report, job.distributed.on_main_process(lambda: _check_inputs(recipe)))
        report = _write_weights(recipe, report)
        if not job.distributed.is_main_process:
            return None
        report.seconds = job.seconds
        tokenizer = recipe.tokenizer()
        tokenizer.save_pretrained(job.folder)
        recipe.generation_config().save_pretrained(job.folder)
        licences.write(job.folder)
        if isinstance(recipe, RoutedRecipe):
            record_notes(report, check_result(job, tokenizer))
    sources = {entry.name: entry.source for entry in [report.base, *report.experts]}
    if report.router and report.router.encoder:
        sources[ENCODER_KEY] = report.router.encoder.source
    published = job.options.published(sources)
    write_description(job.folder, report, published, expert_templates(job.pool))
    return report


def _check_inputs(recipe: RoutedRecipe) -> list[Note]:
    """Refuse an expert that would read or score text otherwise than alone, and return notes."""
    job = recipe.job
    notes = check_reading(job, recipe.tokenizer(), expert_forms(job))
    return notes + check_experts(job)


def _write_weights(recipe: Recipe, report: Report) -> Report:
    """Run the recipe, unless a stopped merge has finished it, and return the filled report."""
    job, name = recipe.job, "weights"
    if job.distributed.on_main_process(lambda: job.cache.has(name)):
        return job.cache.get(name)
    with torch.no_grad(), reusing_memory(job.pool.model_bytes):
        recipe.run(report)
    if job.distributed.is_main_process:
        job.cache.put(name, report, [path for path in job.folder.rglob("*") if path.is_file()])
    return report


def _published_inputs(options: MergeOptions, metadata: InputMetadata) -> dict[str, str | None]:
    """Return the Hub id of each model whose weights the merge holds, if it has one."""
    inputs = {name: model.source for name, model in metadata.inputs.items()}
    if options.encoder:
        inputs["the router's encoder"] = locate(options.encoder)
    return {name: source.commit[0] for name, source in inputs.items()}


def _blank_report(job: Job, terms: dict[str, dict[str, Any]], notes: Sequence[Note]) -> Report:
    """Return a report that describes the inputs, with their licence `terms`, and has no figures."""
    pool = job.pool
    report = Report(
        recipe=job.options.recipe,
        base=expert_report(BASE_NAME, pool.base, **terms[BASE_NAME]),
        experts=[
            expert_report(name, expert, job.options.describe.get(name), **terms[name])
            for name, expert in pool.experts.items()
        ],
        model_bytes=pool.model_bytes,
    )
    record_notes(report, notes)
    report.add_warnings(*budget_warnings(job.options.budget))
    return report


def expert_report(
    name: str, checkpoint: Checkpoint, description: str | None = None, **terms: Any
) -> ExpertReport:
    """Return an input's entry in the report, which names it by its Hub id and never by a path."""
    revision = f"@{checkpoint.revision}" if checkpoint.revision else ""
    source = checkpoint.hub_id and checkpoint.hub_id + revision
    return ExpertReport(
        name=name, description=description, source=source, license=checkpoint.license, **terms
    )
