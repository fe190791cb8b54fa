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
    discriminant=0.29,
    sharpness=19.2,
    offset_median=0.694,
    offset_spread=0.251,
    offset_few=-0.034,
    offset_description=-0.157,
    offset_general=-0.137,
    general_kinship=1.45,
    general_discriminant=0.512,
    general_floor=0.189,
    floor=0.274,
    whole_short=-4.34,
    whole_long=3.36,
    sentence_apart=11.3,
    sentence_instruction=20.4,
    sentence_follow_up=-24.7,
    sentence_length=2.23,
    repaired=-0.52,
    stay=-0.99,
    stay_follow_up=18.0,
    stay_nearer=20.0,
    stay_echo=15.9,
    stay_evidence=0.33,
    reply=0.787,
)
# A language model's states vary mostly in a few directions, so they are whitened.
CENTRE_RULE = replace(
    ENCODER_RULE,
    second_state=0.0,
    whitening=0.5,
    discriminant=1.0,
    sharpness=17.5,
    offset_median=1.0,
    offset_spread=1.0,
    general_kinship=2.0,
    general_discriminant=1.0,
    floor=0.2,
    whole_long=1.3,
    sentence_instruction=38.0,
    sentence_follow_up=-57.0,
)
