recipe: auto
base: path/to/base
experts:
  math: path/to/math
  code: path/to/code
  qa: path/to/qa
prompts:
  math: path/to/math.jsonl
  base: path/to/base.jsonl
router: path/to/encoder
describe:
  code: 'f(x): [y]'
  qa: Answers questions
budget: 1.5
top_k: 2
centre: auto
calibration_tokens: 256
max_prompts: 2000
seed: 0
