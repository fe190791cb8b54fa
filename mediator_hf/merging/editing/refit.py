"""Copy a merged model with a new router, and the same weights."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from mediator_hf.checkpoints import Checkpoint, Pool
from mediator_hf.checkpoints.model.architecture import largest_layer_bytes
from mediator_hf.devices import quick_float32
from mediator_hf.job.context import Job
from mediator_hf.job.distributed import Distributed
from mediator_hf.merging.needs import working_memory
from mediator_hf.merging.preflight import Preflight, announce, chosen_device
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, CENTRE_ROUTER, REFIT_OPTIONS, MergeOptions, load_options
from mediator_hf.progress import showing_progress, stage
from mediator_hf.prompts import Example, summaries
from mediator_hf.prompts.labelled import LabelledExample, LabelledSource
from mediator_hf.recipe_table import READ_BY
from mediator_hf.recipes.routed import RoutedRecipe
from mediator_hf.recipes.topic_routed import SPARE_SHARE, TopicRouted, topic_fitter
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.repository.storage.tensors import MergedTensors, StoredRoute
from mediator_hf.routing.editing import is_extendable
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.routing.forms import stored_wrappers
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.wording import LISTED_NAMES, some
from mediator_hf.validation import choice

from .correcting import read_corrections, redacted_corrections
from .prompt_loss import check_corrections_are_kept, check_nothing_is_lost
from .remove import stored_recipe
from .router_changes import change_topics, fallback_choice, record_router, refit_forms

# These default to what the model was merged with.
INHERITED = ("recipe", "fallback", "budget", "max_prompts", "seed", "temperature")
# A new router makes the notes of these kinds untrue.
NEW_ROUTER_KINDS = (
    "router_budget",
    "router_offline",
    "router_unneeded",
    "old_router",
    "prompts_lost",
)


def refit(
    model: str | Path,
    *,
    out: str | Path,
    prompts: Mapping[str, object] | None = None,
    describe: Mapping[str, str] | None = None,
    corrections: LabelledSource | None = None,
    overwrite: bool = False,
    replace: bool = False,
    **options: Any,
) -> Report:
    """Write to `out` a copy of `model` whose router is fitted to `prompts` and `describe`.

    It also learns the `corrections`, a file or a list of rows that each name the right `expert`.
    The experts that are not named keep their part of the router, unless it is of format 1 or
    `router` chooses another encoder. Fewer prompts than the router knows of an expert are taken
    only with `replace`. `options` are those of `merge` that concern the router.
    """
    if unknown := [key for key in options if key not in REFIT_OPTIONS]:
        raise OptionError(f"unknown option; {choice(unknown[0], REFIT_OPTIONS)}")
    if not (prompts or describe or corrections is not None or options.get("router")):
        raise OptionError("refit needs --corrections, --prompts, --describe or --router")
    original = MergedTensors(model, bool(options.get("trust_remote_code")))
    recipe = stored_recipe(original)
    if not issubclass(recipe, RoutedRecipe):
        raise RepositoryError(
            f"{original.name} was merged with the recipe '{original.report.recipe}', which has no "
            "router to refit"
        )
    if corrections is not None and not issubclass(recipe, TopicRouted):
        raise OptionError(
            f"the router of the recipe '{original.report.recipe}' takes no corrections; add them "
            "to the files of --prompts"
        )
    chosen = _options(original, options | {"prompts": prompts, "describe": describe})
    names, labelled = original.config.topic_names, []
    if corrections is not None:
        labelled = read_corrections(corrections, names, bool(chosen.chat))
    corrected = (str(row.expert) for row in labelled)
    changed = list(dict.fromkeys([*chosen.prompts, *chosen.describe, *corrected]))
    keeps = is_extendable(original.config.router) and not _wants_encoder(original, chosen)
    if not keeps:
        chosen = _for_a_new_router(original, chosen)
    layer_bytes = largest_layer_bytes(original.shapes)
    needed = working_memory(chosen, original.config.text_config, layer_bytes, has_text=False)
    device = chosen_device(Distributed(), chosen.device, needed)
    inputs = chosen.inputs()
    if isinstance(corrections, str | os.PathLike):
        inputs.append(os.fspath(corrections))
    preflight = Preflight(out, overwrite, inputs, original.merged)
    examples = chosen.load_prompts()
    announce(summaries(examples))
    check_nothing_is_lost(original, chosen, examples, keeps, replace)
    if not (keeps or replace):
        check_corrections_are_kept(original, len(labelled))
    preflight.require_disk(original.bytes_to_write(out))
    with (
        preflight.writing() as folder,
        showing_progress({"router": 1}),
        torch.no_grad(),
        quick_float32(),
    ):
        kept = original.router() if keeps else None
        edit = RepositoryEdit(original)
        job = _job(original, chosen, examples, folder, device)
        refit_forms(edit, job)
        with stage("router", "Fitting the router"):
            fitted = _fitted(job, edit, recipe, kept, labelled)
        record_router(edit, fitted, changed, examples if kept else names)
        _record(edit, chosen, fitted, is_new=kept is None)
        return write_refitted(edit, fitted.router, folder)


def teach_new_topics(
    edit: RepositoryEdit,
    router: Router,
    examples: Mapping[str, list[Example]],
    folder: Path,
    device: torch.device,
    seed: int,
) -> FittedRouter:
    """Teach the router the new topics whose mixes the edit has. Nothing is written yet."""
    job = _job(edit.original, _options(edit.original, {"seed": seed}), examples, folder, device)
    fitted = change_topics(edit, job, router, fallback_choice(edit, device, {}))
    record_router(edit, fitted, list(examples), examples)
    return fitted


def _options(original: MergedTensors, given: Mapping[str, Any]) -> MergeOptions:
    """Return the options of the merge, as far as they are not `given` anew."""
    values = {key: original.recipe.get(key) for key in INHERITED}
    values |= {key: value for key, value in given.items() if value is not None}
    named = [values.get(key) for key in ("prompts", "describe")]
    names = [expert.name for expert in original.report.experts]
    # To the router, a new topic is an expert like any other.
    for topic in original.config.new_topics:
        if any(isinstance(by_name, Mapping) and topic in by_name for by_name in named):
            names.append(topic)
    return load_options(**values, experts=dict.fromkeys(names, original.name))


def _job(
    original: MergedTensors,
    options: MergeOptions,
    examples: Mapping[str, list[Example]],
    folder: Path,
    device: torch.device,
) -> Job:
    pool, config = _stored_pool(original), original.config
    experts = {name: pool.experts.get(name, pool.base) for name in config.expert_names}
    wrappers = stored_wrappers(expert.prompt_form for expert in config.experts)
    resolved = stored_recipe(original).resolve(options)
    return Job.create(resolved, pool, experts, examples, folder, device, stored_wrappers=wrappers)


def write_refitted(edit: RepositoryEdit, router: Router, folder: Path) -> Report:
    """Write the edit with a router that may have outgrown its budget."""
    edit.write_model(folder, router)
    _check_budget(edit, weight_bytes(folder))
    return edit.describe(folder)


def _wants_encoder(original: MergedTensors, options: MergeOptions) -> bool:
    """Return whether the options name an encoder, or can bring one that the model now misses."""
    is_missed = any(note.is_warning for note in original.report.find("router_unneeded"))
    has_all = {*original.config.topic_names} <= {*options.prompts, BASE_NAME}
    return options.router is not None or (is_missed and has_all)


def _for_a_new_router(original: MergedTensors, options: MergeOptions) -> MergeOptions:
    """Add the stored descriptions, and refuse if an expert that had prompts now has no data."""
    lines = {e.name: e.description for e in original.report.experts if e.description}
    prompted = original.recipe.get("prompts", {})
    covered = {*options.prompts, *options.describe, *(lines.keys() - prompted), options.fallback}
    names = dict.fromkeys([*options.experts, *original.config.new_topics])
    if missing := [name for name in names if name not in covered]:
        flags = "--prompts or --describe" if options.recipe in READ_BY["describe"] else "--prompts"
        raise OptionError(
            f"a new router needs {flags} for {some(missing, LISTED_NAMES)} too, since the model "
            "keeps no prompts"
        )
    if not (options.prompts or options.describe or lines):
        raise OptionError("a new router needs --prompts or --describe for at least one expert")
    return options.model_copy(update={"describe": lines | options.describe})


def _stored_pool(original: MergedTensors) -> Pool:
    """Return the stored experts as if they were the inputs of a merge."""
    config, default = original.config, default_template(original.tokenizer)
    forms = {expert.name: expert.prompt_form for expert in config.experts}

    def checkpoint(name: str) -> Checkpoint:
        if name not in forms:
            return StoredRoute(source=original, chat_template=default)
        # Format 1 does not say which experts have no chat template.
        has_template = not original.stores_forms or (forms[name] and forms[name]["chat"])
        template = original.templates.get(name, default if has_template else None)
        return StoredRoute(source=original, expert=name, chat_template=template)

    return Pool(
        config=config.text_config,
        dtype=config.dtype,
        tokenizer=original.tokenizer,
        generation_config=GenerationConfig.from_dict(original.generation),
        shapes=original.shapes,
        base=checkpoint(BASE_NAME),
        experts={entry.name: checkpoint(entry.name) for entry in original.report.experts},
        notes=[],
    )


def _fitted(
    job: Job,
    edit: RepositoryEdit,
    recipe: type[RoutedRecipe],
    kept: Router | None,
    labelled: Sequence[LabelledExample],
) -> FittedRouter:
    """Extend the `kept` router, or fit the recipe's router afresh if there is none."""
    centre, report = edit.original.centre, edit.report
    if not issubclass(recipe, TopicRouted):
        return recipe.router_fitter(job)(centre)
    choice = fallback_choice(edit, job.device, {})
    corrections = redacted_corrections(job, labelled, choice.forms)
    if kept is not None:
        return change_topics(edit, job, kept, choice, corrections)
    choice.replaceable = recipe.blends_for(job)
    budget = job.options.budget * report.model_bytes
    taken = sum(entry.bytes for entry in [report.base, *report.experts])
    spare = max(SPARE_SHARE * budget, budget - taken)
    return topic_fitter(job, choice, spare, corrections)(centre)


def _record(
    edit: RepositoryEdit, options: MergeOptions, fitted: FittedRouter, is_new: bool
) -> None:
    """Put the descriptions and the router's sources into the report and the recipe."""
    config, report, recipe = edit.config, edit.report, edit.recipe
    redescribed = set()
    for entry in report.experts:
        if (line := options.describe.get(entry.name, entry.description)) != entry.description:
            entry.description = line
            redescribed.add(entry.name)
    report.drop_notes(lambda note: note.kind == "described" and note.experts[0] in redescribed)
    if is_new:
        report.drop_notes(lambda note: note.kind in NEW_ROUTER_KINDS and note not in fitted.notes)
        config.temperature = options.temperature or fitted.temperature
        edit.replace_encoder_notice(fitted.notice)
        recipe.pop("prompts", None)
        recipe.pop("router", None)
        if (encoder := fitted.report.encoder) or options.router == CENTRE_ROUTER:
            recipe["router"] = (encoder.source or "path/to/encoder") if encoder else CENTRE_ROUTER
    for key, new in (
        ("prompts", {n: f"path/to/{n}.jsonl" for n in options.prompts}),
        ("describe", options.describe),
    ):
        # A merge takes a new topic's prompts from `tune`.
        if of_experts := {name: new[name] for name in new if name not in config.new_topics}:
            recipe[key] = recipe.get(key, {}) | of_experts


def _check_budget(edit: RepositoryEdit, total_bytes: int) -> None:
    """Raise the budget, with a warning, if the router has outgrown it. The deltas cannot shrink."""
    earlier, budget = edit.original.report, edit.recipe.get("budget")
    extra, grown = total_bytes - earlier.model_bytes, total_bytes - earlier.total_bytes
    if budget is None or grown <= 0 or (share := extra / earlier.model_bytes) <= budget:
        return
    edit.recipe["budget"] = raised = math.ceil(1000 * share) / 1000
    text = (
        f"The router grew by {grown / 1e6:,.2f} MB, which takes the model over its budget of "
        f"{budget:g} ({budget * earlier.model_bytes / 1e6:,.2f} MB) to {raised:g} "
        f"({extra / 1e6:,.2f} MB). The saved recipe has the larger budget. To stay within "
        f"{budget:g}, merge again with this router, or refit with a smaller one."
    )
    edit.report.add_warnings(Note(text, "over_budget"))
