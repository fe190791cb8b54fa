"""Train the request finder on generated turns."""

import random
import re
from collections import Counter, defaultdict
from functools import cache

import torch
from texts import needs, read
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, dropout
from tqdm import tqdm
from turns import Turn, TurnWriter

from mediator_hf.privacy.languages import language
from mediator_hf.runtime.request_finder import (
    SEGMENT,
    TURN_KINDS,
    RequestFinder,
    edge_features,
    word_features,
)

BATCH, LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 48, 6e-3, 0.1, 0.15
# Hiding features makes the finder lean on position and punctuation, as it must on new words.
HIDDEN_FEATURES = 0.25
# So does swapping this share of the longer words for others, in this many ways for each segment.
SWAPPED_WORDS, VARIANTS = 0.6, 4
LONG_WORD = re.compile(r"[a-z]{4,}")


@cache
def subject_words() -> tuple[set[str], list[str]]:
    """Return the commonest words, which give a sentence its shape, and a list of the others."""
    counts = Counter(word for text in needs() for word in LONG_WORD.findall(text))
    ranked = [word for word, _ in counts.most_common()]
    return set(ranked[:100]), ranked[100:]


@cache
def features(segment: str, variant: int = 0) -> tuple[Tensor, Tensor]:
    if variant:
        (kept, others), draw = subject_words(), random.Random(f"{variant}{segment}")

        def swapped(word: re.Match[str]) -> str:
            stays = word[0] in kept or draw.random() > SWAPPED_WORDS
            return word[0] if stays else draw.choice(others)

        segment = LONG_WORD.sub(swapped, segment)
    return torch.tensor(word_features(segment)), torch.tensor(edge_features(segment))


def labelled(turn: Turn) -> tuple[list[str], list[float]]:
    """Return a turn's segments, with the share of the request in each, or of each in it."""
    segments, shares = [], []
    for found in SEGMENT.finditer(turn.text):
        start, stop = found.start(), found.start() + len(found[0].rstrip())
        shared = max(0, min(stop, turn.stop) - max(start, turn.start))
        segments.append(found[0])
        shares.append(shared / max(1, min(stop - start, turn.stop - turn.start)))
    return segments, shares


def batches(writer: TurnWriter, count: int) -> list[list[tuple[list[str], list[float], str]]]:
    """Return batches of turns that have equally many segments, so that none needs padding."""
    by_length = defaultdict(list)
    for turn in (writer.turn() for _ in range(count)):
        segments, shares = labelled(turn)
        by_length[len(segments)].append((segments, shares, turn.kind))
    found = [
        rows[at : at + BATCH] for rows in by_length.values() for at in range(0, len(rows), BATCH)
    ]
    writer.draw.shuffle(found)
    return found


def pooled(finder: RequestFinder, bags: list[Tensor], hidden: float) -> Tensor:
    """Return the mean of each bag's rows, with a share of them hidden."""
    lengths, rows = torch.tensor([len(bag) for bag in bags]), torch.cat(bags)
    bag_of_row = torch.arange(len(bags)).repeat_interleave(lengths)
    shown = torch.rand(len(rows)) >= hidden
    counts = bag_of_row[shown].bincount(minlength=len(bags))
    return finder.table(rows[shown] % finder.table.num_embeddings, counts.cumsum(0) - counts)


def language_samples(writer: TurnWriter) -> list[list[str]]:
    """Return texts in each language, English first. Runs of common words fill in the rest."""
    samples = []
    for code, texts in read("languages").items():
        # The words of whole requests bring the short ones that every sentence has.
        words = sorted(language(code).words) + " ".join(texts["requests"] * 4).split()
        runs = [" ".join(writer.draw.sample(words, writer.draw.randint(3, 8))) for _ in range(1500)]
        real = [*texts["requests"], *texts["follow_ups"], *texts["passages"]] * 10
        english = [text for text in writer.short + writer.long * 3 if text.isascii()]
        samples.append(english if code == "en" else real + runs)
    return samples


def trained_finder(buckets: int, width: int, turns: int) -> RequestFinder:
    torch.manual_seed(0)
    writer, draw = TurnWriter(0), random.Random(0)
    samples, steps = language_samples(writer), batches(writer, turns)
    finder = RequestFinder(buckets, width, len(samples))
    torch.nn.init.normal_(finder.table.weight, std=0.1)
    groups = [
        {"params": finder.table.parameters(), "lr": 5 * LEARNING_RATE, "weight_decay": 0.01},
        {"params": [weight for name, weight in finder.named_parameters() if "table" not in name]},
    ]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, len(steps), pct_start=0.05)
    for batch in tqdm(steps, "Finder", disable=None):
        segments, shares, kinds = zip(*batch, strict=True)
        # The kind of a turn is told by whether it has a subject, so a follow-up keeps its words.
        variants = [0 if kind == "follow-up" else draw.randrange(VARIANTS) for kind in kinds]
        seen = [
            features(each, n) for turn, n in zip(segments, variants, strict=True) for each in turn
        ]
        words, edges = zip(*seen, strict=True)
        parts = [pooled(finder, list(bags), HIDDEN_FEATURES) for bags in (words, edges)]
        inputs = dropout(torch.cat(parts, dim=1), DROPOUT).unflatten(0, (len(batch), -1))
        belongs, logits = finder(inputs)
        loss = binary_cross_entropy_with_logits(belongs, torch.tensor(shares), reduction="sum")
        labels = torch.tensor([TURN_KINDS.index(kind) for kind in kinds])
        loss = (loss + cross_entropy(logits, labels, reduction="sum")) / BATCH

        # Half of these are English, since most prompts are.
        spoken = [draw.choice((0, draw.randrange(len(samples)))) for _ in range(BATCH)]
        bags = [features(draw.choice(samples[number]))[0] for number in spoken]
        guessed = finder.languages(pooled(finder, bags, HIDDEN_FEATURES))
        (loss + cross_entropy(guessed, torch.tensor(spoken))).backward()
        torch.nn.utils.clip_grad_norm_(finder.parameters(), 2.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return finder.eval().requires_grad_(False)
