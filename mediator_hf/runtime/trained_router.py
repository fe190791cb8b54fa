"""The default router finds the request in a conversation, and scores it against each expert."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .configuration_mediator import MediatorConfig
from .conversation_routing import ConversationRouter, Embed, Finding, directions
from .conversations import Conversation
from .errors import RepositoryError
from .request_finder import Request
from .route_networks import RouteNetworks
from .router_files import PAGE_TOPICS, later_pages
from .spelling import with_repairs
from .topic_scores import PRODUCTS, Topic, TopicScorer
from .tracking import Tracker

# A topic's settings say how many rows it has in each of these buffers.
ROW_FIELDS = ("centroids", "pinned")


class TrainedRouter(ConversationRouter):
    """`network_codes` and `network_steps` are the packed `RouteNetworks`.

    `centroids` and `pinned` hold each topic's rows in turn, as many as its settings say. Its
    regression is its int8 `weights` times its `steps`. These four buffers hold the first page of
    topics, and each of the `pages` has four more. The `follow_up_probe` is a linear function, with
    its intercept last, that tells public follow-ups from requests.
    """

    kind = "trained"
    network_codes: Tensor
    network_steps: Tensor
    follow_up_probe: Tensor
    centroids: Tensor
    pinned: Tensor
    weights: Tensor
    steps: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size, settings["second_state"], settings["whitening"])
        # This holds what is worked out from the buffers, where torch will not save or move it.
        self.unpacked: dict[str, Any] = {}
        with torch.device("meta"):
            sizes = [each.numel() for each in RouteNetworks(**settings["finder"]).parameters()]
        self.allocate(network_steps=(len(sizes),), follow_up_probe=(self.size + 1,))
        self.allocate(torch.int8, network_codes=(sum(sizes),))
        self.pages = nn.ModuleDict({str(number): nn.Module() for number in later_pages(settings)})
        for page, topics in self.paged(settings["topics"]):
            shapes: dict[str, tuple[int, ...]] = {
                name: (sum(topic[name] for topic in topics), self.size) for name in ROW_FIELDS
            }
            shapes["weights"] = len(topics), 2, (1 + PRODUCTS) * self.size
            for name, shape in shapes.items():
                page.register_buffer(name, torch.zeros(shape, dtype=torch.int8))
            page.register_buffer("steps", torch.zeros(len(topics), 2, dtype=torch.float32))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.unpacked.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def paged(self, topics: Sequence[Any]) -> Iterator[tuple[Any, Sequence[Any]]]:
        """Yield the module of each page, with its part of the `topics`."""
        for number, page in enumerate([self, *self.pages.values()]):
            yield page, topics[number * PAGE_TOPICS : (number + 1) * PAGE_TOPICS]

    @property
    def topics(self) -> list[Topic]:
        """The topics of the settings, each with its rows of the buffers."""
        topics = []
        for page, saved in self.paged(self.settings["topics"]):
            rows = {
                name: getattr(page, name).cpu().split([topic[name] for topic in saved])
                for name in ROW_FIELDS
            }
            rows["weights"] = page.weights.cpu() * page.steps.cpu()[..., None]
            topics += [
                Topic(**topic | {name: rows[name][at] for name in rows})
                for at, topic in enumerate(saved)
            ]
        return topics

    @property
    def networks(self) -> RouteNetworks:
        if "networks" not in self.unpacked:
            # Building them must not use up the caller's seeded random numbers.
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                blank = RouteNetworks(**self.settings["finder"]).float()
                self.unpacked["networks"] = blank.unpack(self.network_codes, self.network_steps)
        return self.unpacked["networks"]

    def prepare(self, config: MediatorConfig) -> None:
        super().prepare(config)
        try:
            with torch.device("cpu"):
                self.scorer().features(directions(self.anchors[:1]), self.find("a").languages[None])
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RepositoryError(f"config.json: router is not valid: {error!r}") from error

    def find(self, turn: str) -> Request:
        """Return a turn's readings, with a repaired one if the likeliest has slips of typing."""
        request = self.networks.finder.find(turn)
        first = request.readings[0]
        if (repaired := with_repairs(first.text, self.words)) != first.text:
            request.readings.append(first._replace(text=repaired, is_repaired=True))
        return request

    def scorer(self, topics: Sequence[Topic] | None = None) -> TopicScorer:
        """Return a scorer of the `topics`, or of the stored ones."""
        if topics is not None:
            return TopicScorer(
                topics, directions(self.anchors), self.settings["finder"]["languages"]
            )
        if "scorer" not in self.unpacked:
            self.unpacked["scorer"] = self.scorer(self.topics)
        return self.unpacked["scorer"]

    def tracker(
        self,
        scorer: TopicScorer,
        find: Callable[[str], Request],
        embed: Embed,
        wrapped: Collection[str],
    ) -> Tracker:
        return Tracker(
            networks=self.networks,
            scorer=scorer,
            follow_ups=directions(self.follow_ups),
            follow_up_probe=self.follow_up_probe.cpu(),
            find=find,
            vectors_of=lambda texts: self.place(embed(texts)),
            boilerplate=self.settings["boilerplate"],
            wrapped=wrapped,
        )

    def follow(
        self, conversations: Sequence[Conversation], embed: Embed, wrapped: Collection[str]
    ) -> list[Finding]:
        return self.tracker(self.scorer(), self.find, embed, wrapped).follow(conversations)
