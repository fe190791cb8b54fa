"""The constants of the topic router's decision, for each thing that it can read with.

They were fitted by gradient descent on validation data: folds of the benchmarks' training prompts,
and model-written prompts and conversations.
"""

from dataclasses import replace

from mediator_hf.runtime.topic_router import Rule

ENCODER_RULE = Rule(
    second_state=0.55,
    whitening=0.0,
    smoothing=0.6,
    anchor_temperature=0.03,
    discriminant=0.52,
    sharpness=22.5,
    offset_median=0.75,
    offset_prompts=0.025,
    offset_description=-0.07,
    offset_general=-0.21,
    general_kinship=1.45,
    general_discriminant=0.6,
    general_floor=0.17,
    floor=-0.638,
    floor_spread=1.15,
    floor_anchors=0.893,
    floor_unclaimed=0.37,
    lowest_floor=0.05,
    whole_short=-3.4,
    whole_long=3.1,
    sentence_apart=9.0,
    sentence_instruction=20.0,
    sentence_follow_up=-25.0,
    sentence_length=3.3,
    stay=2.6,
    stay_follow_up=61.0,
    stay_anchors=-11.0,
    stay_echo=29.0,
    stay_length=-10.8,
    stay_question=2.0,
    stay_evidence=0.08,
    reply=0.7,
)
# A language model's states vary mostly in a few directions, so they are whitened.
CENTRE_RULE = replace(
    ENCODER_RULE,
    second_state=0.0,
    whitening=0.5,
    discriminant=1.4,
    sharpness=17.5,
    offset_median=1.64,
    offset_prompts=0.0,
    offset_general=-0.14,
    general_kinship=2.0,
    general_discriminant=1.0,
    floor=-0.44,
    floor_spread=2.85,
    floor_anchors=1.0,
    floor_unclaimed=-0.22,
    whole_short=-4.2,
    whole_long=1.3,
    sentence_instruction=38.0,
    sentence_follow_up=-57.0,
    stay=3.0,
    stay_follow_up=66.0,
    stay_anchors=-9.0,
    stay_echo=18.0,
    stay_length=-4.0,
    stay_question=3.1,
    stay_evidence=0.4,
    reply=0.9,
)
