"""Write tokens' log-probabilities in the forms of chat and of text completions."""

from collections.abc import Sequence

from mediator_hf.serving.engines.engine import ScoredToken
from mediator_hf.serving.vocabulary import Vocabulary

from .fields import Json
from .text import Detokenizer

# JSON has no infinity, and this is OpenAI's figure for a token that is out of the question.
LOWEST = -9999.0


def chat_logprobs(tokens: Sequence[ScoredToken], vocabulary: Vocabulary) -> list[Json]:
    """Return an entry for each token, which also lists the likeliest ones in its place."""

    def entry(token: int, logprob: float) -> Json:
        spelt = vocabulary.bytes_of(token)
        text = spelt.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, LOWEST), "bytes": list(spelt)}

    return [
        entry(token, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top]}
        for token in tokens
    ]


class TextLogprobs:
    """Writes the columns of one text completion, whose tokens go on from those in `continues`."""

    def __init__(self, vocabulary: Vocabulary, continues: Sequence[int]) -> None:
        self.vocabulary, self.offset = vocabulary, 0
        self.text = Detokenizer(vocabulary.tokenizer, True, continues)

    def of_prompt(self, text: str, first: int, rest: Sequence[ScoredToken]) -> Json:
        """Return the columns of a prompt that is echoed. Nothing predicts its `first` token."""
        detokenizer = Detokenizer(self.vocabulary.tokenizer, False)
        # The tokenizer may have added a start token, which the text lacks.
        opening = detokenizer.feed(first)
        self.offset = len(opening) if text.startswith(opening) else 0
        columns = self._columns(rest, detokenizer)
        self.offset = len(text)
        head = {"tokens": self._name(first), "text_offset": 0}
        return {name: [head.get(name), *column] for name, column in columns.items()}

    def of_answer(self, tokens: Sequence[ScoredToken]) -> Json:
        """Return the columns of the answer's next tokens."""
        return self._columns(tokens, self.text)

    def _columns(self, tokens: Sequence[ScoredToken], detokenizer: Detokenizer) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self.offset)
            self.offset += len(detokenizer.feed(token))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [max(token.logprob, LOWEST) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: ScoredToken) -> dict[str, float]:
        """Return the likeliest tokens and this one. Of two with one name, the likelier counts."""
        top: dict[str, float] = {}
        for other, logprob in (*token.top, (token, token.logprob)):
            top.setdefault(self._name(other), max(logprob, LOWEST))
        return top

    def _name(self, token: int) -> str:
        spelt = self.vocabulary.bytes_of(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
