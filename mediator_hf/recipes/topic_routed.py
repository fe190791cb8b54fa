"""What auto and lossless share: a topic router, with an encoder that suits the budget."""

from typing import ClassVar

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.streaming import Reader
from mediator_hf.compression.sentence_encoder import COARSE
from mediator_hf.job.context import Job
from mediator_hf.options import CENTRE_ROUTER, MergeOptions
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.routing.forms import Forms, member_forms
from mediator_hf.routing.topic_fitting import blank_router, fit_topics, statistics_bytes

from .routed import RoutedRecipe
from .router_encoder import DEFAULT_ENCODER_BYTES, LARGEST_SHARE, EncoderSource, chosen_encoder

# Full fine-tunes can use any bytes that they get, so they spare only this share of the budget.
SPARE_SHARE = 0.1


def least_router_bytes(options: MergeOptions, metadata: InputMetadata) -> int:
    """About what the router will take, if the default's encoder can be left out."""
    topics = len({*options.prompts, *options.describe})
    if not topics or options.router in (None, CENTRE_ROUTER):
        return statistics_bytes(metadata.config.get_text_config().hidden_size, topics)
    source = EncoderSource(str(options.router))
    return source.packed_bytes(COARSE) + statistics_bytes(source.config.hidden_size, topics)


def spare_bytes(job: Job) -> float:
    """How much of the budget the deltas can do without."""
    budget, pool = job.options.budget * job.pool.model_bytes, job.pool
    needed = 0
    for expert in pool.experts.values():
        factors = [own for name in pool.shapes if (own := expert.factors(name))]
        if not factors:
            return SPARE_SHARE * budget
        needed += sum(left.numel() + right.numel() for left, right in factors) * pool.dtype.itemsize
    return max(SPARE_SHARE * budget, (1 - SPARE_SHARE) * budget - 1.5 * needed)


def new_topic_router(
    job: Job, centre: Reader, forms: Forms, blends_fallback: bool, spare: float
) -> FittedRouter:
    budget = job.options.budget * job.pool.model_bytes
    packed, notes = chosen_encoder(job.options.router, budget, spare)
    router = blank_router(job, packed.encoder if packed else None)
    fitted = fit_topics(job, router, centre, forms, job.fallback, blends_fallback)
    fitted.notes += notes
    if packed is not None:
        fitted.report.encoder, fitted.notice = packed.origin, packed.notice
    return fitted


class TopicRouted(RoutedRecipe):
    # Whether the experts may answer in place of a base that has no chat template.
    blends_fallback: ClassVar[bool] = False

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        if options.router not in (None, CENTRE_ROUTER):
            EncoderSource(str(options.router))

    @classmethod
    def router_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        """In models, with room for an encoder in its finer form."""
        fits = options.budget * metadata.model_bytes * LARGEST_SHARE >= DEFAULT_ENCODER_BYTES
        default = DEFAULT_ENCODER_BYTES * (options.router is None and fits)
        return 2 * (least_router_bytes(options, metadata) + default) / metadata.model_bytes

    @classmethod
    def blends_for(cls, job: Job) -> bool:
        # A base that was never tuned answers worse than a blend of its fine-tunes does.
        raw_base = job.options.fallback is None and not job.pool.base.chat_template
        return raw_base and cls.blends_fallback

    @classmethod
    def fit_router(cls, job: Job, centre: Reader) -> FittedRouter:
        forms, blends = member_forms(job), cls.blends_for(job)
        return new_topic_router(job, centre, forms, blends, spare_bytes(job))
