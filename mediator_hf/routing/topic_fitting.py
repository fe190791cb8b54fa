"""Makes a job's topic router, or changes the topics of one that exists."""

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
from mediator_hf.runtime.routers import allow_exit
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, SentenceEncoder
from mediator_hf.runtime.topic_router import Embed, TopicRouter
from mediator_hf.runtime.topic_routing import centre_states, spelling_words, wrapped_names

from .assessment import Assessor
from .background import background_directions, component_count
from .fallback import FallbackChoice
from .fitting import FittedRouter, router_bytes
from .rules import CENTRE_RULE, ENCODER_RULE
from .system_prompts import check_systems_differ
from .topics import MOST_CENTRES, TopicFitter, set_topics
from .training_prompts import boilerplate, chat_template, distinct, first_prompts

# One of the centre's layers in this many is run.
DEPTH_DIVISOR = 7.5
MANY_TEXTS = 32
TEMPERATURE = 1.0


def statistics_bytes(dimensions: int, topics: int) -> int:
    """The most that a router takes without its encoder, if its states have this many numbers."""
    directions = background_directions(dimensions) + topics * (MOST_CENTRES + 2)
    return dimensions * (directions + 4) + 4 * component_count(dimensions) if topics else 0


def blank_router(job: Job, encoder: SentenceEncoder | None) -> TopicRouter:
    hidden_size = job.pool.config.hidden_size
    settings: dict[str, Any] = {
        "kind": TopicRouter.kind,
        "classes": [],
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


def encoder_states(encoder: SentenceEncoder, texts: list[str]) -> Tensor:
    """The kernel suits one conversation. Hundreds of texts are quicker with unpacked weights."""
    wide = encoder.vocabulary.shape[1] ** 2 >= SMALLEST_IN_BFLOAT16
    if not (wide and has_native_bfloat16(CPU)) or len(texts) < MANY_TEXTS:
        return encoder(texts)
    with torch.autocast("cpu", torch.bfloat16):
        return encoder(texts, fast_kernels=False).float()


def embedding(job: Job, router: TopicRouter, centre: Reader) -> Embed:
    if router.encoder is not None:
        return partial(encoder_states, router.encoder)
    wide = router.settings["width"] ** 2 >= SMALLEST_IN_BFLOAT16
    dtype = job.quick_dtype if wide else torch.float32
    model = streamed_model(job.pool.config, centre, job.device, job.cache_bytes, dtype, wide)
    layer = allow_exit(model, router.settings["layers"])

    def states(texts: list[str]) -> Tensor:
        with products_in(dtype, job.device):
            return centre_states(
                model, layer, job.pool.tokenizer, router.settings, job.device, texts
            )

    return states


def fit_topics(
    job: Job,
    router: TopicRouter,
    centre: Reader,
    choice: FallbackChoice,
    earlier_examples: Mapping[str, str],
) -> FittedRouter:
    """Fit a topic for each name that the job has prompts or a description for, and keep the rest.

    The `choice` has a form for every member, in their order.
    """
    forms, fallback = choice.forms, choice.fallback
    names, descriptions = list(forms), job.options.describe
    reader = ConversationReader(job.pool.tokenizer, forms.values())
    given = {name: first_prompts(job, name, reader) for name in [*job.examples, *descriptions]}
    topics = {topic.name: topic for topic in router.topics}
    all_new = all(name in job.examples for name, topic in topics.items() if topic.prompts)
    router.settings["redacted"] = all_new or not exposes_prompts(router.settings)
    if all_new:
        prompted = (prompts for name, prompts in given.items() if prompts and name != BASE_NAME)
        router.settings["boilerplate"] = boilerplate(prompted)
    given = {name: distinct(prompts, router) for name, prompts in given.items()}
    with part(0, 0.2):
        fitter = TopicFitter(router, embedding(job, router, centre), choice.answers_well)
    with part(0.2, 0.75):
        for name, own in track(list(given.items())):
            earlier = topics.get(name)
            description = descriptions.get(name, earlier.description if earlier else None)
            if earlier and not own:
                topics[name] = fitter.described(earlier, description)
            else:
                topics[name] = fitter.topic(name, [prompt.redacted for prompt in own], description)
    ordered = [topics[name] for name in dict.fromkeys([*names, BASE_NAME]) if name in topics]
    set_topics(
        router, ordered, [names.index(fallback if t.name == BASE_NAME else t.name) for t in ordered]
    )

    blend = choice.blend()
    answering = next(iter(blend)) if blend and len(blend) == 1 else fallback
    words = spelling_words(router, job.pool.tokenizer)
    wrapped = wrapped_names(forms.items())
    assessor = Assessor(fitter, words, names, answering, chat_template(reader), wrapped)
    held_out = {name: assessor.held_out(name, own) for name, own in given.items() if own}
    for name, found in held_out.items():
        topics[name] = replace(topics[name], usual_margin=found.usual_margin)
    set_topics(router, [topics[own.name] for own in ordered], router.settings["classes"])
    rows = {name: found.counts for name, found in held_out.items()}
    on_base_prompts = rows.pop(BASE_NAME, {})
    experts = [own for own in ordered if own.name != BASE_NAME]
    has_general = any(own.general for own in experts)
    examples = {
        own.name: assessor.example(own, given.get(own.name, []), earlier_examples.get(own.name))
        for own in experts
    }
    report = RouterReport(
        kind=router.kind,
        bytes=router_bytes(router),
        confusion={name: row for name, row in rows.items() if row},
        fallback=answering,
        everyday_losses=choice.losses,
        off_topic=assessor.off_topic(),
        base_prompts=on_base_prompts,
        system_reliance={
            own.name: assessor.reliance(own.name, given[own.name])
            for own in experts
            if given.get(own.name)
            and (own.system_signature or (own.name in wrapped and has_general))
        },
        examples={name: text for name, text in examples.items() if text},
    )
    check_systems_differ(report, topics, given)
    stand_ins = {
        name: fitter.nearest_public(topics[name]) for name, own in given.items() if not own
    }
    return FittedRouter(router, TEMPERATURE, report, report.warnings(), blend, stand_ins)
