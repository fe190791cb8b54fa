"""Put LoRA adapters of one base behind a router. The base is read from the adapters' configs.

python merge_adapters.py MATH_ADAPTER MATH_PROMPTS CODE_ADAPTER CODE_PROMPTS
"""

import sys

from mediator_hf import merge

math_adapter, math_prompts, code_adapter, code_prompts = sys.argv[1:]

report = merge(
    experts={"math": math_adapter, "code": code_adapter},
    prompts={"math": math_prompts, "code": code_prompts},
    recipe="lossless",  # adapters are small already, so keep their factors as they are
    out="merged-adapters",
)
print(report)
