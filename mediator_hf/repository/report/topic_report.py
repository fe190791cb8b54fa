"""Record a tuned topic's mix, and what it gained on rows that it did not learn from."""

from collections.abc import Callable, Mapping
from statistics import fmean

from pydantic import BaseModel

from mediator_hf.scoring.scores import Interval

# A coefficient of 1 is drawn as a bar of this many characters.
BAR_LENGTH = 20
CAVEAT = (
    "Each gain is measured on rows that the mix did not learn from, with a paired 95% interval. "
    "Those rows also decided whether to keep the mix, so a gain whose interval comes near 0 is "
    "likely to be smaller on new prompts. Only the prompts that reach a topic get its mix."
)


def mean_coefficients(coefficients: Mapping[str, float | list[float]]) -> dict[str, float]:
    """Return each expert's coefficient in a mix, or its mean over layers, the largest first."""
    means = {name: fmean(c) if isinstance(c, list) else c for name, c in coefficients.items()}
    return dict(sorted(means.items(), key=lambda pair: -pair[1]))


def mix_in_words(
    coefficients: Mapping[str, float | list[float]], label: Callable[[str], str] = str
) -> str:
    """Return a mix as a sum, in which `label` spells each expert's name."""
    terms = (f"{mean:.2f} {label(name)}" for name, mean in mean_coefficients(coefficients).items())
    return " + ".join(terms).replace("+ -", "- ") or "no expert"


class Comparison(BaseModel):
    """A `metric` on held-out rows, without a mix and with it. A fall in loss is a positive gain."""

    metric: str
    rows: int
    before: float
    after: float
    gain: Interval

    def shown(self, value: float | Interval, sign: str = "") -> str:
        return f"{value:{sign}z.3f}" if self.metric == "loss" else f"{value:{sign}z.1f}"

    def __str__(self) -> str:
        return (
            f"{self.metric} from {self.shown(self.before)} to {self.shown(self.after)}, a gain of "
            f"{self.shown(self.gain, '+')} on {self.rows} rows"
        )


class TopicReport(BaseModel):
    """One topic's mix, as the config has it, and how it compares with its `rival`.

    It was the best of so many `finalists`. `score` is None if the rows had nothing to mark by.
    """

    lead: str
    coefficients: dict[str, float | list[float]]
    rival: str
    learning_rows: int
    finalists: int
    loss: Comparison
    score: Comparison | None = None

    @property
    def comparisons(self) -> list[Comparison]:
        return [self.score, self.loss] if self.score else [self.loss]

    @property
    def means(self) -> dict[str, float]:
        return mean_coefficients(self.coefficients)

    @property
    def in_words(self) -> str:
        return mix_in_words(self.coefficients)

    def text(self, topic: str) -> str:
        """Return the mix as bars, followed by its gains."""
        lines = [f"The topic {topic} is tuned, and led by {self.lead}:"]
        width = max(map(len, self.means), default=0)
        for name, mean in self.means.items():
            bar = ("#" if mean > 0 else "-") * min(round(BAR_LENGTH * abs(mean)), 2 * BAR_LENGTH)
            if isinstance(by_layer := self.coefficients[name], list):
                bar += f"  ({min(by_layer):.2f} to {max(by_layer):.2f} by layer)"
            lines.append(f"  {name:<{width}}  {mean:5.2f}  {bar}")
        gains = "; ".join(map(str, self.comparisons))
        return "\n".join([*lines, f"  Against {self.rival}: {gains}."])
