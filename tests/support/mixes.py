"""Tiny experts that each give one answer, their tuned merge, and stock models that equal a mix."""

import copy
import re

import tiny
import torch
from oracles import QUICK
from routers import beside_router
from sharing import shared_folder
from stored import edited

import mediator_hf

ANSWERS = {"math": "10", "code": "23", "qa": "45"}
# The tiny models have three layers, and the last number is for the tensors outside them.
BY_LAYER = {"lead": "math", "coefficients": {"math": [1.2, 0.0, 0.9, 1.0], "qa": -0.3, "code": 0.5}}


def rows(topic, *answers, count=40, marked=True):
    """Return rows of a topic that no expert has seen, which take the `answers` in turn."""
    made = []
    for number, text in enumerate(tiny.prompts(topic, count, seed=5)):
        answer = answers[number % len(answers)]
        made.append({"prompt": text, "response": answer} | ({"answer": answer} if marked else {}))
    return made


def taught(base, answer):
    """Return a fine-tune that gives this answer to any prompt."""
    model, tokenizer = copy.deepcopy(base), tiny.tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    texts = [text for name in (*ANSWERS, "chat") for text in tiny.prompts(name, 4)]
    ids = torch.tensor([tokenizer.encode(t)[:8] + tokenizer.encode(answer) + [0] for t in texts])
    for step in range(25):
        some = ids[:, step % 4 :]
        labels = some.masked_fill(torch.arange(some.shape[1]) < some.shape[1] - 3, -100)
        model(some, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def merge_options():
    def build(place):
        base = tiny.base_model(num_hidden_layers=2)
        tiny.save(base, place / "base")
        for name, answer in ANSWERS.items():
            tiny.save(taught(base, answer), place / name)

    home = shared_folder("experts with one answer", build)
    return QUICK | {
        "base": str(home / "base"),
        "experts": {name: str(home / name) for name in ANSWERS},
        "prompts": {name: tiny.prompts(name, 20) for name in ANSWERS},
        "budget": beside_router(1, layers=2),
        "allow_distant": True,
    }


def untuned():
    def build(place):
        mediator_hf.merge(**merge_options(), out=place / "merged")

    return shared_folder("the merge of experts with one answer", build) / "merged"


def tuned():
    """Return that merge with math tuned to answer as qa does, and a new topic to answer as code."""

    def build(place):
        tasks = {"math": rows("math", "45"), "legal": rows("chat", "23"), "qa": rows("qa", "45")}
        mediator_hf.tune(untuned(), tasks=tasks, out=place / "tuned", steps=2, max_new_tokens=4)

    return shared_folder("the tuned merge of experts with one answer", build) / "tuned"


def with_mixes(source, folder, **mixes):
    """Return a copy of a merge whose config has these mixes."""
    return edited(source, folder, lambda config, _: config.update(mixes=mixes))


def stock_mix(models, coefficients):
    """Return a stock model with the weights base + sum of coefficient * (expert - base)."""
    model = copy.deepcopy(models["base"]).requires_grad_(False)
    for key, weight in model.named_parameters():
        layer = int(found[1]) if (found := re.search(r"\.layers\.(\d+)\.", key)) else -1
        for name, given in coefficients.items():
            change = models[name].get_parameter(key) - models["base"].get_parameter(key)
            weight += (given[layer] if isinstance(given, list) else given) * change.detach()
    return model
