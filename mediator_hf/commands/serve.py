"""Serve a merged model behind an OpenAI-compatible endpoint, with continuous batching.

With --engine vllm or llama.cpp, any other flags after DIR_OR_REPO go to that engine's server.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "default: %(default)s"
    parser.add_argument(
        "model", metavar="DIR_OR_REPO", help="a merge, which POST /reload or SIGHUP loads again"
    )
    parser.add_argument(
        "--served-name",
        metavar="NAME",
        help="the `model` that requests name, unless they name an expert; default: DIR_OR_REPO",
    )
    parser.add_argument(
        "--engine",
        choices=("transformers", "vllm", "llama.cpp"),
        default="transformers",
        help=default,
    )
    parser.set_defaults(takes_other_flags=lambda arguments: arguments.engine != "transformers")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"any but loopback needs an API key; {default}"
    )
    parser.add_argument("--port", type=int, default=8000, help=default)
    parser.add_argument("--device", default="auto", help=f"such as cpu or cuda:0; {default}")
    parser.add_argument("--dtype", default="auto", help=f"such as float32 or bfloat16; {default}")
    parser.add_argument(
        "--quantization",
        metavar="METHOD",
        help="quantise the centre as it loads: bnb-8bit, bnb-4bit, torchao-8bit or torchao-4bit; "
        "for vllm one of its methods, and for llama.cpp a GGUF type such as Q4_K_M",
    )
    parser.add_argument(
        "--kv-cache-tokens",
        type=int,
        metavar="N",
        help="the size of the batch's KV cache, or 0 for no batching; default: up to 16384, or "
        "65536 on CUDA, as memory allows",
    )
    parser.add_argument(
        "--expert-memory",
        metavar="SIZE",
        help="load experts as requests need them, into so much memory, such as 2GB; `all` loads "
        "them at the start; default: `all` up to 256 experts, and else no limit",
    )
    parser.add_argument(
        "--api-key", metavar="KEY", help="what requests must send; default: $MEDIATOR_API_KEY"
    )
    parser.add_argument(
        "--no-api-key",
        action="store_true",
        help="let anyone who can reach --host use the server, with no key",
    )
    parser.add_argument(
        "--keys", metavar="FILE", help="YAML with further keys, each limited to some experts"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name that Host and Origin headers may have, such as a proxy's; can be repeated",
    )
    parser.add_argument(
        "--route-log",
        metavar="FILE.jsonl",
        help="add each request's text and route to this file, for `route --file` and `refit`",
    )
    parser.add_argument(
        "--max-requests",
        type=int,
        default=1024,
        metavar="N",
        help=f"how many answers may be under way before a request gets status 429; {default}",
    )
    parser.add_argument(
        "--drain-seconds",
        type=float,
        default=25,
        metavar="N",
        help=f"how long answers may go on after a signal to stop; {default}",
    )


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    mediator_hf.serve(
        arguments.model,
        served_name=arguments.served_name,
        engine=arguments.engine,
        engine_flags=arguments.other_flags,
        host=arguments.host,
        port=arguments.port,
        device=arguments.device,
        dtype=arguments.dtype,
        quantization=arguments.quantization,
        kv_cache_tokens=arguments.kv_cache_tokens,
        expert_memory=arguments.expert_memory,
        api_key=arguments.api_key,
        no_api_key=arguments.no_api_key,
        keys=arguments.keys,
        allowed_hosts=arguments.allow_host,
        route_log=arguments.route_log,
        max_requests=arguments.max_requests,
        drain_seconds=arguments.drain_seconds,
    )
