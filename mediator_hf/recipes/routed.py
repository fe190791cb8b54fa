"""The steps that every routed recipe goes through, and the parts that it chooses."""

import copy
from abc import abstractmethod
from typing import ClassVar

from transformers import GenerationConfig, PreTrainedTokenizerBase

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.model.support import irregular_tensors
from mediator_hf.compression.encoders.encoder import module_bytes
from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import HELD_OUT_SHARE, held_out_fidelities, measuring_tokens
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import MergeOptions
from mediator_hf.progress import stage
from mediator_hf.repository.report.licences import write_encoder_notice
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.shards import finish_shards
from mediator_hf.repository.writer import save_config_and_code, shared_sampling
from mediator_hf.routing.fitting import FittedRouter, RouterFitter
from mediator_hf.routing.forms import member_forms, supplied_chat_template
from mediator_hf.routing.mlp import LAYERS

from .recipe import Recipe

# What an estimate of the time takes an expert to have.
USUAL_PROMPTS, PROMPT_TOKENS = 1000, 60


class RoutedRecipe(Recipe):
    distributed = True
    conflict_measure: ClassVar[str | None] = None
    remedy: ClassVar[str] = "The auto recipe usually keeps more."

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.writer = job.repository_writer()
        self.conflicts: list[float] | None = None
        self.notes: list[Note] = []
        self.kept_exactly: set[str] = set()
        self.fallback_blend: dict[str, float] | None = None

    @abstractmethod
    def write_centre(self) -> None:
        """Write the centre, and any deltas that need nothing else."""

    @classmethod
    @abstractmethod
    def router_fitter(cls, job: Job) -> RouterFitter:
        """Called before the centre is written, so that what can fail does so early."""

    def write_deltas(self, router_bytes: int) -> None:
        """Write the deltas that depend on the finished centre."""

    @classmethod
    def remedy_for(cls, options: MergeOptions) -> str:
        """What to advise when the fidelity of the expert `{name}` is low."""
        return cls.remedy

    @classmethod
    def router_work(cls, options: MergeOptions, metadata: InputMetadata) -> dict[str, Work]:
        """For a router that reads every prompt with the centre's first layers."""
        share = min(1, LAYERS / metadata.config.get_text_config().num_hidden_layers)
        tokens = len(options.prompts) * min(options.max_prompts, USUAL_PROMPTS) * PROMPT_TOKENS
        return {"router": Sizes.of(metadata).forward(tokens) * share}

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        sizes, experts = Sizes.of(metadata), len(options.experts)
        held_out = sizes.forward(measuring_tokens(options, HELD_OUT_SHARE)) * 3 + sizes.reading(4)
        return cls.router_work(options, metadata) | {
            "centre": sizes.reading(3 + 2 * experts),
            "fidelity": held_out * len(options.prompts),
            "files": sizes.reading(3),
            "check": sizes.reading(5) + (sizes.forward(64) * 4 + sizes.reading(6)) * experts,
        }

    def run(self, report: Report) -> None:
        job, writer = self.job, self.writer
        with job.timed("router"), stage("encoder", "Preparing the router"):
            fit = self.router_fitter(job) if job.examples or job.options.describe else None
        with job.timed("centre"), stage("centre"):
            self.write_centre()
        forms, fitted = member_forms(job), None
        if fit is not None:
            with job.timed("router"), stage("router", "Fitting the router"):
                fitted = self._fitted_once(fit)
                writer.write_router(fitted.router)
            self.job = job.with_stand_ins(fitted.stand_ins)
            self.fallback_blend, report.router = fitted.fallback_blend, fitted.report
            report.warnings += fitted.warnings
            report.notes += fitted.notes
        else:
            text = (
                "With no prompts or descriptions there is no router: pass route= to generate, or "
                "run `mediator refit`."
            )
            report.notes.append(Note(text, "no_router"))
        with job.timed("deltas"):
            self.write_deltas(module_bytes(fitted.router if fitted else None))
        report.notes += self.notes
        with job.timed("fidelity"), stage("fidelity"):
            report.conflict_measure = self.conflict_measure if self.conflicts else None
            report.layers = writer.layer_reports(self.conflicts)
            writer.describe_members([*report.experts, report.base])
            fidelities = held_out_fidelities(job, writer, self.kept_exactly)
            report.record_fidelities(fidelities, self.remedy_for(job.options), job.options.fidelity)

        def finish() -> None:
            finish_shards(job.folder)
            config = writer.config(
                fitted.router if fitted else None,
                fallback=job.fallback,
                fallback_blend=self.fallback_blend,
                prompt_forms=list(forms.values()),
                irregular_tensors=irregular_tensors(job.pool.config),
                top_k=job.options.top_k,
                temperature=job.options.temperature or (fitted.temperature if fitted else 1.0),
            )
            write_encoder_notice(job.folder, fitted.notice if fitted else None)
            save_config_and_code(config, job.folder)

        with stage("files", "Joining the files"):
            job.distributed.on_main_process(finish)

    def _fitted_once(self, fit: RouterFitter) -> FittedRouter:
        job = self.job
        # The processes may fit it together, so they must agree on whether it is there.
        if job.distributed.on_main_process(lambda: job.pieces.has("fitted-router")):
            return job.pieces.get("fitted-router")
        fitted = fit(self.writer.centre)
        job.distributed.on_main_process(lambda: job.pieces.put("fitted-router", fitted))
        return job.pieces.get("fitted-router")

    def generation_config(self) -> GenerationConfig:
        config = copy.deepcopy(super().generation_config())
        # The base's end tokens count only if it is a member.
        ends = {token for member in self.job.members.values() for token in member.end_tokens}
        config.eos_token_id = sorted(ends) or None
        members = [member.sampling for member in self.job.members.values()]
        config.update(**shared_sampling(members, config.to_diff_dict()))
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = copy.deepcopy(super().tokenizer())
        if template := supplied_chat_template(tokenizer, member_forms(self.job)):
            tokenizer.chat_template = template
        return tokenizer
