"""Compare an engine with transformers: python benchmarks/engine_agreement.py ENGINE DIR FILE...

DIR is a merge, and each FILE holds one expert's prompts, as in serving.py. The merge is exported
and served on the engine, and so is its centre, with none of our code. Each is compared with
transformers on the same prompts. Run this in the environment that `make test-engines` installs.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from serving import MEDIATOR, Prompt, read_prompts, server
from transformers import AutoModelForCausalLM

import mediator_hf
from mediator_hf.exporting.manifest import ENGINE_FORMATS, GGUF_MODEL

TOKENS = 16
FLAGS = {
    "vllm": [
        "--enforce-eager",
        "--max-model-len=512",
        "--max-num-batched-tokens=64",
        "--max-num-seqs=8",
        f"--kv-cache-memory-bytes={2**28}",
    ],
    "llama.cpp": ["--ctx-size", "512"],
}
# Both would otherwise keep some of a float32 model in 16 bits.
FLOAT32_FLAGS = {
    "vllm": ["--dtype=float32"],
    "llama.cpp": ["-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"],
}


def routed_command(engine: str, model: Path, *flags: object) -> list[object]:
    """Return the command that serves a merge or an export on `engine`, behind our router."""
    return [*MEDIATOR, "serve", model, "--engine", engine, *FLAGS[engine], *flags]


def stock_command(engine: str, export: Path, *flags: object) -> list[object]:
    """Return the command that serves an export's centre on the bare engine."""
    program: list[object] = ["llama-server", "--model", export / GGUF_MODEL]
    if engine == "vllm":
        program = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", export]
    return [*program, *FLAGS[engine], *flags]


def resident_bytes(process: psutil.Process) -> int:
    """Return the memory of a process and its children, counting shared pages once."""
    family = [process, *process.children(recursive=True)]
    return sum(relative.memory_full_info().pss for relative in family)


def ask(client: Any, model: object, prompt: Prompt, **options: Any) -> tuple[Any, str]:
    """Return the greedy reply, or the last chunk of its stream, and the reply's text."""
    chat = "messages" in prompt
    create = client.chat.completions.create if chat else client.completions.create
    reply = create(model=str(model), **prompt, **{"max_tokens": TOKENS, "temperature": 0} | options)
    if not options.get("stream"):
        return reply, reply.choices[0].message.content if chat else reply.choices[0].text
    choices = [(reply := chunk).choices[0] for chunk in reply]
    return reply, "".join(
        (choice.delta.content or "") if chat else choice.text for choice in choices
    )


def encoded(tokenizer: Any, prompt: Prompt) -> torch.Tensor:
    if "prompt" in prompt:
        return torch.tensor([tokenizer.encode(prompt["prompt"])])
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(prompt["messages"], **options)["input_ids"]


def greedy(model: Any, tokenizer: Any, ids: torch.Tensor, **options: Any) -> str:
    options = {"max_new_tokens": TOKENS, "do_sample": False} | options
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@dataclass
class Agreement:
    """Counts of prompts. An answer counts if all of it is the one that transformers gives."""

    prompts: int
    same_leaders: int = 0
    same_routes: int = 0
    same_answers: int = 0
    same_stock_answers: int = 0
    leaders: set[str] = field(default_factory=set)
    extra_megabytes: float = 0.0


def routed_agreement(client: Any, name: object, model: Any, prompts: list[Prompt]) -> Agreement:
    """Compare the server's routes and answers with the model's. Half are streamed."""
    found, tokenizer = Agreement(len(prompts)), model.reader.tokenizer
    for number, prompt in enumerate(prompts):
        reply, text = ask(client, name, prompt, stream=bool(number % 2))
        route = model.route(ids := encoded(tokenizer, prompt))
        weights = zip(route.names, route.weights[0].tolist(), strict=True)
        gap = max(abs(weight - reply.route.get(expert, 0.0)) for expert, weight in weights)
        found.leaders.add(reply.expert)
        found.same_leaders += reply.expert == route.leaders[0]
        found.same_routes += gap < 1e-5
        found.same_answers += text == greedy(model, tokenizer, ids, route=reply.route)
    return found


def stock_agreement(client: Any, centre: Any, tokenizer: Any, prompts: list[Prompt]) -> int:
    """Count the prompts that the bare engine answers as transformers does."""
    name, same = client.models.list().data[0].id, 0
    for ids in (encoded(tokenizer, prompt) for prompt in prompts):
        same += ask(client, name, {"prompt": ids[0].tolist()})[1] == greedy(centre, tokenizer, ids)
    return same


def agreement(engine: str, merge: Path, prompts: list[Prompt], work: Path) -> Agreement:
    model, export = mediator_hf.MediatorForCausalLM.from_pretrained(merge), work / "export"
    print(mediator_hf.export(merge, out=export, format=ENGINE_FORMATS[engine]), flush=True)
    mediator_hf.export(merge, out=work / "centre", centre=True)
    flags = FLOAT32_FLAGS[engine] if model.dtype == torch.float32 else []
    with server(routed_command(engine, export, *flags)) as client:
        found = routed_agreement(client, export, model, prompts)
        routed_bytes = resident_bytes(client.process)
    centre = AutoModelForCausalLM.from_pretrained(work / "centre")
    with server(stock_command(engine, export, *flags)) as client:
        found.same_stock_answers = stock_agreement(client, centre, model.reader.tokenizer, prompts)
        found.extra_megabytes = round((routed_bytes - resident_bytes(client.process)) / 1e6)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINE_FORMATS)
    parser.add_argument("merge", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--prompts", type=int, default=50)
    arguments = parser.parse_args()
    prompts = list(islice(read_prompts(arguments.files), arguments.prompts))
    with tempfile.TemporaryDirectory() as work:
        print(agreement(arguments.engine, arguments.merge, prompts, Path(work)))


if __name__ == "__main__":
    main()
