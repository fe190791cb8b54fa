"""Install stand-ins for vLLM and llama.cpp, and prepare requests for an export."""

import asyncio
import json
from dataclasses import replace

import speaking
import torch

from mediator_hf.serving.api.requests import ChatBody


def prepared(preparer, expert="math", **fields):
    body = {"messages": speaking.chat(expert), "max_tokens": 9} | fields
    return asyncio.run(preparer.prepare(ChatBody.parse(json.dumps(body).encode())))


def install_vllm(folder, monkeypatch, version="0.32.0", name="vllm"):
    record = folder / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "top_level.txt").write_text("vllm\n")
    (record / "entry_points.txt").write_text("[vllm.platform_plugins]\nchip = chip:register\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))


def install_llama_server(folder, usage="--cache-ram N --lora FNAME comma-separated"):
    (folder / "llama-server").write_text(
        f'#!/bin/sh\n[ "$1" = --help ] && echo {usage} || exit 3\n'
    )
    (folder / "llama-server").chmod(0o755)


def by_layer(route):
    """Return the route of a model of three layers, with its coefficients halved in the first."""
    scales = torch.tensor([0.5, 1, 1, 1])[:, None]
    return replace(route, coefficients=route.coefficients[:, None] * scales)
