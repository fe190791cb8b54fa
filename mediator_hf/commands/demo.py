"""Teach SmolLM2-135M three skills, merge them with its Instruct version, and try the result."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", default="mediator-demo", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier output")


def run(arguments: argparse.Namespace) -> None:
    from mediator_hf.demo.tour import Demo, run_demo

    run_demo(Demo(), arguments.out, arguments.overwrite)
