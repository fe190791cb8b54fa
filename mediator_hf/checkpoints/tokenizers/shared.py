"""Choosing how the one merged tokenizer splits text, and saying who reads it otherwise."""

import re
from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from mediator_hf.checkpoints.input_model import BASE, InputModel
from mediator_hf.checkpoints.problems import some
from mediator_hf.notes import Note, one_line

from .info import split

# Unlike a marker such as <tool> or [PAD], this may turn up in anybody's prompt.
ORDINARY_TEXT = re.compile(r"[^<>\[\]|]+")


def choose_tokenizer(
    inputs: Mapping[str, InputModel], base: PreTrainedTokenizerBase, keep: bool
) -> tuple[PreTrainedTokenizerBase, list[Note]]:
    """The base's, unless all the experts agree on another reading of the same vocabulary."""
    experts = {name: model for name, model in inputs.items() if name != BASE}
    readings = {name: model.tokenizer_info.readings for name, model in experts.items()}
    first = next(iter(experts), None)
    agreed = first and readings[first] and all(own == readings[first] for own in readings.values())
    candidates = (_in_place_of(model, inputs[BASE], base) for model in experts.values())
    if first and agreed and not keep and (own := next(filter(None, candidates), None)):
        text = (
            "The experts' tokenizer splits or frames text differently from the base's, and was "
            f"kept. {_example('They read', readings[first], base)}"
        )
        return own, [Note(text, "experts_tokenizer")]
    return base, [
        Note(
            f"The tokenizer of {name} splits or frames text differently from the base's, which "
            f"all the experts must share. {_example('It reads', own, base)}",
            "tokenizer",
            [name],
        )
        for name, own in readings.items()
        if own
    ]


def _in_place_of(
    expert: InputModel, base: InputModel, base_tokenizer: PreTrainedTokenizerBase
) -> PreTrainedTokenizerBase | None:
    """The expert's tokenizer with the base's special tokens, if it can serve every input."""
    ids, special = expert.tokenizer_info.ids, base.tokenizer_info.special
    rows = max(len(base.tokenizer_info.ids), expert.config.get_text_config().vocab_size)
    if not base.tokenizer_info.ids.items() <= ids.items() or max(ids.values()) >= rows:
        return None
    tokenizer = expert.load_tokenizer()
    if not tokenizer.is_fast or expert.tokenizer_info.appends_end_token:
        return None
    for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        setattr(tokenizer, role, special.get(role))
    tokenizer.padding_side = base_tokenizer.padding_side
    tokenizer.model_max_length = base_tokenizer.model_max_length
    # Training leaves its own truncation and padding in tokenizer.json.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _example(who: str, readings: dict[str, list[str]], base: PreTrainedTokenizerBase) -> str:
    text = min(readings, key=len)
    ours, theirs = (
        one_line(" ".join(tokens), 120) for tokens in (readings[text], *split(base, [text]))
    )
    return f"{who} {text!r} as {ours}, and the base's as {theirs}."


def end_token_notes(inputs: Mapping[str, InputModel]) -> list[Note]:
    return [
        Note(
            f"The tokenizer of {name} puts an end token after every text, as for training. In the "
            "merge, prompts get none.",
            "appended_end_token",
            [name],
        )
        for name, model in inputs.items()
        if model.tokenizer_info.appends_end_token
    ]


def added_word_notes(inputs: Mapping[str, InputModel], base: PreTrainedTokenizerBase) -> list[Note]:
    """A word that one expert added is a single token for the others too, who never saw it."""
    notes = []
    for name, model in inputs.items():
        own = model.tokenizer_info
        words = [
            text
            for text in own.added
            if text not in inputs[BASE].tokenizer_info.ids and ORDINARY_TEXT.fullmatch(text)
            if model.adapter or own.ids[text] < model.config.get_text_config().vocab_size
        ]
        others = {
            other: lacking
            for other, its in inputs.items()
            if other != BASE and (lacking := [w for w in words if w not in its.tokenizer_info.ids])
        }
        if others:
            word = next(iter(others.values()))[0]
            text = (
                f"{name} adds words to the tokenizer that all experts share, so {some(others)} "
                f"will get {one_line(word, 60)!r} as one unknown token, and not as "
                f"{one_line(' '.join(base.tokenize(word)), 120)}."
            )
            notes.append(Note(text, "added_words", [name, *others]))
    return notes
