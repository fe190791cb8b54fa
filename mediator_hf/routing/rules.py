"""The constants of the topic router's decision, for each thing that it can read with."""

from dataclasses import replace

from mediator_hf.runtime.topic_router import Rule

ENCODER_RULE = Rule(
    second_state=0.55, whitening=0.0, smoothing=0.6, anchor_temperature=0.03, discriminant=0.55, sharpness=22.0,
    floor=-0.5, floor_spread=1.1, floor_anchors=0.72, floor_unclaimed=0.37, lowest_floor=0.05,
    whole_short=-1.8, whole_long=1.8, sentence_apart=5.7, sentence_instruction=17.0, sentence_follow_up=-26.0, sentence_length=1.1,
    stay=2.0, stay_follow_up=49.0, stay_anchors=-8.5, stay_echo=26.0, stay_length=-8.8, stay_question=1.9, stay_evidence=0.13, reply=0.69,
)
CENTRE_RULE = replace(ENCODER_RULE, second_state=0.0, whitening=0.5)
