"""Check at start-up that an engine applies adapters to every kind of layer that has deltas.

Engines skip what they cannot adapt, at most with a line in their log, and what they can adapt
depends on the version, the flags and the model's family.
"""

from collections.abc import Awaitable, Callable, Sequence

from mediator_hf.runtime.errors import OptionError

PROMPT = list(range(20, 36))
TOP = 5
# A probe that is applied moves log-probabilities by far more.
NOISE = 1e-3

# It returns the likeliest next tokens' log-probabilities, under the probe of a kind or under none.
Scorer = Callable[[str | None], Awaitable[dict[int, float]]]


async def check_adapted(title: str, kinds: Sequence[str], score: Scorer) -> None:
    """Raise OptionError if the probe of any of these `kinds` leaves the engine's scores alone."""
    plain = await score(None)

    def unchanged(scores: dict[int, float]) -> bool:
        return scores.keys() == plain.keys() and all(
            abs(scores[token] - plain[token]) < NOISE for token in plain
        )

    if ignored := [kind for kind in kinds if unchanged(await score(kind))]:
        raise OptionError(
            f"{title} would ignore the deltas on {', '.join(ignored)}, with this model and these "
            "flags. --engine transformers runs them all."
        )
