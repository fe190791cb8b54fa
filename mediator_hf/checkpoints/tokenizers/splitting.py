"""Compare how two tokenizers split text, and which tokens they put around it."""

import string
from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

PROBE = "It's 12345 o'clock,  naïve 世界!\n\tdef f(x): return x**2"


def split(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[str]]:
    """Return the tokens of each text, with those that the tokenizer puts around any text."""
    encoded = tokenizer(texts, verbose=False)["input_ids"]
    return [tokenizer.convert_ids_to_tokens(ids) for ids in encoded]


def framing(tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], list[str]]:
    """Return the tokens that a tokenizer puts before any text, and those that it puts after."""
    [framed], bare = split(tokenizer, ["a"]), tokenizer.tokenize("a")
    start = framed.index(bare[0]) if bare and bare[0] in framed else 0
    return framed[:start], framed[start + len(bare) :]


def appends_end_token(tokenizer: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase) -> bool:
    """Return whether a tokenizer puts one more token after every text than the base's does.

    Trainers set this to end their examples. After a prompt, it would cut the answer short.
    """
    return len(framing(tokenizer)[1]) == len(framing(base)[1]) + 1


def prompt_tokens(
    tokenizer: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase, texts: list[str]
) -> list[list[str]]:
    """Return the tokens of each text as a prompt, without an end token that training left."""
    end = -1 if appends_end_token(tokenizer, base) else None
    return [tokens[:end] for tokens in split(tokenizer, texts)]


def respelt_start(
    tokenizer: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase, rows: int
) -> dict[str, str]:
    """Map a start token of the base's that has no row in a fine-tune to the one in its place."""
    ours, theirs = framing(tokenizer)[0], framing(base)[0]
    pairs = [(base.bos_token, tokenizer.bos_token)]
    pairs += zip(theirs, ours, strict=True) if len(ours) == len(theirs) else []
    ids = tokenizer.get_vocab() if any(old != new for old, new in pairs) else {}
    return {
        old: new for old, new in pairs if old and ids.get(old, rows) >= rows > ids.get(new, rows)
    }


def respell(tokens: list[str], respelt: Mapping[str, str]) -> list[str]:
    return [respelt.get(token, token) for token in tokens]


def filler_tokens(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """Return the padding and unknown tokens, unless they also start or end a text."""
    fillers = {tokenizer.pad_token, tokenizer.unk_token}
    return fillers - {tokenizer.bos_token, tokenizer.eos_token, None}


def other_readings(
    tokenizer: PreTrainedTokenizerBase,
    base: PreTrainedTokenizerBase,
    shared: set[str],
    respelt: Mapping[str, str],
) -> dict[str, list[str]]:
    """Return the texts that a tokenizer splits otherwise than the base's, each with its tokens.

    It tries one sample, and texts around each `shared` token that either of the two has added.
    """
    texts, moved = [PROBE], {*tokenizer.get_added_vocab()} ^ {*base.get_added_vocab()}
    for token in sorted(shared - filler_tokens(tokenizer) - filler_tokens(base)):
        texts += [f"a {token} b", f"a{token}b"]
        # An ordinary token that became an added one shows only beside the right neighbours.
        if token in moved:
            texts += [f"{letter}{token}{letter}" for letter in string.ascii_letters + string.digits]
    pairs = zip(texts, prompt_tokens(tokenizer, base, texts), split(base, texts), strict=True)
    return {
        text: ours
        for text, ours, theirs in pairs
        if respell(ours, respelt) != respell(theirs, respelt)
    }
