"""Show which experts a merged model would use for a prompt."""

import argparse
from pathlib import Path

from mediator_hf.runtime.errors import MediatorError, RepositoryError, RouteError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a merged model: a folder or a Hub id")
    parser.add_argument("text", help="the prompt")
    parser.add_argument("--chat", action="store_true", help="wrap it with the chat template")


def run(arguments: argparse.Namespace) -> None:
    import torch
    from tabulate import tabulate
    from transformers import AutoTokenizer, PreTrainedConfig

    from mediator_hf import MediatorConfig, MediatorForCausalLM
    from mediator_hf.prompts import Example, encode

    try:
        config, _ = PreTrainedConfig.get_config_dict(arguments.model)
        if config.get("model_type") != MediatorConfig.model_type:
            raise RepositoryError(f"{arguments.model} is not a model made by `mediator merge`")
        model = MediatorForCausalLM.from_pretrained(arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    except MediatorError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if not Path(arguments.model).is_dir():
            cause = f"it is neither a folder nor a readable Hub repository ({cause})"
        raise RepositoryError(f"cannot load {arguments.model}: {cause}") from error
    turn = {"role": "user", "content": arguments.text}
    example = Example(messages=(turn,)) if arguments.chat else Example(arguments.text)
    if not (ids := encode(example, tokenizer).prompt):
        raise RouteError("the prompt is empty, so there is nothing to route on")
    route = model.route(torch.tensor([ids]))
    rows = zip(route.names, route.weights[0].tolist(), route.probabilities[0].tolist(), strict=True)
    best_first = sorted(rows, key=lambda row: row[1:], reverse=True)
    cells = [(name, f"{weight:.3f}", f"{chance:.3f}") for name, weight, chance in best_first]
    print(tabulate(cells, ["expert", "weight", "probability"], disable_numparse=True))
