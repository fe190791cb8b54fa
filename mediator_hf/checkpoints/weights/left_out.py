"""Write the notes on the tensors that an input holds beside its language model."""

from collections.abc import Callable, Mapping

from torch import Tensor

from mediator_hf.checkpoints.input_model import BASE, experts_named
from mediator_hf.notes import Note, one_line
from mediator_hf.runtime.wording import some

from .full_checkpoint import InputWeights
from .parent_comparison import equal_but_for_dtype


def left_out_notes(weights: Mapping[str, InputWeights]) -> list[Note]:
    """Name each input's unused tensors, and the parts of a tower that an expert has tuned."""
    originals = {_plain(name): read for name, read in weights[BASE].left_out.items()}
    notes = []
    for owner, tensors in weights.items():
        experts = experts_named(owner)
        tower = {
            name: read for name, read in tensors.left_out.items() if tensors.rename.is_tower(name)
        }
        if spare := [one_line(name, 80) for name in tensors.left_out if name not in tower]:
            text = (
                f"{owner} has tensors that take no part in predicting the next token. They were "
                f"left out: {some(spare, 3)}."
            )
            notes.append(Note(text, "unused_tensors", experts))
        if owner == BASE:
            continue
        changed: list[str] = []
        for name, read in tower.items():
            part = one_line(name.partition(".")[0], 80)
            if part not in changed and _differs(name, read, originals.get(_plain(name))):
                changed.append(part)
        if changed:
            text = (
                f"{owner} also tuned {some(changed)}, beside its language model. A merge leaves "
                f"the tower out, and so answers as {owner} does on text only."
            )
            notes.append(Note(text, "changed_tower", experts))
    return notes


def _plain(name: str) -> str:
    """Drop the extra level under which transformers 4 kept a vision encoder."""
    return name.replace(".vision_model.", ".")


def _differs(name: str, read: Callable[[], Tensor], original: Callable[[], Tensor] | None) -> bool:
    """Return whether a tensor of a tower shows that the tower was tuned."""
    # Usual targets such as q_proj also match a tower, where training on text leaves B at zero.
    if name.endswith(".lora_B"):
        return bool(read().any())
    if original is None:
        return False
    return not equal_but_for_dtype(read(), original())
