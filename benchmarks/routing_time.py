"""Time the router against a model's first token: python benchmarks/routing_time.py MERGE

With --build, a merge of two tiny adapters of SmolLM2-1.7B is first written to MERGE, if there is
none. Its weights are kept in MERGE-inputs, so when the router changes, delete MERGE alone.
"""

import argparse
import random
import re
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml
from pools import CHAT, LARGE_BASE
from tabulate import tabulate
from tiny_adapters import merge_weights, tiny_adapter
from transformers import AutoTokenizer

from mediator_hf import MediatorForCausalLM, inspect, refit
from mediator_hf.devices import best_device, has_native_bfloat16

Messages = list[dict[str, str]]

VALIDATION = Path(__file__).with_name("validation")
EXPERTS = ("mobile", "broadband")
PROMPT_TOKENS, REPEATS = 512, 5
PASSAGES, CHAT_REPLIES = 4, 5
TURN_CHARACTERS = (1_000, 4_000, 16_000, 64_000, 256_000)
PLAIN_SENTENCE = re.compile(r"(?<=\. )[A-Z][a-z ,']{30,}\.")


def expert_prompts() -> dict[str, list[str]]:
    train = yaml.safe_load((VALIDATION / "telecom.yaml").read_bytes())["train"]
    return {name: train[name] for name in EXPERTS}


def build(base: str, out: Path) -> None:
    """Merge two adapters that bring a chat template, and fit a router with the default options."""
    inputs = out.with_name(f"{out.name}-inputs")
    experts = {name: tiny_adapter(base, inputs / name, seed) for seed, name in enumerate(EXPERTS)}
    for folder in experts.values():
        AutoTokenizer.from_pretrained(CHAT).save_pretrained(folder)
    merge_weights(base, experts, inputs / "weights")
    prompts = {
        name: [{"messages": [user(text)]} for text in texts]
        for name, texts in expert_prompts().items()
    }
    refit(inputs / "weights", prompts=prompts, out=out)


class Writer:
    """This writes English in which no sentence recurs, so that no cache shortens the routing."""

    def __init__(self) -> None:
        self.sentences = PLAIN_SENTENCE.findall((VALIDATION / "wrappers.yaml").read_text("utf-8"))
        self.requests = [text for texts in expert_prompts().values() for text in texts]
        self.vocabulary = sorted(set(re.findall(r"\b[a-z]+", " ".join(self.sentences))))
        self.random = random.Random(0)

    def varied(self, sentences: list[str]) -> str:
        """Return one of the sentences, with two random words put in after its first."""
        first, *rest = self.random.choice(sentences).split()
        return " ".join([first, *self.random.sample(self.vocabulary, 2), *rest])

    def request(self) -> str:
        return self.varied(self.requests)

    def prose(self, characters: int) -> str:
        text = ""
        while len(text) < characters:
            text += self.varied(self.sentences) + " "
        return text[:characters]


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def pieces(text: str, count: int) -> list[str]:
    words = text.split()
    cuts = [len(words) * number // count for number in range(count + 1)]
    return [" ".join(words[cuts[number] : cuts[number + 1]]) for number in range(count)]


def bare_prose(filler: str, requests: list[str]) -> Messages:
    return [user(f"{filler}. {requests[0]}")]


def retrieved_passages(filler: str, requests: list[str]) -> Messages:
    passages = "\n\n".join(f"[{n}] {text}" for n, text in enumerate(pieces(filler, PASSAGES), 1))
    return [user(f"Answer from these passages.\n\n{passages}\n\nQuestion: {requests[0]}")]


def chat(filler: str, requests: list[str]) -> Messages:
    """Return 12 turns: a system prompt, and six requests with replies between them."""
    messages = [{"role": "system", "content": "You answer a phone company's customers."}]
    for request, reply in zip(requests[1:], pieces(filler, CHAT_REPLIES), strict=True):
        messages += [user(request), {"role": "assistant", "content": reply}]
    return [*messages, user(requests[0])]


SHAPES = {"bare prose": bare_prose, "retrieved passages": retrieved_passages, "12-turn chat": chat}


class Timer:
    """This times one loaded merge, on prompts that it has not seen."""

    def __init__(self, merged: Path, in_float32: bool) -> None:
        device = best_device()
        # Emulated bfloat16 would slow the first token, and so flatter the router.
        dtype = torch.bfloat16 if has_native_bfloat16(device) and not in_float32 else torch.float32
        # On one thread of a CPU, this clock leaves out what other programs take.
        is_serial = device.type == "cpu" and torch.get_num_threads() == 1
        self.clock = time.process_time if is_serial else time.perf_counter
        self.model = MediatorForCausalLM.from_pretrained(merged, dtype=dtype).to(device)
        self.tokenizer, self.writer = AutoTokenizer.from_pretrained(merged), Writer()
        warm_up = self.encoded([user(self.writer.request())])
        self.routing_seconds(warm_up)
        self.first_token_seconds(warm_up)

    def encoded(self, messages: Messages) -> torch.Tensor:
        if self.tokenizer.chat_template:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        else:
            lines = [f"{turn['role'].title()}: {turn['content']}" for turn in messages]
            text = "\n".join([*lines, "Assistant:"])
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return torch.tensor([ids], device=self.model.device)

    def prompt(self, shape: Callable[[str, list[str]], Messages]) -> torch.Tensor:
        """Return a new prompt of this shape, with filler to bring it to `PROMPT_TOKENS` tokens."""
        filler = self.writer.prose(8 * PROMPT_TOKENS)
        requests = [self.writer.request() for _ in range(CHAT_REPLIES + 1)]

        def ids(characters: int) -> torch.Tensor:
            return self.encoded(shape(filler[:characters], requests))

        return ids(bisect_left(range(len(filler)), PROMPT_TOKENS, key=lambda n: ids(n).shape[1]))

    def routing_seconds(self, ids: torch.Tensor) -> float:
        start = self.clock()
        self.model.route(ids).weights.tolist()
        return self.clock() - start

    def first_token_seconds(self, ids: torch.Tensor) -> float:
        """Return the time to the first token, without the routing."""
        route, mask = self.model.route(ids), torch.ones_like(ids)
        start = self.clock()
        self.model.generate(ids, attention_mask=mask, route=route, max_new_tokens=1).tolist()
        return self.clock() - start

    def ratios(self) -> Iterator[dict[str, Any]]:
        for name, shape in SHAPES.items():
            prompts = [self.prompt(shape) for _ in range(REPEATS)]
            routing = median(map(self.routing_seconds, prompts))
            first_token = self.first_token_seconds(prompts[0])
            yield {
                "prompt": name,
                "tokens": prompts[0].shape[1],
                "routing, s": routing,
                "first token, s": first_token,
                "ratio": routing / first_token,
            }

    def long_turns(self) -> Iterator[dict[str, Any]]:
        for characters in TURN_CHARACTERS:
            request = self.writer.request()
            filler = self.writer.prose(characters - len(request) - 2)
            seconds = self.routing_seconds(self.encoded(bare_prose(filler, [request])))
            yield {
                "characters": characters,
                "routing, s": seconds,
                "s for 1,000 characters": 1000 * seconds / characters,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("merge", type=Path)
    parser.add_argument("--build", nargs="?", const=LARGE_BASE, metavar="BASE", help="a SmolLM2")
    parser.add_argument("--float32", action="store_true", help="even if bfloat16 is quicker")
    arguments = parser.parse_args()
    if arguments.build and not arguments.merge.exists():
        build(arguments.build, arguments.merge)
    timer = Timer(arguments.merge, arguments.float32)
    encoder = inspect(arguments.merge).router.encoder
    print(
        f"The model runs in {timer.model.dtype} on {timer.model.device}, with threads: "
        f"{torch.get_num_threads()}. It routes with {encoder.source if encoder else 'the centre'}."
    )
    for rows in (timer.ratios(), timer.long_turns()):
        print(f"\n{tabulate(list(rows), 'keys', 'github', floatfmt='.4f')}", flush=True)


if __name__ == "__main__":
    main()
