"""The constants of the topic router's decision, for each thing that it can read with.

`benchmarks/router_rule.py` fits them by gradient descent on validation data.
"""

from mediator_hf.runtime.topic_router import Rule

ENCODER_RULE = Rule(
    second_state=0.55,
    whitening=0.0,
    smoothing=0.6,
    anchor_temperature=0.03,
    discriminant=0.0435,
    rivals=1.06,
    sharpness=17.1,
    offset_median=1.58,
    offset_spread=0.393,
    offset_instruction=0.479,
    offset_description=-0.0141,
    offset_general=-0.163,
    general_kinship=1.45,
    general_discriminant=0.182,
    general_floor=-0.05,
    floor=-0.232,
    floor_anchors=0.813,
    whole_short=0.0358,
    whole_long=0.974,
    sentence_apart=4.86,
    sentence_instruction=46.9,
    sentence_follow_up=-4.32,
    stay=0.0534,
    stay_follow_up=14.9,
    stay_nearer=14.7,
    stay_echo=7.67,
    stay_evidence=0.438,
    reply=0.409,
)
# A language model's states vary mostly in a few directions, so they are whitened. They also tell
# less, so these constants were fitted with `--off-topic-weight 1`.
CENTRE_RULE = Rule(
    second_state=0.0,
    whitening=0.5,
    smoothing=0.6,
    anchor_temperature=0.03,
    discriminant=-0.185,
    rivals=1.26,
    sharpness=17.6,
    offset_median=1.3,
    offset_spread=0.906,
    offset_instruction=0.343,
    offset_description=0.0022,
    offset_general=-0.00507,
    general_kinship=2.0,
    general_discriminant=0.587,
    general_floor=0.0292,
    floor=-0.247,
    floor_anchors=0.947,
    whole_short=-2.28,
    whole_long=-2.95,
    sentence_apart=8.94,
    sentence_instruction=51.3,
    sentence_follow_up=-17.1,
    stay=-0.25,
    stay_follow_up=33.8,
    stay_nearer=16.6,
    stay_echo=1.94,
    stay_evidence=0.541,
    reply=0.49,
)
