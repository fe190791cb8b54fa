"""Decide how much calibration an expert gets.

It gets more the further it has moved from the centre, and the smaller the model is.
"""

from typing import NamedTuple, Self

from transformers import PreTrainedConfig

from mediator_hf.checkpoints import meta_model
from mediator_hf.job.batches import BATCH_TOKENS
from mediator_hf.options import MergeOptions

from .moments import WIDEST_FORMED, has_correlated_outputs

# A short fine-tune's delta is so near to low rank that more tokens than these change little.
FEWEST_TOKENS = 768
# A fine-tune that lies this share of the centre's norm away from it gets the most.
LONG_DISTANCE = 0.05
# Beyond this many tokens for each channel, the correlations are known well enough.
TOKENS_PER_CHANNEL = 40
# This limits tokens times parameters to a few minutes on one core, from about 140M parameters up.
MOST_WORK = 3.2e12
# However large the model, a long fine-tune gets these.
LARGE_MODEL_TOKENS = 2560
# A factor keeps the fewest directions up to so many tokens, and then one more for every few.
FEWEST_DIRECTIONS, MOST_DIRECTIONS = 64, 768
NEEDED_FOR_FEWEST, TOKENS_PER_DIRECTION = 1024, 5
# The further an expert has moved, the more of its delta is drift that points every way, and the
# more noise its calibration needs. It gets this many times its distance, within these bounds.
NOISE_PER_DISTANCE, LEAST_NOISE, MOST_NOISE = 25.0, 0.3, 2.0
# The base has no skill to lose, and is calibrated on less.
BASE_SHARE = 0.25


class Effort(NamedTuple):
    """This says how one expert is calibrated.

    `rank` is how many directions each K-FAC factor keeps. `noise_ratio` is the weight of the noise
    in the gradients, against that of the expert's divergence from the centre.
    """

    tokens: int
    rank: int
    noise_ratio: float

    @classmethod
    def of(
        cls,
        options: MergeOptions,
        config: PreTrainedConfig,
        parameters: int,
        distance: float,
        is_base: bool = False,
    ) -> Self:
        """Return the effort for an expert that lies `distance` of the centre's norm from it."""
        useful = TOKENS_PER_CHANNEL * config.get_text_config().hidden_size
        most = min(useful, max(LARGE_MODEL_TOKENS, MOST_WORK / parameters))
        chosen = min(most, max(FEWEST_TOKENS, most * (distance / LONG_DISTANCE) ** 2))
        tokens = round((options.calibration_tokens or chosen) * (BASE_SHARE if is_base else 1))
        rank = FEWEST_DIRECTIONS + max(0, tokens - NEEDED_FOR_FEWEST) // TOKENS_PER_DIRECTION
        return cls(
            tokens,
            # Products are quickest in whole tiles.
            min(rank - rank % 32, MOST_DIRECTIONS),
            min(max(NOISE_PER_DISTANCE * distance, LEAST_NOISE), MOST_NOISE),
        )


def calibration_bytes(options: MergeOptions, config: PreTrainedConfig, experts: int = 1) -> int:
    """Return the most disk that the experts' K-FAC factors, and the sums behind one's, take."""
    shapes = [parameter.shape for parameter in meta_model(config).parameters()]
    effort = Effort.of(options, config, sum(shape.numel() for shape in shapes), LONG_DISTANCE)
    matrices = [shape for shape in shapes if len(shape) == 2]
    sides = [width for _, width in matrices]
    sides += [rows for rows, width in matrices if has_correlated_outputs(rows, width)]
    # Sums wait on disk only between batches.
    summed = WIDEST_FORMED if effort.tokens > BATCH_TOKENS else 0
    return 4 * sum(side * (experts * min(side, effort.rank) + min(side, summed)) for side in sides)
