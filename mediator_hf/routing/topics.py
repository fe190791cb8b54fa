"""Fits the topic router's parts: the public background, and one topic for each expert."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.resources import files

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.excerpts import digest, excerpts
from mediator_hf.runtime.topic_router import (
    MAX_TURNS,
    SIGNATURE_BITS,
    Embed,
    Topic,
    TopicRouter,
    closeness,
    signature,
)

from .forms import is_generic

# The fewest distinct prompts behind a stored direction, so that none of them can be recovered.
GROUP = 4
MOST_CENTRES = 16
# Prompts lie further from a description than from other prompts.
DESCRIPTION_GAIN = 1.7
# One everyday prompt in this many is kept out of the router, to measure it with.
HELD_OUT_EVERY = 6
# An expert is general if, with this many prompts, they are hardly more alike than everyday ones.
GENERAL_PROMPTS, GENERAL_KINSHIP = 60, 1.45
# An expert is known by its system prompts if this share of its prompts has one.
SYSTEM_SHARE, MOST_SYSTEMS = 0.5, 8
# Clients send these whatever they want, so they tell nothing.
STOCK_SYSTEMS = frozenset(
    digest(f"You are {article} assistant{stop}")
    for article in ("a helpful", "a helpful AI", "an AI", "an")
    for stop in ("", ".")
)


def public_prompts() -> tuple[list[str], list[str]]:
    """The everyday prompts to fit on, and those that are held out."""
    prompts = everyday_prompts()
    fitting = [text for index, text in enumerate(prompts) if index % HELD_OUT_EVERY]
    return fitting, prompts[::HELD_OUT_EVERY]


def follow_ups() -> list[str]:
    """Turns with no subject of their own, written by a model for this package."""
    return files(__package__).joinpath("follow_ups.txt").read_text("utf-8").splitlines()


def group_means(vectors: Tensor, most: int) -> Tensor:
    """Means of equal groups of similar vectors. Members are only swapped, so no group shrinks."""
    size, count = len(vectors), max(1, min(most, len(vectors) // GROUP))
    gram, rows, found = (vectors @ vectors.T).numpy(), torch.arange(size).numpy(), []
    # Few prompts have poor local optima, and are cheap to try again.
    for seed in range(8 if size <= 64 else 1):
        order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
        group, pull = (order % count).numpy(), gram @ one_hot(order % count, count).float().numpy()
        for _ in range(10):
            start = group.copy()
            for one in range(size):
                own = group[one]
                gain = pull[one, group] - pull[one, own] + pull[:, own] - pull[rows, group]
                gain = (gain + 2 - 2 * gram[one]) * (group != own)
                if gain[other := gain.argmax()] > 1e-4:
                    pull[:, own] += gram[other] - gram[one]
                    pull[:, group[other]] += gram[one] - gram[other]
                    group[one], group[other] = group[other], own
            if (start == group).all():
                break
        found.append(one_hot(torch.from_numpy(group), count).float().T @ vectors)
    return max(found, key=lambda sums: float(sums.norm(dim=1).sum()))


def as_int8(directions: Tensor) -> Tensor:
    largest = directions.abs().amax(1, keepdim=True).clamp(min=1e-9)
    return (127 * directions / largest).round().to(torch.int8)


def kinship(vectors: Tensor) -> float:
    """The mean cosine of each vector with its nearest neighbour."""
    return float((vectors @ vectors.T).fill_diagonal_(-1).amax(1).mean())


def set_topics(router: TopicRouter, topics: Sequence[Topic], classes: Sequence[int]) -> None:
    saved = [asdict(replace(own, centres=len(own.centres))) for own in topics]  # type: ignore[arg-type]
    router.settings = router.settings | {"topics": saved, "classes": list(classes)}
    router.centres = torch.cat([own.centres for own in topics])


class TopicFitter:
    """Reads each text once, however often it is asked for."""

    def __init__(self, router: TopicRouter, embed: Embed, words: Mapping[str, int]) -> None:
        self.router, self._embed, self.words = router, embed, words
        self._states: dict[str, Tensor] = {}
        public = self.states(public_prompts()[0])
        # A router that has its background keeps it, so that its other topics stay as they are.
        is_new = not len(router.everyday)
        if is_new:
            router.mean = normalize(public, dim=-1).mean(0)
        self.public = router.place(public)
        if is_new:
            router.everyday = as_int8(group_means(self.public, len(self.public)))
            router.follow_ups = as_int8(router.place(self.states(follow_ups())))
            counts = {"everyday": len(router.everyday), "follow_ups": len(router.follow_ups)}
            router.settings = router.settings | counts

    def embed(self, texts: list[str]) -> Tensor:
        if new := sorted(set(texts) - self._states.keys()):
            self._states |= dict(zip(new, self._embed(new).float().cpu(), strict=True))
        return torch.stack([self._states[text] for text in texts])

    def states(self, texts: Sequence[str]) -> Tensor:
        return self.embed([excerpts(text.strip(), self.words)[0] for text in texts])

    def excerpts_of(self, conversation: Conversation) -> tuple[str, ...]:
        turns = [text for role, text in self.router.turns(conversation) if role == "user" and text]
        return tuple(own for text in turns[:MAX_TURNS] for own in excerpts(text, self.words))

    def example_vectors(self, conversations: Sequence[Conversation]) -> Tensor:
        """One vector for each distinct example, weighted to what resembles the other examples.

        That picks the instruction out of a document, and the request out of a dialogue.
        """
        distinct = sorted(set(map(self.excerpts_of, conversations)) - {()}) or [("",)]
        placed = self.router.place(self.embed([text for own in distinct for text in own]))
        pieces = placed.split([len(own) for own in distinct])
        vectors = normalize(torch.stack([piece.mean(0) for piece in pieces]))
        for _ in range(3):
            others = zip(pieces, normalize(vectors.sum(0) - vectors), strict=True)
            vectors = torch.stack([(10 * own @ rest).softmax(0) @ own for own, rest in others])
            vectors = normalize(vectors)
        return vectors

    def topic(
        self, name: str, conversations: Sequence[Conversation], description: str | None
    ) -> Topic:
        topic = Topic(name, self.router.centres[:0], offset=0.0, spread=0.0)
        if conversations:
            vectors = self.example_vectors(conversations)
            if len(vectors) < GROUP:
                # Too few to hide among each other, so the nearest public prompts stand in.
                vectors = self.public[(self.public @ vectors.mean(0)).topk(GROUP).indices]
            centres = as_int8(group_means(vectors, MOST_CENTRES))
            topic = replace(topic, centres=centres, general=self._is_general(vectors))
        return self.described(self._with_systems(topic, conversations), description)

    def described(self, topic: Topic, description: str | None) -> Topic:
        """The topic with this description in place of any that it had."""
        centres = of_prompts = topic.centres[:-1] if topic.description else topic.centres
        if description:
            centres = torch.cat([centres, as_int8(self.router.place(self.states([description])))])
        middle, high = closeness(self.public, centres).quantile(torch.tensor([0.5, 0.9])).tolist()
        return replace(
            topic,
            centres=centres,
            description=description,
            offset=round(middle, 4),
            spread=round(high - middle, 4),
            gain=1.0 if len(of_prompts) else DESCRIPTION_GAIN,
        )

    def _is_general(self, vectors: Tensor) -> bool:
        sample = vectors[:: max(1, len(vectors) // 100)][:100]
        if len(sample) < GENERAL_PROMPTS:
            return False
        return kinship(sample) < GENERAL_KINSHIP * kinship(self.public[: len(sample)])

    def _with_systems(self, topic: Topic, conversations: Sequence[Conversation]) -> Topic:
        """A wrapper with words of its own says as much about a prompt as a system prompt does."""
        told = (
            own.system or (own.wrapper if own.wrapper and not is_generic(own.wrapper) else "")
            for own in conversations
        )
        systems = sorted(text for text in told if text and digest(text) not in STOCK_SYSTEMS)
        if not systems or len(systems) < SYSTEM_SHARE * len(conversations):
            return topic
        usual = Counter(map(digest, systems)).most_common(MOST_SYSTEMS)
        bits = signature(self.router.place(self.states(systems)).mean(0))
        return replace(
            topic,
            system_digests=sorted(own for own, _ in usual),
            system_signature=f"{bits:0{SIGNATURE_BITS // 4}x}",
        )

    def nearest_public(self, topic: Topic) -> list[str]:
        """The everyday prompts, those most like the topic first."""
        order = closeness(self.public, topic.centres).argsort(descending=True, stable=True)
        prompts = public_prompts()[0]
        return [prompts[index] for index in order.tolist()]
