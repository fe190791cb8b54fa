"""Give a recipe the default router, with an encoder that suits the budget."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.options import BASE_NAME, MergeOptions
from mediator_hf.routing.corrections import Correction
from mediator_hf.routing.embedding import DEPTH_DIVISOR, reader_settings
from mediator_hf.routing.encoder_choice import (
    DefaultEncoder,
    EncoderSource,
    chosen_encoder,
    default_encoder,
)
from mediator_hf.routing.fallback import EVERYDAY_TOKENS, MOST_CANDIDATES, FallbackChoice
from mediator_hf.routing.fitting import FittedRouter, RouterFitter
from mediator_hf.routing.forms import expert_forms
from mediator_hf.routing.stored_router import blank_router, statistics_bytes
from mediator_hf.routing.topic_fitting import fit_topics
from mediator_hf.routing.training_prompts import MOST_PROMPTS

from .routed import PROMPT_TOKENS, RoutedRecipe

# Full fine-tunes can use any bytes that they get, so they spare only this share of the budget.
SPARE_SHARE = 0.22
# This share of the budget is left for the encoder and adapters after the index and side files.
USABLE_SHARE = 0.9
# An estimate of the time counts the public text that every router reads, and the default encoder.
PUBLIC_TOKENS = 40_000
ENCODER_TOKEN, ENCODER_PACKING = Work(quick=6e7), Work(exact=6e11, calls=1e6)
# That is the work for an encoder with this many parameters in its layers.
ENCODER_PARAMETERS = 2e7


def budgeted_topics(options: MergeOptions) -> int:
    """Return how many topics the budget pays for. One stands for the part that all share."""
    topics = len({*options.prompts, *options.describe})
    return min(topics, 1) if options.exempts_adapters else topics


def least_router_bytes(options: MergeOptions, metadata: InputMetadata, topics: int) -> int:
    """Return about what the router will take, if the default's encoder can be left out."""
    budget = options.budget * metadata.model_bytes
    if options.encoder is None:
        return statistics_bytes(metadata.config.get_text_config().hidden_size, topics, budget)
    source = EncoderSource(options.encoder)
    least = source.least_bytes
    return least + statistics_bytes(2 * source.width, topics, budget + least)


def expected_encoder(options: MergeOptions, metadata: InputMetadata) -> DefaultEncoder | None:
    """Return the best default encoder that the merge may get, before its adapters are measured."""
    if options.router is not None:
        return None
    budget = options.budget * metadata.model_bytes
    share = SPARE_SHARE if metadata.full_rank_experts else USABLE_SHARE
    return default_encoder(budget, share * budget if options.fidelity is None else 0)


def spare_bytes(job: Job) -> float:
    """Return how many bytes of the budget the deltas can do without."""
    if job.options.fidelity is not None:
        return 0
    budget, pool = job.options.budget * job.pool.model_bytes, job.pool
    if pool.experts.keys() - pool.factor_bytes.keys():
        return SPARE_SHARE * budget
    needed = 0 if job.options.exempts_adapters else sum(pool.factor_bytes.values())
    return max(SPARE_SHARE * budget, USABLE_SHARE * budget - 1.1 * needed)


def _has_a_choice(options: MergeOptions, choice: FallbackChoice) -> bool:
    """Return whether the router could send a prompt to anyone but the fallback."""
    routed = {*options.prompts, *options.describe, *options.tune} - {BASE_NAME}
    return len(routed) > 1 or not routed <= {*(choice.blend() or [choice.fallback])}


def topic_fitter(
    job: Job, choice: FallbackChoice, spare: float, corrections: Sequence[Correction] = ()
) -> RouterFitter:
    """Pack the encoder now, and return the function that fits the router.

    The whole router may take up to `spare` bytes to get a deeper or finer encoder.
    """
    options, pool = job.options, job.pool
    budget, topics = options.budget * pool.model_bytes, budgeted_topics(options)
    spare -= statistics_bytes(pool.config.hidden_size, topics, budget)
    # One process chooses, so that all agree on whether the download worked.
    choose = partial(chosen_encoder, options.router, budget, spare, _has_a_choice(options, choice))
    packed, notes = job.distributed.on_main_process(
        lambda: job.cache.get_or_compute("encoder", choose)
    )

    def fit(centre: Reader) -> FittedRouter:
        encoder, taken = (packed.encoder, packed.origin.bytes) if packed else (None, 0)
        router = blank_router(reader_settings(job, encoder), encoder, budget + taken)
        fitted = fit_topics(job, router, centre, choice, {}, corrections)
        fitted.notes += notes
        if packed is not None:
            fitted.report.encoder, fitted.notice = packed.origin, packed.notice
        return fitted

    return fit


class TopicRouted(RoutedRecipe):
    """A routed recipe whose router matches prompts with topics."""

    # If this is set, the experts may answer in place of a base that has no chat template.
    blends_fallback: ClassVar[bool] = False

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        least = least_router_bytes(options, metadata, budgeted_topics(options))
        cls.check_room(options, metadata, least)

    @classmethod
    def check_room(cls, options: MergeOptions, metadata: InputMetadata, router_bytes: int) -> None:
        """Refuse a router that the recipe has no room for."""

    @classmethod
    def router_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        """Return the router's size in models, with room for an encoder in its finest form."""
        topics = len({*options.prompts, *options.describe})
        encoder = expected_encoder(options, metadata) if topics else None
        default = encoder.bytes if encoder else 0
        return (2 * least_router_bytes(options, metadata, topics) + default) / metadata.model_bytes

    @classmethod
    def router_work(cls, options: MergeOptions, metadata: InputMetadata) -> dict[str, Work]:
        if not (topics := len({*options.prompts, *options.describe})):
            return {}
        prompts = len(options.prompts) * min(options.max_prompts, MOST_PROMPTS)
        tokens, scoring = PUBLIC_TOKENS + prompts * PROMPT_TOKENS, Work(calls=5e5 * (1 + topics))
        if (
            cls.blends_fallback
            and options.fallback is None
            and not metadata.chat_template(BASE_NAME)
        ):
            sizes = Sizes.of(metadata)
            scoring += (sizes.forward(EVERYDAY_TOKENS) + sizes.reading(2)) * (
                min(topics, MOST_CANDIDATES) + 2
            )
        if (encoder := expected_encoder(options, metadata)) or options.encoder:
            size = encoder.layer_parameters / ENCODER_PARAMETERS if encoder else 1
            reading = ENCODER_TOKEN * (size * tokens)
            return {"encoder": ENCODER_PACKING * size, "router": reading + scoring}
        # The head never runs, and the prompts' sentences are short.
        return {"router": Sizes.of(metadata).forward(tokens) * (0.5 / DEPTH_DIVISOR) + scoring}

    @classmethod
    def blends_for(cls, job: Job) -> bool:
        """Return whether a blend of the experts may take the base's place as the fallback."""
        # A base that was never tuned may answer worse than a blend of its fine-tunes does.
        raw_base = job.options.fallback is None and not job.pool.base.chat_template
        return raw_base and cls.blends_fallback

    @classmethod
    def router_fitter(cls, job: Job) -> RouterFitter:
        choice = FallbackChoice.of(job, expert_forms(job), cls.blends_for(job))
        return topic_fitter(job, choice, spare_bytes(job))
