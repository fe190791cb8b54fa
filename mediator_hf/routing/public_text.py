"""The text that every topic router is fitted against. A model wrote it for this package."""

from importlib.resources import files

from mediator_hf.job.everyday import everyday_prompts

# One everyday prompt in this many is kept out of the router, to measure it with.
HELD_OUT_EVERY = 6


def _lines(name: str) -> list[str]:
    return files(__package__).joinpath(name).read_text("utf-8").splitlines()


def public_prompts() -> tuple[list[str], list[str]]:
    """The everyday prompts to fit on, and those that are held out."""
    prompts = everyday_prompts()
    fitting = [text for index, text in enumerate(prompts) if index % HELD_OUT_EVERY]
    return fitting, prompts[::HELD_OUT_EVERY]


def paraphrases() -> list[list[str]]:
    """For each of many common needs, several ways to ask."""
    return [line.split(" | ") for line in _lines("paraphrases.txt")]


def instructions() -> list[list[str]]:
    """The same for things to do with a pasted text."""
    return [line.split(" | ") for line in _lines("instructions.txt")]


def follow_ups() -> list[str]:
    """Turns with no subject of their own."""
    return _lines("follow_ups.txt")
