"""An answer's text is the same however its tokens arrive, up to its first stop string."""

import pytest
import speaking
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import llama_2_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mediator_hf.serving.api.text import AnswerText, Detokenizer, StopStrings

LLAMA_2 = llama_2_tokenizer()


def word_pieces():
    """Like Llama 2's, this tokenizer drops the space that starts a text."""
    pieces = ["<s>", "▁a", "▁", "b", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


@pytest.mark.parametrize(
    ("tokenizer", "runs"),
    [
        (speaking.TOKENIZER, [[token] for token in range(320)]),
        (word_pieces(), [[0], [1], [2], [3], [4, 5]]),
    ],
    ids=["bytes", "pieces"],
)
@settings(deadline=None, database=None, derandomize=True)
@given(data=st.data())
def test_text_by_the_token_is_the_whole_text(tokenizer, runs, data):
    tokens = [token for run in data.draw(st.lists(st.sampled_from(runs))) for token in run]
    reader = Detokenizer(tokenizer, skip_special_tokens=True)
    text = "".join(map(reader.feed, tokens)) + reader.flush()
    assert text == tokenizer.decode(tokens, skip_special_tokens=True)


@settings(deadline=None, database=None, derandomize=True)
@given(st.text("ab", max_size=12), st.text("ab", min_size=1, max_size=4), st.integers(1, 3))
def test_a_stop_string_is_found_however_the_text_is_split(text, stop, size):
    watch = StopStrings([stop], cut=True)
    kept = [watch.feed(text[start : start + size]) for start in range(0, len(text), size)]
    assert ("".join(kept) + watch.flush(), watch.found) == (text.partition(stop)[0], stop in text)


@settings(deadline=None, database=None, derandomize=True)
@given(st.text("ab é\n", min_size=1), st.text("ab é\n"))
def test_a_completion_joins_its_prompt_as_their_tokens_do(before, after):
    prompt = LLAMA_2.encode("x" + before)
    tokens = LLAMA_2.encode("\n" + after)[len(LLAMA_2.encode("\n")) :]
    reader = AnswerText(LLAMA_2, [], False, True, continues=prompt)
    assert "".join(map(reader.feed, tokens)) + reader.flush() == after
