"""Show which experts a merged model would use for a prompt, or score a file of them."""

import argparse
import dataclasses
import json
import sys

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import OptionError, RouteError
from mediator_hf.runtime.wording import LISTED_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    # One value if any, since argparse would take "?" as absent when a flag comes before it.
    parser.add_argument("text", metavar="[TEXT]", help="the prompt").required = False
    parser.add_argument(
        "--file", help="prompts or conversations, each with the right `expert` and any `kind`"
    )
    parser.add_argument("--chat", action="store_true", help="wrap it with the chat template")
    parser.add_argument(
        "--json",
        action="store_true",
        help="with --file, print every row's result, the least sure first",
    )
    parser.add_argument(
        "--plot", metavar="FILE.png", help="with --file, save a heat map of the confused experts"
    )


def run(arguments: argparse.Namespace) -> None:
    if (arguments.text is None) == (arguments.file is None):
        raise OptionError("give either a prompt or --file")
    if arguments.file is not None:
        _score_file(arguments)
    elif arguments.json or arguments.plot is not None:
        raise OptionError(f"{'--json' if arguments.json else '--plot'} needs --file")
    else:
        _show_route(arguments.model, arguments.text, arguments.chat)


def _score_file(arguments: argparse.Namespace) -> None:
    import mediator_hf

    if arguments.plot is not None:
        from mediator_hf.evaluation.route_plot import plot_path

        plot_path(arguments.plot)
    scores = mediator_hf.score_routes(arguments.model, arguments.file, chat=arguments.chat)
    # The picture comes first, since the reader of the text, such as `head`, may go before its end.
    if arguments.plot is not None:
        scores.plot(arguments.plot)
    if not arguments.json:
        print(scores)
        return
    print(json.dumps([dataclasses.asdict(row) for row in scores.least_sure()], indent=1))
    if scores.unscored:
        print(scores.unscored, file=sys.stderr)


def _show_route(location: str, text: str, chat: bool) -> None:
    import torch
    from tabulate import tabulate

    from mediator_hf.evaluation.route_scores import with_router
    from mediator_hf.prompts import Example, encode
    from mediator_hf.routing.reasons import reason_for

    if any("\ud800" <= character <= "\udfff" for character in text):
        raise RouteError("the prompt is not valid UTF-8")
    merged = with_router(location)
    tokenizer = merged.tokenizer()
    example = Example(messages=({"role": "user", "content": text},)) if chat else Example(text)
    size = merged.config().text_config.get_text_config().vocab_size
    if not (ids := encode(example, tokenizer, rows=size).prompt):
        raise RouteError("the prompt is empty, so there is nothing to route on")
    model = merged.load()
    route = model.route(torch.tensor([ids]))
    assert route.probabilities is not None and route.confidences, "a router always gives them"
    weights = route.weights[0].tolist() + [0.0] * len(route.new_topics)
    rows = zip(route.topic_names, weights, route.probabilities[0].tolist(), strict=True)
    best_first = sorted(rows, key=lambda row: row[1:], reverse=True)[:LISTED_NAMES]
    cells = [(name, f"{weight:.3f}", f"{chance:.3f}") for name, weight, chance in best_first]
    print(tabulate(cells, ["expert", "weight", "probability"], disable_numparse=True))
    if others := len(route.topic_names) - len(cells):
        print(f"and {others:,} more")
    reason = reason_for(model, route, ids, tokenizer)
    chosen = f"{reason.leader}, with confidence {route.confidences[0]:.3f}"
    if model.config.is_tuned(reason.leader):
        print(f"\ntopic {chosen}\nlead  {route.leaders[0]}, in that topic's tuned mix")
    else:
        print(f"\nlead  {chosen}")
    print(f"read  {one_line(reason.read, 400)}\nwhy   {one_line(reason.why)}")
