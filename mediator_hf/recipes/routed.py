"""Run the steps that every routed recipe shares: centre, router, deltas, fidelity and files."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from transformers import GenerationConfig, PreTrainedTokenizerBase

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.checkpoint import MOST_OF_ONE_DESIGN
from mediator_hf.checkpoints.model.support import irregular_tensors
from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import (
    HELD_OUT_SHARE,
    MOST_EXACT,
    held_out_fidelities,
    measuring_tokens,
)
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import MergeOptions
from mediator_hf.progress import stage
from mediator_hf.repository.report.licences import write_encoder_notice
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.writer import shared_sampling
from mediator_hf.routing.fitting import FittedRouter, RouterFitter
from mediator_hf.routing.forms import expert_forms, supplied_chat_template
from mediator_hf.routing.mlp import LAYERS

from .recipe import Recipe

# An estimate of the time assumes this many prompts for an expert, of this many tokens each.
USUAL_PROMPTS, PROMPT_TOKENS = 1000, 60
# An adapter that is stored as it is takes this many small calls for each tensor of the model.
ADAPTER_CALLS = 200
NO_ROUTER = Note(
    "With no prompts or descriptions there is no router: pass route= to generate, or run "
    "`mediator refit`.",
    "no_router",
)


@dataclass(frozen=True)
class DeltaSummary:
    """What a recipe has to report about the deltas that it wrote.

    `conflicts` has a figure for each decoder layer, if they were measured. `kept_exactly` names the
    experts that were stored without loss.
    """

    notes: Sequence[Note] = ()
    conflicts: list[float] | None = None
    kept_exactly: Collection[str] = ()


class RoutedRecipe(Recipe):
    """A recipe whose result is a centre, deltas for each expert, and a router."""

    distributed = True
    # The report calls the layers' conflicts by this name.
    conflict_measure: ClassVar[str | None] = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.writer = job.repository_writer()

    @abstractmethod
    def write_centre(self) -> list[float] | None:
        """Write the centre, and any deltas that need nothing else.

        Return the conflict of each decoder layer, if the recipe has measured it.
        """

    @classmethod
    @abstractmethod
    def router_fitter(cls, job: Job) -> RouterFitter:
        """Return a function that fits the router, given a reader of the centre's tensors.

        This is called before the centre is written, so that a download fails early.
        """

    def compress_experts(self, job: Job, router: FittedRouter | None) -> DeltaSummary:
        """Write the deltas that depend on the finished centre and router.

        Unlike `self.job`, `job` has the stand-in prompts that the router has chosen.
        """
        return DeltaSummary()

    @classmethod
    def remedy_for(cls, options: MergeOptions) -> str:
        """Return the advice for an expert whose fidelity is low. `{name}` stands for its name."""
        return "The auto recipe usually keeps more."

    @classmethod
    def router_work(cls, options: MergeOptions, metadata: InputMetadata) -> dict[str, Work]:
        """Estimate the work of a router that reads every prompt with the centre's first layers."""
        share = min(1, LAYERS / metadata.config.get_text_config().num_hidden_layers)
        tokens = len(options.prompts) * min(options.max_prompts, USUAL_PROMPTS) * PROMPT_TOKENS
        return {"router": Sizes.of(metadata).forward(tokens) * share}

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        sizes = Sizes.of(metadata)
        held_out = sizes.forward(measuring_tokens(options, HELD_OUT_SHARE)) * 3 + sizes.reading(4)
        # Adapters are usually of one design, and stored as they are.
        full, adapters = metadata.full_rank_experts, len(metadata.adapters_of_base)
        checked, measured = (
            full + min(adapters, most) for most in (MOST_OF_ONE_DESIGN, MOST_EXACT)
        )
        return cls.router_work(options, metadata) | {
            "centre": sizes.reading(3 + 2 * checked),
            "fidelity": held_out * min(measured, len(options.prompts)),
            "files": sizes.reading(3) + Work(calls=ADAPTER_CALLS * sizes.tensors * adapters),
            "check": sizes.reading(5) + (sizes.forward(64) * 4 + sizes.reading(6)) * checked,
        }

    def run(self, report: Report) -> None:
        job = self.job
        with job.timed("router"), stage("encoder", "Preparing the router"):
            fit = self.router_fitter(job) if job.examples or job.options.describe else None
        with job.timed("centre"), stage("centre"):
            conflicts = self.write_centre()
        fitted = None
        if fit is None:
            report.add_notes(NO_ROUTER)
        else:
            with job.timed("router"), stage("router", "Fitting the router"):
                fitted = self._write_router(fit)
            job = replace(job, stand_ins=fitted.stand_ins)
            report.router = fitted.report
            report.add_warnings(*fitted.warnings)
            report.add_notes(*fitted.notes)
        with job.timed("deltas"):
            summary = self.compress_experts(job, fitted)
        report.add_notes(*summary.notes)
        with job.timed("fidelity"), stage("fidelity"):
            conflicts = summary.conflicts or conflicts
            report.conflict_measure = self.conflict_measure if conflicts else None
            report.layers = self.writer.layer_reports(conflicts)
            self.writer.describe_experts([*report.experts, report.base])
            fidelities = held_out_fidelities(job, self.writer, summary.kept_exactly)
            report.record_fidelities(fidelities, self.remedy_for(job.options), job.options.fidelity)
        with stage("files", "Joining the files"):
            job.distributed.on_main_process(partial(self._finish, fitted))

    def _write_router(self, fit: RouterFitter) -> FittedRouter:
        """Fit the router, unless a stopped merge has done so, and write it."""
        cache, processes, name = self.job.cache, self.job.distributed, "fitted-router"
        # The processes may fit it together, so they must agree on whether it is there.
        if not processes.on_main_process(lambda: cache.has(name)):
            fresh = fit(self.writer.centre)
            processes.on_main_process(lambda: cache.put(name, fresh))
        fitted: FittedRouter = cache.get(name)
        self.writer.write_router(fitted.router)
        return fitted

    def _finish(self, fitted: FittedRouter | None) -> None:
        """Join the shards, and write the config, the code and the encoder's licence."""
        job = self.job
        self.writer.finish(
            fitted.router if fitted else None,
            expert_forms(job),
            fallback=job.fallback,
            fallback_blend=fitted.fallback_blend if fitted else None,
            irregular_tensors=irregular_tensors(job.pool.config),
            top_k=job.options.top_k,
            temperature=job.options.temperature or (fitted.temperature if fitted else 1.0),
        )
        write_encoder_notice(job.folder, fitted.notice if fitted else None)

    def generation_config(self) -> GenerationConfig:
        config = copy.deepcopy(super().generation_config())
        # The base's end tokens count only if a route can name it.
        experts = self.job.experts.values()
        ends = {token for expert in experts for token in expert.end_tokens}
        config.eos_token_id = sorted(ends) or None
        sampling = [expert.sampling for expert in experts]
        config.update(**shared_sampling(sampling, config.to_diff_dict()))
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = copy.deepcopy(super().tokenizer())
        if template := supplied_chat_template(tokenizer, expert_forms(self.job)):
            tokenizer.chat_template = template
        return tokenizer
