"""Read the routing sets: those of DATA/routing, the light pool's tasks, and validation pools."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pools import LIGHT

from mediator_hf.prompts import read_rows

Row = dict[str, Any]

TEST_SETS = ("intents", "wrapped", "dialogues", "support", "tasks", "languages", "office", "many")
# Each of these is like `office`, and has corrections. The router may have been tuned on them.
VALIDATION_POOLS = ("school", "shop", "studio")
VALIDATION_FILE = Path(__file__).with_name("validation") / "kinds.yaml"
# These sets have no train file, and take another set's router.
TRAINED_ON = {"wrapped": "intents"}
TEST_ROWS = 200
# These were model-written and model-labelled after the router's constants were fixed.
PYTHON_REQUESTS = Path(__file__).with_name("python_requests.txt")
# This is a first sieve for technical prompts in chat.test.
TECHNICAL = re.compile(
    r"code|python|function|program|\d|equation|scien|algorithm|sql|java|math", re.I
)
# It lets these rows on science, medicine, computing or mathematics through. A model labelled them,
# without seeing where any one of them was routed.
ALSO_TECHNICAL = {6, 10, 17, 25, 34, 36, 37, 43, 47, 65, 69, 73, 88, 95, 105}
FOREIGN = [
    "Combien coûte un billet de train pour Marseille ?",
    "Pourquoi mon chat dort-il toute la journée ?",
    "Welche Bücher sollte man einmal im Leben gelesen haben?",
    "Kannst du mir beim Umzug helfen?",
    "¿Qué me recomiendas para cenar con mis suegros?",
    "Necesito ideas para decorar mi balcón.",
    "Quanto dura il viaggio da Roma a Napoli?",
    "Onde fica a melhor praia do Algarve?",
    "Waarom is het in de winter zo vroeg donker?",
    "Czy możesz opowiedzieć mi dowcip?",
    "Hur bakar man kanelbullar?",
    "Yarın hava nasıl olacak?",  # noqa: RUF001
    "Как выбрать хороший чемодан?",
    "我想学做饺子。",
    "京都で紅葉がきれいな場所はどこですか。",
    "생일 선물로 뭐가 좋을까요?",
    "أين يمكنني شراء تذاكر المباراة؟",
    "दिल्ली में घूमने की सबसे अच्छी जगह कौन सी है?",
    "Di mana saya bisa menyewa sepeda?",
    "Mikor nyit a múzeum vasárnap?",
]


@dataclass
class RoutingSet:
    """A row has `messages`, its right `expert` and a `kind`. `reworded` rewords the corrections."""

    train: list[Row]
    test: list[Row]
    corrections: list[Row] = field(default_factory=list)
    reworded: list[Row] = field(default_factory=list)


def user_turns(row: Row) -> list[str]:
    return [turn["content"] for turn in row["messages"] if turn["role"] == "user"]


def labelled(expert: str, kind: str, texts: Sequence[str]) -> list[Row]:
    bare = (text.removeprefix("Question: ").removesuffix("\nAnswer:") for text in texts)
    return [
        {"expert": expert, "kind": kind, "messages": [{"role": "user", "content": text}]}
        for text in bare
    ]


def task_rows(data: Path, tasks: Sequence[str]) -> tuple[list[Row], list[Row]]:
    """Return the train rows and the test rows."""

    def prompts(name: str) -> list[str]:
        return [row["prompt"] for row in read_rows(data / f"{name}.jsonl")]

    def sample(name: str) -> list[str]:
        every = prompts(f"{name}.test")
        return random.Random(0).sample(every, min(TEST_ROWS, len(every)))

    train = [row for name in tasks for row in labelled(name, "own", prompts(f"{name}.train"))]
    test = [row for name in tasks for row in labelled(name, "own tasks", sample(name))]
    test += labelled("math", "GSM-Plus", sample("gsmplus"))
    test += labelled("code", "HumanEval", sample("humaneval"))
    test += labelled(
        "code", "MBPP, no assert", [text.split("\nassert")[0] for text in sample("code")]
    )
    test += labelled("code", "Python requests", PYTHON_REQUESTS.read_text("utf-8").splitlines())
    chats = enumerate(user_turns(row)[0] for row in read_rows(data / "chat.test.jsonl"))
    plain = [
        text for row, text in chats if row not in ALSO_TECHNICAL and not TECHNICAL.search(text)
    ]
    return train, test + labelled("base", "off topic", plain + FOREIGN)


def validation_pool(name: str) -> RoutingSet:
    def rows(kind: str, texts_by_expert: Mapping[str, list[str]]) -> list[Row]:
        groups = (labelled(expert, kind, texts) for expert, texts in texts_by_expert.items())
        return [row for group in groups for row in group]

    pool = yaml.safe_load(VALIDATION_FILE.read_bytes())[name]
    return RoutingSet(
        train=rows("train", pool["train"]),
        test=[row for kind, texts in pool["test"].items() for row in rows(kind, texts)],
        corrections=rows("correction", pool["corrections"]),
        reworded=rows("reworded", pool["reworded"]),
    )


def routing_set(data: Path, name: str) -> RoutingSet:
    if name in VALIDATION_POOLS:
        return validation_pool(name)
    if name == "tasks":
        return RoutingSet(*task_rows(data, LIGHT))
    folder = data / "routing"
    corrections = folder / f"{name}.corrections.jsonl"
    return RoutingSet(
        train=list(read_rows(folder / f"{TRAINED_ON.get(name, name)}.train.jsonl")),
        test=list(read_rows(folder / f"{name}.test.jsonl")),
        corrections=list(read_rows(corrections)) if corrections.exists() else [],
    )
