"""Compare quantised merges and experts: python benchmarks/quantized.py DATA EXPERTS MERGE

MERGE is a merge of the light or the mixed pool. KL is from the original expert in float32, per
token of the responses in its test file. The quantised models compute in bfloat16.
"""

import argparse
import gc
import json
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pools import BASE, sources
from tabulate import tabulate
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mediator_hf.job.fidelity import divergence
from mediator_hf.serving.engines.quantization import METHODS, quantization_config

RESPONSE_TOKENS = 96
# A row is the token ids of a prompt and of its response.
Row = tuple[list[int], list[int]]


def test_rows(path: Path, tokenizer: Any, tokens: int) -> list[Row]:
    """Return the first rows of a file that hold this many response tokens."""
    rows: list[Row] = []
    with path.open(encoding="utf-8") as lines:
        for row in islice(map(json.loads, lines), 1000):
            if "messages" in row:
                asked = [turn for turn in row["messages"] if turn["role"] != "assistant"]
                options = {"add_generation_prompt": True, "tokenize": False}
                response = row.get("response") or row["messages"][-1]["content"]
                row = {
                    "prompt": tokenizer.apply_chat_template(asked, **options),
                    "response": response,
                }
            prompt, response = (tokenizer.encode(row[part]) for part in ("prompt", "response"))
            rows.append((prompt, response[:RESPONSE_TOKENS]))
            if sum(len(response) for _, response in rows) >= tokens:
                break
    return rows


def response_logits(model: Any, rows: list[Row], **options: Any) -> Tensor:
    def one(prompt: list[int], response: list[int]) -> Tensor:
        ids = torch.tensor([prompt + response[:-1]])
        return model(ids, logits_to_keep=len(response), **options).logits[0]

    return torch.cat([one(*row) for row in rows])


def parts(tensor: Any) -> list[Tensor]:
    """Return the dense tensors that hold a tensor's memory."""
    if tensor.is_sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    # torchao's subclasses only wrap other tensors.
    return [] if hasattr(tensor, "__tensor_flatten__") or tensor.is_meta else [tensor]


def live_bytes() -> int:
    """Return the bytes of every tensor in the process, so that caches and the router count too."""
    gc.collect()
    found = (value for value in gc.get_objects() if issubclass(type(value), Tensor))
    storages = (part.untyped_storage() for tensor in found for part in parts(tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def loaded(source: Any, method: str | None) -> Any:
    options = {"quantization_config": quantization_config(method)} if method else {}
    return AutoModelForCausalLM.from_pretrained(
        source, dtype="bfloat16", device_map="cpu", **options
    )


def bytes_in_use(source: Any, method: str | None) -> int:
    """Return what a model holds after a prompt on each expert, and one that is routed."""
    before, model = live_bytes(), loaded(source, method)
    for options in [{}, *({"route": name} for name in getattr(model.config, "expert_names", ()))]:
        model.generate(torch.arange(100, 116)[None], max_new_tokens=2, **options)
    return live_bytes() - before


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "experts", "merge"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--tokens", type=int, default=1000, help="scored for each expert")
    arguments = parser.parse_args()
    names = AutoConfig.from_pretrained(arguments.merge).expert_names
    pool = sources("mixed", arguments.experts)
    experts = {name: source for name, source in pool.items() if name in names}
    one_model = bytes_in_use(BASE, None)
    table = {}
    for method in arguments.methods:
        alone, merged = (bytes_in_use(source, method) for source in (BASE, arguments.merge))
        table[method] = [method, f"{merged / alone:.2f}", f"{merged / one_model:.2f}"]
    for name, source in experts.items() if arguments.tokens else ():
        tokenizer = AutoTokenizer.from_pretrained(source)
        rows = test_rows(arguments.data / f"{name}.test.jsonl", tokenizer, arguments.tokens)
        original = response_logits(
            AutoModelForCausalLM.from_pretrained(source, dtype="float32"), rows
        )
        for method in arguments.methods:
            alone_kl = divergence(original, response_logits(loaded(source, method), rows))
            routed = response_logits(loaded(arguments.merge, method), rows, route=name)
            merged_kl = divergence(original, routed)
            per_token = " / ".join(f"{kl / len(original):.4f}" for kl in (merged_kl, alone_kl))
            table[method].append(f"{merged_kl / alone_kl:.2f} ({per_token})")
    headers = [
        "method",
        "memory over one quantised",
        "over one 16-bit",
        *(f"KL, {n}" for n in experts),
    ]
    print(tabulate(table.values(), headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
