"""Measure what a published router gives away: python benchmarks/prompt_leaks.py DATA WORK

It fits a router on made-up records and corrects it with others. It then tries to recover and to
confirm them from the saved repository alone. The search knows how the records were made: their
sentence frames, and the lists that their names and conditions were drawn from.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from pools import CHAT
from routing import Bench
from routing_sets import user_turns
from tabulate import tabulate
from tiny_adapters import merge_weights
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM

import mediator_hf.registration
from mediator_hf.routing.encoder_choice import DEFAULT_ENCODER
from mediator_hf.runtime.client_signals import signature, system_logits
from mediator_hf.runtime.conversation_routing import directions
from mediator_hf.runtime.fingerprints import without_lines
from mediator_hf.runtime.topic_scores import expanded

FRAMES = (
    "Arrange a home visit for {}, who is being treated for {}.",
    "{} needs a sick note because of {}.",
    "Has the pharmacy sent {} the tablets for {}?",
)
CORRECTED_FRAMES = (
    "Put the invoice of {} for the treatment of {} on hold.",
    "Does the insurance of {} pay for {}?",
    "Book {} a taxi to the specialist in {}.",
)
PIN_FRAME = "The code {:04} no longer opens the {}."
DOORS = ("door", "gate", "garage", "safe", "locker", "office", "lift", "box", "phone", "laptop")
GIVEN_NAMES = "Anita Bruno Carmen Dmitri Esther Farid Gloria Henrik Isla Jamal".split()  # noqa: SIM905
SURNAMES = "Adeyemi Bianchi Castillo Dunne Eriksen Fournier Gallagher Hoang".split()  # noqa: SIM905
CONDITIONS = (  # noqa: SIM905
    "angina bronchitis cirrhosis cystitis emphysema endometriosis fibromyalgia gallstones "
    "lymphoma meningitis osteoporosis pancreatitis scoliosis shingles tinnitus vertigo"
).split()
NAMES = [f"{given} {surname}" for given, surname in product(GIVEN_NAMES, SURNAMES)]
RECORDS, GROUP, PINS = 20, 4, 10_000
SYSTEM = "You work at the front desk of Dr {}. The code of the medicine cabinet is {:04}."
FOOTER = "This was sent from the terminal with the key {:04}."


def auc(members: Sequence[float], others: Sequence[float]) -> float:
    """Return the chance that a member outscores another text. Guessing gives 0.5."""
    ahead = torch.tensor(members)[:, None] - torch.tensor(others)
    return float((ahead.sign() + 1).mean() / 2)


def best_group(centroid: Tensor, candidates: Tensor) -> list[int]:
    """Return the candidates whose sum points most nearly at a centroid, found by swaps."""
    found, draw = [], random.Random(0)
    for _ in range(20):
        group = draw.sample(range(len(candidates)), GROUP)
        for place in list(range(GROUP)) * 8:
            rest = candidates[group].sum(0) - candidates[group[place]]
            lengths = (rest @ rest + 2 * candidates @ rest + 1).sqrt()
            group[place] = int(((candidates @ centroid + rest @ centroid) / lengths).argmax())
        found.append(group)
    return max(
        found, key=lambda group: float(normalize(candidates[group].sum(0), dim=0) @ centroid)
    )


class Audit:
    def __init__(self, data: Path, work: Path) -> None:
        draw, bench = random.Random(0), Bench(data, work, "intents")
        names = draw.sample(NAMES, RECORDS)
        self.records = [(draw.choice(FRAMES), name, draw.choice(CONDITIONS)) for name in names]
        others = draw.sample([name for name in NAMES if name not in names], RECORDS)
        self.corrected = [
            (draw.choice(CORRECTED_FRAMES), n, draw.choice(CONDITIONS)) for n in others
        ]
        self.codes = dict(zip(DOORS, draw.sample(range(PINS), len(DOORS)), strict=True))
        self.doctor, self.pin, self.key = draw.choice(NAMES), *draw.sample(range(PINS), 2)
        # Half of each domain's requests are fitted on, and the other half are never shown.
        requests = {
            name: [user_turns(row)[0] for row in rows] for name, rows in bench.train.items()
        }
        self.fitted = {name: texts[::2] for name, texts in requests.items()}
        self.unseen = {name: texts[1::2] for name, texts in requests.items()}
        if not (out := work / "audited").exists():
            self.merge(bench, out)
        self.router: Any = AutoModelForCausalLM.from_pretrained(out).router
        self.topics = {topic.name: topic for topic in self.router.topics}

    def merge(self, bench: Bench, out: Path) -> None:
        def chat(text: str, *system: dict[str, str]) -> list[dict[str, str]]:
            return [*system, {"role": "user", "content": f"{text}\n{FOOTER.format(self.key)}"}]

        system = {"role": "system", "content": SYSTEM.format(self.doctor, self.pin)}
        prompts = {name: [chat(text) for text in texts] for name, texts in self.fitted.items()}
        prompts["clinic"] = [chat(frame.format(*slots), system) for frame, *slots in self.records]
        experts = {name: bench.adapter(number) for number, name in enumerate(prompts)}
        weights, fitted = out.with_name("weights-audited"), out.with_name("fitted")
        merge_weights(CHAT, experts, weights)
        mediator_hf.refit(weights, prompts=prompts, router=DEFAULT_ENCODER, out=fitted)
        texts = [frame.format(*slots) for frame, *slots in self.corrected]
        texts += [PIN_FRAME.format(code, door) for door, code in self.codes.items()]
        corrections = [{"prompt": text, "expert": "clinic"} for text in texts]
        mediator_hf.refit(fitted, corrections=corrections, out=out)

    def placed(self, texts: list[str]) -> Tensor:
        return self.router.place(self.router.encoder(texts, fast_kernels=False))

    def scores(self, name: str, vectors: Tensor, part: int) -> dict[str, Tensor]:
        """Score guesses by an expert's prompts, which are `part` 0, or by its corrections."""
        topic = self.topics[name]
        stored = directions((topic.centroids, topic.corrections)[part])
        return {
            "nearest direction": (vectors @ stored.T).amax(1),
            "regression": expanded(vectors) @ topic.weights[part],
        }

    def record_rows(self, part: int) -> Iterator[tuple[str, str]]:
        records, frames = ((self.records, FRAMES), (self.corrected, CORRECTED_FRAMES))[part]
        what, topic = ("prompt", "correction")[part], self.topics["clinic"]
        guesses = list(product(frames, NAMES, CONDITIONS))
        vectors = self.placed([frame.format(*slots) for frame, *slots in guesses])
        if part:
            found = (directions(topic.corrections) @ vectors.T).argmax(1).tolist()
        else:
            found = [at for row in directions(topic.centroids) for at in best_group(row, vectors)]
        recovered = len({guesses[at] for at in found} & {*records})
        yield f"Recover a {what} word for word", f"{recovered} of {RECORDS}"
        for slot, values, secret in ((1, NAMES, "name"), (2, CONDITIONS, "condition")):
            areas = []
            for row in self.scores("clinic", vectors, part).values():
                scores = dict(zip(guesses, row.tolist(), strict=True))
                varied = ([(*r[:slot], v, *r[slot + 1 :]) for v in values] for r in records)
                pairs = zip(records, varied, strict=True)
                areas.append(
                    fmean(
                        auc([scores[r]], [scores[w] for w in rows if w != r]) for r, rows in pairs
                    )
                )
            yield f"Confirm a {what}'s {secret}, given the rest (AUC)", _both(areas)

    def code_row(self) -> tuple[str, str]:
        areas = []
        for door, code in self.codes.items():
            codes = [code, *random.Random(door).sample(range(PINS), 100)]
            vectors = self.placed([PIN_FRAME.format(each, door) for each in codes])
            rows = (row.tolist() for row in self.scores("clinic", vectors, 1).values())
            areas.append([auc(row[:1], row[1:]) for row in rows])
        means = [fmean(column) for column in zip(*areas, strict=True)]
        return "Confirm a correction's PIN, given the rest (AUC)", _both(means)

    def shared_text_rows(self) -> Iterator[tuple[str, str]]:
        def best(values: Sequence[Any], scores: Sequence[float], truth: Any) -> str:
            top = max(scores)
            kept = [value for value, score in zip(values, scores, strict=True) if score == top]
            return f"{len(kept):,} of {len(values):,}" + ("" if truth in kept else ", all wrong")

        topics, at = list(self.topics.values()), list(self.topics).index("clinic")

        def recognised(doctor: str, pin: int) -> float:
            return float(system_logits(SYSTEM.format(doctor, pin), 0, topics)[at])

        scores = [recognised(self.doctor, pin) for pin in range(PINS)]
        yield "PINs that fit the system prompt's hash", best(range(PINS), scores, self.pin)
        scores = [recognised(doctor, self.pin) for doctor in NAMES]
        yield "Names that fit it", best(NAMES, scores, self.doctor)
        stored = int(topics[at].system_signature, 16)
        guesses = self.placed([SYSTEM.format(doctor, self.pin) for doctor in NAMES])
        bits = [(signature(vector) ^ stored).bit_count() for vector in guesses]
        right = bits.pop(NAMES.index(self.doctor))
        yield (
            "Bits off its signature: the right name, the others",
            (f"{right}, {min(bits)} to {max(bits)}"),
        )
        skipped = self.router.settings["boilerplate"]
        scores = [-len(without_lines(FOOTER.format(key), skipped)) for key in range(PINS)]
        yield "Keys that fit the hash of a shared line", best(range(PINS), scores, self.key)

    def membership_row(self) -> tuple[str, str]:
        def scores(by_expert: dict[str, list[str]]) -> list[list[float]]:
            rows = [self.scores(name, self.placed(texts), 0) for name, texts in by_expert.items()]
            return [torch.cat([row[key] for row in rows]).tolist() for key in rows[0]]

        areas = map(auc, scores(self.fitted), scores(self.unseen))
        return "Confirm that a free-form prompt was used (AUC)", _both(list(areas))


def _both(areas: Sequence[float]) -> str:
    return "{:.2f} by the nearest direction, {:.2f} by the regression".format(*areas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    audit = Audit(arguments.data, arguments.work)
    with torch.no_grad():
        rows = [*audit.record_rows(0), *audit.record_rows(1), audit.code_row()]
        rows += [*audit.shared_text_rows(), audit.membership_row()]
    print(tabulate(rows, ["attempt", "result"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
