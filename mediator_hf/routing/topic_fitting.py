"""Make a job's topic router, or change the topics of one that exists."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, products_in, streamed_model
from mediator_hf.devices import CPU, SMALLEST_IN_BFLOAT16, has_native_bfloat16
from mediator_hf.job.context import Job
from mediator_hf.options import BASE_NAME
from mediator_hf.progress import part, track
from mediator_hf.repository.report.exposure import exposes_prompts
from mediator_hf.repository.report.router_report import RouterReport
from mediator_hf.runtime.conversations import ConversationReader
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, SentenceEncoder
from mediator_hf.runtime.topic_router import Embed, TopicRouter

from .assessment import Assessor, HeldOut
from .background import background_directions, component_count
from .fallback import FallbackChoice
from .fitting import FittedRouter, router_bytes
from .rules import CENTRE_RULE, ENCODER_RULE
from .system_prompts import check_systems_differ
from .topics import MOST_CENTROIDS, TopicFitter, set_topics
from .training_prompts import TrainingPrompt, boilerplate, chat_template, distinct, first_prompts

# A router that reads with the centre runs one of its layers in this many.
DEPTH_DIVISOR = 7.5
MANY_TEXTS = 32
TEMPERATURE = 1.0

PromptsByName = Mapping[str, list[TrainingPrompt]]


def statistics_bytes(dimensions: int, topics: int) -> int:
    """Return the most that a router takes without its encoder, for embeddings of this size."""
    directions = background_directions(dimensions) + topics * (MOST_CENTROIDS + 2)
    return dimensions * (directions + 4) + 4 * component_count(dimensions) if topics else 0


def blank_router(job: Job, encoder: SentenceEncoder | None) -> TopicRouter:
    """Return a router with no topics or background, which reads with the encoder or the centre."""
    hidden_size = job.pool.config.hidden_size
    settings: dict[str, Any] = {
        "kind": TopicRouter.kind,
        "topics": [],
        "anchors": 0,
        "follow_ups": 0,
        "components": 0,
        "boilerplate": [],
        "encoder": None,
    }
    if encoder is not None:
        settings |= {"rule": asdict(ENCODER_RULE), "layers": 0}
        router = TopicRouter(settings | {"width": encoder.vocabulary.shape[1]}, hidden_size)
        router.encoder, router.settings["encoder"] = encoder, encoder.settings
        return router
    settings |= {
        "rule": asdict(CENTRE_RULE),
        "width": hidden_size,
        "layers": max(1, int(len(job.layout.layers) / DEPTH_DIVISOR)),
        "window": job.context_length(MAX_TOKENS) - 1,
        # The first position soaks up attention and says little, so a neutral token takes it.
        "lead": job.pool.tokenizer.encode("\n")[:1] or [0],
    }
    return TopicRouter(settings, hidden_size)


def _encoder_states(encoder: SentenceEncoder, texts: list[str]) -> Tensor:
    """Embed hundreds of texts with unpacked weights, since the kernel suits only a few."""
    wide = encoder.vocabulary.shape[1] ** 2 >= SMALLEST_IN_BFLOAT16
    if not wide or len(texts) < MANY_TEXTS:
        return encoder(texts)
    with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bfloat16(CPU)):
        return encoder(texts, fast_kernels=False).float()


def _embedding(job: Job, router: TopicRouter, centre: Reader) -> Embed:
    """Return a function that embeds texts as the router will, but is quicker on many."""
    if router.encoder is not None:
        return partial(_encoder_states, router.encoder)
    wide = router.settings["width"] ** 2 >= SMALLEST_IN_BFLOAT16
    dtype = job.quick_dtype if wide else torch.float32
    model = streamed_model(job.pool.config, centre, job.device, job.cache_bytes, dtype, wide)
    router.attach(model)

    def states(texts: list[str]) -> Tensor:
        with products_in(dtype, job.device):
            return router.centre_states(model, job.pool.tokenizer, job.device, texts)

    return states


def fit_topics(
    job: Job,
    router: TopicRouter,
    centre: Reader,
    choice: FallbackChoice,
    earlier_examples: Mapping[str, str],
) -> FittedRouter:
    """Fit a topic for each name that the job has prompts or a description for, and keep the rest.

    The `choice` has a form for every expert, in their order. The `earlier_examples` of the card
    stay for as long as they reach their experts.
    """
    forms, tokenizer = choice.forms, job.pool.tokenizer
    reader = ConversationReader(tokenizer, forms.values())
    given = _training_prompts(job, router, reader)
    topics = {topic.name: topic for topic in router.topics}
    with part(0, 0.2):
        fitter = TopicFitter(router, _embedding(job, router, centre), choice.answers_well)
    with part(0.2, 0.75):
        for name, prompts in track(list(given.items())):
            earlier = topics.get(name)
            description = job.options.describe.get(name, earlier.description if earlier else None)
            if earlier and not prompts:
                topics[name] = fitter.described(earlier, description)
            else:
                topics[name] = fitter.topic(name, [p.redacted for p in prompts], description)
    topics = {name: topics[name] for name in [*forms, BASE_NAME] if name in topics}
    set_topics(router, list(topics.values()))
    router.set_tokenizer(tokenizer)

    blend = choice.blend()
    fallback = next(iter(blend)) if blend and len(blend) == 1 else choice.fallback
    wrapped = [name for name, form in forms.items() if form and form["wrapper"]]
    assessor = Assessor(fitter, list(forms), fallback, chat_template(reader), wrapped)
    held_out = {name: assessor.held_out(name, rows) for name, rows in given.items() if rows}
    for name, found in held_out.items():
        topics[name] = replace(topics[name], usual_margin=found.usual_margin)
    set_topics(router, list(topics.values()))

    report = _report(assessor, given, held_out, earlier_examples)
    report.everyday_losses = choice.losses
    check_systems_differ(report, topics, given)
    stand_ins = {name: fitter.nearest_public(topics[name]) for name in given if not given[name]}
    return FittedRouter(router, TEMPERATURE, report, report.warnings(), blend, stand_ins)


def _training_prompts(job: Job, router: TopicRouter, reader: ConversationReader) -> PromptsByName:
    """Return the distinct prompts of each topic to fit, and store the lines to skip in them."""
    names = [*job.examples, *job.options.describe]
    given = {name: first_prompts(job, name, reader) for name in names}
    all_new = all(topic.name in job.examples for topic in router.topics if topic.prompts)
    router.settings["redacted"] = all_new or not exposes_prompts(router.settings)
    if all_new:
        prompted = (prompts for name, prompts in given.items() if prompts and name != BASE_NAME)
        router.settings["boilerplate"] = boilerplate(prompted)
    return {name: distinct(prompts, router) for name, prompts in given.items()}


def _report(
    assessor: Assessor,
    given: PromptsByName,
    held_out: Mapping[str, HeldOut],
    earlier_examples: Mapping[str, str],
) -> RouterReport:
    router = assessor.fitter.router
    confusion = {name: found.counts for name, found in held_out.items() if found.counts}
    on_base_prompts = confusion.pop(BASE_NAME, {})
    topics = [topic for topic in router.topics if topic.name != BASE_NAME]
    has_general = any(topic.general for topic in topics)
    examples, reliance = {}, {}
    for topic in topics:
        name, prompts = topic.name, given.get(topic.name, [])
        if example := assessor.example(topic, prompts, earlier_examples.get(name)):
            examples[name] = example
        if prompts and (topic.system_signature or (name in assessor.wrapped and has_general)):
            reliance[name] = assessor.reliance(name, prompts)
    return RouterReport(
        kind=router.kind,
        bytes=router_bytes(router),
        confusion=confusion,
        fallback=assessor.fallback,
        off_topic=assessor.off_topic(),
        base_prompts=on_base_prompts,
        system_reliance=reliance,
        examples=examples,
    )
