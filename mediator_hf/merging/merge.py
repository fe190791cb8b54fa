"""merge(): check everything, run a recipe, and put the finished repository in place."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mediator_hf.checkpoints import Checkpoint, InputMetadata, open_pool
from mediator_hf.checkpoints.sources import Source, locate
from mediator_hf.checkpoints.watching import unchanged
from mediator_hf.devices import quick_float32
from mediator_hf.heap import reusing_memory
from mediator_hf.job.context import Job, members_of
from mediator_hf.job.distributed import Distributed, process_group
from mediator_hf.job.pieces import Pieces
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
from mediator_hf.repository.storage.staging import (
    check_destination,
    check_free_disk,
    has_stopped_run,
    scratch_of,
    staged,
)
from mediator_hf.routing.forms import member_forms
from mediator_hf.validation import user_path

from .dry_run import (
    announce,
    budget_warnings,
    checked_metadata,
    checked_prompts,
    chosen_device,
    with_descriptions,
)
from .losses import record_notes, refuse_losses
from .needs import disk_bytes, memory_bytes
from .resuming import fingerprint, input_files
from .self_check import check_experts, check_result
from .text_check import check_reading


def merge(
    recipe_file: str | Path | None = None,
    *,
    out: str | Path,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    allow_private_inputs: bool = False,
    **options: Any,
) -> Report | None:
    """Merge fine-tunes into one repository at `out`, and publish it if `push_to_hub` names one.

    `options` are the keys of a recipe file, and override it. Under torchrun or accelerate launch
    every process must call this, and only the first gets the report. A private or gated input is
    published in a public repository only with `allow_private_inputs`. A merge that was
    interrupted or killed resumes when it is called again with the same inputs and options.
    """
    chosen = load_options(recipe_file, **options)
    recipe_type: type[Recipe] = recipe_class(chosen.recipe)
    chosen, out = recipe_type.resolve(chosen), user_path(out)
    with process_group() as distributed, ExitStack() as stack:
        distributed.device(chosen.device)
        distributed.on_main_process(lambda: check_destination(out, chosen.inputs(), overwrite))
        if push_to_hub:
            distributed.on_main_process(lambda: check_can_push(push_to_hub, private))
        metadata = checked_metadata(chosen)
        # Only now are these known: a base that metadata names, and the folders of the Hub's cache.
        distributed.on_main_process(lambda: check_destination(out, metadata.folders, overwrite))
        if push_to_hub and not (private or allow_private_inputs):
            private = distributed.on_main_process(
                lambda: must_stay_private(push_to_hub, _published_inputs(chosen, metadata))
            )
        licences = LicenceFiles()
        terms = {name: licences.take(name, own.source) for name, own in metadata.members.items()}
        examples = checked_prompts(chosen, metadata)
        chosen, described = with_descriptions(chosen, metadata)
        distributed.on_main_process(lambda: check_free_disk(out, disk_bytes(chosen, metadata)))
        device = chosen_device(distributed, chosen.device, memory_bytes(chosen, metadata))
        pool = open_pool(metadata, allow_distant=chosen.allow_distant)
        refuse_losses(pool.notes, chosen.accept_loss)
        models = input_files(chosen, metadata)
        # Folders' names help to find an adapter's parent, and are no part of their contents.
        parents = {name: metadata.members[name].parent for name in sorted(metadata.adapters)}
        resolved = chosen.model_copy(update={"adapter_base": parents})
        key = distributed.on_main_process(lambda: fingerprint(resolved, models, examples, device))
        folder = distributed.on_main_process(lambda: _work_folder(stack, out, overwrite, key))
        stack.enter_context(unchanged(models if distributed.is_main_process else []))
        if not (recipe_type.distributed or distributed.is_main_process):
            return None
        workers = distributed if recipe_type.distributed else Distributed()
        members = members_of(chosen, pool)
        job = Job(chosen, pool, members, examples, folder, scratch_of(folder), device, workers)
        recipe, report = recipe_type(job), _blank_report(job, terms)
        record_notes(report, [*pool.notes, *described])
        report.warnings += budget_warnings(chosen.budget)
        costs = {
            name: own.seconds(USUAL_RATES) for name, own in recipe.work(chosen, metadata).items()
        }
        # Half of the self-check comes before the work.
        costs["inputs"] = costs["check"] = costs.get("check", 0.0) / 2
        with showing_progress(costs, distributed.is_main_process), quick_float32():
            if isinstance(recipe, RoutedRecipe):
                record_notes(report, distributed.on_main_process(lambda: _checked_experts(recipe)))
            report = _with_weights(recipe, report)
            if not distributed.is_main_process:
                return None
            report.seconds = job.seconds
            (tokenizer := recipe.tokenizer()).save_pretrained(folder)
            recipe.generation_config().save_pretrained(folder)
            licences.write(folder)
            if isinstance(recipe, RoutedRecipe):
                record_notes(report, check_result(job, tokenizer))
            sources = {entry.name: entry.source for entry in [report.base, *report.experts]}
            if report.router and report.router.encoder:
                sources[ENCODER_KEY] = report.router.encoder.source
            write_description(folder, report, chosen.published(sources), expert_templates(pool))
            stack.close()
    if push_to_hub:
        push_folder(out, push_to_hub, private)
    return report


def _work_folder(stack: ExitStack, out: Path, overwrite: bool, key: str) -> Path:
    was_stopped = has_stopped_run(out)
    folder = stack.enter_context(staged(out, overwrite, key))
    if Pieces(scratch_of(folder), folder).recover():
        announce(["Resuming the merge that was stopped."])
    elif was_stopped:
        announce(["Starting afresh: the stopped merge left no work for these inputs and options."])
    return folder


def _checked_experts(recipe: RoutedRecipe) -> list[Note]:
    """Refuse an expert that would read or score text otherwise than alone, and return notes."""
    job = recipe.job
    notes = check_reading(job, recipe.tokenizer(), member_forms(job))
    return notes + check_experts(job)


def _with_weights(recipe: Recipe, report: Report) -> Report:
    """The report, once the recipe has written the weights and the config."""
    job, piece = recipe.job, "weights"
    if job.distributed.on_main_process(lambda: job.pieces.has(piece)):
        return job.pieces.get(piece)
    with torch.no_grad(), reusing_memory(job.pool.model_bytes):
        recipe.run(report)
    if job.distributed.is_main_process:
        job.pieces.put(piece, report, [path for path in job.folder.rglob("*") if path.is_file()])
    return report


def _published_inputs(options: MergeOptions, metadata: InputMetadata) -> dict[str, Source]:
    """The models whose weights the merge holds. Of the prompts it holds only statistics."""
    inputs = {name: member.source for name, member in metadata.members.items()}
    if options.encoder:
        inputs["the router's encoder"] = locate(options.encoder)
    return inputs


def _blank_report(job: Job, terms: dict[str, dict[str, Any]]) -> Report:
    pool = job.pool
    return Report(
        recipe=job.options.recipe,
        base=expert_report(BASE_NAME, pool.base, **terms[BASE_NAME]),
        experts=[
            expert_report(name, own, job.options.describe.get(name), **terms[name])
            for name, own in pool.experts.items()
        ],
        model_bytes=pool.model_bytes,
    )


def expert_report(
    name: str, checkpoint: Checkpoint, description: str | None = None, **terms: Any
) -> ExpertReport:
    revision = f"@{checkpoint.revision}" if checkpoint.revision else ""
    source = checkpoint.hub_id and checkpoint.hub_id + revision
    return ExpertReport(
        name=name, description=description, source=source, license=checkpoint.license, **terms
    )
