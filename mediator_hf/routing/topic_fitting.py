"""Makes a job's topic router, or changes the topics of one that exists."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from mediator_hf.checkpoints.streaming import Reader, products_in, streamed_model
from mediator_hf.devices import CPU, SMALLEST_IN_BFLOAT16, has_native_bfloat16
from mediator_hf.job.context import Job
from mediator_hf.options import BASE_NAME
from mediator_hf.progress import part, track
from mediator_hf.prompts import Example
from mediator_hf.repository.router_report import RouterReport
from mediator_hf.runtime.conversations import Conversation, ConversationReader, PromptForm
from mediator_hf.runtime.dispatch import centre_states, spelling_words, wrapped_names
from mediator_hf.runtime.excerpts import digest
from mediator_hf.runtime.routers import allow_exit
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, SentenceEncoder
from mediator_hf.runtime.topic_router import Embed, Topic, TopicRouter

from .assessment import Assessor
from .background import background_directions, component_count
from .fitting import FittedRouter, router_bytes
from .forms import WRAPPED_SHARE
from .rules import CENTRE_RULE, ENCODER_RULE
from .topics import MOST_CENTRES, TopicFitter, set_topics

# One of the centre's layers in this many is run.
DEPTH_DIVISOR = 7.5
MOST_PROMPTS = 500
# Reading long prompts takes most of the time, and each one shows more, so fewer of them are read.
ENOUGH_PROMPTS, ENOUGH_CHARACTERS = 200, 50_000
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


def chat_template(reader: ConversationReader) -> str | None:
    """One that is not just an expert's wrapper."""
    return next((own for own in reader.templates if own not in reader.written_by), None)


def conversation_of(example: Example, reader: ConversationReader) -> Conversation:
    """As the model will read it from token ids: up to the last user turn, and without wrappers."""
    if example.messages is None:
        return reader.content(reader.parse(example.prompt or ""))
    turns = [(turn["role"], turn["content"]) for turn in example.messages]
    last = max(index for index, (role, _) in enumerate(turns) if role == "user")
    spoken = tuple(turn for turn in turns[: last + 1] if turn[0] in ("user", "assistant"))
    early = takewhile(lambda turn: turn[0] != "user", turns)
    system = next((text for role, text in early if role in ("system", "developer")), "")
    if system and reader.default:
        told, untold = [("system", system), ("user", "a")], [("user", "a")]
        # The template's own default cannot be told from no system prompt at all.
        system *= reader.render(told, reader.default) != reader.render(untold, reader.default)
    return reader.content(Conversation(spoken, system, template=chat_template(reader)))


def first_conversations(
    examples: Sequence[Example], reader: ConversationReader
) -> list[Conversation]:
    taken: list[Conversation] = []
    characters = 0
    for example in examples[:MOST_PROMPTS]:
        if len(taken) >= ENOUGH_PROMPTS and characters >= ENOUGH_CHARACTERS:
            break
        taken.append(conversation_of(example, reader))
        characters += sum(len(text) for role, text in taken[-1].turns if role == "user")
    return taken


def boilerplate(by_expert: Iterable[Sequence[Conversation]]) -> list[str]:
    """Digests of the lines that most experts have in nearly every prompt. One's own are content."""
    experts, holders = 0, Counter[str]()
    for own in by_expert:
        lines = [{digest(line) for line in c.turns[-1][1].split("\n") if line.strip()} for c in own]
        counts = Counter(line for found in lines if len(found) > 1 for line in found)
        holders.update(line for line in counts if counts[line] >= WRAPPED_SHARE * len(own))
        experts += 1
    return sorted(line for line, count in holders.items() if count > max(1, experts / 2))


def fallback_blend(topics: Sequence[Topic], chat_models: Iterable[str]) -> dict[str, float]:
    """What answers for a base that was never tuned: a general expert, or else an even blend.

    Chat models stay out of a blend, since they need a prompt in another form than the rest.
    """
    experts = [own for own in topics if own.name != BASE_NAME]
    if general := [own.name for own in experts if own.general]:
        return {general[0]: 1.0}
    blended = [own.name for own in experts if own.name not in set(chat_models)]
    return dict.fromkeys(blended, 1.0) if len(blended) > 1 else {}


def fit_topics(
    job: Job,
    router: TopicRouter,
    centre: Reader,
    forms: Mapping[str, PromptForm | None],
    fallback: str,
    blends_fallback: bool,
) -> FittedRouter:
    """Fit a topic for each name that the job has prompts or a description for, and keep the rest.

    `forms` has an entry for every member, in their order.
    """
    names, descriptions = list(forms), job.options.describe
    reader = ConversationReader(job.pool.tokenizer, forms.values())
    given = {
        name: first_conversations(job.examples.get(name, []), reader)
        for name in [*job.examples, *descriptions]
    }
    topics = {own.name: own for own in router.topics}
    if topics.keys() <= job.examples.keys():
        prompted = (own for name, own in given.items() if own and name != BASE_NAME)
        router.settings["boilerplate"] = boilerplate(prompted)
    with part(0, 0.2):
        fitter = TopicFitter(router, embedding(job, router, centre))
    with part(0.2, 0.75):
        for name, own in track(list(given.items())):
            earlier = topics.get(name)
            description = descriptions.get(name, earlier.description if earlier else None)
            if earlier and not own:
                topics[name] = fitter.described(earlier, description)
            else:
                topics[name] = fitter.topic(name, own, description)
    ordered = [topics[name] for name in dict.fromkeys([*names, BASE_NAME]) if name in topics]
    set_topics(
        router, ordered, [names.index(fallback if t.name == BASE_NAME else t.name) for t in ordered]
    )

    blend = fallback_blend(ordered, chat_models(forms)) if blends_fallback else None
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
    examples = {own.name: assessor.example(own) for own in experts}
    report = RouterReport(
        kind=router.kind,
        bytes=router_bytes(router),
        confusion={name: row for name, row in rows.items() if row},
        fallback=answering,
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
    stand_ins = {
        name: fitter.nearest_public(topics[name]) for name, own in given.items() if not own
    }
    return FittedRouter(router, TEMPERATURE, report, report.warnings(), blend, stand_ins)


def chat_models(forms: Mapping[str, PromptForm | None]) -> list[str]:
    return [name for name, form in forms.items() if form and form["chat"]]
