"""Make up pools of experts, each with prompts to learn from and other requests to be asked."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from texts import read

from mediator_hf.routing.public_text import public_prompts

BASE = "base"

ByExpert = dict[str, list[str]]


@dataclass
class Episode:
    """The experts learn their `train` prompts, or only their `descriptions`.

    The requests in `asked` that are for none of them are under "base". If some experts do
    something to a text, `pasted` has such texts.
    """

    train: ByExpert
    asked: ByExpert
    weight: float = 1.0
    descriptions: dict[str, str] | None = None
    pasted: list[str] | None = None


def joined(groups: Sequence[Sequence[str]]) -> list[str]:
    return [text for group in groups for text in group]


def domain_pool(draw: random.Random, domains: Sequence[str], is_narrow: bool) -> Episode:
    """Give each expert a domain. Its prompts cover all of that thinly, or a few needs plainly."""
    episode = Episode({}, {})
    for domain in domains:
        needs = read("needs")[domain]
        if is_narrow:
            plainest = draw.randint(3, 4)
            chosen = draw.sample(needs, draw.randint(2, 6))
            groups = [sorted(g, key=lambda text: len(text) * draw.uniform(1, 3)) for g in chosen]
            train, asked = (joined([g[part] for g in groups]) for part in _halves(plainest))
        else:
            texts = draw.sample(joined(needs), len(joined(needs)))
            train, asked = (texts[part] for part in _halves(draw.choice((5, 10, 30, 30, 60))))
        episode.train[domain], episode.asked[domain] = train, asked[:12]
    return episode


def _halves(first: int) -> tuple[slice, slice]:
    return slice(first), slice(first, None)


def need_pool(draw: random.Random, domains: Sequence[str], count: int) -> Episode:
    """Give each of many experts one need, so that most have close neighbours."""
    needs = [group for domain in domains for group in read("needs")[domain]]
    groups = [draw.sample(group, len(group)) for group in draw.sample(needs, count)]
    train, asked = (
        {str(number): group[part] for number, group in enumerate(groups)} for part in _halves(5)
    )
    return Episode(train, asked)


def pasting_pool(draw: random.Random) -> Episode:
    """Put an expert or two that do something to a pasted text beside experts on subjects."""
    episode = domain_pool(draw, draw.sample(list(read("needs")), 3), is_narrow=False)
    tasks = read("pasting")["tasks"]
    names, count = draw.sample(list(tasks), len(tasks)), draw.randint(1, 2)
    for name in names[:count]:
        # The finder was trained on the wordings and the texts in even places.
        episode.train[name], episode.asked[name] = tasks[name][:8], tasks[name][9::2] * 3
    episode.asked[BASE] = [
        text for name in names[count:] for text in draw.sample(tasks[name][1::2], 2)
    ]
    return replace(episode, weight=1.5, pasted=read("pasting")["texts"][1::2])


def exam_pool(draw: random.Random) -> Episode:
    """Give each expert a wide subject in one style, beside everyday questions that sound alike."""
    written, count = read("pools_large"), draw.choice((20, 60, 150, 150))
    episode = Episode({}, {BASE: draw.sample(written["everyday"], 50)})
    for name in draw.sample(list(written["experts"]), draw.choice((1, 2, 3, 3, 4))):
        usual, casual = (written["experts"][name][style] for style in ("usual", "casual"))
        usual = draw.sample(usual, len(usual))
        episode.train[name], episode.asked[name] = usual[:count], usual[-16:] + casual[:12]
    return episode


def wide_pool(draw: random.Random, domains: Sequence[str]) -> Episode:
    """Give each of a few experts up to three unrelated domains, and most of their requests."""
    episode, waiting = Episode({}, {}), list(domains)
    for number in range(draw.choice((2, 3, 4, 6))):
        texts = [t for _ in range(draw.randint(1, 3)) for t in joined(read("needs")[waiting.pop()])]
        draw.shuffle(texts)
        episode.train[str(number)] = texts[: draw.choice((30, -14))]
        episode.asked[str(number)] = texts[-14:]
    episode.asked[BASE] = draw.sample([t for d in waiting for t in joined(read("needs")[d])], 40)
    return episode


def with_other_languages(episode: Episode, draw: random.Random, is_understood: bool) -> Episode:
    """Add foreign requests for no expert, and for the experts too if the encoder understands."""
    foreign, asked = read("needs_foreign"), dict(episode.asked)
    if not (has_domains := episode.train.keys() <= foreign.keys()) and is_understood:
        return episode
    others = joined([foreign[name] for name in foreign if name not in episode.train])
    asked[BASE] = asked[BASE] + draw.sample(others, len(asked[BASE]) // 4)
    for name in episode.train if has_domains and is_understood else ():
        asked[name] = asked[name] + draw.sample(foreign[name], len(asked[name]) // 3)
    return replace(episode, asked=asked)


def episodes(seed: int, count: int, is_multilingual: bool) -> Iterator[Episode]:
    """Yield the written pools, whole and in part, and then drawn ones, `count` of them plain."""
    draw = random.Random(seed)
    for name, pool in (read("pools_desks") | read("pools_tasks")).items():
        train, asked = pool["train"], pool["test"]
        if is_multilingual and (more := pool.get("in_its_language")):
            asked = {name: texts + more.get(name, []) for name, texts in asked.items()}
        yield Episode(train, asked, 2.0)
        if name in read("pools_desks"):
            yield Episode({name: draw.sample(train[name], 5) for name in train}, asked, 0.4)
            [only] = draw.sample(list(train), 1)
            yield Episode({only: train[only]}, {key: asked[key] for key in (only, BASE)}, 0.3)
            lines = {name: ", ".join([name, *draw.sample(train[name], 2)]) for name in train}
            yield Episode({}, asked, 0.3, lines)
    yield from (pasting_pool(draw) for _ in range(count // 8))
    for _ in range(count // 4):
        yield with_other_languages(exam_pool(draw), draw, is_multilingual)
        yield wide_pool(draw, draw.sample(list(read("needs")), len(read("needs"))))
    for _ in range(count):
        domains = draw.sample(list(read("needs")), len(read("needs")))
        is_narrow = draw.random() < 0.35
        if draw.random() < 0.25:
            experts = draw.choice((8, 25, 80, 150))
            used = draw.randint(experts // 12 + 1, max(6, experts // 6))
            episode = need_pool(draw, domains[:used], experts)
        else:
            used = draw.choice((1, 2, 3, 4, 6, 8, 8, 12, 20))
            episode = domain_pool(draw, domains[:used], is_narrow)
        others = [text for domain in domains[used:] for text in joined(read("needs")[domain])]
        episode.asked[BASE] = draw.sample(others, 40)
        if used <= 4:
            episode.asked[BASE] += draw.sample(public_prompts()[1], 15)
        # A foreign request may be for a need that a narrow expert lacks.
        yield episode if is_narrow else with_other_languages(episode, draw, is_multilingual)
