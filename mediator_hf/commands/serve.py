"""Serve a merged model behind an OpenAI-compatible endpoint, with transformers' own server."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "default: %(default)s"
    parser.add_argument(
        "model", metavar="DIR_OR_REPO", help="requests name the model this way too, or an expert"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"the server has no authentication; {default}"
    )
    parser.add_argument("--port", type=int, default=8000, help=default)
    parser.add_argument("--device", default="auto", help=f"such as cpu or cuda:0; {default}")
    parser.add_argument("--dtype", default="auto", help=f"such as float32 or bfloat16; {default}")


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    mediator_hf.serve(
        arguments.model,
        host=arguments.host,
        port=arguments.port,
        device=arguments.device,
        dtype=arguments.dtype,
    )
