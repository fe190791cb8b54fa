"""Find how each input expects a turn to look and to finish: its chat template and end tokens."""

import json
import re
from collections.abc import Mapping

from mediator_hf.checkpoints.input_model import BASE, InputModel
from mediator_hf.notes import Note
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.wording import LISTED_NAMES, some

from .info import TokenizerInfo


def chat_templates(tokenizer_info: TokenizerInfo, base: TokenizerInfo) -> dict[str, str]:
    """Return an input's templates by name, rewritten for the merged tokenizer.

    That one has the base's special tokens, so a template that uses another first sets it.
    """
    if {*tokenizer_info.respelt.values()} - base.ids.keys():
        # It reads the base's start token as its own, and the other experts know only that one.
        tokenizer_info = tokenizer_info.in_base_spelling()
    return {
        name: "".join(
            f"{{% set {role} = {json.dumps(text, ensure_ascii=False)} %}}\n"
            for role, text in tokenizer_info.special.items()
            if text != base.special.get(role) and re.search(rf"\b{role}\b", template)
        )
        + template
        for name, template in tokenizer_info.chat_templates.items()
    }


def choose_template(inputs: Mapping[str, InputModel], wanted: str | None) -> tuple[str, list[Note]]:
    """Return the input whose chat template the merge keeps, and notes on the choice.

    Unless one is `wanted`, it is the template that most experts use.
    """
    base = inputs[BASE].tokenizer_info
    templates = {name: chat_templates(model.tokenizer_info, base) for name, model in inputs.items()}
    holders = [name for name in inputs if templates[name]]
    if wanted is not None and wanted not in holders:
        choices = (
            f"choose from {some(holders, LISTED_NAMES)}" if holders else "no checkpoint has one"
        )
        raise CheckpointError(f"{wanted!r} names no checkpoint with a chat template; {choices}")
    if not holders:
        return BASE, []
    used = [template for name, template in templates.items() if name != BASE]
    kept = wanted or max(holders, key=lambda name: used.count(templates[name]))
    note = f"Kept the chat template of {kept}."
    if others := [name for name in holders if templates[name] != templates[kept]]:
        note += f" A different one is used by {', '.join(others)}; --chat-template-from chooses."
    return kept, [Note(note, "chat_template", others)]


def end_tokens(model: InputModel, base: InputModel) -> list[int]:
    """Return the ids at which a model stops, in its original vocabulary, the main one first."""
    declared = model.generation_config.eos_token_id
    ends = [declared] if isinstance(declared, int) else list(declared or [])
    text = model.tokenizer_info.special.get("eos_token")
    if text in model.tokenizer_info.ids:
        main = model.tokenizer_info.ids[text]
        # Trainers often give the tokenizer a new end token and forget the generation config.
        if main in ends or not ends or text != base.tokenizer_info.special.get("eos_token"):
            ends.insert(0, main)
    return list(dict.fromkeys(ends))
