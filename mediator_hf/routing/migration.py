"""Turn the router of format 2 into a trained one, when an edit has to teach it something."""

from dataclasses import fields, replace

import torch

from mediator_hf.runtime.client_signals import Profile
from mediator_hf.runtime.conversation_routing import directions
from mediator_hf.runtime.topic_router import TopicRouter
from mediator_hf.runtime.topic_scores import PRODUCTS, Topic
from mediator_hf.runtime.trained_router import TrainedRouter

from .background import probe
from .regression import Course, Lesson, with_pinned_obeyed
from .stored_router import blank_router, set_topics

KEPT_SETTINGS = ("width", "layers", "window", "lead", "boilerplate", "redacted")
BACKGROUND = ("anchors", "follow_ups", "components")


def trained_from(old: TopicRouter, room_bytes: float) -> TrainedRouter:
    """Return a router with the same encoder and background, which has learnt the old centroids."""
    kept = {key: old.settings[key] for key in (*KEPT_SETTINGS, *BACKGROUND) if key in old.settings}
    reading = {"second_state": old.second_state, "whitening": old.whitening}
    router = blank_router(kept | reading, old.encoder, room_bytes)
    for name in (*BACKGROUND, "mean", "variances"):
        setattr(router, name, getattr(old, name))
    router.follow_up_probe = probe(directions(old.follow_ups), directions(old.anchors))
    english = [1.0] + [0.0] * (router.settings["finder"]["languages"] - 1)
    topics, lessons = [], {}
    for saved in old.topics:
        # A description was the last centroid.
        count = len(saved.centroids) - (saved.description is not None)
        profile = {field.name: getattr(saved, field.name) for field in fields(Profile)}
        # The margin was in the logits of the old rules.
        profile["usual_margin"] = 0.0
        topics.append(
            Topic(
                **profile,
                centroids=saved.centroids[:count],
                pinned=saved.centroids[count:],
                weights=torch.zeros(2, (1 + PRODUCTS) * router.size),
                languages=english if count else [],
            )
        )
        if count:
            lessons[saved.name] = Lesson(directions(saved.centroids[:count]), torch.arange(count))
    # Each is a mean of several prompts already, so they need no grouping.
    taught = zip(Course(topics, lessons).taught(), topics, strict=True)
    topics = [replace(new, centroids=saved.centroids) for new, saved in taught]
    set_topics(router, with_pinned_obeyed(topics))
    return router
