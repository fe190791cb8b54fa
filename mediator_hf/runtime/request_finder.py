"""Find the request in a user's turn, among passages, notes, greetings and quotations.

The turn is cut into segments at its punctuation. A small recurrent network reads the hashed words
of each, so it needs no tokenizer, and its time grows in proportion to the turn's length.
"""

import zlib
from bisect import bisect
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex
import torch
from torch import Tensor, nn

# A turn asks something new, continues the last topic, or is only a client's note.
TURN_KINDS = ("request", "follow-up", "note")
# The encoder reads about this many characters.
REQUEST_CHARACTERS = 600
# The encoder's time is spent on at most this many sentences of a turn, and on no lesser chance.
SENTENCES, LEAST_CHANCE = 3, 0.02

_OPENING = r"""(?<=\s)(?:["“„«'‘\[(]|-{1,4}\s|[–—|]\s)|[「『]|<(?=/?\w)"""  # noqa: RUF001
_CLOSING = (
    r"""[.?!…:;,؟،।"”»’'\])]{1,4}(?=\s)|[。？！：，、」』]{1,4}"""  # noqa: RUF001
    r"""|(?<=[\w"/])>|"[:,](?=")|\\n"""
)
SEGMENT = regex.compile(rf"\S(?:(?!{_OPENING}|{_CLOSING}).){{0,300}}(?:{_CLOSING})?\s*")
# Each character of a script that has no spaces is a token by itself.
TOKEN = regex.compile(r"(?V1)[\p{L}\p{M}--\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,20}|\p{N}+|\S")


class Reading(NamedTuple):
    """A reading is a `text` that may be a turn's request.

    By the finder's chances, it holds the share `recall` of the request, the share `precision` of it
    is request, and its likeliest segment has the chance `best`.
    """

    text: str
    recall: float
    precision: float
    best: float
    is_repaired: bool = False


class Request(NamedTuple):
    """The first of a turn's `readings` is the finder's own choice.

    `kinds` has a probability for each of `TURN_KINDS`, and `languages` one for each known language.
    """

    readings: list[Reading]
    kinds: Tensor
    languages: Tensor

    @property
    def is_new(self) -> bool:
        """Whether the turn more likely asks something new than not."""
        return bool(self.kinds[0] > 0.5)


def tokens(text: str) -> list[str]:
    """Return a text's words and marks in lower case, with 0 for each number."""
    return ["0" if token.isnumeric() else token for token in TOKEN.findall(text.lower())]


def hashed(feature: str) -> int:
    return zlib.crc32(feature.encode(errors="replace"))


@lru_cache(50_000)
def _spelling(token: str) -> list[int]:
    padded = f" {token} "
    return [hashed(token), *(hashed(padded[at : at + 3]) for at in range(len(token)))]


def word_features(text: str) -> list[int]:
    """Return the hashes of a text's words, of their letters in threes, and of the word pairs."""
    words = tokens(text)
    pairs = (hashed(f"{first} {second}") for first, second in pairwise(words))
    return [*(feature for word in words for feature in _spelling(word)), *pairs]


def edge_features(segment: str) -> list[int]:
    """Return the hashes of how a segment starts and ends, and of how long it is."""
    words, text = tokens(segment) or [""], segment.rstrip()
    features = (
        f"first {words[0]}",
        f"opening {words[:2]}",
        f"last {words[-1]}",
        f"closing {words[-2:]}",
        f"length {len(words).bit_length()}",
        f"case {text[:1].isupper()} {text[:1].isalpha()} {text.isupper()} {text[-1:].isalpha()}",
        f"gap {min(2, segment.count(chr(10)))} {segment[-1] == ' '}",
    )
    return [hashed(feature) for feature in features]


class RequestFinder(nn.Module):
    """The hashes share a table of `buckets` rows, each `width` wide."""

    def __init__(self, buckets: int, width: int, languages: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(buckets, width)
        self.recurrent = nn.LSTM(2 * width, width, 2, batch_first=True, bidirectional=True)
        self.belongs = nn.Sequential(nn.Linear(4 * width, width), nn.ReLU(), nn.Linear(width, 1))
        self.kinds = nn.Linear(2 * width, len(TURN_KINDS))
        self.languages = nn.Linear(width, languages)

    def pooled(self, bags: list[list[int]]) -> Tensor:
        """Return the mean of each bag's rows of the table, as [bags, width]."""
        starts = torch.tensor([0, *accumulate(map(len, bags[:-1]))])
        rows = torch.tensor([feature for bag in bags for feature in bag], dtype=torch.long)
        return self.table(rows % self.table.num_embeddings, starts)

    def forward(self, segments: Tensor) -> tuple[Tensor, Tensor]:
        """Read turns of equally many segments, shaped [turns, segments, 2 * width].

        Return the logit that each segment belongs to the request, and those of the turn's kinds.
        """
        states, _ = self.recurrent(segments)
        # A segment is judged beside the best that the rest of its turn has to offer.
        whole = states.amax(1, keepdim=True).expand_as(states)
        belongs = self.belongs(torch.cat([states, whole], dim=-1))[..., 0]
        request = (belongs.softmax(1)[..., None] * states).sum(1)
        return belongs, self.kinds(request)

    def find(self, turn: str) -> Request:
        """Return the readings of a turn. There is always one, if only its likeliest segment."""
        segments = SEGMENT.findall(turn) or [" "]
        words = self.pooled([word_features(segment) for segment in segments])
        edges = self.pooled([edge_features(segment) for segment in segments])
        belongs, kinds = self(torch.cat([words, edges], dim=1)[None])
        chances, kinds = belongs[0].sigmoid().clamp(min=1e-6).tolist(), kinds[0].softmax(0)
        found = readings(segments, chances, is_vague=bool(kinds[1] > LEAST_CHANCE))
        languages = self.languages(self.pooled([word_features(found[0].text)]))[0].softmax(0)
        return Request(found, kinds, languages)


def likeliest(places: Sequence[int], segments: list[str], chances: list[float]) -> list[int]:
    """Return the `places` that are about as likely as their best, as far as there is room."""
    order = sorted(places, key=lambda at: -chances[at])
    chosen, characters = [], 0
    for at in order:
        if chances[at] < chances[order[0]] / 3 or characters >= REQUEST_CHARACTERS:
            break
        chosen.append(at)
        characters += len(segments[at].rstrip())
    return sorted(chosen)


def readings(segments: list[str], chances: list[float], is_vague: bool) -> list[Reading]:
    """Return the likeliest segments together, the likeliest sentences alone, and the whole turn.

    The start of a long turn is worth reading only if the request `is_vague`, like "What is this?".
    """
    everything, lengths = range(len(segments)), [len(each.rstrip()) or 1 for each in segments]
    stops = [at + 1 for at in everything[:-1] if not segments[at].endswith(", ")]
    sentences = [range(*ends) for ends in pairwise([0, *stops, len(segments)])]
    ranked = sorted((max(chances[at] for at in each), each[0], each) for each in sentences)[::-1]
    alone = [each for best, _, each in ranked[:SENTENCES] if best > LEAST_CHANCE * ranked[0][0]]
    choices = [likeliest(places, segments, chances) for places in (everything, *alone)]
    if is_vague or sum(lengths) <= REQUEST_CHARACTERS:
        choices.append(list(everything[: bisect(list(accumulate(lengths)), REQUEST_CHARACTERS)]))

    def expected(places: Sequence[int]) -> float:
        return sum(chances[at] * lengths[at] for at in places)

    found: dict[str, Reading] = {}
    for places in choices:
        text = " ".join("".join(segments[at] for at in places).split())
        recall = expected(places) / expected(everything)
        precision = expected(places) / sum(lengths[at] for at in places)
        found.setdefault(text, Reading(text, recall, precision, max(chances[at] for at in places)))
    return list(found.values())
