"""Use repositories through their shipped code alone, and print what happened as JSON.

A process takes seconds to start, so this one does all that tests/repository/test_shipped_code.py
asks of a stranger.
"""

import gc
import json
import sys

# Searching what is imported for cycles takes seconds, both now and on exit.
gc.disable()
job = json.load(sys.stdin)
# None makes an import fail, and find_spec find nothing.
sys.modules.update(dict.fromkeys(job["absent"]))

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, pipeline  # noqa: E402


def load(source, **options):
    model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True, **options)
    assert type(model).__module__.startswith("transformers_modules.")
    return model


def refusal(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return str(error)
    return "nothing was refused"


def answers(folder):
    generator = pipeline("text-generation", folder, trust_remote_code=True)
    assert type(generator.model).__module__.startswith("transformers_modules.")
    return generator(job["prompts"], max_new_tokens=6, do_sample=False)


def snippet_output(snippet):
    exec(snippet, variables := {})
    assert type(variables["model"]).__module__.startswith("transformers_modules.")
    return variables["output"].tolist()


def paged(source):
    """Answer with room for one expert, of which the last lacks its file."""
    options = {"expert_memory": job["room"], "top_k": 1, "fallback_blend": None}
    generator = pipeline("text-generation", source, trust_remote_code=True, model_kwargs=options)
    assert type(generator.model).__module__.startswith("transformers_modules.")

    def answer(route):
        return generator(job["prompts"][0], route=route, max_new_tokens=6, do_sample=False)

    failure = refusal(answer, "qa")
    return [*map(answer, ("math", "code", "math")), failure, generator.model.experts.memory.drops]


def continued(folder, tokens):
    model, ids = load(folder, dtype=torch.float32), torch.tensor(tokens)
    mask = (ids != model.generation_config.pad_token_id).long()
    return model.generate(ids, attention_mask=mask, max_new_tokens=4).tolist()


load(job["paper"]).save_pretrained(job["saved"])
load("me/licensed").push_to_hub("me/pushed")
changed = load(job["changed"])
changed.backbone.model.norm.weight.data += 1
changed.save_pretrained(job["changed"])
results = {
    "answers": [answers(job["paper"]), answers(job["saved"])],
    "snippets": [snippet_output(snippet) for snippet in job["snippets"]],
    "paged": paged("me/paged"),
    "continued": {name: continued(*case) for name, case in job["continued"].items()},
    "refusals": {name: refusal(load, source) for name, source in job["damaged"].items()},
    "private": refusal(load(job["private"]).push_to_hub, "me/public"),
}
print(json.dumps(results))
gc.freeze()
