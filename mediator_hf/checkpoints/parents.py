"""Work out which model each input was trained on.

An input's metadata makes a claim, such as an adapter's `base_model_name_or_path`. It may be a path
on another machine, a mirror or a quantized copy, so it seldom equals an input's location.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.errors import CheckpointError, OptionError
from mediator_hf.runtime.wording import some
from mediator_hf.validation import choice

from .input_model import BASE
from .model_names import differs_in_chat_tuning, is_copy, is_named_as_quantized
from .sources import Source, locate, named_by
from .weights.parent_comparison import on_disk, same_weights

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def check_adapter_bases(chosen: Mapping[str, str], experts: Mapping[str, str]) -> None:
    """Refuse an `adapter_base` option that names anything but inputs."""
    for name, parent in chosen.items():
        for given, names in ((name, [*experts]), (parent, [*experts, BASE])):
            if given not in names:
                raise OptionError(f"adapter_base: {choice(given, names)}")


def lineage(name: str, parents: Mapping[str, str]) -> list[str]:
    """Return an input's parent, that one's parent and so on. A cycle is followed only once."""
    found: list[str] = []
    while name != BASE and name in parents and (name := parents[name]) not in found:
        found.append(name)
    return found


def parents_first(parents: Mapping[str, str]) -> list[str]:
    """Return the inputs in an order in which each comes after the parent that it inherits from."""
    return sorted(parents, key=lambda name: len(lineage(name, parents)))


class Parent(NamedTuple):
    """This names the input that an adapter changes, or else has the `fault` that leaves it unknown.

    The `remark` ends a note that starts with the adapter's name.
    """

    name: str = BASE
    remark: str = ""
    fault: str = ""

    def notes(self, adapter: str) -> list[Note]:
        text = f"The adapter {adapter} {self.remark}"
        return [Note(text, "adapter_base", [adapter])] if self.remark else []

    def settled(self, adapter: str) -> str:
        """Return the parent's name, or raise an error that asks the user to choose."""
        if self.fault:
            raise CheckpointError(
                f"{self.fault}; pass --adapter-base {adapter}=EXPERT or --adapter-base "
                f"{adapter}=base, or give its 16-bit original as --base"
            )
        return self.name


def on_input(name: str) -> Parent:
    """Return a parent that is known for sure. Only another expert is worth a note."""
    return Parent(name, "" if name == BASE else f"was applied to {name}, its own base.")


def parent_of(claim: str | None, sources: Mapping[str, Source]) -> Parent:
    """Return the input that an adapter's claim stands for.

    The evidence is tried from the strongest down: the very location, equal weights, a like name,
    and last the lack of any other candidate. Where it is ambiguous, the user must choose.
    """
    if claim is None:
        return Parent()
    full_experts = [name for name in sources if name != BASE and not sources[name].is_adapter]
    quantized, original = _quantization(claim)

    def unknown(fault: str) -> Parent:
        return Parent(fault=f"it was trained on {one_line(claim, 200)!r}, {fault}")

    exact = named_by(original or claim, sources)
    exact.sort(key=lambda name: (name != BASE, sources[name].is_adapter))
    if exact and sources[exact[0]].is_adapter:
        return unknown(f"which may be {some(exact)}")
    if exact:
        return on_input(exact[0])

    candidates = [name for name in (BASE, *full_experts) if name in sources]
    if not quantized and candidates and (claimed := on_disk(claim)):
        for name in list(candidates):
            if is_same := same_weights(claimed, sources[name]):
                return on_input(name)
            if is_same is not None:
                candidates.remove(name)
        if not candidates:
            return unknown("whose weights are no input's")

    kind = "a quantized model" if quantized else "a model"
    alike = [name for name in candidates if is_copy(original or claim, sources[name].location)]
    if len(alike) > 1:
        return unknown(f"which may be {some(alike)}")
    if alike:
        whose = "the base" if alike == [BASE] else alike[0]
        remark = (
            f"was trained on {kind} that has the name of {whose}, and was applied to {whose}. "
            "--adapter-base chooses another."
        )
        return Parent(alike[0], remark)

    if BASE in sources and differs_in_chat_tuning(claim, sources[BASE].location):
        return unknown("which is not the base")
    # The name of a folder shows nothing, so with no other candidate --base has the last word.
    are_two_ids = BASE in sources and bool(sources[BASE].hub_id) and _HUB_ID.fullmatch(claim)
    if quantized or full_experts or are_two_ids:
        return unknown(f"{kind} whose name matches no input")
    return Parent(BASE, "knows its base by another name, and was applied to the given base.")


def _quantization(claim: str) -> tuple[bool, str | None]:
    """Return whether the claimed model is quantized and, if its folder says so, from what."""
    with suppress(CheckpointError):
        source = locate(claim) if os.path.isdir(claim) else None  # noqa: PTH112
        if source and source.json("config.json").get("quantization_config"):
            return True, _claimed_base(source)
    return is_named_as_quantized(claim), None


def agreed_base(experts: Mapping[str, Source], chosen: Mapping[str, str]) -> str:
    """Return the base that the experts' metadata names. Experts that name none have no say.

    `chosen` is the `adapter_base` option. An adapter that it puts on another expert has no say
    either.
    """
    claims = {
        name: claim
        for name, source in experts.items()
        if chosen.get(name, BASE) == BASE and (claim := _claimed_base(source))
    }
    # An expert that was trained on top of another expert shares that one's base.
    claimants = {name: experts[name] for name in claims}
    roots = [claim for claim in dict.fromkeys(claims.values()) if not named_by(claim, claimants)]
    plain = [claim for claim in roots if not _quantization(claim)[0]]
    originals = [*plain, *(experts[name].location for name in claims)]
    # A quantized copy of a model that is already named adds nothing.
    roots = [
        claim
        for claim in roots
        if claim in plain or not any(is_copy(claim, original) for original in originals)
    ]
    if len({claim.lower() for claim in roots}) == 1:
        if not plain:
            raise CheckpointError(
                f"the experts name {one_line(roots[0], 200)!r}, a quantized model, as their base; "
                "give the 16-bit model that it was made from as --base"
            )
        return roots[0]
    if not claims:
        raise CheckpointError("no expert's metadata names its base model; pass --base")
    first = {claim: name for name, claim in reversed(claims.items())}
    examples = (
        f"{first[claim]} names {one_line(claim, 200)}" for claim in dict.fromkeys(claims.values())
    )
    listed = some(examples, 8)
    raise CheckpointError(f"the experts disagree on their base model ({listed}); pass --base")


def _claimed_base(source: Source) -> str | None:
    """Return the base that an adapter's config, a model card or a model's config names."""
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
