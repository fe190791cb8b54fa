"""Choose how the one merged tokenizer splits text, and say which experts read it otherwise."""

import re
from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from mediator_hf.checkpoints.input_model import BASE, InputModel
from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.wording import some

from .splitting import split

# Unlike a marker such as <tool> or [PAD], this may turn up in anybody's prompt.
ORDINARY_TEXT = re.compile(r"[^<>\[\]|]+")


def choose_tokenizer(
    inputs: Mapping[str, InputModel], base: PreTrainedTokenizerBase, keep: bool
) -> tuple[PreTrainedTokenizerBase, list[Note]]:
    """Return the tokenizer that the merged one starts from, and notes on the choice.

    It is the base's, unless all the experts agree on another reading of the same vocabulary. With
    `keep`, it is the base's even then.
    """
    experts = {name: model for name, model in inputs.items() if name != BASE}
    readings = {name: model.tokenizer_info.readings for name, model in experts.items()}
    first = next(iter(readings.values()), {})
    if first and not keep and all(reading == first for reading in readings.values()):
        for expert in experts.values():
            if tokenizer := _in_place_of(expert, inputs[BASE], base):
                text = (
                    "The experts' tokenizer splits or frames text differently from the base's, and "
                    f"was kept. {_example('They read', first, base)}"
                )
                return tokenizer, [Note(text, "experts_tokenizer")]
    return base, [
        Note(
            f"The tokenizer of {name} splits or frames text differently from the base's, which "
            f"all the experts must share. {_example('It reads', reading, base)}",
            "tokenizer",
            [name],
        )
        for name, reading in readings.items()
        if reading
    ]


def _in_place_of(
    expert: InputModel, base: InputModel, base_tokenizer: PreTrainedTokenizerBase
) -> PreTrainedTokenizerBase | None:
    """Return the expert's tokenizer with the base's special tokens, if it can serve every input."""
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
    """Return a sentence that shows the shortest text which is split in two ways."""
    text = min(readings, key=len)
    ours, theirs = (
        one_line(" ".join(tokens), 120) for tokens in (readings[text], *split(base, [text]))
    )
    return f"{who} {text!r} as {ours}, and the base's as {theirs}."


def end_token_notes(inputs: Mapping[str, InputModel]) -> list[Note]:
    """Return a note for each input whose tokenizer ends every text, as the merge's will not."""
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
    """Return a note for each input that adds ordinary words to the tokenizer.

    Such a word is a single token for the other experts too, which never saw it.
    """
    notes = []
    for name, model in inputs.items():
        info = model.tokenizer_info
        words = [
            text
            for text in info.added
            if text not in inputs[BASE].tokenizer_info.ids and ORDINARY_TEXT.fullmatch(text)
            if model.adapter or info.ids[text] < model.config.get_text_config().vocab_size
        ]
        lacking = {
            other: [word for word in words if word not in inputs[other].tokenizer_info.ids]
            for other in (inputs if words else ())
        }
        if others := [other for other in lacking if other != BASE and lacking[other]]:
            word = lacking[others[0]][0]
            text = (
                f"{name} adds words to the tokenizer that all experts share, so {some(others)} "
                f"will get {one_line(word, 60)!r} as one unknown token, and not as "
                f"{one_line(' '.join(base.tokenize(word)), 120)}."
            )
            notes.append(Note(text, "added_words", [name, *others]))
    return notes


def added_token_notes(
    inputs: Mapping[str, InputModel], merged_ids: Mapping[str, int], rows: Mapping[str, int]
) -> list[Note]:
    """Say which tokens each input adds, and where they do not match the `rows` of its embedding."""
    base, notes = inputs[BASE].tokenizer_info, []
    for name, model in inputs.items():
        ids, texts = model.tokenizer_info.ids, []
        new = [token for token in model.tokenizer_info.added if token not in base.ids]
        if kept := [token for token in new if ids[token] < rows[name]]:
            moved = sum(ids[token] != merged_ids[token] for token in kept)
            renumbered = f" ({moved} under new ids)" if moved else ""
            texts.append(f"{name} adds the tokens {some(map(repr, kept))}{renumbered}.")
        if rowless := [repr(token) for token in new if ids[token] >= rows[name]]:
            texts.append(f"{name} has no embedding rows for its added tokens {some(rowless)}.")
        if model.tokenizer_info is base and rows[name] > rows[BASE]:
            texts.append(f"{name} has extra embedding rows, but no tokenizer that names them.")
        notes += [Note(text, "added_tokens", [name]) for text in texts]
    return notes
