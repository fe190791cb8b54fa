"""The constants of the topic router's decision, for each thing that it can read with."""

from mediator_hf.runtime.topic_router import Rule

# Both were chosen by validation, on training prompts and on model-written conversations.
ENCODER_RULE = Rule(
    second_state=0.55,
    sharpness=24.0,
    floor=-0.285,
    floor_spread=1.7,
    floor_everyday=0.85,
    lowest_floor=0.08,
    stay=-4.6,
    stay_follow_up=27.0,
    stay_everyday=-16.5,
    stay_echo=25.0,
    stay_length=-4.5,
    clear=0.3,
    instruction_gain=2.0,
)
CENTRE_RULE = ENCODER_RULE
