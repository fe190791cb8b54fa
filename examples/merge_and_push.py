"""Merge fine-tunes and publish the result. Run `hf auth login` first.

python merge_and_push.py BASE MATH_MODEL MATH_PROMPTS CODE_MODEL CODE_PROMPTS OWNER/NAME
"""

import sys

from mediator_hf import merge

base, math_model, math_prompts, code_model, code_prompts, repo = sys.argv[1:]

report = merge(
    base=base,
    experts={"math": math_model, "code": code_model},
    prompts={"math": math_prompts, "code": code_prompts},
    out="merged",
    push_to_hub=repo,
    private=True,
)
print(report)
