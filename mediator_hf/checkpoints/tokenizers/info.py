"""Record what a merge needs to know of one input's tokenizer."""

from dataclasses import dataclass, field, replace

from transformers import AddedToken, PreTrainedTokenizerBase


@dataclass(frozen=True)
class TokenizerInfo:
    """This holds a tokenizer's vocabulary and templates, and how it differs from the base's.

    `readings` has the sample texts that it splits or frames otherwise, each with its tokens.
    `respelt` maps a start token of the base's that it lacks to the one that it has instead.
    `appends_end_token` is true if it puts an end token after every text and the base's does not.
    """

    ids: dict[str, int]
    added: dict[str, AddedToken]
    special: dict[str, str]  # by role, such as "eos_token"
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    readings: dict[str, list[str]] = field(default_factory=dict)
    respelt: dict[str, str] = field(default_factory=dict)
    appends_end_token: bool = False

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, base: "TokenizerInfo | None" = None
    ) -> "TokenizerInfo":
        ids, templates = tokenizer.get_vocab(), tokenizer.chat_template or {}
        return cls(
            # Most experts have the base's vocabulary, and a copy takes tens of megabytes.
            ids=base.ids if base and base.ids == ids else ids,
            added={token.content: token for token in tokenizer.added_tokens_decoder.values()},
            special={
                role: text
                for role, text in tokenizer.special_tokens_map.items()
                if isinstance(text, str)
            },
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
        """Return a fault if the ordinary tokens are not the base's.

        Added tokens can be reconciled, but a different ordinary token splits text differently.
        """
        for one, other, complaint in (
            (self, base, "has the token {!r}, which the base's lacks"),
            (base, self, "lacks the base's token {!r}"),
        ):
            if only := one.ids.keys() - other.ids.keys() - one.added.keys():
                example = complaint.format(min(only, key=one.ids.__getitem__))
                return [f"uses a different tokenizer: it {example} ({len(only):,} such tokens)"]
        return []
