"""Know the bytes of each token, which grammars and log-probabilities both need."""

import threading
from contextlib import suppress
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer


class Vocabulary:
    """The tokens of a model that has `size` scores, which may be more than its `tokenizer` has."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size, self._lock = tokenizer, size, threading.Lock()
        self._is_read = False
        self._tokens: LLTokenizer | None = None

    def for_grammars(self) -> LLTokenizer | None:
        """Return llguidance's form of the tokenizer, or None if it cannot read this kind.

        The first call takes about a second, so a server that never needs it never makes it.
        """
        with self._lock:
            if not self._is_read:
                with suppress(ValueError):
                    size = max(self.size, len(self.tokenizer))
                    self._tokens = from_tokenizer(self.tokenizer, size)
                self._is_read = True
        return self._tokens

    def special_id(self, text: str) -> int | None:
        """Return the id of the token that spells `text`, if it is special to a grammar."""
        tokens, token = self.for_grammars(), self.tokenizer.get_added_vocab().get(text)
        return token if tokens and token is not None and tokens.is_special_token(token) else None

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, which may be only a part of a character."""
        tokens = self.for_grammars()
        return tokens.decode_bytes([token]) if tokens else self.tokenizer.decode([token]).encode()
