"""What a merge needs to know of one checkpoint's tokenizer."""

import string
from dataclasses import dataclass, field

from transformers import AddedToken, PreTrainedTokenizerBase

from .tokenizer_files import load_tokenizer

__all__ = ["TokenizerInfo", "load_tokenizer"]

_PROBE = "It's 12345 o'clock,  naïve 世界!\n\tdef f(x): return x**2"


@dataclass(frozen=True)
class TokenizerInfo:
    ids: dict[str, int]
    added: dict[str, AddedToken]
    special: dict[str, str]  # by role, such as "eos_token"
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    # Sample texts that it splits or frames otherwise than the base's does, with its tokens.
    readings: dict[str, list[str]] = field(default_factory=dict)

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


def other_readings(
    tokenizer: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase, shared: set[str]
) -> dict[str, list[str]]:
    """Where the two disagree, on a sample and around each `shared` token that either has added."""
    texts, moved = [_PROBE], {*tokenizer.get_added_vocab()} ^ {*base.get_added_vocab()}
    for token in sorted(shared):
        texts += [f"a {token} b", f"a{token}b"]
        # An ordinary token that became an added one shows only beside the right neighbours.
        if token in moved:
            texts += [f"{own}{token}{own}" for own in string.ascii_letters + string.digits]
    pairs = zip(texts, split(tokenizer, texts), split(base, texts), strict=True)
    return {text: ours for text, ours, theirs in pairs if ours != theirs}
