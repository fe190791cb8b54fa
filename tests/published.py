"""Tiny merges for the publishing tests, each built once in a process. Copy one to change it."""

import atexit
import functools
import re
import shutil
import tempfile
from pathlib import Path

import tiny

import mediator_hf


@functools.cache
def _home():
    home = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return home


@functools.cache
def pool(family="llama"):
    return tiny.make_pool(_home() / family, family, names=("math", "code"))


def options(family="llama", **changes):
    inputs = pool(family)
    usual = {"base": inputs.base, "experts": inputs.experts, "prompts": inputs.prompts}
    return usual | {"recipe": "lossless", "calibration_tokens": 64} | changes


def merged(recipe="lossless", family="llama", routed=True):
    out = _home() / f"{family}-{recipe}-{routed}"
    if out.exists():
        return out
    chosen = options(family, recipe=recipe, **({} if routed else {"prompts": None}))
    if recipe == "auto":
        chosen |= {"budget": 0.5, "calibration_tokens": 256}
    mediator_hf.merge(out=out, **chosen)
    return out


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
