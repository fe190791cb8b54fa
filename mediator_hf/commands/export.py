"""Write an expert, a blend or the centre as a stock checkpoint, or all experts as adapters."""

import argparse

from mediator_hf.runtime.errors import OptionError

from ._flags import add_option_flag, add_output_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    add_output_flags(parser)
    parser.add_argument(
        "--expert",
        action="append",
        metavar="NAME[=WEIGHT]",
        help="the expert to write, or topic:NAME for a tuned mix; repeat it for a blend of experts",
    )
    parser.add_argument("--centre", action="store_true", help="write the shared weights alone")
    parser.add_argument(
        "--format",
        choices=("transformers", "peft", "vllm", "gguf"),
        default="transformers",
        help="all but the first write the centre, each expert's deltas, and the router",
    )
    adapters = parser.add_argument_group("with adapters")
    adapters.add_argument(
        "--rank",
        type=int,
        help="for deltas that are not low rank, and in gguf the limit for all (default: "
        "as much as they need)",
    )
    adapters.add_argument(
        "--lora-only", action="store_true", help="omit the deltas that need modules_to_save"
    )
    add_option_flag(
        adapters, "accept_loss", "with `deltas`, write adapters that differ from their experts"
    )
    adapters.add_argument("--quantization", metavar="TYPE", help="for gguf, such as Q8_0 or Q4_K_M")


def _blend(choices: list[str]) -> str | dict[str, float]:
    if len(choices) == 1 and "=" not in choices[0]:
        return choices[0]
    shares: dict[str, float] = {}
    for choice in choices:
        name, weighted, weight = choice.partition("=")
        if name in shares:
            raise OptionError(f"--expert {name} is given twice")
        try:
            shares[name] = float(weight) if weighted else 1.0
        except ValueError:
            raise OptionError(
                f"--expert takes NAME or NAME=WEIGHT, such as math=0.7; got {choice!r}"
            ) from None
    return shares


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    expert = arguments.expert and _blend(arguments.expert)
    report = mediator_hf.export(
        arguments.model,
        out=arguments.out,
        expert=expert,
        centre=arguments.centre,
        format=arguments.format,
        rank=arguments.rank,
        lora_only=arguments.lora_only,
        quantization=arguments.quantization,
        accept_loss=arguments.accept_loss or (),
        overwrite=arguments.overwrite,
    )
    print(report)
