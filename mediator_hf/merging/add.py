"""add(): one more fine-tune in an auto model, without the other experts' checkpoints or prompts."""

import shutil
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from mediator_hf.job.context import Job
from mediator_hf.job.distributed import Distributed
from mediator_hf.job.fidelity import HELD_OUT_SHARE
from mediator_hf.options import ADD_OPTIONS, BASE_NAME, MAX_EXPERTS, MergeOptions, load_options
from mediator_hf.prompts import load_prompts
from mediator_hf.recipes.auto import Auto
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report import ExpertReport, Report
from mediator_hf.repository.staging import check_destination, check_free_disk, staged
from mediator_hf.repository.tensors import MergedTensors
from mediator_hf.repository.writer import RepositoryWriter
from mediator_hf.routing.editing import fit_row, rivalry_warnings
from mediator_hf.routing.fitting import prompt_features
from mediator_hf.routing.gaussian import MOST_PROMPTS
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.routers import GaussianRouter
from mediator_hf.validation import choice

from .new_expert import open_new_expert

# These default to what the model was merged with.
INHERITED = ("budget", "calibration_tokens", "max_prompts", "seed")


class DraftBeside(RepositoryWriter):
    """Writes one expert's deltas for a centre that exists already."""

    def __init__(self, job: Job, revision: RepositoryEdit) -> None:
        super().__init__(job)
        self.revision = revision
        self.indices = {name: index for index, name in enumerate(revision.config.tensor_names)}

    def prefix(self, member: str, name: str) -> str:
        return f"experts.{self.revision.config.expert_names.index(member)}.{self.indices[name]}."

    def centre(self, name: str) -> Tensor:
        return self.revision.stored.centre(name)


class Addition(Auto):
    """The auto recipe for one member, who may take `share` of a model's size."""

    def __init__(self, job: Job, revision: RepositoryEdit, share: float) -> None:
        job.members = job.pool.experts  # the base, if it is a member, keeps the deltas that it has
        super().__init__(job)
        self.revision, self.share, self.draft = revision, share, DraftBeside(job, revision)
        [(self.name, self.expert)] = job.members.items()

    def allowance(self, router_bytes: int) -> int:
        return max(0, int(self.share * self.job.pool.model_bytes) - router_bytes)

    def grow(self) -> Report:
        revision, expert = self.revision, self.expert
        # The router and the deltas' keys need the expert's index, so it goes in without its specs.
        specs: list[str | None] = []
        unknown = [list(span) for span in expert.unknown_tokens]
        revision.insert(self.name, specs, expert.end_tokens, unknown)
        router, row_bytes = cast(GaussianRouter | None, revision.stored.router()), 0
        if router is not None:
            before = sum(buffer.nbytes for buffer in router.buffers())
            self._extend(router)
            row_bytes = sum(buffer.nbytes for buffer in router.buffers()) - before
        self.write_deltas(row_bytes)
        written = self.draft.written[self.name]
        specs += [written[name][0] if name in written else None for name in self.draft.indices]
        self._record()
        shutil.rmtree(self.job.scratch)
        return revision.write(self.job.folder, router)

    def _extend(self, router: GaussianRouter) -> None:
        config, report = self.revision.config, self.revision.report
        names = config.expert_names
        classes = [*self.revision.renumbered(router.settings["classes"]), names.index(self.name)]
        router.settings = router.settings | {"classes": classes}
        prompts = [sample.prompt for sample in self.job.samples[self.name][:MOST_PROMPTS]]
        features = prompt_features(self.job, self.draft.centre, router, prompts)
        fallback = torch.tensor([float(name == config.fallback) for name in names])
        counts = fit_row(router, features, fallback).bincount(minlength=len(names))
        row = dict(zip(names, counts.tolist(), strict=True))
        report.warnings += rivalry_warnings(router, names, row)
        if report.router:
            report.router.confusion[self.name] = row
            report.notes.append(
                f"The router's figures for earlier experts were measured before {self.name} was "
                "added; the model keeps no prompts to measure them again."
            )

    def _record(self) -> None:
        """Put the expert into the report, the recipe and the chat templates."""
        name, expert, job = self.name, self.expert, self.job
        report, recipe = self.revision.report, self.revision.recipe
        source = expert.hub_id and f"{expert.hub_id}@{expert.revision}"
        entry = ExpertReport(name=name, source=source, license=expert.license)
        own = report.model_copy(update={"experts": [entry], "warnings": []})
        self.describe(own, self.judge.fidelities(self.draft))
        report.experts.append(entry)
        report.warnings += own.warnings
        # A layer's conflict is a mean over the members.
        weight = 1 / len(self.revision.config.expert_names)
        for layer, added in zip(report.layers, own.layers, strict=False):
            layer.bytes += added.bytes
            earlier = layer.conflict or 0.0
            layer.conflict = (1 - weight) * earlier + weight * (added.conflict or 0.0)

        report.notes += [f"{name} was added later, so it had no part in the centre."]
        report.notes += job.pool.notes
        if job.options.base is None and entry.fidelity is not None:
            has_base = BASE_NAME in self.revision.config.expert_names
            zero = "this model's own base route" if has_base else "the centre"
            report.notes.append(f"For the fidelity of {name}, {zero} stood in for the base.")
        if expert.chat_template not in (None, default_template(job.pool.tokenizer)):
            self.revision.templates[name] = expert.chat_template
            report.notes.append(f"{name} has its own chat template, which the tokenizer lacks.")
        recipe["experts"][name] = source or f"path/to/{name}"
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
    stored = MergedTensors(model, asked.trust_remote_code)
    _check_can_add(stored, expert, has_prompts=bool(asked.prompts))
    inherited = {key: stored.recipe.get(key) for key in INHERITED}
    chosen = load_options(**inherited | given)
    share = chosen.budget / len(stored.report.experts) if budget is None else asked.budget
    # Tensors are fitted as far as the whole model's budget suggests, as in a merge.
    chosen = chosen.model_copy(update={"budget": float(f"{chosen.budget + share:.6g}")})

    device = Distributed().device(chosen.device)
    check_destination(out, [stored.folder, *chosen.inputs()], overwrite)
    examples = load_prompts(chosen)
    check_free_disk(out, _disk_bytes(stored, chosen, share))
    with staged(out, overwrite) as folder, torch.no_grad():
        scratch = folder / "scratch"
        scratch.mkdir()
        pool = open_new_expert(stored, chosen, scratch)
        job = Job(chosen, pool, examples, folder, scratch, device, Distributed())
        return Addition(job, RepositoryEdit(stored), share).grow()


def _check_can_add(stored: MergedTensors, name: str, has_prompts: bool) -> None:
    if stored.report.recipe != "auto":
        raise RepositoryError(
            f"{stored.name} was merged with the recipe '{stored.report.recipe}', but only 'auto' "
            "models can grow; merge all the experts again"
        )
    for other in stored.config.expert_names:
        if other.lower() == name.lower():
            raise OptionError(
                f"{stored.name} already has an expert called {other}; choose another name, or "
                "remove that one first"
            )
    if len(stored.report.experts) >= MAX_EXPERTS:
        raise OptionError(f"{stored.name} already has {MAX_EXPERTS} experts, the most there can be")
    if stored.config.router is not None and not has_prompts:
        raise OptionError(f"the router needs typical prompts for {name}: --prompts {name}=FILE")


def _disk_bytes(stored: MergedTensors, options: MergeOptions, share: float) -> int:
    """The new repository, then the stand-in for the base, fitted deltas and held-out logits."""
    models = min(1, share) + (options.base is None) + min(1, 3 * options.budget)
    logits = 4 * options.calibration_tokens * HELD_OUT_SHARE * stored.config.vocab_size
    return round(stored.weight_bytes + models * stored.report.model_bytes + logits)
