"""The topic router has one set of constants for a sentence encoder, and one for the centre.

`benchmarks/router_rule.py` fits them by gradient descent on validation data.
"""

from dataclasses import dataclass

from mediator_hf.runtime.topic_tracking import Rule


@dataclass(frozen=True)
class FittingRule(Rule):
    """Only fitting uses these further constants. They are saved for the topics of later edits."""

    # A topic's offset is made of multiples of the anchors' median closeness, of how far their 90th
    # percentile lies above that, and of the instruction probe, since any request is a little like
    # an instruction. Two constants are added, for having only a description and for being general.
    offset_median: float
    offset_spread: float
    offset_instruction: float
    offset_description: float
    offset_general: float
    # An expert is general if its prompts' self-similarity is under this multiple of public ones'.
    general_kinship: float


ENCODER_RULE = FittingRule(
    second_state=0.55,
    whitening=0.0,
    smoothing=0.6,
    anchor_temperature=0.03,
    discriminant=0.0448,
    rivals=1.1,
    sharpness=16.7,
    offset_median=1.56,
    offset_spread=0.409,
    offset_instruction=0.493,
    offset_description=-0.0187,
    offset_general=-0.206,
    general_kinship=1.45,
    general_discriminant=0.151,
    general_floor=-0.0655,
    floor=-0.298,
    floor_anchors=0.804,
    whole_short=0.318,
    whole_long=1.28,
    sentence_apart=4.65,
    sentence_instruction=49.5,
    sentence_follow_up=-4.2,
    stay=0.41,
    stay_follow_up=12.3,
    stay_nearer=15.3,
    stay_echo=6.52,
    stay_evidence=0.409,
    reply=0.425,
)
# A language model's states vary mostly in a few directions, so they are whitened. They also tell
# less, so these constants were fitted with `--off-topic-weight 1`.
CENTRE_RULE = FittingRule(
    second_state=0.0,
    whitening=0.5,
    smoothing=0.6,
    anchor_temperature=0.03,
    discriminant=-0.169,
    rivals=1.13,
    sharpness=17.4,
    offset_median=1.33,
    offset_spread=0.949,
    offset_instruction=0.351,
    offset_description=-0.00202,
    offset_general=0.0019,
    general_kinship=2.0,
    general_discriminant=0.679,
    general_floor=0.0263,
    floor=-0.33,
    floor_anchors=0.953,
    whole_short=-2.3,
    whole_long=-3.71,
    sentence_apart=9.48,
    sentence_instruction=53.1,
    sentence_follow_up=-19.5,
    stay=-0.351,
    stay_follow_up=33.1,
    stay_nearer=15.5,
    stay_echo=2.05,
    stay_evidence=0.588,
    reply=0.539,
)
