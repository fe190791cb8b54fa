"""Run the demo from start to end: train, merge, reload, answer and score."""

import hashlib
import json
import os
import shlex
import shutil
import statistics
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from tabulate import tabulate
from transformers import Pipeline, pipeline

import mediator_hf
import mediator_hf.registration
from mediator_hf.demo import chat
from mediator_hf.prompts import Example, encode
from mediator_hf.repository.storage.staging import check_destination
from mediator_hf.runtime.errors import CheckpointError

from .skills import DESCRIPTIONS, SKILLS, Pair, examples
from .training import fine_tune

CHAT = "chat"
CHAT_QUESTION = "What is the capital of France, and what is it known for?"
PLAYGROUND = "http://127.0.0.1:8000/"


@dataclass(frozen=True)
class Demo:
    """The demo's models and sizes. The defaults are those of `mediator demo`."""

    base: str = "HuggingFaceTB/SmolLM2-135M"
    instruct: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 25
    tokens_per_step: int = 300
    learning_rate: float = 2e-4
    train_examples: int = 400
    test_examples: int = 20
    prompts_per_expert: int = 100
    calibration_tokens: int = 1024
    answer_tokens: int = 14


def cache_folder() -> Path:
    """Return the folder that keeps the demo's fine-tunes between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mediator-hf", "demo")


def download(model: str) -> None:
    """Fetch a model now, so that a network failure costs no training time."""
    if Path(model).is_dir():
        return
    try:
        snapshot_download(model, allow_patterns=["*.safetensors", "*config.json", "tokenizer.json"])
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"cannot download {model}: {cause}") from error


def trained_expert(demo: Demo, skill: str, pairs: Sequence[Pair]) -> Path:
    """Return the folder of a skill's fine-tune, and train it unless it is in the cache.

    The folder is named after everything that decides the weights.
    """
    settings = [demo.base, demo.steps, demo.tokens_per_step, demo.learning_rate, pairs]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
    folder = cache_folder() / f"{skill}-{digest}"
    if folder.exists():
        print(f"{skill}: already trained, in {folder}")
    else:
        print(f"{skill}: training into {folder}", flush=True)
        fine_tune(
            demo.base,
            pairs,
            folder,
            steps=demo.steps,
            tokens_per_step=demo.tokens_per_step,
            learning_rate=demo.learning_rate,
            mixed_precision=True,
        )
    return folder


def load(model: str | Path) -> Pipeline:
    """Load a model as a pipeline in float32 that can take batches."""
    # bf16 products are very slow on most processors.
    generator = pipeline("text-generation", str(model), dtype=torch.float32)
    generator.tokenizer.pad_token = generator.tokenizer.pad_token or generator.tokenizer.eos_token
    generator.tokenizer.padding_side = "left"
    return generator


def answers(generator: Pipeline, prompts: list[Any], tokens: int) -> list[str]:
    """Return each greedy answer's first line, so that a model loses nothing by running on."""
    outputs = generator(
        prompts,
        batch_size=len(prompts),
        max_new_tokens=tokens,
        do_sample=False,
        return_full_text=False,
    )
    return [output[0]["generated_text"].strip().partition("\n")[0].strip() for output in outputs]


def exact_match(generator: Pipeline, pairs: Sequence[Pair], tokens: int) -> float:
    """Return the share of the prompts that get exactly their response."""
    given = answers(generator, [prompt for prompt, _ in pairs], tokens)
    return statistics.mean(text == right for text, (_, right) in zip(given, pairs, strict=True))


def show_answer(generator: Pipeline, example: Example, tokens: int) -> None:
    """Print a prompt, its route and its answer."""
    ids = torch.tensor([encode(example, generator.tokenizer).prompt], device=generator.device)
    route = generator.model.route(ids)
    weights = sorted(zip(route.weights[0].tolist(), route.names, strict=True), reverse=True)
    turns = list(example.messages or ())
    print(f"\nprompt  {turns[-1]['content'] if turns else str(example.prompt).strip()}")
    print("route   " + ", ".join(f"{name} {share:.2f}" for share, name in weights if share >= 0.01))
    print(f"answer  {answers(generator, [turns or example.prompt], tokens)[0]}", flush=True)


def _asked(question: str) -> Example:
    return Example(messages=({"role": "user", "content": question},))


def program() -> list[str]:
    """Return the words that start `mediator`, which is not on PATH after `make demo`."""
    scripts = sysconfig.get_path("scripts")
    if (installed := shutil.which("mediator", path=scripts)) is None:
        return [sys.executable, "-m", "mediator_hf"]
    if shutil.which("mediator") == installed:
        return ["mediator"]
    is_below = Path.cwd() in Path(scripts).parents
    return [str(Path(installed).relative_to(Path.cwd())) if is_below else installed]


def run_demo(demo: Demo, out: str | Path, overwrite: bool = False) -> dict[str, dict[str, float]]:
    """Print the tour, and return the exact-match share of each model on each skill."""
    check_destination(out, [demo.base, demo.instruct], overwrite)
    print(f"[1/4] Fine-tuning {demo.base} on {len(SKILLS)} skills", flush=True)
    download(demo.base)
    download(demo.instruct)
    experts, tests = {}, {}
    prompts = {CHAT: [_asked(request) for request in chat.requests(demo.prompts_per_expert)]}
    for skill in SKILLS:
        train, tests[skill] = examples(skill, demo.train_examples, demo.test_examples)
        experts[skill] = str(trained_expert(demo, skill, train))
        prompts[skill] = [Example(*pair) for pair in train[: demo.prompts_per_expert]]
    models: dict[str, Any] = {"base": demo.base, "experts": experts | {CHAT: demo.instruct}}

    print(f"\n[2/4] Merging them with {demo.instruct}", flush=True)
    report = mediator_hf.merge(
        **models,
        prompts=prompts,
        describe=DESCRIPTIONS | {CHAT: chat.DESCRIPTION},
        fallback=CHAT,
        calibration_tokens=demo.calibration_tokens,
        out=out,
        overwrite=overwrite,
    )
    print(report)

    print(f"\n[3/4] Asking pipeline('text-generation', '{out}')", flush=True)
    merged = load(out)
    for pairs in tests.values():
        show_answer(merged, Example(pairs[0][0]), demo.answer_tokens)
    show_answer(merged, _asked(CHAT_QUESTION), 3 * demo.answer_tokens)

    print(f"\n[4/4] Exact match on {demo.test_examples} new prompts a skill", flush=True)

    def score(generator: Pipeline, *skills: str) -> dict[str, float]:
        return {name: exact_match(generator, tests[name], demo.answer_tokens) for name in skills}

    scores = {"base": score(load(demo.base), *SKILLS)}
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        mediator_hf.merge(**models, recipe="average", out=Path(scratch, "average"))
        scores["average"] = score(load(Path(scratch, "average")), *SKILLS)
    scores["Mediator"] = score(merged, *SKILLS)
    scores["expert"] = {name: score(load(experts[name]), name)[name] for name in SKILLS}
    rows = [[name, *(f"{row[skill]:.0%}" for skill in SKILLS)] for name, row in scores.items()]
    print("\n" + tabulate(rows, ["", *SKILLS], stralign="right"))
    print(f"\nThe merged model is in {out}. To try it in the playground at {PLAYGROUND}, run:\n")
    print(shlex.join([*program(), "serve", str(out)]))
    return scores
