recipe: auto
base: path/to/base
experts:
  math: path/to/math
  code: path/to/code
  qa: path/to/qa
prompts:
  math: path/to/math.jsonl
  code: path/to/code.jsonl
  qa: path/to/qa.jsonl
budget: 0.5
top_k: 2
centre: base
calibration_tokens: 256
max_prompts: 2000
seed: 0
