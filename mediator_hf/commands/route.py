"""Show which experts a merged model would use for a prompt."""

import argparse

from mediator_hf.runtime.errors import RouteError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument("text", help="the prompt")
    parser.add_argument("--chat", action="store_true", help="wrap it with the chat template")


def run(arguments: argparse.Namespace) -> None:
    import torch
    from tabulate import tabulate

    from mediator_hf.prompts import Example, encode
    from mediator_hf.repository.reader import MergedRepository

    if any("\ud800" <= character <= "\udfff" for character in arguments.text):
        raise RouteError("the prompt is not valid UTF-8")
    merged = MergedRepository(arguments.model)
    merged.config()  # refuses a model that is not routed
    turn = {"role": "user", "content": arguments.text}
    example = Example(messages=(turn,)) if arguments.chat else Example(arguments.text)
    if not (ids := encode(example, merged.tokenizer()).prompt):
        raise RouteError("the prompt is empty, so there is nothing to route on")
    route = merged.load().route(torch.tensor([ids]))
    rows = zip(route.names, route.weights[0].tolist(), route.probabilities[0].tolist(), strict=True)
    best_first = sorted(rows, key=lambda row: row[1:], reverse=True)
    cells = [(name, f"{weight:.3f}", f"{chance:.3f}") for name, weight, chance in best_first]
    print(tabulate(cells, ["expert", "weight", "probability"], disable_numparse=True))
