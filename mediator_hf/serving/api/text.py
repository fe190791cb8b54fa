"""Turn an answer's tokens into text as they arrive, and find its stop strings."""

from collections import deque
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A decoder that keeps a few tokens, since a token's text depends on the one before it.

    Some tokenizers drop the space that starts a text. An answer that goes on from the tokens in
    `continues` keeps that space.
    """

    def __init__(
        self, tokenizer: Any, skip_special_tokens: bool, continues: Sequence[int] = ()
    ) -> None:
        self.tokenizer, self.skip_special_tokens = tokenizer, skip_special_tokens
        anchor = next(filter(self._is_whole_text, reversed(continues)), None)
        self.window = list(continues) if anchor is None else [anchor]
        # How many tokens of the window have been returned, and how long their text is there.
        self.returned, self.length = len(self.window), len(self._decode(self.window))

    def _is_whole_text(self, token: int) -> bool:
        text = self._decode([token])
        return bool(text) and INCOMPLETE not in text

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=self.skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def feed(self, token: int) -> str:
        """Take the next token, and return the whole characters that are new."""
        self.window.append(token)
        text = self.flush()
        # The last character may still lack some of its bytes.
        if not text or text.endswith(INCOMPLETE):
            return ""
        self.window = self.window[self.returned :]
        self.returned, self.length = len(self.window), len(self._decode(self.window))
        return text

    def flush(self) -> str:
        """Return the text that `feed` has held back."""
        return self._decode(self.window)[self.length :]


class StopStrings:
    """A watch for stop strings in a stream of text.

    With `cut`, only what comes before a stop string gets through. `found` says that one came.
    """

    def __init__(self, strings: list[str], cut: bool) -> None:
        self.strings, self.cut, self.found = strings, cut, False
        # The end of the text so far, from where a stop string may have begun.
        self.open = ""

    def feed(self, new: str) -> str:
        """Take more text, and return what cannot be part of a stop string."""
        if self.found:
            return "" if self.cut else new
        text = self.open + new
        if starts := [start for stop in self.strings if (start := text.find(stop)) >= 0]:
            self.found, self.open = True, ""
            return text[: min(starts)] if self.cut else new
        begun = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self.strings))
        start = next(begun, len(text))
        self.open = text[start:]
        return text[:start] if self.cut else new

    def flush(self) -> str:
        """Return the text that was held back, now that no more will come."""
        return self.open if self.cut else ""


class AnswerText:
    """The text of an answer, up to its first stop string, or through it with `keep_stop`.

    A stop string may hold special tokens that the text leaves out. So it is also looked for in the
    tokens' full spelling, and a token's text waits until its spelling is known to precede it.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop: list[str],
        keep_stop: bool,
        skip_special_tokens: bool,
        continues: Sequence[int] = (),
    ) -> None:
        self.text = Detokenizer(tokenizer, skip_special_tokens, continues)
        self.stop = StopStrings(stop, cut=not keep_stop)
        hides = bool(stop) and skip_special_tokens
        self.spelling = Detokenizer(tokenizer, False, continues) if hides else None
        self.spelt_stop = StopStrings(stop, cut=not keep_stop)
        # The spelling and the text of each waiting token, and how much of that spelling is clear.
        self.waiting: deque[tuple[str, str]] = deque()
        self.cleared = 0

    @property
    def stopped(self) -> bool:
        return self.stop.found or self.spelt_stop.found

    def feed(self, token: int) -> str:
        """Take the next token, and return the text that can now be shown."""
        text = self.text.feed(token)
        if self.spelling:
            text = self._clear(self.spelling.feed(token), text)
        return self.stop.feed(text)

    def flush(self) -> str:
        """Return the rest of the text, once the answer has ended."""
        text = self.text.flush()
        if self.spelling:
            text = self._clear(self.spelling.flush(), text)
            text += "".join(waiting for _, waiting in self.waiting)
        return self.stop.feed(text) + self.stop.flush()

    def _clear(self, spelt: str, text: str) -> str:
        """Queue a token's spelling and text, and return the text that precedes any stop string."""
        if self.spelt_stop.found:
            return self.spelt_stop.feed(text)
        self.waiting.append((spelt, text))
        self.cleared += len(self.spelt_stop.feed(spelt))
        clear = ""
        while self.waiting and len(self.waiting[0][0]) <= self.cleared:
            spelt, text = self.waiting.popleft()
            clear, self.cleared = clear + text, self.cleared - len(spelt)
        if self.spelt_stop.found and self.waiting:
            spelt, text = self.waiting[0]
            clear += commonprefix([text, spelt[: self.cleared]])
            self.waiting.clear()
        return clear
