"""Which model each input was trained on."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.errors import CheckpointError, OptionError
from mediator_hf.validation import choice

from .input_model import BASE
from .problems import some
from .sources import Source, locate
from .weights.parent_comparison import on_disk, same_weights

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
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHAT_WORDS = {"instruct", "it", "chat"}


def model_name(spec: str) -> str:
    """The name that a model shares with its mirrors, its quantized copies and its cache folder."""
    return _COPY.sub("", _QUANTIZED.sub("", _own_name(spec)))


def _own_name(spec: str) -> str:
    parts = re.split(r"[/\\]", spec.lower().rstrip("/\\"))
    if parts[-2:-1] == ["snapshots"] and parts[:-2] and parts[-3].startswith("models--"):
        return parts[-3].rpartition("--")[2]
    return parts[-1].partition("@")[0]


def is_copy(claim: str, spec: str) -> bool:
    """Whether two locations hold one model, as far as their names can show it."""
    ours, theirs = (re.sub(r"[-_. ]", "", model_name(own)) for own in (claim, spec))
    return ours == theirs and not _ANONYMOUS.fullmatch(ours)


def check_adapter_bases(chosen: Mapping[str, str], experts: Mapping[str, str]) -> None:
    for name, parent in chosen.items():
        for given, names in ((name, [*experts]), (parent, [*experts, BASE])):
            if given not in names:
                raise OptionError(f"adapter_base: {choice(given, names)}")


def lineage(name: str, parents: Mapping[str, str]) -> list[str]:
    """Its parent, that one's parent and so on, each once."""
    found: list[str] = []
    while name != BASE and name in parents and (name := parents[name]) not in found:
        found.append(name)
    return found


def parent_of(
    name: str, claim: str | None, sources: Mapping[str, Source]
) -> tuple[str, list[Note]]:
    """The input that an adapter's `base_model_name_or_path` stands for, and notes on the choice."""
    others = {other: source for other, source in sources.items() if other != name}
    experts = [other for other in others if other != BASE and not others[other].is_adapter]
    flag = f"--adapter-base {name}=EXPERT"
    if claim is None:
        return BASE, []
    shown = repr(one_line(claim, 200))
    remedy = f"pass {flag} or --adapter-base {name}=base, or give its 16-bit original as --base"
    quantized, origin = _quantization(claim)
    exact = [other for other, source in others.items() if source.is_named(origin or claim)]
    exact.sort(key=lambda other: (other != BASE, others[other].is_adapter))
    if exact and not others[exact[0]].is_adapter:
        return exact[0], parent_notes(name, exact[0])
    candidates = [other for other in (BASE, *experts) if other in others]
    if not (exact or quantized) and candidates and (named := on_disk(claim)):
        for other in [*candidates]:
            if is_same := same_weights(named, others[other]):
                return other, parent_notes(name, other)
            if is_same is not None:
                candidates.remove(other)
        if not candidates:
            raise CheckpointError(
                f"it was trained on {shown}, whose weights are no input's; {remedy}"
            )
    alike = exact or [
        other for other in candidates if is_copy(origin or claim, others[other].location)
    ]
    if len(alike) == 1 and not exact:
        whose = "the base" if alike == [BASE] else alike[0]
        text = (
            f"The adapter {name} was trained on a {'quantized ' * quantized}model that has the "
            f"name of {whose}, and was applied to {whose}. --adapter-base chooses another."
        )
        return alike[0], [Note(text, "adapter_base", [name])]
    if alike:
        raise CheckpointError(f"it was trained on {shown}, which may be {some(alike)}; {remedy}")
    if BASE in others and _differs_in_chat_tuning(claim, others[BASE].location):
        raise CheckpointError(f"it was trained on {shown}, which is not the base; {remedy}")
    # The name of a folder shows nothing, so with no other candidate --base has the last word.
    are_two_ids = BASE in others and bool(others[BASE].hub_id) and _HUB_ID.fullmatch(claim)
    if quantized or experts or are_two_ids:
        kind = "a quantized model" if quantized else "a model"
        raise CheckpointError(
            f"it was trained on {shown}, {kind} whose name matches no input; {remedy}"
        )
    text = f"The adapter {name} knows its base by another name, and was applied to the given base."
    return BASE, [Note(text, "adapter_base", [name])]


def parent_notes(name: str, parent: str) -> list[Note]:
    text = f"The adapter {name} was applied to {parent}, its own base."
    return [] if parent == BASE else [Note(text, "adapter_base", [name])]


def _quantization(claim: str) -> tuple[bool, str | None]:
    """Whether the claimed model is quantized and, if it is a folder that says so, from what."""
    with suppress(CheckpointError):
        source = locate(claim) if os.path.isdir(claim) else None  # noqa: PTH112
        if source and source.json("config.json").get("quantization_config"):
            return True, _claimed_base(source)
    return bool(_QUANTIZED.search(_own_name(claim))), None


def _differs_in_chat_tuning(claim: str, spec: str) -> bool:
    """Whether one name is that of a pretrained model, and the other that of its chat version."""
    ours, theirs = (set(re.split(r"[-_ ]", model_name(own))) for own in (claim, spec))
    # A folder may be called anything, so a missing "instruct" there shows nothing.
    if os.path.isdir(spec) and "snapshots" not in spec and not theirs & _CHAT_WORDS:  # noqa: PTH112
        return False
    rest = _CHAT_WORDS | {"base", "pt"}
    return ours - rest == theirs - rest and bool(ours & _CHAT_WORDS) != bool(theirs & _CHAT_WORDS)


def agreed_base(experts: Mapping[str, Source], chosen: Mapping[str, str]) -> str:
    """The base that the experts' own metadata names. Those that name none have no say."""
    claims = {
        name: claim
        for name, source in experts.items()
        if chosen.get(name, BASE) == BASE and (claim := _claimed_base(source))
    }
    # An expert that was trained on top of another expert shares that one's base.
    roots = [
        claim
        for claim in claims.values()
        if not any(experts[other].is_named(claim) for other in claims)
    ]
    plain = [claim for claim in roots if not _quantization(claim)[0]]
    originals = [*plain, *(experts[name].location for name in claims)]
    roots = [c for c in roots if c in plain or not any(is_copy(c, own) for own in originals)]
    if len({claim.lower() for claim in roots}) == 1:
        if not plain:
            raise CheckpointError(
                f"the experts name {one_line(roots[0], 200)!r}, a quantized model, as their base; "
                "give the 16-bit model that it was made from as --base"
            )
        return roots[0]
    if not claims:
        raise CheckpointError("no expert's metadata names its base model; pass --base")
    listed = "; ".join(f"{name} names {one_line(claim, 200)}" for name, claim in claims.items())
    raise CheckpointError(f"the experts disagree on their base model ({listed}); pass --base")


def _claimed_base(source: Source) -> str | None:
    adapter = source.json("adapter_config.json") if source.is_adapter else {}
    if claim := adapter.get("base_model_name_or_path"):
        revision = adapter.get("revision")
        return f"{claim}@{revision}" if revision else str(claim).rstrip("/")
    claim = source.card().get("base_model")
    if isinstance(claim, list) and len(claim) == 1:
        claim = claim[0]
    if not claim and "config.json" in source.sizes:
        claim = source.json("config.json").get("_name_or_path")
    if claim and isinstance(claim, str) and not source.is_named(claim):
        return claim.rstrip("/")
    return None
