"""Pin labelled prompts and conversations to the experts that should have answered them."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mediator_hf.options import BASE_NAME
from mediator_hf.privacy import without_hidden
from mediator_hf.privacy.places import with_other_places
from mediator_hf.repository.report.router_report import CorrectionsReport
from mediator_hf.runtime.conversation_routing import directions, expert_probabilities
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.route_networks import RouteNetworks
from mediator_hf.runtime.topic_scores import Topic, TopicScorer
from mediator_hf.runtime.tracking import Tracker

from .assessment import Assessor
from .clusters import as_int8
from .regression import with_pinned_obeyed
from .teaching import Teacher
from .training_prompts import TrainingPrompt

# A correction replaces an earlier one with this cosine, which allows for small differences.
SAME_REQUEST = 0.95
# A request is embedded with this many draws of its numbers and places.
STAND_IN_DRAWS = 8
# A letter or a symbol tells something, as in "7 * 12". Numbers and full stops alone do not.
TELLING = re.compile(r"[^\s\d.,:?!'\"。？！-]")  # noqa: RUF001


class Correction(NamedTuple):
    """The `prompt` that was read at `place` should go to `expert`, which is "base" for none."""

    place: str
    prompt: TrainingPrompt
    expert: str


def misread_request(tracker: Tracker, conversation: Conversation, expert: str) -> str | None:
    """Return the words that should have led to the expert, if any are left to learn from.

    They are in the turn that decided the route, or in a later one that was taken for a follow-up.
    """
    [finding] = tracker.follow([conversation])
    turns = [
        t for t in tracker.turns(conversation) if t.position >= finding.turn and not t.is_reply
    ]
    if not turns:
        return None
    seen = tracker.evidence([turn.request for turn in turns])
    names = [*(topic.name for topic in tracker.scorer.topics), BASE_NAME]
    places = [at for at, name in enumerate(names) if name == expert] or [-1]
    likelihoods = [
        turn.request.kinds[0] * evidence.logits[0].softmax(0)[places].sum()
        for turn, evidence in zip(turns, seen, strict=True)
    ]
    text = without_hidden(turns[int(torch.stack(likelihoods).argmax())].request.readings[0].text)
    return text if TELLING.search(text) else None


def _with_any_stand_ins(teacher: Teacher, texts: Sequence[str]) -> Tensor:
    """Return each redacted text's unit vector, averaged over other numbers and places.

    Those only stand in for the typed ones, and would make up much of a short request's vector.
    """

    def redrawn(text: str, seed: int) -> str:
        draw = random.Random(seed)
        text = with_other_places(text, draw)
        return re.sub(r"\d+", lambda _: str(draw.randrange(2, 10 ** draw.randint(1, 4))), text)

    vectors = teacher.vectors([redrawn(t, seed) for t in texts for seed in range(STAND_IN_DRAWS)])
    return normalize(vectors.unflatten(0, (len(texts), STAND_IN_DRAWS)).mean(1))


def corrected(
    assessor: Assessor, topics: Sequence[Topic], corrections: Sequence[Correction]
) -> list[Topic]:
    """Return the topics with the redacted corrections pinned."""
    tracker = assessor.tracker(topics)
    # Reading them together first is quicker than one at a time.
    tracker.follow([correction.prompt.redacted for correction in corrections])
    read = [(misread_request(tracker, c.prompt.redacted, c.expert), c.expert) for c in corrections]
    # They are sorted, so that what is stored shows nothing of the file's order.
    if not (usable := sorted({(text, expert) for text, expert in read if text})):
        return list(topics)
    vectors = _with_any_stand_ins(assessor.teacher, [text for text, _ in usable])
    by_name = {expert: assessor.teacher.blank_topic(expert) for _, expert in usable}
    by_name |= {topic.name: topic for topic in topics}
    changed = []
    for topic in (by_name[n] for n in dict.fromkeys([*assessor.names, BASE_NAME]) if n in by_name):
        described = topic.pinned[: len(topic.pinned) - len(topic.corrections)]
        stands = (directions(topic.corrections) @ vectors.T < SAME_REQUEST).all(1)
        new = as_int8(vectors[[expert == topic.name for _, expert in usable]])
        changed.append(
            replace(topic, pinned=torch.cat([described, topic.corrections[stands], new]))
        )
    # A topic is gone if it had nothing but corrections, and all of those were replaced.
    return with_pinned_obeyed([topic for topic in changed if len(topic.directions)])


def corrections_report(
    assessor: Assessor, corrections: Sequence[Correction], before: Tracker, after: Tracker
) -> CorrectionsReport:
    """Compare the routes `before` and `after` the corrections, which are asked as typed."""

    def missed_by(tracker: Tracker) -> list[str]:
        typed = [correction.prompt.typed for correction in corrections]
        leaders = assessor.leaders(assessor.chances(typed, tracker))
        return [
            place
            for (place, _, expert), leader in zip(corrections, leaders, strict=True)
            if leader != (assessor.fallback if expert == BASE_NAME else expert)
        ]

    groups = [_centroid_leaders(assessor, tracker) for tracker in (before, after)]
    return CorrectionsReport(
        given=len(corrections),
        missed_before=len(missed_by(before)),
        missed=missed_by(after),
        groups=len(groups[0]),
        groups_moved=sum(first != second for first, second in zip(*groups, strict=True)),
        off_topic_before=assessor.off_topic(before),
    )


def centroid_beliefs(scorer: TopicScorer, networks: RouteNetworks) -> Iterator[tuple[str, Tensor]]:
    """Yield each topic's name, and the log-probabilities [centroids, topics + 1] of its centroids.

    They are all that is left of its prompts. Judging every topic's at once would take gigabytes in
    a router of a thousand topics.
    """
    for topic in (topic for topic in scorer.topics if len(topic.centroids)):
        languages = torch.tensor([topic.languages] * len(topic.centroids))
        features = scorer.features(directions(topic.centroids), languages)
        yield topic.name, networks.judged(features).log_softmax(1)


def _centroid_leaders(assessor: Assessor, tracker: Tracker) -> list[str]:
    """Return who leads each stored centroid."""
    owners, leaders = [topic.name for topic in tracker.scorer.topics], []
    for _, beliefs in centroid_beliefs(tracker.scorer, tracker.networks):
        chances = expert_probabilities(beliefs, owners, assessor.names, assessor.fallback)
        leaders += assessor.leaders(chances)
    return leaders
