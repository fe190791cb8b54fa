"""Tell from their names alone whether two locations hold the same model."""

import os
import re

# A quantized copy ends in these. In the middle of a name they only say how it was trained.
_METHOD = r"bnb|\d-?bits?|int[48]|nf4|(mx|nv)?fp[48]|gptq|awq|hqq|gguf|w\da\d+|quantized"
_QUANTIZED = re.compile(rf"[-_.]({_METHOD})([-_.]({_METHOD}|dynamic|gs?\d+|\d+g|hf)){{0,5}}$")
# What other copies of one model add to its name.
_COPY = re.compile(r"^meta-(?=llama)|([-_.](unsloth|hf|bf16|fp16|fp32|sharded)){1,5}$")
# Trainers give these names to the folders of any model.
_ANONYMOUS = re.compile(
    r"((checkpoint|ckpt|global|step|epoch|final|last|best|merged|model|output|out|hf|huggingface"
    r"|actor|weights|results|\d)s?)*"
)
_CHAT_WORDS = {"instruct", "it", "chat"}


def model_name(spec: str) -> str:
    """Return the name that a model shares with its mirrors, quantized copies and cache folder."""
    return _COPY.sub("", _QUANTIZED.sub("", _last_name(spec)))


def _last_name(spec: str) -> str:
    """Return the last part of a path or Hub id in lower case, or the model that a cache holds."""
    parts = re.split(r"[/\\]", spec.lower().rstrip("/\\"))
    if parts[-2:-1] == ["snapshots"] and parts[:-2] and parts[-3].startswith("models--"):
        return parts[-3].rpartition("--")[2]
    return parts[-1].partition("@")[0]


def is_named_as_quantized(spec: str) -> bool:
    """Return whether a model's name ends in a method of quantization, such as `-bnb-4bit`."""
    return bool(_QUANTIZED.search(_last_name(spec)))


def is_copy(claim: str, spec: str) -> bool:
    """Return whether two locations hold one model, as far as their names can show it."""
    ours, theirs = (re.sub(r"[-_. ]", "", model_name(location)) for location in (claim, spec))
    return ours == theirs and not _ANONYMOUS.fullmatch(ours)


def differs_in_chat_tuning(claim: str, spec: str) -> bool:
    """Return whether one name is a pretrained model's, and the other its chat version's."""
    ours, theirs = (set(re.split(r"[-_ ]", model_name(location))) for location in (claim, spec))
    # A folder may be called anything, so a missing "instruct" there shows nothing.
    if os.path.isdir(spec) and "snapshots" not in spec and not theirs & _CHAT_WORDS:  # noqa: PTH112
        return False
    rest = _CHAT_WORDS | {"base", "pt"}
    return ours - rest == theirs - rest and bool(ours & _CHAT_WORDS) != bool(theirs & _CHAT_WORDS)
