recipe: btx
base: path/to/base
experts:
  math: path/to/math
  code: path/to/code
  qa: path/to/qa
prompts:
  math: path/to/math.jsonl
  code: path/to/code.jsonl
  qa: path/to/qa.jsonl
top_k: 2
calibration_tokens: 256
max_prompts: 2000
steps: 1
seed: 0
