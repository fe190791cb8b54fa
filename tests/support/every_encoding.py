"""Build a merge whose every tensor has a delta, in each encoding by turns, and its stock models."""

import copy
import re

import tiny
import torch
from oracles import NAMES, QUICK, random_delta
from stored import edited

import mediator_hf

ENCODINGS = ("int4", "grid", "whole", "factors", "sparse")
# The models have two layers, and the last number is for the tensors outside them.
MIX = {"lead": "math", "coefficients": {"math": [1.2, 0.0, 0.8], "qa": -0.3, "code": [0, 0.7, 0.4]}}
ROUTES = [*NAMES, "base", {"math": 0.637, "code": 0.363}, dict.fromkeys(NAMES, 1 / 3), "topic:math"]


def merge_of(base, home, tokenizer=None):
    """Return the merge's folder, and by name the stock model that each expert is."""
    models = {name: tiny.fine_tuned(base, name) for name in NAMES} | {"base": base}
    paths = {name: tiny.save(model, home / name, tokenizer) for name, model in models.items()}
    options = QUICK | {"recipe": "lossless", "allow_distant": True, "out": home / "whole"}
    mediator_hf.merge(base=paths.pop("base"), experts=paths, **options)

    @torch.no_grad()
    def edit(config, tensors):
        config["mixes"] = {"math": MIX}
        for expert, name in enumerate(NAMES):
            for index, tensor in enumerate(config["tensor_names"]):
                if (encoding := ENCODINGS[(expert + index) % len(ENCODINGS)]) == "whole":
                    continue
                parameter, seed = models[name].get_parameter(tensor), 1000 * expert + index
                spec, stored, dense = random_delta(encoding, parameter.shape, seed, 5 + index % 3)
                parameter.copy_(base.get_parameter(tensor) + dense)
                config["experts"][expert]["deltas"][index] = spec
                del tensors[f"experts.{expert}.{index}.tensor"]
                tensors |= {f"experts.{expert}.{index}.{k}": v for k, v in stored.items()}

    return edited(home / "whole", home / "merged", edit), models


def coefficients_of(route):
    """Return the coefficient of each expert in one of ROUTES."""
    if isinstance(route, dict):
        return route
    return MIX["coefficients"] if route == "topic:math" else {route: 1.0}


def scales_of(route):
    """Return one of ROUTES as the server gives it to an engine."""
    return {"topic.math": 1.0} if route == "topic:math" else coefficients_of(route)


@torch.no_grad()
def stock_model(models, route):
    """Return the stock model whose weights are those of a route."""
    model = copy.deepcopy(models["base"])
    for key, weight in model.named_parameters():
        layer = int(found[1]) if (found := re.search(r"\.(\d+)\.", key)) else -1
        for name, given in coefficients_of(route).items():
            change = models[name].get_parameter(key) - models["base"].get_parameter(key)
            weight += (given[layer] if isinstance(given, list) else given) * change
    return model.eval()
