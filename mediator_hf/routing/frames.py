"""Works out what surrounds a prompt's content: chat markers and the experts' shared wrapper."""

from collections import Counter
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mediator_hf.runtime.routers import Frame, inside

FIRST, REPLY, SECOND = "Xqfirst", "Xqreply", "Xqsecond"
# A wrapper ends at one of these. What prompts share beyond it ("Write a function") is content.
DELIMITERS = (":", "\n", ">", "]", "：")  # noqa: RUF001
# A few odd prompts must not hide a wrapper.
WRAPPED_SHARE = 0.9
# A wrapper is published in config.json and may be a private system prompt, so only this much of it
# is kept, from the side that touches the content. "### Instruction:\n" fits.
MARKER_BYTES = 20


def common_suffix(sequences: Sequence[Any]) -> Any:
    return commonprefix([sequence[::-1] for sequence in sequences])[::-1]


def spellings(tokenizer: PreTrainedTokenizerBase, text: str, opens: bool) -> list[list[int]]:
    """The ways `text` is tokenised, since its edge may fuse with whatever stands beside it."""

    def ids(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False)

    core = text.strip()
    if not core:
        return []
    runs = [ids(text), ids(core), ids(" " + core), ids(text.lstrip() if opens else text.rstrip())]
    # After a line break, some tokenisers leave out the space that they put at the start.
    runs.append(ids("\n" + core)[len(ids("\n")) :])
    runs = [run for run in runs if run and core in tokenizer.decode(run)]
    return sorted(map(list, set(map(tuple, runs))))


def chat_frame(tokenizer: PreTrainedTokenizerBase, templates: Iterable[str]) -> Frame:
    """The markers around a user's turn, found by rendering conversations of known words."""
    frame: Frame = {"openings": [], "closings": []}
    roles = (("user", FIRST), ("assistant", REPLY), ("user", SECOND))
    turns = [{"role": role, "content": words} for role, words in roles]
    for template in templates:
        try:
            plain, prompted = (
                tokenizer.apply_chat_template(
                    turns, chat_template=template, tokenize=False, add_generation_prompt=prompt
                )
                for prompt in (False, True)
            )
        except (TemplateError, TypeError):
            continue
        if not all(words in prompted for _, words in roles):
            continue
        ending = plain.partition(SECOND)[2]
        closing = ending if ending.strip() else prompted.partition(SECOND)[2]
        before_second = prompted.partition(REPLY)[2].partition(SECOND)[0]
        opening = common_suffix([prompted.partition(FIRST)[0], before_second]).removeprefix(ending)
        # Two special tokens may merely end alike, as <bos> and <eos> do.
        for special in tokenizer.added_tokens_encoder:
            cut = len(before_second) - len(opening) - before_second.rfind(special)
            if special in before_second and 0 < cut < len(special):
                opening = opening[len(special) - cut :]
        frame["openings"] += spellings(tokenizer, opening, opens=True)
        frame["closings"] += spellings(tokenizer, closing, opens=False)
    return frame


def usual_start(texts: Sequence[str]) -> str:
    """The longest start that nearly all texts share."""
    ordered, span = sorted(texts), max(2, round(WRAPPED_SHARE * len(texts)))
    pairs = zip(ordered, ordered[span - 1 :], strict=False)
    return max((commonprefix(pair) for pair in pairs), key=len, default="")


def wrapper_pieces(texts: Sequence[str]) -> tuple[set[str], set[str]]:
    """The candidate openings and closings of one expert's prompts."""
    start = usual_start(texts)
    start = start[: max(start.rfind(mark) for mark in DELIMITERS) + 1]
    end = usual_start([text[::-1] for text in texts])[::-1]
    # The last line alone also marks the question after another system prompt, or earlier turns.
    last_line = start[start.rstrip().rfind("\n") + 1 :]
    marked = last_line.rstrip().endswith(DELIMITERS)
    closings = {end[end.index("\n") :]} if "\n" in end else set()
    return {last_line if marked else start}, closings


def marker(tokenizer: PreTrainedTokenizerBase, run: list[int], opens: bool) -> list[int]:
    """The end of an opening or the start of a closing, in at most MARKER_BYTES of text."""
    counts = range(min(len(run), MARKER_BYTES), 0, -1)
    cuts = (run[-count:] if opens else run[:count] for count in counts)
    short = (cut for cut in cuts if len(tokenizer.decode(cut).encode()) <= MARKER_BYTES)
    return next(short, [])


def wrapper_frame(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[list[list[int]]], chat: Frame
) -> Frame:
    """What most experts put around their prompts. One expert's own wording is content."""
    openings: Counter[str] = Counter()
    closings: Counter[str] = Counter()
    for own in prompts:
        contents = [inside(prompt, chat) for prompt in own]
        found = wrapper_pieces(tokenizer.batch_decode(contents, skip_special_tokens=True))
        openings.update(found[0])
        closings.update(found[1])

    def shared(counts: Counter[str], opens: bool) -> list[list[int]]:
        texts = [text for text, count in sorted(counts.items()) if count > len(prompts) / 2]
        runs = (run for text in texts for run in spellings(tokenizer, text, opens))
        markers = dict.fromkeys(tuple(marker(tokenizer, run, opens)) for run in runs)
        # Bare white space would match inside the content.
        return [list(run) for run in markers if tokenizer.decode(list(run)).strip()]

    return {"openings": shared(openings, True), "closings": shared(closings, False)}
