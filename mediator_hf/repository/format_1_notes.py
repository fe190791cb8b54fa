"""Format 1 saved its notes as bare sentences. This gives them their kinds and experts, once."""

import re

from mediator_hf.notes import Note

# The sentences are frozen with the format. Each group holds names.
SENTENCES = {
    "low_fidelity": r"(\S+) has a fidelity",
    "confusable": r"the prompts of (\S+) and (\S+) are",
    "chat_template": r"Kept the chat template .* used by (.*);",
    "licences": r"The licences differ",
    "no_router": r"With no prompts there is no router",
    "stale_figures": r"The router's figures for earlier experts were measured before (\S+)",
    "unknown": r"(?:(?:The adapter|The tokenizer of|For the fidelity of) )?([\w-]+),? ",
}


def classified(text: str, experts: list[str]) -> Note:
    for kind, pattern in SENTENCES.items():
        if found := re.match(pattern, text):
            named = [name for group in found.groups() for name in group.split(", ")]
            return Note(text, kind, (name for name in named if name in experts))
    return Note(text)
