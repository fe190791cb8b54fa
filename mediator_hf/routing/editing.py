"""Takes an expert out of any router, and leaves all its other numbers alone."""

from collections.abc import Callable

import torch

from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.topic_router import TopicRouter

from .topics import set_topics

# By kind of router, the buffers that have a row for each class.
ROWS = {
    "gaussian": ("means", "offsets", "tolerances", "radii"),
    "mlp": ("output_weight", "output_bias"),
}


def drop_member(router: Router, member: int, renumbered: Callable[[list[int]], list[int]]) -> None:
    classes = router.settings["classes"]
    kept = [row for row, own in enumerate(classes) if own != member]
    if isinstance(router, TopicRouter):
        topics = router.topics
        set_topics(router, [topics[row] for row in kept], renumbered(classes))
        return
    for name in ROWS[router.kind]:
        setattr(router, name, getattr(router, name)[torch.tensor(kept)])
    router.settings = router.settings | {"classes": renumbered(classes)}
