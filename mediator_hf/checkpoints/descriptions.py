"""Find the sentence in a model's card that says what the model is for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.errors import CheckpointError

from .problems import reading
from .sources import Source

LONGEST, FEWEST_WORDS, READ_BYTES = 300, 4, 100_000
# Trainers write these into every card, and the rest of the paragraph is theirs too.
BOILERPLATE = re.compile(
    r"more information|automatically generated|generated automatically|model ?card|quick summary"
    r"|has been trained using|achieves the following|trained 2x faster|method introduced in"
    r"|use the code below|should be made aware|carbon emissions|following hyperparameters"
    r"|cite trl|was trained (with|from scratch)|made by mediator-hf|exported by mediator-hf",
    re.IGNORECASE,
)
# Addresses and the names of models and data sets, which say where a model came from.
NAMES = re.compile(
    r"\b(?:version|fine-?tune|quantization) of (?:the )?\S+|\bthe \S+ data ?sets?\b"
    r"|(?<!\S)\S*[\d/_]\S*",
    re.IGNORECASE,
)
# A sentence of only these words could be about any model.
EMPTY_WORDS = frozenset(
    """
    a about after all also an and any are as at available based be been before being below by can
    contain contains created details developed do following for found from further had has have here
    how i if in include included includes information into is it its made may more my new no not of
    on one only or our out over own please provided provides read released same see should small so
    some such than that the their these this through to top two under unknown us use used uses using
    various very via was we were which will with you your
    accuracy adapter adapters ai base chat checkpoint checkpoints config configuration converted
    custom data dataset datasets epoch epochs eval evaluation experiment experimental file files
    fine finetune finetuned finetuning format full generation instruct language large learning
    library licence license licensed llm loss merge merged method model models none original
    parameter parameters pre pretrained quantized rank rate repo repository result results run set
    step steps supervised test text train trained training tune tuned tuning uploaded validation
    version weights
    apache autotrain awq axolotl bitsandbytes deepseek dpo face falcon gemma gguf google gpt gptq
    grpo hub hugging huggingface llama lora mergekit meta microsoft mistral mit mixtral mlx peft phi
    pytorch qlora qwen safetensors sft slerp smollm ties tinyllama transformers trl unsloth
    """.split()  # noqa: SIM905
)
# A full stop after one of these never ends a sentence.
LEADS_ON = re.compile(
    r"(?:e\.g|i\.e|cf|vs|incl|esp|approx|dr|mrs?|ms|prof|st|mt|fig)\.", re.IGNORECASE
)
# After one of these it does so only before a word that usually opens a sentence.
ABBREVIATION = re.compile(
    r"(?:\w{1,2}\.)+\w\.|[^\W\d]\.|(?:etc|inc|ltd|co|corp|dept|govt|univ|no|al|jr|sr)\.",
    re.IGNORECASE,
)
OPENERS = ("It", "Its", "This", "These", "The", "A", "An", "We", "I", "You", "Use", "See", "For")
MARKUP = re.compile(
    r"\A---\n.*?\n---|```.*?(?:```|\Z)|<!--.*?(?:-->|\Z)|<[^<>\n]*>|!\[[^\[\]\n]*\]\S*", re.DOTALL
)


def sentences(paragraph: str) -> Iterator[str]:
    """Yield a paragraph's sentences. The full stop of an abbreviation does not end one."""
    words, start = paragraph.split(), 0
    for end, (word, following) in enumerate(pairwise([*words, ""]), 1):
        if not following or _ends_sentence(word.lstrip("(\"'"), following):
            yield " ".join(words[start:end])
            start = end


def _ends_sentence(word: str, following: str) -> bool:
    if not word.endswith((".", "!", "?")) or LEADS_ON.fullmatch(word):
        return False
    return following in OPENERS or not ABBREVIATION.fullmatch(re.split("[-/]", word)[-1])


def has_subject(sentence: str) -> bool:
    """Return whether a sentence has a word that could not be said of just any model."""
    words = re.findall(r"[^\W\d_]{2,}", NAMES.sub(" ", sentence).lower())
    return not EMPTY_WORDS.issuperset(words)


def card_description(source: Source) -> str | None:
    """Return the first sentence with a subject, from the card's `description` or else its prose."""
    stated = source.card().get("description")
    paragraphs = [stated] if isinstance(stated, str) else []
    with suppress(CheckpointError), reading("README.md"):
        with (source.folder / "README.md").open(encoding="utf-8-sig") as card:
            text = MARKUP.sub("", card.read(READ_BYTES))
        prose = re.sub(r"(?m)^[ \t]*([#|>@]|[-*+] |\d+\. ).*$", "", text)
        paragraphs += re.split(r"\n\s*\n", prose)
    for paragraph in paragraphs:
        plain = one_line(re.sub(r"\]\([^()\s]*\)|[\[\]*`]", "", paragraph))
        for line in sentences(plain):
            if BOILERPLATE.search(line):
                break
            if len(line) > LONGEST:
                line = line[: LONGEST + 1].rpartition(" ")[0]
            if len(line.split()) >= FEWEST_WORDS and has_subject(line):
                return line
    return None


def described_note(name: str, line: str) -> Note:
    """Return the note that quotes the sentence which was taken from an expert's card."""
    text = f'{name} is described by its card: "{line}" --describe gives a better line.'
    return Note(text, "described", [name])
