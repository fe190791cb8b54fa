"""add(): one more fine-tune in an auto model, without the other experts' checkpoints or prompts."""

import shutil
from pathlib import Path
from typing import Any, cast

import torch

from mediator_hf.compression.compressor import Compressor
from mediator_hf.job.context import Job
from mediator_hf.job.distributed import Distributed
from mediator_hf.job.fidelity import HELD_OUT_SHARE, FidelityScorer
from mediator_hf.notes import Note
from mediator_hf.options import ADD_OPTIONS, BASE_NAME, MAX_EXPERTS, MergeOptions, load_options
from mediator_hf.recipes.auto import Auto
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.edit import EditWriter, RepositoryEdit
from mediator_hf.repository.report import Report
from mediator_hf.repository.staging import check_destination, check_free_disk, staged
from mediator_hf.repository.tensors import MergedTensors
from mediator_hf.routing.editing import fit_row, rivalry_warnings
from mediator_hf.routing.fitting import prompt_features
from mediator_hf.routing.gaussian import MOST_PROMPTS
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.routers import GaussianRouter
from mediator_hf.validation import choice

from .merge import expert_report
from .new_expert import open_new_expert
from .remove import stored_recipe

# These default to what the model was merged with.
INHERITED = ("budget", "calibration_tokens", "max_prompts", "seed")


class Addition:
    """Compresses the job's one expert into at most `share` of a model's size, and records it."""

    def __init__(self, job: Job, edit: RepositoryEdit, share: float) -> None:
        self.job, self.edit, self.share = job, edit, share
        self.writer = EditWriter(
            job.folder, job.pool, job.members, job.layout, job.device, job.distributed, edit
        )
        [(self.name, self.expert)] = job.members.items()

    def grow(self) -> Report:
        edit, expert = self.edit, self.expert
        # The router and the deltas' keys need the expert's index, so it goes in without its specs.
        specs: list[str | None] = []
        unknown = [list(span) for span in expert.unknown_tokens]
        edit.insert(self.name, specs, expert.end_tokens, unknown)
        router, row_bytes = cast(GaussianRouter | None, edit.original.router()), 0
        if router is not None:
            before = sum(buffer.nbytes for buffer in router.buffers())
            self._extend(router)
            row_bytes = sum(buffer.nbytes for buffer in router.buffers()) - before
        allowance = max(0, int(self.share * self.job.pool.model_bytes) - row_bytes)
        conflicts = Compressor(self.job, self.writer).write_deltas(allowance)
        written = self.writer.written[self.name]
        specs += [written[name][0] if name in written else None for name in self.writer.indices]
        self._record(conflicts)
        shutil.rmtree(self.job.scratch)
        return edit.write(self.job.folder, router)

    def _extend(self, router: GaussianRouter) -> None:
        config, report = self.edit.config, self.edit.report
        names = config.expert_names
        classes = [*self.edit.renumbered(router.settings["classes"]), names.index(self.name)]
        router.settings = router.settings | {"classes": classes}
        prompts = [sample.prompt for sample in self.job.samples[self.name][:MOST_PROMPTS]]
        features = prompt_features(self.job, self.writer.centre, router, prompts)
        fallback = torch.tensor([float(name == config.fallback) for name in names])
        counts = fit_row(router, features, fallback).bincount(minlength=len(names))
        row = dict(zip(names, counts.tolist(), strict=True))
        report.warnings += rivalry_warnings(router, names, row)
        if report.router:
            report.router.confusion[self.name] = row
            report.notes.append(
                Note(
                    f"The router's figures for earlier experts were measured before {self.name} "
                    "was added; the model keeps no prompts to measure them again.",
                    "stale_figures",
                    [self.name],
                )
            )

    def _record(self, conflicts: list[float]) -> None:
        """Put the expert into the report, the recipe and the chat templates."""
        name, expert, job = self.name, self.expert, self.job
        report, recipe = self.edit.report, self.edit.recipe
        entry = expert_report(name, expert)
        report.experts.append(entry)
        self.writer.describe_members([entry])
        report.record_fidelities(FidelityScorer(job).fidelities(self.writer), Auto.remedy)
        # A layer's conflict is a mean over the members.
        weight = 1 / len(self.edit.config.expert_names)
        for layer, added in zip(report.layers, self.writer.layer_reports(conflicts), strict=False):
            layer.bytes += added.bytes
            earlier = layer.conflict or 0.0
            layer.conflict = (1 - weight) * earlier + weight * (added.conflict or 0.0)

        report.notes.append(
            Note(f"{name} was added later, so it had no part in the centre.", "added", [name])
        )
        report.notes += job.pool.notes
        if job.options.base is None and entry.fidelity is not None:
            has_base = BASE_NAME in self.edit.config.expert_names
            zero = "this model's own base route" if has_base else "the centre"
            report.notes.append(
                Note(
                    f"For the fidelity of {name}, {zero} stood in for the base.",
                    "fidelity_reference",
                    [name],
                )
            )
        if expert.chat_template not in (None, default_template(job.pool.tokenizer)):
            self.edit.templates[name] = expert.chat_template
            report.notes.append(
                Note(
                    f"{name} has its own chat template, which the tokenizer lacks.",
                    "chat_template",
                    [name],
                )
            )
        recipe["experts"][name] = entry.source or f"path/to/{name}"
        if "prompts" in recipe:
            recipe["prompts"][name] = f"path/to/{name}.jsonl"
        recipe["budget"] = job.options.budget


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
    **options: Any,
) -> Report:
    """Write to `out` a copy of `model` that also has the fine-tune at `source`, named `expert`.

    It may take `budget` times one model's size, by default the average of the others' budgets.
    `options` are those of `merge` that concern one expert, such as `template` and `device`.
    """
    if unknown := [key for key in options if key not in ADD_OPTIONS]:
        raise OptionError(f"unknown option; {choice(unknown[0], ADD_OPTIONS)}")
    given = {key: value for key, value in options.items() if value is not None}
    given |= {"experts": {expert: source}, "base": base}
    given |= {} if prompts is None else {"prompts": {expert: prompts}}
    asked = load_options(**given, budget=budget)
    original = MergedTensors(model, asked.trust_remote_code)
    _check_can_add(original, expert, has_prompts=bool(asked.prompts))
    inherited = {key: original.recipe.get(key) for key in INHERITED}
    chosen = load_options(**inherited | given)
    share = chosen.budget / len(original.report.experts) if budget is None else asked.budget
    # Tensors are fitted as far as the whole model's budget suggests, as in a merge.
    chosen = chosen.model_copy(update={"budget": float(f"{chosen.budget + share:.6g}")})

    device = Distributed().device(chosen.device)
    check_destination(out, [original.folder, *chosen.inputs()], overwrite)
    examples = chosen.load_prompts()
    check_free_disk(out, _disk_bytes(original, chosen, share))
    with staged(out, overwrite) as folder, torch.no_grad():
        scratch = folder / "scratch"
        scratch.mkdir()
        pool = open_new_expert(original, chosen, scratch)
        # The base, if it is a member, keeps the deltas that it has.
        job = Job(chosen, pool, pool.experts, examples, folder, scratch, device, Distributed())
        return Addition(job, RepositoryEdit(original), share).grow()


def _check_can_add(original: MergedTensors, name: str, has_prompts: bool) -> None:
    if not stored_recipe(original).can_grow:
        raise RepositoryError(
            f"{original.name} was merged with the recipe '{original.report.recipe}', but only "
            "'auto' models can grow; merge all the experts again"
        )
    for other in original.config.expert_names:
        if other.lower() == name.lower():
            raise OptionError(
                f"{original.name} already has an expert called {other}; choose another name, or "
                "remove that one first"
            )
    if len(original.report.experts) >= MAX_EXPERTS:
        raise OptionError(
            f"{original.name} already has {MAX_EXPERTS} experts, the most there can be"
        )
    if original.config.router is not None and not has_prompts:
        raise OptionError(f"the router needs typical prompts for {name}: --prompts {name}=FILE")


def _disk_bytes(original: MergedTensors, options: MergeOptions, share: float) -> int:
    """The new repository, then the stand-in for the base, fitted deltas and held-out logits."""
    models = min(1, share) + (options.base is None) + min(1, 3 * options.budget)
    logits = 4 * options.calibration_tokens * HELD_OUT_SHARE * original.config.vocab_size
    return round(original.weight_bytes + models * original.report.model_bytes + logits)
