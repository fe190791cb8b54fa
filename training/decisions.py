"""Train the judge, the weigher and the gate in turn, each on the decisions of those before it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from episodes import BASE, Episode, domain_pool, episodes
from texts import Dialogue, dialogues, needs, read
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from turns import PLAIN_PASTING, TurnWriter, with_slips

from mediator_hf.routing.public_text import public_prompts
from mediator_hf.routing.regression import Course, with_pinned_obeyed
from mediator_hf.routing.teaching import Teacher
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.route_networks import RouteNetworks, reading_features
from mediator_hf.runtime.topic_scores import Topic
from mediator_hf.runtime.tracking import Tracker

# Only the likeliest few topics of a text matter to the loss.
RIVALS = 8
IMPOSSIBLE = -50.0
DRAWN_POOLS, WRAPPED_FOR_EACH = 70, 36
# The share of prompts for no expert falls from this, and has halved at this many experts.
OFF_TOPIC_SHARE, HALVING_EXPERTS = 0.42, 4
# This is the place among the judge's features of the chance that a text is not English.
IS_FOREIGN = -1
PENALTY, BEND_PENALTY = 1e-4, 2e-3
# The gate's pools have up to this many topics.
GATE_TOPICS = 8


def minimise(network: nn.Module, loss: Callable[[], Tensor]) -> float:
    """Train a scorer by L-BFGS, and return its last loss."""
    weights = list(network.requires_grad_().parameters())
    torch.manual_seed(0)
    for weight in weights:
        nn.init.normal_(weight, std=0.05)
    optimizer = torch.optim.LBFGS(
        weights, max_iter=400, history_size=50, line_search_fn="strong_wolfe"
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        sizes = [sum(w.square().sum() for w in part.parameters()) for part in network.children()]
        (total := loss() + PENALTY * sizes[0] + BEND_PENALTY * sizes[1]).backward()
        return total

    optimizer.step(step)
    network.requires_grad_(False)
    return round(float(loss()), 4)


def chat(*texts: str) -> Conversation:
    return Conversation(tuple((("user", "assistant")[n % 2], t) for n, t in enumerate(texts)))


def tracker_for(teacher: Teacher, networks: RouteNetworks, episode: Episode) -> Tracker:
    """Fit an episode's topics as a merge would, and return a tracker that uses the `networks`."""
    topics: list[Topic] = []
    lessons = {}
    for name, texts in episode.train.items():
        topic, lessons[name] = teacher.prompted(teacher.blank_topic(name), list(map(chat, texts)))
        topics.append(replace(topic, general=False))
    for name, line in (episode.descriptions or {}).items():
        topics.append(teacher.described(teacher.blank_topic(name), line))
    topics = Course(topics, lessons).taught() if lessons else with_pinned_obeyed(topics)
    return replace(teacher.tracker(topics), networks=networks)


def place_of(tracker: Tracker, name: str) -> int:
    """Return a topic's place in a belief, which is the last one if there is no such topic."""
    names = [topic.name for topic in tracker.scorer.topics]
    return names.index(name) if name in names else len(names)


def weighted(episode: Episode) -> list[tuple[str, str, float]]:
    """Return each asked text with its expert and its weight in the loss."""
    experts, off_topic = len(episode.asked) - 1, len(episode.asked[BASE])
    share = OFF_TOPIC_SHARE / (1 + experts / HALVING_EXPERTS)
    in_scope = sum(map(len, episode.asked.values())) - off_topic
    return [
        (
            text,
            name,
            episode.weight * (share / off_topic if name == BASE else (1 - share) / in_scope),
        )
        for name, texts in episode.asked.items()
        for text in texts
    ]


class Trainer:
    """A trainer fits the `networks` to embeddings of one family, which the `teachers` make.

    Only the judge depends much on the encoder, so the others learn from the first teacher alone.
    """

    def __init__(
        self, networks: RouteNetworks, teachers: Sequence[Teacher], is_multilingual: bool
    ) -> None:
        self.networks, self.teachers, self.is_multilingual = networks, teachers, is_multilingual
        self.pools = [
            (teacher, episode, tracker_for(teacher, networks, episode))
            for teacher in teachers
            for episode in episodes(0, DRAWN_POOLS, is_multilingual)
        ]

    def train_judge(self) -> float:
        """Teach the judge on bare requests."""
        features, right, weights = [], [], []
        for teacher, episode, tracker in self.pools:
            texts, names, shares = zip(*weighted(episode), strict=True)
            languages = torch.stack([teacher.find(text).languages for text in texts])
            seen = tracker.scorer.features(teacher.vectors(texts), languages)
            wanted = torch.tensor([place_of(tracker, name) for name in names])[:, None]
            places = torch.arange(seen.shape[1])
            # The right topic is always among the rivals, and comes first.
            ranks = seen[..., 0] + seen[..., 1] + 100 * (places == wanted)
            rivals = ranks.topk(min(RIVALS, len(places))).indices
            features += seen.gather(1, rivals[..., None].expand(-1, -1, seen.shape[2]))
            right += [RIVALS if name == BASE else 0 for name in names]
            weights += shares
        absent = pad(torch.arange(RIVALS) >= torch.tensor([[len(f)] for f in features]), (0, 1))
        inputs, weight = pad_sequence(features, batch_first=True), torch.tensor(weights)
        targets = torch.tensor(right)[:, None]
        # A user's own encoder of this family may know other languages, though the teachers do not.
        if not self.is_multilingual:
            inputs[..., IS_FOREIGN] = 0

        def loss() -> Tensor:
            logits = self.networks.judged(inputs).masked_fill(absent, IMPOSSIBLE)
            return -logits.log_softmax(1).gather(1, targets)[:, 0] @ weight / weight.sum()

        return minimise(self.networks.judge, loss)

    def train_weigher(self) -> float:
        """Teach the weigher on bare, misspelt and wrapped requests. The wrappers are new."""
        described, logits, right, weights = [], [], [], []
        for teacher, episode, tracker in self.pools:
            if episode.weight < 1 or teacher is not self.teachers[0]:
                continue
            texts, names, shares = zip(*_dressed(episode), strict=True)
            requests = [teacher.find(text) for text in texts]
            seen = tracker.evidence(requests)
            for request, evidence, name, share in zip(requests, seen, names, shares, strict=True):
                if len(request.readings) > 1:
                    found = evidence.logits
                    described.append(reading_features(request))
                    right.append(found.softmax(1)[:, place_of(tracker, name)])
                    # The other topics are folded into a few, so that all pools have one shape.
                    best = pad(found[:, :-1], (RIVALS, 0), value=IMPOSSIBLE).topk(RIVALS).values
                    logits.append(pad(best, (0, 1)))
                    weights.append(share)
        absent = pad_sequence([torch.zeros_like(r) for r in right], True, IMPOSSIBLE)
        inputs = [pad_sequence(rows, batch_first=True) for rows in (described, logits)]
        chances, weight = pad_sequence(right, batch_first=True), torch.tensor(weights)

        def loss() -> Tensor:
            shares = (self.networks.reading_weights(*inputs) + absent).softmax(1)
            # The constant forgives a request that no reading gets right.
            return -((shares * chances).sum(1) + 0.02).log() @ weight / weight.sum()

        return minimise(self.networks.weigher, loss)

    def train_gate(self) -> float:
        """Teach the gate on dialogues that the finder has not seen, some ending in a note."""
        rows = list(self._dialogue_rows(self.teachers[0]))
        chances, described, right = (
            pad_sequence(list(column), batch_first=True) for column in zip(*rows, strict=True)
        )
        scored = right.sum(-1)[:, 1:]

        def loss() -> Tensor:
            belief, hits = chances[:, 0], []
            for at in range(1, chances.shape[1]):
                change = self.networks.changing(belief, chances[:, at], described[:, at])
                belief = torch.lerp(belief, chances[:, at], change)
                hits.append((belief * right[:, at]).sum(1))
            return -((torch.stack(hits, 1) + 0.02).log() * scored).sum() / scored.sum()

        return minimise(self.networks.gate, loss)

    def _dialogue_rows(self, teacher: Teacher) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the chances, the gate's features and the right topic of each dialogue's turns."""
        draw, writer = random.Random(0), TurnWriter(1)
        waiting, openings = dialogues("dialogues_unseen"), defaultdict[str | None, list](list)
        for dialogue in dialogues("dialogues_booking", "dialogues_help"):
            for at, (text, domain) in enumerate(dialogue):
                if not at or domain != dialogue[at - 2][1]:
                    openings[domain].append(text)
        while waiting:
            # A pool has the domains of one dialogue, and serves any others that it happens to suit.
            spoken = sorted({domain for _, domain in waiting[-1]} & read("needs").keys())
            common = [
                d for each in draw.choices(waiting, k=12) for _, d in each if d in read("needs")
            ]
            ranked = dict.fromkeys([*spoken, *common, *read("needs")])
            domains = list(ranked)[: draw.randint(3, GATE_TOPICS)]
            episode = domain_pool(draw, domains, is_narrow=False)
            # Most pools learn from the openings of other dialogues too, as real ones would.
            for domain in domains if draw.random() < 0.8 else ():
                like = openings[domain]
                episode.train[domain] += draw.sample(like, min(len(like), 30))
            tracker = tracker_for(teacher, self.networks, episode)
            known = {*domains, None, "none"}
            suited = [each for each in waiting[:-1] if {domain for _, domain in each} <= known]
            for dialogue in [waiting[-1], *draw.sample(suited, min(len(suited), 12))]:
                waiting.remove(dialogue)
                yield _gate_row(tracker, dialogue)
                yield _gate_row(tracker, _interrupted(dialogue, episode, writer))


def _interrupted(dialogue: Dialogue, episode: Episode, writer: TurnWriter) -> Dialogue:
    """Cut a dialogue short with a client's note, or with a request on something else."""
    draw = writer.draw
    last = draw.randrange(0, min(5, len(dialogue)), 2)
    note = writer.expanded(draw.choice(read("wrappers_unseen")["notes_alone"]))
    other = draw.choice(list(episode.asked))
    endings = (
        (note, dialogue[last][1]),
        (draw.choice(episode.asked[other]), other),
        (draw.choice(public_prompts()[1]), BASE),
    )
    reply = dialogue[last + 1 : last + 2] or [("One moment.", None)]
    return [*dialogue[: last + 1], *reply, *draw.choices(endings, (1, 2, 2))]


def _gate_row(tracker: Tracker, dialogue: Dialogue) -> tuple[Tensor, Tensor, Tensor]:
    turns = tracker.turns(chat(*(text for text, _ in dialogue)))
    seen = tracker.evidence([turn.request for turn in turns])
    weighed = [tracker.weighed(*pair, 0.0) for pair in zip(turns, seen, strict=True)]
    described = [tracker.described(now, weighed[at - 1]) for at, now in enumerate(weighed)]
    chances = torch.stack([each.chances for each in weighed])
    right = torch.zeros_like(chances)
    for at, turn in enumerate(turns):
        if (domain := dialogue[turn.position][1]) is not None:
            right[at, place_of(tracker, domain)] = 1
    missing = (GATE_TOPICS + 1 - chances.shape[1], 0)
    return pad(chances, missing), torch.stack(described), pad(right, missing)


def _dressed(episode: Episode) -> Iterator[tuple[str, str, float]]:
    """Yield an episode's requests as they are, and a sample of them misspelt and in wrappers."""
    rows = weighted(episode)
    yield from rows
    if episode.weight <= 1:
        return
    writer = TurnWriter(rows[0][0])
    draw, layouts = writer.draw, dict(read("wrappers_unseen"))
    del layouts["notes_alone"], layouts["pasted"]
    if episode.pasted:
        layouts = {"pasted": [*PLAIN_PASTING] * 4 + read("wrappers_unseen")["pasted"]}
        writer.passages = episode.pasted
        rows = [row for row in rows if row[0] not in needs()]
    # A distracting text matters most when it is another expert's.
    writer.short = [text for text, _, _ in rows]
    for text, name, _ in draw.choices(rows, [row[2] for row in rows], k=WRAPPED_FOR_EACH):
        kind = draw.choice(list(layouts))
        layout = draw.choice(layouts[kind])
        if kind == "vague":
            layout = layout.replace("<<question>>", "<<request>>")
        turn = writer.expanded(layout).replace("<<request>>", writer.retyped(text))
        yield turn, name, episode.weight / WRAPPED_FOR_EACH
        if draw.random() < 0.3:
            yield with_slips(text, draw), name, episode.weight / WRAPPED_FOR_EACH
