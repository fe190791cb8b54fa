"""Turns an answer's tokens into text as they arrive, and finds its stop strings."""

from typing import Any


class Detokenizer:
    """Decodes a few tokens at a time, since a token's text depends on the one before it."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self.tokenizer, self.skip_special_tokens = tokenizer, skip_special_tokens
        self.window: list[int] = []
        # How many tokens of the window have been returned, and how long their text is there.
        self.returned = self.length = 0

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=self.skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def feed(self, token: int) -> str:
        self.window.append(token)
        text = self.flush()
        # The last character may still lack some of its bytes.
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self.window = self.window[self.returned :]
        self.returned, self.length = len(self.window), len(self._decode(self.window))
        return text

    def flush(self) -> str:
        """What has not been returned yet."""
        return self._decode(self.window)[self.length :]


class StopStrings:
    """Watches a stream of text. With `cut`, only what comes before a stop string gets through."""

    def __init__(self, strings: list[str], cut: bool) -> None:
        self.strings, self.cut, self.found = strings, cut, False
        # The end of the text so far, from where a stop string may have begun.
        self.open = ""

    def feed(self, new: str) -> str:
        if self.found:
            return "" if self.cut else new
        text = self.open + new
        if starts := [start for own in self.strings if (start := text.find(own)) >= 0]:
            self.found, self.open = True, ""
            return text[: min(starts)] if self.cut else new
        begun = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self.strings))
        start = next(begun, len(text))
        self.open = text[start:]
        return text[:start] if self.cut else new

    def flush(self) -> str:
        return self.open if self.cut else ""
