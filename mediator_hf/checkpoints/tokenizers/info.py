"""What a merge needs to know of one checkpoint's tokenizer."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from transformers import AddedToken, PreTrainedTokenizerBase

from .files import load_tokenizer

__all__ = ["TokenizerInfo", "load_tokenizer"]

PROBE = "It's 12345 o'clock,  naïve 世界!\n\tdef f(x): return x**2"


@dataclass(frozen=True)
class TokenizerInfo:
    ids: dict[str, int]
    added: dict[str, AddedToken]
    special: dict[str, str]  # by role, such as "eos_token"
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    # Sample texts that it splits or frames otherwise than the base's does, with its tokens.
    readings: dict[str, list[str]] = field(default_factory=dict)
    # By the base's spelling of a start token that it lacks, its own spelling.
    respelt: dict[str, str] = field(default_factory=dict)
    appends_end_token: bool = False  # to every text, where the base's does not

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, base: "TokenizerInfo | None" = None
    ) -> "TokenizerInfo":
        ids, templates = tokenizer.get_vocab(), tokenizer.chat_template or {}
        return cls(
            # Most experts have the base's vocabulary, and a copy takes tens of megabytes.
            ids=base.ids if base and base.ids == ids else ids,
            added={token.content: token for token in tokenizer.added_tokens_decoder.values()},
            special={k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)},
            chat_templates={"default": templates} if isinstance(templates, str) else templates,
        )

    def in_base_spelling(self) -> "TokenizerInfo":
        """Return a copy whose start token has the base's spelling, and so is no new token."""
        renamed = {mine: theirs for theirs, mine in self.respelt.items()}
        templates = self.chat_templates
        for mine, theirs in renamed.items():
            templates = {name: text.replace(mine, theirs) for name, text in templates.items()}
        ids = {text: index for text, index in self.ids.items() if text not in self.respelt}
        return replace(
            self,
            ids={renamed.get(text, text): index for text, index in ids.items()},
            added={text: token for text, token in self.added.items() if text not in renamed},
            special={role: renamed.get(text, text) for role, text in self.special.items()},
            chat_templates=templates,
            respelt={},
        )

    def conflicts(self, base: "TokenizerInfo") -> list[str]:
        """Added tokens can be reconciled. A different ordinary token splits text differently."""
        for one, other, complaint in (
            (self, base, "has the token {!r}, which the base's lacks"),
            (base, self, "lacks the base's token {!r}"),
        ):
            if only := one.ids.keys() - other.ids.keys() - one.added.keys():
                example = complaint.format(min(only, key=one.ids.__getitem__))
                return [f"uses a different tokenizer: it {example} ({len(only):,} such tokens)"]
        return []


def split(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[str]]:
    """The tokens of each text, with those that the tokenizer puts around any text."""
    encoded = tokenizer(texts, verbose=False)["input_ids"]
    return [tokenizer.convert_ids_to_tokens(ids) for ids in encoded]


def framing(tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], list[str]]:
    """Return the tokens that a tokenizer puts before any text, and those that it puts after."""
    [framed], bare = split(tokenizer, ["a"]), tokenizer.tokenize("a")
    start = framed.index(bare[0]) if bare and bare[0] in framed else 0
    return framed[:start], framed[start + len(bare) :]


def appends_end_token(tokenizer: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase) -> bool:
    """Trainers set this to end their examples. After a prompt, it would cut the answer short."""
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
    """Where the two disagree, on a sample and around each `shared` token that either has added."""
    texts, moved = [PROBE], {*tokenizer.get_added_vocab()} ^ {*base.get_added_vocab()}
    for token in sorted(shared - filler_tokens(tokenizer) - filler_tokens(base)):
        texts += [f"a {token} b", f"a{token}b"]
        # An ordinary token that became an added one shows only beside the right neighbours.
        if token in moved:
            texts += [f"{own}{token}{own}" for own in string.ascii_letters + string.digits]
    pairs = zip(texts, prompt_tokens(tokenizer, base, texts), split(base, texts), strict=True)
    return {
        text: ours
        for text, ours, theirs in pairs
        if respell(ours, respelt) != respell(theirs, respelt)
    }
