"""A topic that joins a large router scores about as it would have in a fit of all together."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from mediator_hf.routing import enrolment
from mediator_hf.routing.clusters import as_int8
from mediator_hf.routing.enrolment import Enrolment
from mediator_hf.routing.overlap import NEAREST, alike_pairs
from mediator_hf.routing.regression import Course, Lesson, with_pinned_obeyed
from mediator_hf.runtime.topic_scores import PRODUCTS, Topic, applied_weights, expanded

SIZE, TOPICS, PROMPTS = 48, 24, 12


def blank(name):
    nothing = torch.zeros(0, SIZE, dtype=torch.int8)
    weights = torch.zeros(2, (1 + PRODUCTS) * SIZE)
    return Topic(name=name, centroids=nothing, pinned=nothing, weights=weights)


def subjects(seed):
    """Return two draws of prompts [topics, prompts, size]. The last topic is near the first."""
    generator = torch.Generator().manual_seed(seed)
    middles = normalize(torch.randn(TOPICS, SIZE, generator=generator))
    middles[-1] = normalize(middles[-1] + 1.2 * middles[0], dim=0)
    noise = 0.06 * torch.randn(2, TOPICS, PROMPTS, SIZE, generator=generator)
    return normalize(middles[:, None] + noise, dim=-1)


def scores(topics, prompts):
    """Return the mean score [asked topics, topics] of each topic's prompts."""
    return (
        (expanded(prompts.flatten(0, 1)) @ applied_weights(topics).T)
        .view(TOPICS, PROMPTS, -1)
        .mean(1)
    )


@pytest.mark.parametrize("is_described", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_newcomer_takes_its_prompts_from_its_neighbour(seed, is_described, monkeypatch):
    monkeypatch.setattr(enrolment, "NEAREST_ROWS", 24)
    taught, asked = subjects(seed)
    topics = [blank(str(number)) for number in range(TOPICS)]
    lessons = {
        t.name: Lesson(v, torch.arange(PROMPTS)) for t, v in zip(topics, taught, strict=True)
    }
    name = topics[-1].name
    own = {name: lessons.pop(name)}
    if is_described:
        topics[-1] = replace(
            topics[-1], pinned=as_int8(taught[-1].mean(0, keepdim=True)), description="it"
        )
        own = {}
    earlier = Course(topics[:-1], lessons).taught()
    grown = Enrolment([*earlier, topics[-1]], own, name).taught()

    assert all(now is before for now, before in zip(grown, earlier, strict=False))
    assert scores(earlier, asked)[-1, 0] > 0.4
    found, together = scores(grown, asked), scores(Course(topics, lessons | own).taught(), asked)
    assert found.argmax(1).tolist() == list(range(TOPICS))
    assert abs(found[-1, 0] - together[-1, 0]) < 0.15
    # A later edit that fits all the second weights must not take the same score away twice.
    assert abs(scores(with_pinned_obeyed(grown), asked)[-1, 0] - found[-1, 0]) < 0.15


def test_a_crowd_of_alike_topics_gives_a_few_pairs_for_each():
    rows = as_int8(subjects(0)[0, 0])
    crowd = [replace(blank(str(at)), pinned=row[None]) for at, row in enumerate(rows)]
    pairs = alike_pairs(crowd)
    assert {name for pair in pairs for name in pair} == {topic.name for topic in crowd}
    assert len(pairs) <= NEAREST * len(crowd)
