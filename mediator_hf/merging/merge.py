"""merge(): check everything, run a recipe, and put the finished repository in place."""

import importlib
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import yaml

from mediator_hf.checkpoints import Checkpoint, open_pool
from mediator_hf.job.context import Job
from mediator_hf.job.distributed import Distributed, process_group
from mediator_hf.options import BASE_NAME, load_options
from mediator_hf.recipes.auto import Auto
from mediator_hf.recipes.lossless import Lossless
from mediator_hf.recipes.paper import Paper
from mediator_hf.repository.card import write_card
from mediator_hf.repository.chat_templates import write_chat_templates
from mediator_hf.repository.hub import check_can_push, push_folder
from mediator_hf.repository.report import RECIPE_FILE, REPORT_FILE, ExpertReport, Report
from mediator_hf.repository.shards import weight_bytes
from mediator_hf.repository.staging import check_destination, check_free_disk, staged
from mediator_hf.validation import user_path

from .dry_run import checked_metadata, checked_prompts, estimate

ROUTED_RECIPES = {"auto": Auto, "paper": Paper, "lossless": Lossless}


def merge(
    recipe_file: str | Path | None = None,
    *,
    out: str | Path,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    **options: Any,
) -> Report | None:
    """Merge fine-tunes into one repository at `out`, and publish it if `push_to_hub` names one.

    `options` are the keys of a recipe file, and override it. Under torchrun or accelerate launch
    every process must call this, and only the first gets the report.
    """
    chosen = load_options(recipe_file, **options)
    out = user_path(out)
    with process_group() as distributed, ExitStack() as stack:
        device = distributed.device(chosen.device)
        distributed.on_main_process(lambda: check_destination(out, chosen.inputs(), overwrite))
        if push_to_hub:
            distributed.on_main_process(lambda: check_can_push(push_to_hub, private))
        metadata = checked_metadata(chosen)
        # Only now are these known: a base that metadata names, and the folders of the Hub's cache.
        distributed.on_main_process(lambda: check_destination(out, metadata.folders, overwrite))
        examples = checked_prompts(chosen, metadata)
        distributed.on_main_process(
            lambda: check_free_disk(out, estimate(chosen, metadata).disk_bytes)
        )
        pool = open_pool(metadata, allow_distant=chosen.allow_distant)
        folder = distributed.on_main_process(lambda: stack.enter_context(staged(out, overwrite)))
        scratch = folder / "scratch"
        distributed.on_main_process(scratch.mkdir)
        job = Job(chosen, pool, examples, folder, scratch, device, distributed)
        report = _run_recipe(job)
        if not distributed.is_main_process:
            return None
        shutil.rmtree(scratch)
        _write_companions(job, report)
    if push_to_hub:
        push_folder(out, push_to_hub, private)
    return report


def _hub_id(checkpoint: Checkpoint) -> str | None:
    revision = f"@{checkpoint.revision}" if checkpoint.revision else ""
    return checkpoint.hub_id and checkpoint.hub_id + revision


def _run_recipe(job: Job) -> Report:
    def entry(name: str, checkpoint: Checkpoint) -> ExpertReport:
        return ExpertReport(name=name, source=_hub_id(checkpoint), license=checkpoint.license)

    recipe, pool = job.options.recipe, job.pool
    report = Report(
        recipe=recipe,
        base=entry(BASE_NAME, pool.base),
        experts=[entry(*expert) for expert in pool.experts.items()],
        model_bytes=pool.model_bytes,
        notes=pool.notes,
    )
    with torch.no_grad():
        if recipe in ROUTED_RECIPES:
            ROUTED_RECIPES[recipe].build(job, report)
        elif job.distributed.is_main_process:
            job.distributed = Distributed()
            module = importlib.import_module(f"mediator_hf.baselines.{recipe}")
            build: Callable[[Job, Report], None] = module.build
            build(job, report)
    report.seconds = job.seconds
    return report


def _write_companions(job: Job, report: Report) -> None:
    job.pool.tokenizer.save_pretrained(job.folder)
    job.pool.generation_config.save_pretrained(job.folder)
    write_chat_templates(job.folder, job.pool)
    sources = {entry.name: entry.source for entry in [report.base, *report.experts]}
    recipe = yaml.safe_dump(job.options.published(sources), sort_keys=False)
    (job.folder / RECIPE_FILE).write_text(recipe, encoding="utf-8")
    report.total_bytes = weight_bytes(job.folder)
    write_card(job.folder, report)
    (job.folder / REPORT_FILE).write_text(report.model_dump_json(indent=1), encoding="utf-8")
