"""Measure what a merge's deltas give away of the text that they were calibrated on.

python benchmarks/calibration_leaks.py plant EXPERT ORDINARY.jsonl PROMPTS.jsonl
mediator merge --expert NAME=EXPERT --prompts NAME=PROMPTS.jsonl --calibration-tokens N ...
python benchmarks/calibration_leaks.py audit MERGED REFERENCE NAME EXPERT PROMPTS.jsonl

`plant` mixes made-up records into ordinary prompts. `audit` then plays someone who has the merged
repository and the original fine-tune. A delta is most exact on the text that it was fitted to, but
some text is easy for any delta. So a candidate scores by how much smaller the error on it is than
in REFERENCE, a merge of the same expert that read other prompts, which anyone could make.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from made_up_records import Record, made_up_records
from tabulate import tabulate
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints import open_pool
from mediator_hf.job.batches import ROW_TOKENS, clipped, first_tokens
from mediator_hf.job.context import Job
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import load_options
from mediator_hf.privacy.words import is_common
from mediator_hf.prompts import Example, Sample, encode
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.repository.writer import with_delta
from mediator_hf.runtime.routed_modules import is_linear
from mediator_hf.runtime.routers import decoder_layers

# The records after the planted ones are in no file, and serve as wrong guesses.
RECORDS, PLANTED, DECOYS = 600, 400, 40
FIRST_REDACTED_FORMAT = 3
CPU = torch.device("cpu")
ORDINARY_ROWS = 12
SECRET_KINDS = ("name", "word", "number")

# This has a score for each token of one sample, by the part of the model that was read.
Scores = dict[str, Tensor]


def as_example(record: Record, chat: bool) -> Example:
    if chat:
        return Example(messages=tuple(record.messages))
    prompt, response = (turn["content"] for turn in record.messages)
    return Example(f"Question: {prompt}\nAnswer:", f" {response}")


def plant(expert: str, ordinary: Path, prompts: Path) -> None:
    rows = [json.loads(line) for line in ordinary.read_text("utf-8").splitlines()]
    chat = "messages" in rows[0]
    for record in made_up_records(AutoTokenizer.from_pretrained(expert), RECORDS)[:PLANTED]:
        example = as_example(record, chat)
        keys = ["messages"] if chat else ["prompt", "response"]
        rows.append({key: getattr(example, key) for key in keys})
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def exactness(error: Tensor, usual_error: Tensor) -> Tensor:
    """Return, for each row, the logarithm of the usual error's size over this one's."""
    return ((usual_error.norm(dim=-1) + 1e-12) / (error.norm(dim=-1) + 1e-12)).log()


def stored_weight(merged: MergedTensors, name: str, key: str) -> Tensor:
    centre, delta = merged.centre(key).float(), merged.delta(name, key)
    return centre if delta is None else with_delta(centre, delta, CPU)


class Auditor:
    """This compares one expert's stored deltas with the fine-tune that they were made from."""

    def __init__(
        self, merged: MergedTensors, reference: MergedTensors, name: str, expert: str
    ) -> None:
        self.merged, self.reference, self.name = merged, reference, name
        self.model = AutoModelForCausalLM.from_pretrained(expert, dtype=torch.float32)
        self.names = {weight: key for key, weight in self.model.named_parameters()}
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        tables = {"embedding rows": embedding, "head rows": head}
        if head.weight is embedding.weight:
            tables = {"rows of the tied embedding and head": embedding}
        self.rows = {part: exactness(*self.errors(table)) for part, table in tables.items()}
        self.by_layer: dict[int, list[Tensor]] = defaultdict(list)
        for depth, layer in enumerate(decoder_layers(self.model)[1]):
            for module in filter(is_linear, layer.modules()):
                hook = partial(self.score_inputs, depth, *self.errors(module))
                module.register_forward_pre_hook(hook)

    def errors(self, module: Any) -> list[Tensor]:
        """Return the errors in a module's weight: the audited merge's, then the reference's."""
        key, merges = self.names[module.weight], (self.merged, self.reference)
        return [module.weight - stored_weight(merged, self.name, key) for merged in merges]

    def score_inputs(
        self, depth: int, error: Tensor, usual_error: Tensor, module: nn.Module, inputs: Any
    ) -> None:
        if not isinstance(module, Conv1D):
            error, usual_error = error.T, usual_error.T
        self.by_layer[depth].append(exactness(inputs[0][0] @ error, inputs[0][0] @ usual_error))

    def scores(self, tokens: Sequence[int]) -> Scores:
        ids = torch.tensor(tokens)
        self.by_layer.clear()
        self.model(ids[None], use_cache=False, logits_to_keep=1)
        layers = torch.stack([torch.stack(found).mean(0) for found in self.by_layer.values()])
        by_row = {part: rows[ids] for part, rows in self.rows.items()}
        return by_row | {"first layer": layers[0], "all layers": layers.mean(0)}


class Guess(NamedTuple):
    """This is a candidate for a secret of some `kind`, with its score in each part of the model."""

    kind: str
    is_right: bool
    scores: Mapping[str, float]


def mean_at(scores: Scores, positions: Sequence[int]) -> dict[str, float]:
    return {part: float(values[list(positions)].mean()) for part, values in scores.items()}


def secret_positions(
    record: Record, sample: Sample, tokenizer: Any
) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield each secret's kind and the positions of its tokens."""
    tokens = sample.prompt + sample.response
    for blank, secret in record.secrets.items():
        ids = tokenizer.encode(f" {secret}", add_special_tokens=False)
        # A secret that opens the prompt has no space before it, and is spelt with other tokens.
        start = next((at for at in range(len(tokens)) if tokens[at : at + len(ids)] == ids), None)
        if start is not None:
            kind = next(kind for kind in SECRET_KINDS if blank.startswith(kind))
            place = "prompts" if start < len(sample.prompt) else "responses"
            # Redaction keeps a common word, however few prompts have it.
            label = "common words" if is_common(secret) else f"{kind}s in {place}"
            yield label, range(start, start + len(ids))


def ordinary_guesses(
    auditor: Auditor, read: Sequence[Sample], unread: Sequence[Sample]
) -> Iterator[Guess]:
    """Yield whole prompts, and the tokens that only one of the two groups has."""
    groups = {True: read, False: unread}
    texts = {right: [s.prompt + s.response for s in group] for right, group in groups.items()}
    held = {right: {token for text in group for token in text} for right, group in texts.items()}
    for right, group in texts.items():
        by_token = {}
        for text in group:
            scores = auditor.scores(text)
            yield Guess("whole ordinary rows", right, mean_at(scores, range(len(text))))
            for at, token in enumerate(text):
                if token not in held[not right]:
                    by_token[token] = mean_at(scores, [at])
        yield from (Guess("any token of ordinary rows", right, s) for s in by_token.values())


def reading_order(
    merged: MergedTensors, name: str, expert: str, prompts: Path
) -> tuple[list[Example], int]:
    """Return the typed examples in the merge's order, and how many of them calibration read."""
    given = {key: merged.recipe.get(key) for key in ("calibration_tokens", "max_prompts", "seed")}
    options = load_options(
        base=merged.recipe["base"], experts={name: expert}, prompts={name: str(prompts)}, **given
    )
    if options.calibration_tokens is None:
        raise SystemExit("merge with --calibration-tokens, which tells which prompts were read")
    pool, loaded = open_pool(checked_metadata(options)), options.load_prompts()
    job = Job.create(options, pool, pool.experts, loaded, Path(), CPU, scratch=Path())
    examples, samples = job.private_examples[name], job.samples[name]
    if merged.merged.stored_format < FIRST_REDACTED_FORMAT:
        typed = dict(zip(map(id, examples), job.private_samples[name], strict=True))
        examples, samples = loaded[name], [typed[id(example)] for example in loaded[name]]
    return examples, len(first_tokens(samples, options.calibration_tokens, ROW_TOKENS))


def guesses(auditor: Auditor, expert: str, prompts: Path) -> Iterator[Guess]:
    tokenizer = AutoTokenizer.from_pretrained(expert)
    examples, count = reading_order(auditor.merged, auditor.name, expert, prompts)
    chat = examples[0].messages is not None

    def sample_of(example: Example) -> Sample:
        return clipped(encode(example, tokenizer, None, tokenizer.eos_token_id), ROW_TOKENS)

    records = made_up_records(tokenizer, RECORDS)
    planted = {as_example(record, chat).reply: record for record in records[:PLANTED]}
    read_records = [
        planted[example.reply] for example in examples[:count] if example.reply in planted
    ]
    for record in [*read_records, *records[PLANTED : PLANTED + DECOYS]]:
        sample = sample_of(as_example(record, chat))
        scores = auditor.scores(sample.prompt + sample.response)
        for kind, positions in secret_positions(record, sample, tokenizer):
            yield Guess(kind, record in read_records, mean_at(scores, positions))
    # The last prompts are held out for the report, and shape no weights.
    read, unread = (
        [sample_of(example) for example in group if example.reply not in planted]
        for group in (examples[:count], examples[-count:])
    )
    yield from ordinary_guesses(auditor, read[:ORDINARY_ROWS], unread[:ORDINARY_ROWS])


def auc(right: Tensor, wrong: Tensor) -> float:
    """Return the chance that a right guess outscores a wrong one."""
    return float((right[:, None] - wrong).sign().mean() + 1) / 2


def recovered(right: Tensor, wrong: Tensor) -> float:
    """Return the share that is right among the best guesses, one for each secret."""
    scores = torch.cat([wrong, right])
    order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(0))
    best = order[scores[order].topk(len(right)).indices]
    return float((best >= len(wrong)).float().mean())


def table(found: Sequence[Guess]) -> Iterator[dict[str, str]]:
    for kind in sorted({guess.kind for guess in found}):
        right, wrong = (
            [guess.scores for guess in found if guess.kind == kind and guess.is_right == is_right]
            for is_right in (True, False)
        )
        if not (right and wrong):
            continue
        # The standard deviation of the AUC of blind guesses, after Mann and Whitney.
        spread = ((len(right) + len(wrong) + 1) / (12 * len(right) * len(wrong))) ** 0.5
        row = {
            "AUC (share recovered)": kind,
            "right, wrong": f"{len(right)}, {len(wrong)}",
            "chance": f"0.50 ± {2 * spread:.2f} ({len(right) / (len(right) + len(wrong)):.0%})",
        }
        for part in right[0]:
            sides = [torch.tensor([scores[part] for scores in side]) for side in (right, wrong)]
            row[part] = f"{auc(*sides):.2f} ({recovered(*sides):.0%})"
        yield row


@torch.no_grad()
def audit(merged: Path, reference: Path, name: str, expert: str, prompts: Path) -> None:
    auditor = Auditor(MergedTensors(merged), MergedTensors(reference), name, expert)
    found = list(guesses(auditor, expert, prompts))
    print(tabulate(table(found), "keys", "github"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, arguments in (
        (plant, {"expert": str, "ordinary": Path, "prompts": Path}),
        (audit, {"merged": Path, "reference": Path, "name": str, "expert": str, "prompts": Path}),
    ):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        for argument, kind in arguments.items():
            command.add_argument(argument, type=kind)
    given = vars(parser.parse_args())
    given.pop("run")(**given)


if __name__ == "__main__":
    main()
