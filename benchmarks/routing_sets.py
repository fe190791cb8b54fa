"""Turn the light pool's prompts into a routing set, with test prompts from other sources too."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mediator_hf.prompts import read_rows

Row = dict[str, Any]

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
