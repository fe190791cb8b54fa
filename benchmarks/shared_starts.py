"""Score responses with a stock model, and run the tokens that several rows start with only once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

from mediator_hf.prompts import Sample

# In a larger tree, attention would cost more than sharing saves.
TREE_TOKENS = 320


class Fit(NamedTuple):
    """A response's summed loss. It `is_exact` if greedy decoding would write just that."""

    nats: float
    is_exact: bool


class Tree:
    """Rows of tokens as a tree, in which a token attends only to its ancestors."""

    def __init__(self) -> None:
        # This gives each node's number, by its parent's number and its token.
        self.nodes: dict[tuple[int, int], int] = {}
        # By a sample's index, these are the nodes that predict its response, and that response.
        self.rows: dict[int, tuple[list[int], list[int]]] = {}

    def add(self, index: int, sample: Sample) -> None:
        path = [-1]
        for token in (sample.prompt + sample.response)[:-1]:
            path.append(self.nodes.setdefault((path[-1], token), len(self.nodes)))
        self.rows[index] = path[len(sample.prompt) :], sample.response

    def fits(self, model: Any) -> Iterator[tuple[int, Fit]]:
        sees = torch.eye(len(self.nodes), dtype=torch.bool)
        for (parent, _), node in self.nodes.items():
            sees[node] |= sees[parent if parent >= 0 else node].clone()
        ids = torch.tensor([token for _, token in self.nodes], device=model.device)
        places, wanted = (
            ids.new_tensor([entry for row in side for entry in row])
            for side in zip(*self.rows.values(), strict=True)
        )
        logits = model(
            input_ids=ids[None],
            position_ids=sees.sum(1)[None].to(ids) - 1,
            attention_mask=torch.where(sees, 0, -torch.inf).to(ids.device, model.dtype)[None, None],
            logits_to_keep=places,
            use_cache=False,
        ).logits[0]
        lengths = [len(response) for _, response in self.rows.values()]
        losses = cross_entropy(logits.float(), wanted, reduction="none").split(lengths)
        hits = (logits.argmax(1) == wanted).split(lengths)
        for index, nats, hit in zip(self.rows, losses, hits, strict=True):
            yield index, Fit(float(nats.sum()), bool(hit.all()))


@torch.no_grad()
def response_fits(model: Any, samples: Sequence[Sample]) -> list[Fit]:
    """Return how well the model predicts each sample's response."""
    trees = [Tree()]
    for index in sorted(range(len(samples)), key=lambda index: samples[index].prompt):
        if len(trees[-1].nodes) >= TREE_TOKENS:
            trees.append(Tree())
        trees[-1].add(index, samples[index])
    fits = dict(found for tree in trees for found in tree.fits(model))
    return [fits[index] for index in range(len(samples))]
