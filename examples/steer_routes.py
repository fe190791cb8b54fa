"""See the router's choice, then overrule it with one expert, a blend, and one route a row.

python steer_routes.py DIR_OR_REPO "What is 12 times 3?"
"""

import sys

from transformers import AutoTokenizer

from mediator_hf import MediatorForCausalLM

repo, prompt = sys.argv[1:]
model = MediatorForCausalLM.from_pretrained(repo)
tokenizer = AutoTokenizer.from_pretrained(repo)


def answers(route, rows=1):
    inputs = tokenizer([prompt] * rows, return_tensors="pt")
    output = model.generate(**inputs, route=route, max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


route = model.route(tokenizer(prompt, return_tensors="pt").input_ids)
first, second = route.names[:2]

print("weights:", dict(zip(route.names, route.weights[0].tolist(), strict=True)))
print("routed:", answers(route))
print("forced:", answers(second))
print("blended:", answers({first: 0.7, second: 0.3}))
print("by row:", answers([first, second], rows=2))
