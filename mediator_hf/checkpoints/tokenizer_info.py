"""What a merge needs to know of one checkpoint's tokenizer."""

import fnmatch
from dataclasses import dataclass

import transformers
from transformers import AddedToken, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..runtime.errors import CheckpointError
from .problems import reading
from .sources import TOKENIZER_FILES, Source

_PROBE = "It's 12345 o'clock,  naïve 世界!\n\tdef f(x): return x**2"


@dataclass(frozen=True)
class TokenizerInfo:
    ids: dict[str, int]
    added: dict[str, AddedToken]
    special: dict[str, str]  # by role, such as "eos_token"
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    probe: list[str]  # how it splits a sample, with the tokens that it puts around any text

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
            probe=tokenizer.convert_ids_to_tokens(tokenizer(_PROBE)["input_ids"]),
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


def load_tokenizer(
    source: Source, config: PreTrainedConfig, trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """None if it has no tokenizer files, from which AutoTokenizer would make an empty one."""
    if not any(fnmatch.filter(source.sizes, pattern) for pattern in TOKENIZER_FILES):
        return None
    with reading("the tokenizer"):
        settings = "tokenizer_config.json"
        stored = source.json(settings) if settings in source.sizes else {}
        stock = hasattr(transformers, str(stored.get("tokenizer_class")))
        if stored.get("auto_map") and not (stock or trust_remote_code):
            raise CheckpointError("its tokenizer's own code runs only with --trust-remote-code")
        # The config selects per-model corrections, and an adapter's folder has none.
        return AutoTokenizer.from_pretrained(
            source.folder, config=config, trust_remote_code=trust_remote_code
        )
