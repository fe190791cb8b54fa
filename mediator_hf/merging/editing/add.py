"""Add a fine-tune to an auto model, without the other experts' checkpoints or prompts."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from mediator_hf.checkpoints.descriptions import card_description, described_note
from mediator_hf.checkpoints.model.architecture import largest_layer_bytes
from mediator_hf.checkpoints.sources import locate
from mediator_hf.compression.calibration.effort import calibration_bytes
from mediator_hf.compression.compressor import Compressor
from mediator_hf.compression.encoders.encoder import module_bytes
from mediator_hf.compression.planning.target_compressor import compressor_for
from mediator_hf.devices import quick_float32
from mediator_hf.heap import reusing_memory
from mediator_hf.job.context import Job
from mediator_hf.job.distributed import Distributed
from mediator_hf.job.fidelity import held_out_fidelities
from mediator_hf.merging.input_checks import budget_warnings
from mediator_hf.merging.losses import LOSSES, record_notes
from mediator_hf.merging.merge import expert_report
from mediator_hf.merging.needs import working_memory
from mediator_hf.merging.preflight import Preflight, announce, chosen_device
from mediator_hf.merging.self_check import check_experts, check_result
from mediator_hf.merging.text_check import check_reading
from mediator_hf.notes import Note
from mediator_hf.options import (
    ADD_OPTIONS,
    BASE_NAME,
    DEFAULT_BUDGET,
    MAX_EXPERTS,
    MergeOptions,
    load_options,
)
from mediator_hf.progress import showing_progress, stage
from mediator_hf.prompts import summaries
from mediator_hf.recipes.auto import NO_LIMIT, Auto
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.edit import EditWriter, RepositoryEdit
from mediator_hf.repository.publish.hub import (
    check_can_push,
    check_login,
    must_stay_private,
    published_inputs,
    push_folder,
)
from mediator_hf.repository.report.report import ExpertReport, Report
from mediator_hf.repository.report.router_report import WARNING_KINDS
from mediator_hf.repository.storage.staging import scratch_of
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.editing import is_extendable
from mediator_hf.routing.forms import stored_wrappers
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.files import NO_DELTAS
from mediator_hf.validation import choice, user_path

from .mixes import ATTEMPT_KINDS, drop_mixes_with, forget_notes
from .new_expert import open_new_expert
from .remove import average_share, forget_layer_bytes, stored_recipe
from .router_changes import add_form, check_extendable, extend_router

# These default to what the model was merged with.
INHERITED = ("budget", "calibration_tokens", "max_prompts", "seed", "target", "max_rank")
# These notes are on the router, so they stay true when an expert's weights are replaced.
ROUTER_KINDS = (*WARNING_KINDS, "described", "stale_figures", "old_router", "prompts_lost")
STAGE_COSTS = {
    "inputs": 1,
    "survey": 1,
    "calibration": 10,
    "trial": 7,
    "writing": 1,
    "fidelity": 2,
    "check": 1,
}
REMOVAL_KINDS = ("removed", "left_in_centre")


class Addition:
    """Compresses the job's one expert into at most `share` of a model's size, and records it.

    The report warns if the expert falls short of the fidelity that is `wanted`. An adapter that
    `is_exempt` is stored as it is, whatever its size.
    """

    def __init__(
        self, job: Job, edit: RepositoryEdit, share: float, wanted: float | None, is_exempt: bool
    ) -> None:
        self.is_exempt = is_exempt
        self.job, self.edit, self.share, self.wanted = job, edit, share, wanted
        places = job.folder, job.pool, job.experts, job.layout
        self.writer = EditWriter(
            *places, job.device, job.distributed, job.cache.get_or_compute, edit
        )
        [(self.name, self.expert)] = job.experts.items()
        self.has_budget = job.options.fidelity is None or "budget" in edit.recipe
        self.replaces = self.name in edit.config.expert_names
        self.licence_terms = edit.licences.take(self.name, locate(job.options.experts[self.name]))

    def grow(self) -> Report:
        """Write the model with the expert into the job's folder, and return its report."""
        edit, config = self.edit, self.edit.config
        # The router needs the expert, so its record goes in before it has any deltas.
        form = config.expert(self.name).prompt_form if self.replaces else None
        edit.put(self.writer.record(self.name, NO_DELTAS, form))
        if self.replaces:
            edit.report.drop_notes(
                lambda note: self.name in note.experts and note.kind not in ROUTER_KINDS
            )
        router = edit.original.router()
        forget_notes(edit.report, self.name, ATTEMPT_KINDS)
        drop_mixes_with(edit, router, self.name)
        if edit.original.stores_forms:
            add_form(edit, self.job, self.name)
        tokenizer = self._check_expert()
        router_bytes = module_bytes(router)
        router, stand_ins = extend_router(
            edit, self.job, router, self.name, self.expert, self.replaces
        )
        job = dataclasses.replace(self.job, stand_ins=stand_ins)
        if self.replaces and not job.examples:
            job = self._in_stored_form(job)
        # The expert's share also pays for its part of the router.
        allowance = int(self.share * job.pool.model_bytes) - (module_bytes(router) - router_bytes)
        compressor = self._compressor(job)
        with reusing_memory(job.pool.model_bytes):
            compressor.write_deltas(
                max(0, allowance) if self.has_budget else NO_LIMIT, self.is_exempt
            )
        edit.report.add_notes(*compressor.notes)
        edit.put(self.writer.record(self.name, NO_DELTAS, config.expert(self.name).prompt_form))
        entry = self._update_report(compressor)
        self._add_notes(entry)
        self._keep_chat_template()
        self._update_recipe(entry)
        edit.write_model(job.folder, router)
        record_notes(edit.report, check_result(job, tokenizer))
        if accepted := {LOSSES[note.kind] for note in edit.report.find(*LOSSES) if note.is_warning}:
            # Without it, the saved recipe would be refused.
            edit.recipe["accept_loss"] = sorted(accepted)
        return edit.describe(job.folder)

    def _check_expert(self) -> PreTrainedTokenizerBase:
        """Refuse an expert that would not answer as it does alone, and return the new tokenizer."""
        job, edit = self.job, self.edit
        tokenizer = copy.copy(job.pool.tokenizer)
        tokenizer.chat_template = edit.chat_template or tokenizer.chat_template
        forms = {expert.name: expert.prompt_form for expert in edit.config.experts}
        notes = check_reading(job, tokenizer, forms)
        record_notes(edit.report, notes + check_experts(job))
        return tokenizer

    def _compressor(self, job: Job) -> Compressor:
        return compressor_for(job, self.writer, self.edit.config.fallback_blend or ())

    def _in_stored_form(self, job: Job) -> Job:
        """Return the job with the expert's stored form, for calibrating when it has no prompts."""
        if (form := self.edit.config.expert(self.name).prompt_form) is None:
            return job
        layout = {"template": form["wrapper"], "chat": form["chat"]}
        return dataclasses.replace(job, options=job.options.model_copy(update=layout))

    def _update_report(self, compressor: Compressor) -> ExpertReport:
        """Put the expert's sizes, fidelity and conflicts into the report, and return its entry."""
        name, job, report = self.name, self.job, self.edit.report
        entry = expert_report(
            name, self.expert, job.options.describe.get(name), **self.licence_terms
        )
        if self.replaces:
            index = [expert.name for expert in report.experts].index(name)
            entry.description = report.experts[index].description
            report.experts[index] = entry
            forget_layer_bytes(self.edit, name)
        else:
            report.experts.append(entry)
        self.writer.describe_experts([entry])
        with stage("fidelity"):
            fidelities = held_out_fidelities(job, self.writer, compressor.kept)
        remedy = Auto.remedy_within(job.options.target, self.has_budget)
        report.record_fidelities(fidelities, remedy, self.wanted)
        # A layer's conflict is a mean over the experts.
        weight = 1 / len(self.edit.config.experts)
        layers = self.writer.layer_reports(compressor.conflicts)
        for layer, added in zip(report.layers, layers, strict=False):
            layer.bytes += added.bytes
            if added.conflict is not None:
                earlier = added.conflict if layer.conflict is None else layer.conflict
                layer.conflict = (1 - weight) * earlier + weight * added.conflict
                report.conflict_measure = Auto.conflict_measure
        return entry

    def _add_notes(self, entry: ExpertReport) -> None:
        """Say in the report how the expert relates to the centre, and how it was measured."""
        name, report = self.name, self.edit.report
        was_removed = any(name in note.experts for note in report.find("removed"))
        if was_removed:
            report.drop_notes(lambda note: note.kind in REMOVAL_KINDS and name in note.experts)
        if self.replaces or was_removed:
            text = f"{name} was replaced. The centre may still hold a share of its earlier weights."
            report.add_notes(Note(text, "replaced", [name]))
        else:
            text = f"{name} was added later, so it had no part in the centre."
            report.add_notes(Note(text, "added", [name]))
        record_notes(report, self.job.pool.notes)
        if self.job.options.base is None and entry.fidelity is not None:
            has_base = BASE_NAME in self.edit.config.expert_names
            reference = "this model's own base route" if has_base else "the centre"
            text = f"For the fidelity of {name}, {reference} stood in for the base."
            report.add_notes(Note(text, "fidelity_reference", [name]))

    def _keep_chat_template(self) -> None:
        self.edit.templates.pop(self.name, None)
        template = self.expert.chat_template
        if template is not None and template != default_template(self.job.pool.tokenizer):
            self.edit.templates[self.name] = template
            text = f"{self.name} has its own chat template, which the tokenizer lacks."
            self.edit.report.add_notes(Note(text, "chat_template", [self.name]))

    def _update_recipe(self, entry: ExpertReport) -> None:
        name, options, recipe = self.name, self.job.options, self.edit.recipe
        recipe["experts"][name] = entry.source or f"path/to/{name}"
        recipe.get("adapter_base", {}).pop(name, None)
        if (parent := options.adapter_base.get(name)) in (*recipe["experts"], BASE_NAME):
            recipe.setdefault("adapter_base", {})[name] = parent
        if self.job.examples and self.edit.config.router and not self.replaces:
            recipe.setdefault("prompts", {})[name] = f"path/to/{name}.jsonl"
        if options.describe:
            recipe["describe"] = recipe.get("describe", {}) | options.describe
        if "budget" in recipe:
            recipe["budget"] = options.budget


def add(
    model: str | Path,
    *,
    expert: str,
    source: str | Path,
    out: str | Path,
    prompts: object = None,
    base: str | Path | None = None,
    budget: float | None = None,
    overwrite: bool = False,
    describe: str | None = None,
    replace: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    allow_private_inputs: bool = False,
    **options: Any,
) -> Report:
    """Write to `out` a copy of `model` that also has the fine-tune at `source`, named `expert`.

    It may take `budget` times one model's size, by default the average of the others' budgets.
    With `replace` it takes the place, the bytes and the prompts of the expert of that name.
    `options` are those of `merge` that concern one expert, such as `template` and `device`.
    `push_to_hub` publishes the result as in `merge`, and uploads only the files that changed.
    """
    if unknown := [key for key in options if key not in ADD_OPTIONS]:
        raise OptionError(f"unknown option; {choice(unknown[0], ADD_OPTIONS)}")
    given = {key: value for key, value in options.items() if value is not None}
    given |= {"experts": {expert: source}, "base": base}
    if prompts is not None:
        given["prompts"] = {expert: prompts}
    if describe is not None:
        given["describe"] = {expert: describe}
    asked = load_options(**given, budget=budget)
    original = MergedTensors(model, asked.trust_remote_code)
    _check_can_add(original, asked, replace)
    inherited = {key: original.recipe.get(key) for key in INHERITED}
    # The other experts' fidelity is the default, and it takes prompts to search for it.
    wanted = None if budget else original.recipe.get("fidelity")
    inherited["fidelity"] = wanted if prompts else None
    # A merge of many experts has neither limit if the default budget left out its adapters.
    is_exempt = budget is None and not original.recipe.keys() & {"budget", "fidelity"}
    inherited["budget"] = inherited["budget"] or max(original.report.size - 1, 1e-6)
    chosen = load_options(**inherited | given)
    notes: list[Note] = []
    if original.config.router and not (replace or chosen.prompts or chosen.describe):
        chosen, notes = _described_by_card(original, chosen)
    share, total = _shares(original, expert, chosen.budget, budget and asked.budget)
    if is_exempt:
        share, total = _default_share(original.report, expert), DEFAULT_BUDGET
    # Tensors are fitted as far as the whole model's budget suggests, as in a merge.
    chosen = chosen.model_copy(update={"budget": float(f"{total:.6g}")})

    layer_bytes = largest_layer_bytes(original.shapes)
    needed = working_memory(chosen, original.config.text_config, layer_bytes)
    device = chosen_device(Distributed(), chosen.device, needed)
    preflight = Preflight(out, overwrite, chosen.inputs(), original.merged)
    if push_to_hub:
        check_can_push(push_to_hub, private)
        if not (private or allow_private_inputs):
            private = must_stay_private(push_to_hub, _unpublished(original, chosen, push_to_hub))
    announce(f"Warning: {warning}" for warning in budget_warnings(asked.budget))
    examples = chosen.load_prompts()
    announce(summaries(examples))
    preflight.require_disk(original.bytes_to_write(out) + _disk_bytes(original, chosen, share))
    with (
        showing_progress(STAGE_COSTS),
        preflight.writing(carries_weights=True) as folder,
        torch.no_grad(),
        quick_float32(),
    ):
        pool = open_new_expert(original, chosen, scratch_of(folder), preflight.watched)
        wrappers = stored_wrappers([record.prompt_form for record in original.config.experts])
        # The job has only the new expert, since even the base keeps the deltas that it has.
        job = Job.create(
            chosen, pool, pool.experts, examples, folder, device, stored_wrappers=wrappers
        )
        edit = RepositoryEdit(original)
        edit.report.add_notes(*notes)
        report = Addition(job, edit, share, wanted, is_exempt).grow()
    if push_to_hub:
        push_folder(user_path(out), push_to_hub, private)
    return report


def _unpublished(
    original: MergedTensors, options: MergeOptions, repo_id: str
) -> dict[str, str | None]:
    """Return, by name, the Hub id of each model whose weights are new to the repository."""
    [(name, source)] = options.experts.items()
    inputs = original.report.hub_ids | {name: locate(source).commit[0]}
    inputs["the merged model"] = original.merged.source.commit[0]
    known = {*published_inputs(repo_id), check_login(repo_id)}
    return {name: hub_id for name, hub_id in inputs.items() if hub_id not in known}


def _shares(
    original: MergedTensors, name: str, budget: float, asked: float | None
) -> tuple[float, float]:
    """Return the share of a model's size that the expert may take, and the budget with it."""
    report, config = original.report, original.config
    if name not in config.expert_names:
        share = asked or average_share(report, budget)
        return share, budget + share
    replaced_bytes = sum(module_bytes(original.delta(name, t)) for t in config.tensor_names)
    freed = max(0, budget + 1 - report.size) + replaced_bytes / report.model_bytes
    share = asked or freed
    return share, budget + max(0, share - freed)


def _default_share(report: Report, name: str) -> float:
    """Return an even share of the default budget, among `name` and the compressed experts."""
    exempt = {name}.union(*(note.experts for note in report.find("kept_adapter")))
    return DEFAULT_BUDGET / (1 + sum(entry.name not in exempt for entry in report.experts))


def _described_by_card(
    original: MergedTensors, options: MergeOptions
) -> tuple[MergeOptions, list[Note]]:
    """Return the options with a description from the expert's card, and a note that says so."""
    [(name, source)] = options.experts.items()
    if not (line := card_description(locate(source))):
        raise OptionError(
            f"the router needs typical prompts for {name}: --prompts {name}=FILE, or "
            f'--describe {name}="one line"'
        )
    return options.model_copy(update={"describe": {name: line}}), [described_note(name, line)]


def _check_can_add(original: MergedTensors, options: MergeOptions, replace: bool) -> None:
    [name] = options.experts
    if not stored_recipe(original).can_grow:
        raise RepositoryError(
            f"{original.name} was merged with the recipe '{original.report.recipe}', but only "
            "'auto' models can grow; merge all the experts again"
        )
    if options.describe and (replace or not is_extendable(original.config.router)):
        raise OptionError("--describe would change nothing here; give it to `mediator refit`")
    if replace:
        if (options.template or options.chat) and not options.prompts:
            raise OptionError("--template and --chat say how to read --prompts; give those too")
        if name not in (experts := [entry.name for entry in original.report.experts]):
            raise OptionError(f"--replace: {choice(name, experts)}")
        return
    check_extendable(original)
    for topic in original.config.new_topics:
        if topic.lower() == name.lower():
            raise OptionError(
                f"{original.name} has a tuned topic called {topic}; choose another name, or first "
                f"run `mediator remove --expert {topic}`"
            )
    for other in original.config.expert_names:
        if other.lower() == name.lower():
            raise OptionError(
                f"{original.name} already has an expert called {other}; choose another name, or "
                "pass --replace"
            )
    if len(original.report.experts) >= MAX_EXPERTS:
        raise OptionError(
            f"{original.name} already has {MAX_EXPERTS} experts, the most there can be"
        )


def _disk_bytes(original: MergedTensors, options: MergeOptions, share: float) -> int:
    """Return the room for the new expert, and for the scratch files of the work."""
    # These are the stored deltas, and the ones that are fitted to choose them from.
    models = min(1, share) + min(1, 5 * share)
    if options.base is None:
        models += 1  # A stand-in for the base is written.
    factors = calibration_bytes(options, original.config.text_config)
    return round(models * original.report.model_bytes + factors)
