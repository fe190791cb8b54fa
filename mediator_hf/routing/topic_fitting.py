"""Fit a job's default router, or teach more to one that exists."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.options import BASE_NAME
from mediator_hf.progress import part, track
from mediator_hf.repository.report.exposure import exposes_prompts
from mediator_hf.repository.report.router_report import RouterReport, SystemReliance
from mediator_hf.runtime.conversations import Conversation, ConversationReader
from mediator_hf.runtime.topic_scores import Topic
from mediator_hf.runtime.tracking import Tracker
from mediator_hf.runtime.trained_router import TrainedRouter

from .assessment import Assessor, Folds
from .corrections import Correction, corrected, corrections_report
from .embedding import embedding
from .enrolment import Enrolment, is_large
from .fallback import FallbackChoice
from .fitting import FittedRouter, router_bytes
from .overlap import alike_pairs
from .regression import Course, Lesson
from .rewording import reworded, wrapped
from .stored_router import set_topics
from .system_prompts import check_systems_differ
from .teaching import Teacher
from .training_prompts import (
    TrainingPrompt,
    boilerplate,
    chat_template,
    distinct,
    first_prompts,
    telling_system,
)

TEMPERATURE = 1.0
# This many of an expert's prompts are scored as they are. The experts share the others.
MOST_SCORED, MOST_VARIED = 200, 300
# The everyday prompts are asked again with the system prompts of this many experts.
MOST_SYSTEMS_TRIED = 64
NEAR_EXAMPLES = 32

PromptsByName = Mapping[str, list[TrainingPrompt]]


def fit_topics(
    job: Job,
    router: TrainedRouter,
    centre: Reader,
    choice: FallbackChoice,
    earlier_examples: Mapping[str, str],
    corrections: Sequence[Correction] = (),
) -> FittedRouter:
    """Teach the router the job's prompts and descriptions, and then the `corrections`.

    The `choice` has a form for every expert, in their order. The `earlier_examples` of the card
    stay for as long as they reach their experts.
    """
    forms, tokenizer = choice.forms, job.pool.tokenizer
    reader = ConversationReader(tokenizer, forms.values())
    given = _training_prompts(job, router, reader)
    router.set_tokenizer(tokenizer)
    with part(0, 0.2):
        teacher = Teacher(router, embedding(job, router, centre))
    with part(0.2, 0.6):
        course = _course(job, teacher, given, choice)

    blend = choice.blend()
    fallback = next(iter(blend)) if blend and len(blend) == 1 else choice.fallback
    in_wrappers = [name for name, form in forms.items() if form and form["wrapper"]]
    assessor = Assessor(teacher, choice.topic_names, fallback, chat_template(reader), in_wrappers)
    folds = Folds(assessor, course, given)
    # A margin is stored, so it is that of the redacted prompts.
    held_out = folds.chances(lambda prompt, _: prompt.redacted, dict.fromkeys(given, MOST_SCORED))
    margins = dict.fromkeys(given, 0.0) | {n: assessor.usual_margin(c) for n, c in held_out.items()}
    topics = [replace(t, usual_margin=margins.get(t.name, t.usual_margin)) for t in course.taught()]
    set_topics(router, corrected(assessor, topics, corrections) if corrections else topics)

    tracker = assessor.tracker(router.topics)
    report = _report(assessor, tracker, course, folds, given, earlier_examples)
    report.everyday_losses = choice.losses
    if corrections:
        before = assessor.tracker(topics)
        report.corrected = corrections_report(assessor, corrections, before, tracker)
    by_name = {topic.name: topic for topic in router.topics}
    check_systems_differ(report, by_name, given)
    described = job.options.describe.keys() - given.keys()
    stand_ins = {name: teacher.nearest_public(by_name[name]) for name in sorted(described)}
    return FittedRouter(router, TEMPERATURE, report, report.warnings(), blend, stand_ins)


def _training_prompts(job: Job, router: TrainedRouter, reader: ConversationReader) -> PromptsByName:
    """Return the distinct prompts of each topic to fit, and store the lines to skip in them."""
    given = {name: first_prompts(job, name, reader) for name in job.examples}
    all_new = all(topic.name in given for topic in router.topics if topic.prompts)
    router.settings["redacted"] = all_new or not exposes_prompts(router.settings)
    if all_new and given:
        prompted = (prompts for name, prompts in given.items() if name != BASE_NAME)
        router.settings["boilerplate"] = boilerplate(prompted)
    return {name: distinct(prompts, router) for name, prompts in given.items()}


def _course(
    job: Job, teacher: Teacher, given: PromptsByName, choice: FallbackChoice
) -> Course | Enrolment:
    """Return the course of the router's topics and the job's, in the order of the experts."""
    topics: dict[str, Topic] = {topic.name: topic for topic in teacher.router.topics}
    lessons: dict[str, Lesson] = {}
    changed = list(dict.fromkeys([*given, *job.options.describe]))
    joins = len(changed) == 1 and changed[0] not in topics and is_large([*topics.values()])
    for name in track(changed):
        topic = topics.get(name) or teacher.blank_topic(name)
        if name in given:
            topic, lessons[name] = teacher.prompted(topic, [row.redacted for row in given[name]])
            topic = replace(topic, general=topic.general and choice.answers_well(name))
        topics[name] = teacher.described(topic, job.options.describe.get(name))
    names = dict.fromkeys([*choice.topic_names, BASE_NAME])
    ordered = [topics[name] for name in names if name in topics]
    return Enrolment(ordered, lessons, changed[0]) if joins else Course(ordered, lessons)


def _report(
    assessor: Assessor,
    tracker: Tracker,
    course: Course | Enrolment,
    folds: Folds,
    given: PromptsByName,
    earlier_examples: Mapping[str, str],
) -> RouterReport:
    router = assessor.teacher.router
    topics = [topic for topic in router.topics if topic.name != BASE_NAME]
    confusion = folds.counts(lambda prompt, _: prompt.typed, dict.fromkeys(given, MOST_SCORED))
    on_base_prompts = confusion.pop(BASE_NAME, {})
    few = dict.fromkeys(confusion, max(2, MOST_VARIED // max(1, len(confusion))))
    unlike = Folds(assessor, course, given, by_template=True)
    examples: dict[str, str] = {}
    if isinstance(course, Enrolment):
        # Only the newcomer can take an example away, and only from a topic that is near it.
        near = {topic.name for topic in course.course.topics[:NEAR_EXAMPLES]} | {course.name}
        examples = {name: text for name, text in earlier_examples.items() if name not in near}
        topics = [topic for topic in topics if topic.name in near]
    examples |= assessor.examples(topics, given, earlier_examples, tracker)
    return RouterReport(
        kind=router.kind,
        bytes=router_bytes(router),
        confusion=confusion,
        wrapped=folds.counts(lambda prompt, seed: wrapped(prompt.typed, seed), few),
        reworded=unlike.counts(lambda prompt, seed: reworded(prompt.typed, seed), few),
        fallback=assessor.fallback,
        off_topic=assessor.off_topic(tracker),
        base_prompts=on_base_prompts,
        system_reliance=_system_reliance(assessor, tracker, folds, given),
        examples=examples,
        alike=alike_pairs(router.topics),
        corrections={t.name: len(t.corrections) for t in router.topics if len(t.corrections)},
    )


def _system_reliance(
    assessor: Assessor, tracker: Tracker, folds: Folds, given: PromptsByName
) -> dict[str, SystemReliance]:
    """Measure how far each expert that is known by a system prompt or a wrapper depends on it."""

    def without_system(prompt: TrainingPrompt, _: int) -> Conversation:
        return Conversation(prompt.typed.turns, template=assessor.chat_template)

    topics = [topic for topic in tracker.scorer.topics if topic.name != BASE_NAME]
    in_wrappers = {*assessor.wrapped} if any(topic.general for topic in topics) else set()
    names = [
        t.name for t in topics if t.name in given and (t.system_signature or t.name in in_wrappers)
    ]
    bare, reliance = folds.counts(without_system, dict.fromkeys(names, MOST_SCORED)), {}
    for place, name in enumerate(names):
        told = Counter(filter(None, (telling_system(row.typed) for row in given[name])))
        is_tried = told and place < MOST_SYSTEMS_TRIED
        reliance[name] = SystemReliance(
            held_out_without=bare.get(name, {}),
            off_topic_with=assessor.off_topic(tracker, told.most_common(1)[0][0])
            if is_tried
            else {},
        )
    return reliance
